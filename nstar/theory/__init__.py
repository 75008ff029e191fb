"""What the papers predict, computed exactly where that is possible, and without torch."""
