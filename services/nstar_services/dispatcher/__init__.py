"""The process that turns queued sweeps into jobs on Ray workers, and their replies into results."""
