"""Tables of trials: read from any table, written as CSV, and sent as JSON."""
