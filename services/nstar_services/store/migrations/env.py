"""Alembic's entry point. It works inside the caller's transaction."""

from alembic import context

from nstar_services.store.migrations import VERSION

context.configure(
    connection=context.config.attributes["connection"],
    version_table=VERSION.name,
    transactional_ddl=True,
)
context.run_migrations()
