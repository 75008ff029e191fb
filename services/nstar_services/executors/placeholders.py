"""Shows Ray's autoscaler the workers that nstar would start, if it had the nodes for them.

Each is an empty actor that no present node may take, so it competes with nothing. Unlike a call to
`request_resources`, it overrides no other program's request, and it ends with the dispatcher.
"""

from collections.abc import Iterable
from typing import Any

from nstar_services.executors.base import Shortfall


def elsewhere_than(nodes: Iterable[str]) -> dict[str, str]:
    """A label selector."""
    return {"ray.io/node-id": f"!in({','.join(sorted(nodes))})"}


class Placeholders:
    def __init__(self, ray: Any) -> None:
        class NstarPlaceholder:
            """It travels by value, since a new node may lack nstar."""

        self._ray, self._class = ray, ray.remote(NstarPlaceholder)
        self._nodes: frozenset[str] = frozenset()
        self._actors: dict[str, list[Any]] = {"num_cpus": [], "num_gpus": []}

    def keep(self, lacking: Shortfall, nodes: frozenset[str]) -> None:
        """Those that a new node may have taken make way for real workers."""
        if nodes != self._nodes:
            self._nodes = nodes
            self.keep(Shortfall(), nodes)
        for (resource, actors), count in zip(self._actors.items(), lacking, strict=True):
            while len(actors) > count:
                self._ray.kill(actors.pop())
            while len(actors) < count:
                options = {"num_cpus": 0, resource: 1, "label_selector": elsewhere_than(nodes)}
                actors.append(self._class.options(max_restarts=0, **options).remote())
