"""The fused engine: the whole training loop as generated machine code, with nets on the lanes."""
