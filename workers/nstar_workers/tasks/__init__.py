"""Tasks: where the inputs and targets of a trial come from."""
