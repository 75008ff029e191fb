"""What runs on a worker: a job goes in, trial records come out."""
