"""Starts nstar's processes on one machine, restarts those that die, and leaves none behind."""
