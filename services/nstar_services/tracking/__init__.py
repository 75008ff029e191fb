"""MLflow as a copy of the database.

`layout` says which runs a sweep should have, `mirror` makes MLflow agree, and `exporter` decides
when. `backend` is the one module that imports MLflow.
"""
