"""What trains modules. Both engines implement :mod:`.interface`."""
