"""Engines that train many small networks at once."""
