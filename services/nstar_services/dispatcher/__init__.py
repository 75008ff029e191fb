"""What turns queued sweeps into jobs for an executor's workers, and replies into results."""
