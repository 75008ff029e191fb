"""A user's own models and tasks: how they are registered, described, and sent to workers.

Whoever runs the service names the plug-ins. A process of its own imports them and yields an
:class:`~nstar.plugins.offer.Offer`, which holds no code and against which specs are validated, and
a :class:`~nstar.plugins.bundles.Bundle` of source for each, which workers import from memory.
"""
