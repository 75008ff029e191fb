"""Kernel ridge regression, for a whole learning curve at once."""
