"""The built-in losses. Each file here that does not start with `_` registers some."""
