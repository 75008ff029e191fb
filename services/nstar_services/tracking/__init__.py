"""MLflow as a copy of the database.

`layout` says which runs a sweep should have, `mirror` makes MLflow agree, and `exporter` decides
when. `backend` makes the calls to MLflow, and `process` runs them in a process of their own.
"""
