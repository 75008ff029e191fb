"""Models, tasks and losses by name: how they are registered, described, and sent to workers.

A user's code yields a ``PluginManifest``, which holds no code and against which specs are
validated, and a ``Bundle``, which only workers open. This package knows nothing of specs.
"""
