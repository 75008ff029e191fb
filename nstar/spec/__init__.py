"""The spec: what a sweep is asked to do, and whether that can be done."""
