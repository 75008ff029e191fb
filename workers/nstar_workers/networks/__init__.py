"""The built-in networks, in NumPy: everything about a trial but the training loop."""
