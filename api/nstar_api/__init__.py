"""The REST API and its pages. It reads and writes the queue, and nothing else."""
