"""Alembic's entry point. It works inside the caller's transaction."""

from alembic import context

from nstar_services.store.migrations import VERSION_TABLE

context.configure(
    connection=context.config.attributes["connection"],
    version_table=VERSION_TABLE,
    transactional_ddl=True,
)
context.run_migrations()
