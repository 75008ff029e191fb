"""The commands that run until they are stopped: `nstar serve`, `nstar ui` and `nstar node`."""

import argparse
import os
import signal
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

from nstar.errors import InputError, UnavailableError
from nstar.settings import Settings
from nstar_services.executors import machine
from nstar_services.guards import has_ray_token
from nstar_services.supervisor.children import Announce, Child, module, stop
from nstar_services.supervisor.claims import (
    claim,
    claimed_url,
    local_url,
    require_disk,
    require_port,
    service_anywhere,
)
from nstar_services.tracking.location import Location

_LOOPBACK = "127.0.0.1"
_DISPATCHER, _EXPORTER = module("nstar_services.dispatcher"), module("nstar_services.tracking")


def serve(
    settings: Settings,
    *,
    api_command: Sequence[str],
    host: str,
    port: int,
    mlflow_port: int,
    announce: Announce,
    mlflow_host: str = _LOOPBACK,
) -> None:
    """Run the API, the dispatcher, the exporter and MLflow's UI until SIGINT or SIGTERM.

    MLflow has no login, so it stays on loopback unless ``mlflow_host`` says otherwise.
    """
    require_disk(settings)
    api_url, mlflow_url = local_url(host, port), local_url(mlflow_host, mlflow_port)
    location = Location.of(settings)
    with ExitStack() as claims:
        claims.enter_context(claim(settings, "serve", api_url))
        require_port(host, port, option="--port")
        commands = {"api": api_command, "dispatcher": _DISPATCHER, "exporter": _EXPORTER}
        on_ready = {api_url: lambda: announce(f"API: {settings.public_url or api_url}")}
        if not location.remote:
            if port == mlflow_port:
                raise InputError(f"--port and --mlflow-port must differ; both are {port}.")
            claims.enter_context(claim(settings, "ui", mlflow_url))
            require_port(mlflow_host, mlflow_port, option="--mlflow-port")
            commands |= _mlflow(mlflow_host, mlflow_port)
            on_ready[mlflow_url] = lambda: announce(f"MLflow: {location.ui_url(mlflow_url)}")
        _supervise(settings, commands, announce, on_ready)


def ui(settings: Settings, *, port: int, announce: Announce, on_ready: Announce) -> None:
    """Serve MLflow's UI until SIGINT or SIGTERM, unless it is served already.

    Either way, ``on_ready`` is called with its URL, and MLflow gets the sweeps that it lacks.
    """
    location = Location.of(settings)
    if (live := claimed_url(settings, "ui")) or location.remote:
        if (known := location.ui_url(live)) is None:
            raise InputError("Set NSTAR_MLFLOW_PUBLIC_URL to the address of this MLflow's UI.")
        on_ready(known)
        if not live and not service_anywhere(settings):
            _catch_up(settings, announce)
        return
    require_disk(settings)
    url = local_url(_LOOPBACK, port)
    with claim(settings, "ui", url):
        require_port(_LOOPBACK, port, option="--port")
        ready = {url: lambda: on_ready(location.ui_url(url) or url)}
        _supervise(settings, _mlflow(_LOOPBACK, port), announce, ready)


