"""The built-in tasks. Each file here that does not start with `_` may register some."""
