"""What keeps Ray and MLflow from contacting outside addresses.

Both read these settings when they are imported, so apply the guards first. A guard overrides
whatever the environment held, and passes to every child process.
"""

import os
import site
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the process of MLflow's client loads no settings
    from nstar.settings import Settings

_LOOPBACK_ONLY = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"

MLFLOW_GUARDS = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}


def guard_mlflow() -> None:
    """Turn off MLflow's telemetry and its download of a model catalogue."""
    os.environ.update(MLFLOW_GUARDS)


def guard_ray(settings: "Settings", *, embedded: bool) -> None:
    """Prepare this process to import Ray, and to start it or join a cluster.

    An embedded Ray is also held to loopback, both for listening and for finding its own address.
    """
    _move_home(settings)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"  # under `uv run`, it would download packages
    if embedded:
        os.environ[_LOOPBACK_ONLY] = "0"
    else:
        os.environ.pop(_LOOPBACK_ONLY, None)  # with it, a node refuses to join


def _move_home(settings: "Settings") -> None:
    """Ray asks cloud metadata servers where it runs, unless HOME holds a cluster's config file."""
    home = settings.home / "ray"
    home.mkdir(parents=True, exist_ok=True)
    config = home / "ray_bootstrap_config.yaml"
    if not config.is_file() or not config.stat().st_size:
        # Renamed into place: Ray treats a half-written file like a missing one.
        draft = home / f"config.{os.getpid()}"
        draft.write_text("{}\n")
        draft.replace(config)

    # Whatever is found through HOME must stay where it is, for workers and for Ray jobs.
    real = Path.home()
    os.environ["NSTAR_HOME"] = str(settings.home)
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ.setdefault("XDG_CACHE_HOME", str(real / ".cache"))
    os.environ.setdefault("XDG_CONFIG_HOME", str(real / ".config"))
    for variable, path in [("RAY_AUTH_TOKEN_PATH", ".ray/auth_token"), ("PGPASSFILE", ".pgpass")]:
        if (real / path).is_file():
            os.environ.setdefault(variable, str(real / path))
    os.environ["HOME"] = str(home)
