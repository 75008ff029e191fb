"""The database, which is the only truth: sweeps, their queue, and every finished trial.

`Store` is what the API, the commands and the exporter use. The dispatcher's side is
`nstar_services.store.queue.Queue`.
"""

from nstar_services.sharing.holders import new_holder
from nstar_services.store.health import ServiceStats, Worker
from nstar_services.store.people import Caller
from nstar_services.store.store import Store

__all__ = ["Caller", "ServiceStats", "Store", "Worker", "new_holder"]
