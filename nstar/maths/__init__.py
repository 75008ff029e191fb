"""The mathematics that kernels and their tasks are built on. It knows nothing of specs."""