def node(
    settings: Settings,
    *,
    head: bool,
    dispatcher: bool,
    ray_args: Sequence[str],
    announce: Announce,
) -> None:
    """Run one node of a Ray cluster until SIGINT or SIGTERM. ``ray_args`` go to `ray start`.

    Beside a head run the dispatcher and the exporter, unless ``dispatcher`` is false.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--node-ip-address")
    parser.add_argument("--port", type=int, default=6379)
    parser.add_argument("--address", default=settings.ray_address)
    given, _ = parser.parse_known_args(ray_args)
    if not head and given.address is None:
        raise InputError("A node needs --head, or the head's address in --address or RAY_ADDRESS.")
    require_disk(settings)
    _require_ray_token()

    # Left to itself, Ray takes the address on the route to a public name server.
    ip = given.node_ip_address or _own_address(None if head else given.address)
    start = ["start", "--block", "--log-color=false", f"--node-ip-address={ip}"]
    start += [f"--num-cpus={machine.workers()}"]  # one in `ray_args` comes later, and wins
    start += [] if machine.may_have_cuda() else ["--num-gpus=0"]
    if head:
        require_port(ip, given.port, option="--port")
        settings = settings.model_copy(update={"ray_address": f"{ip}:{given.port}"})
        # No option leaves out the server for `ray://`, and its default port may be another head's.
        with socket.create_server((ip, 0), family=socket.getaddrinfo(ip, 0)[0][0]) as spare:
            start += [f"--ray-client-server-port={spare.getsockname()[1]}"]
        start += ["--head", f"--port={given.port}"]
        announce(f"Other nodes join with: nstar node --address {settings.ray_address}")
    else:
        start += [f"--address={given.address}"]
    commands = {"ray": module(f"{__package__}.guarded_ray", *start, *ray_args)}
    if head and dispatcher:
        commands |= {"dispatcher": _DISPATCHER, "exporter": _EXPORTER}
    _supervise(settings, commands, announce, {})


def _catch_up(settings: Settings, announce: Announce) -> None:
    """Export what earlier runs left behind, for `NSTAR_FLUSH_SECONDS` at most."""
    from nstar_services.store import Store

    def caught_up() -> bool:
        if (behind := store.unexported()) and time.monotonic() > deadline:
            raise UnavailableError(
                f"MLflow is still behind; see {settings.home}/logs/exporter.log."
            )
        return not behind

    deadline = time.monotonic() + settings.flush_seconds
    with Store.open(settings) as store:
        _supervise(settings, {"exporter": _EXPORTER}, announce, {}, until=caught_up)


def _require_ray_token() -> None:
    if os.environ.get("RAY_AUTH_MODE", "token").lower() == "token" and not has_ray_token():
        raise InputError(
            "A cluster needs one secret on all its nodes. Set RAY_AUTH_TOKEN to it, such as the"
            " output of `openssl rand -hex 32`."
        )


def _own_address(head: str | None) -> str:
    """The address on the route to the head; for the head itself, that of this host's name."""
    try:
        if head is None:
            return socket.gethostbyname(socket.gethostname())
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((head.rpartition(":")[0] or head, 1))  # sends nothing
            return probe.getsockname()[0]
    except OSError as error:
        raise InputError(
            f"Cannot tell this machine's address from {head or socket.gethostname()}"
            f" ({error.strerror}). Give it with --node-ip-address."
        ) from None


def _mlflow(host: str, port: int) -> dict[str, list[str]]:
    return {
        "mlflow": module("nstar_services.tracking.server", "--host", host, "--port", str(port)),
        "exporter": [*_EXPORTER, f"--ui={local_url(host, port)}"],
    }


def _supervise(
    settings: Settings,
    commands: Mapping[str, Sequence[str]],
    announce: Announce,
    on_ready: Mapping[str, Callable[[], None]],
    until: Callable[[], bool] = lambda: False,
) -> None:
    """Signals that ask for a stop are only noted, so that none cuts the clean-up short."""
    children = [Child(name, commands[name], settings, announce=announce) for name in commands]
    awaited = dict(on_ready)
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    with ExitStack() as stack:
        for number in numbers:
            before = signal.signal(number, lambda number, _: received.append(number))
            stack.callback(signal.signal, number, before)
        stack.callback(stop, children)
        while not (received or until()):
            for child in children:
                child.ensure_running()
            for url in list(awaited):
                if _listening(url):
                    awaited.pop(url)()
            time.sleep(0.1)


def _listening(url: str) -> bool:
    address = urlsplit(url)
    with suppress(OSError), socket.create_connection((address.hostname, address.port or 80), 1):
        return True
    return False
