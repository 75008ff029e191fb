"""The built-in models. Each file here that does not start with `_` registers some."""
