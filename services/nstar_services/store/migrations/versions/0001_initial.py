"""The schema of the first release. Nothing leads up to it: a new database starts at the latest."""

revision = "0001"
down_revision = None
