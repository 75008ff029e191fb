"""Where jobs run: in processes on this machine, or on a Ray cluster.

The dispatcher sees either through `base.Executor`. Under both, a slot forks its worker processes
from a warm parent (`processes`, `parent`), and each answers requests (`messages`, `worker`).
"""
