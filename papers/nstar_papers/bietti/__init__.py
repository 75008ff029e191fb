"""Bietti and others (2021): what invariance and stability are worth to a kernel."""
