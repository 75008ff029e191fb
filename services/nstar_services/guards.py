"""What keeps Ray and MLflow from contacting outside addresses.

Both read these settings when they are imported, so apply the guards first. A guard overrides
whatever the environment held, and passes to every child process.
"""

import os
import site
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nstar.atomic import replacing

if TYPE_CHECKING:  # the process of MLflow's client loads no settings
    from nstar.settings import Settings

_LOOPBACK_ONLY = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"

MLFLOW_GUARDS = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}


def guard_mlflow() -> None:
    """Turn off MLflow's telemetry and its download of a model catalogue."""
    os.environ.update(MLFLOW_GUARDS)


def guard_ray(settings: "Settings", *, embedded: bool) -> None:
    """Import Ray, in a process that is then fit to start it or join a cluster.

    An embedded Ray is also held to loopback, both for listening and for finding its own address.
    """
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_USAGE_STATS_REPORT_URL"] = ""  # a head would still report that they are off
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"  # under `uv run`, it would download packages
    if embedded:
        os.environ[_LOOPBACK_ONLY] = "0"
    elif os.environ.get(_LOOPBACK_ONLY) != "1":
        os.environ.pop(_LOOPBACK_ONLY, None)  # with it, a node refuses to join
    _move_dashboard_home(settings.home / "ray")


def has_ray_token() -> bool:
    named = os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH")
    return bool(named) or _ray_token_file().is_file()


def _ray_token_file() -> Path:
    return Path.home() / ".ray" / "auth_token"


def _move_dashboard_home(home: Path) -> None:
    """The dashboard asks cloud metadata servers where it runs, unless HOME has a cluster config.

    No other process may get that HOME, which hides credentials. Ray has no option for one process's
    environment, so this wraps the function that starts them.
    """
    config = home / "ray_bootstrap_config.yaml"
    if not config.is_file() or not config.stat().st_size:
        with replacing(config) as file:  # Ray takes a half-written one for none
            file.write(b"{}\n")
    services: Any = import_module("ray._private.services")
    start = services.start_ray_process

    def start_guarded(command: list[str], process_type: str, *rest: Any, **options: Any) -> Any:
        if process_type == "dashboard":
            moved = {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}
            if _ray_token_file().is_file() and not os.environ.get("RAY_AUTH_TOKEN_PATH"):
                moved["RAY_AUTH_TOKEN_PATH"] = str(_ray_token_file())
            options["env_updates"] = (options.get("env_updates") or {}) | moved
        return start(command, process_type, *rest, **options)

    services.start_ray_process = start_guarded
