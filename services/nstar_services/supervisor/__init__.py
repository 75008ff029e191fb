"""Starts nstar's processes on one machine, restarts those that die, and leaves none behind."""

from nstar_services.supervisor.services import live_service, node, serve, ui
from nstar_services.supervisor.session import Session, running

__all__ = ["Session", "live_service", "node", "running", "serve", "ui"]
