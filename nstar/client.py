"""A running service, from Python."""

import io
import os
import secrets
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote

import httpx

from nstar.data import files
from nstar.data.places import Places
from nstar.errors import (
    BY_HTTP_STATUS,
    InputError,
    NotFoundError,
    NstarError,
    Problem,
    SpecError,
    UnavailableError,
)
from nstar.logs import LogEntry, Logs, follow
from nstar.plans import Plan
from nstar.plugins.local import manifest_here
from nstar.plugins.registry import REGISTERED, built_in
from nstar.results import Results
from nstar.settings import load_settings
from nstar.spec.local_files import local_files
from nstar.spec.sources import SpecLike, spec_bytes
from nstar.spec.sweep import SweepSpec
from nstar.status import Event, NewToken, Person, Status, SweepPage, SweepState, person_name
from nstar.uploads import FilePage, StoredFile, upload_name

if TYPE_CHECKING:
    import pandas as pd

DEFAULT_URL = "http://127.0.0.1:8000"


class Client:
    """Errors are raised as the exceptions of :mod:`nstar.errors`, with the service's words.

    ``url`` and ``token`` default to ``NSTAR_URL`` (or port 8000 here) and ``NSTAR_TOKEN``.
    ``on_sending`` is given a sentence before each data file that has to be sent.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        timeout: float = 120,
        on_sending: Callable[[str], None] | None = None,
    ) -> None:
        self._settings, self._timeout, self._on_sending = load_settings(), timeout, on_sending
        url = url or self._settings.url or DEFAULT_URL
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        if token is None and self._settings.token is not None:
            token = self._settings.token.get_secret_value()
        try:
            local = httpx.URL(self.url).host in ("localhost", "127.0.0.1", "::1")
        except httpx.InvalidURL as error:
            raise InputError(f"{url!r} is not the address of a service: {error}") from None
        self._http = httpx.Client(
            base_url=self.url,
            headers={b"Authorization": f"Bearer {token.strip()}".encode()} if token else {},
            timeout=timeout,
            trust_env=not local,  # a proxy cannot reach this machine's loopback
        )

    def submit(self, spec: SpecLike, *, idempotency_key: str | None = None) -> Status:
        """Queue a sweep, with those of the data files that it names which this machine has.

        A lost reply is asked for again, and never makes a second sweep.
        """
        key = quote(idempotency_key or secrets.token_hex(16), safe=" !\"#$&'()*+,/:;<=>?@[]{|}")
        request = self._with_files(spec) | {"headers": {"Idempotency-Key": key}}
        try:
            reply = self._call("POST", "/v1/sweeps", **request)
        except UnavailableError as error:
            if not isinstance(error.__cause__, httpx.ReadError | httpx.RemoteProtocolError):
                raise
            reply = self._call("POST", "/v1/sweeps", **request)
        return Status.model_validate_json(reply.content)

    def plan(self, spec: SpecLike) -> Plan:
        """The trials, time and memory that the sweep would take."""
        reply = self._call("POST", "/v1/plans", **self._with_files(spec))
        return Plan.model_validate_json(reply.content)

    def sweeps(
        self,
        *,
        limit: int = 100,
        offset: int = 0,
        state: SweepState | None = None,
        owner: str | None = None,
    ) -> SweepPage:
        query = {"limit": limit, "offset": offset} | ({"state": state} if state else {})
        whose = {} if owner is None else {"owner": owner}
        reply = self._call("GET", "/v1/sweeps", params={**query, **whose})
        return SweepPage.model_validate_json(reply.content)

    def status(self, sweep_id: str) -> Status:
        return Status.model_validate_json(self._sweep("GET", sweep_id).content)

    def watch(self, sweep_id: str, *, patience: float = 60) -> Iterator[Status]:
        """The status, at least once a second, until the sweep ends.

        It rides out an outage of up to ``patience`` seconds, such as a restart of the service.
        """
        started = answered = time.monotonic()
        status = self.status(sweep_id)
        yield status
        while not status.ended:
            # Often enough to add little to a short sweep, and no more: it may share the cores.
            time.sleep(min(0.5, 0.05 + (time.monotonic() - started) / 40))
            try:
                status, answered = self.status(sweep_id), time.monotonic()
            except UnavailableError:
                if time.monotonic() - answered > patience:
                    raise
            yield status

    def wait(self, sweep_id: str, *, timeout: float | None = None) -> Status:
        """The status at the sweep's end. Raises ``TimeoutError`` if that takes too long."""
        started = time.monotonic()
        for status in self.watch(sweep_id):
            if not status.ended and timeout is not None and time.monotonic() - started > timeout:
                raise TimeoutError(f"Sweep {sweep_id} is still {status.state} after {timeout:g} s.")
        return status

    def results(self, sweep_id: str) -> Results:
        """Partial while the sweep runs. See its ``exponents_frame`` and ``plot``."""
        return Results.model_validate_json(self._sweep("GET", sweep_id, "/results").content)

    def trials(self, sweep_id: str) -> "pd.DataFrame":
        """Every trial, a row each. :func:`nstar.fit` takes it as it is."""
        from nstar.tables.records import from_records

        rows: list[dict[str, Any]] = []
        while True:
            query = {"limit": 10_000, "offset": len(rows)}
            page = self._sweep("GET", sweep_id, "/trials", params=query).json()
            rows += page["items"]
            if not page["items"] or len(rows) >= page["total"]:
                return from_records(rows)

    def report(self, sweep_id: str) -> str:
        """The report, as one self-contained HTML page."""
        return self._sweep("GET", sweep_id, "/report").text

    def files(self, sweep_id: str) -> dict[str, bytes]:
        """The report, figures, results, trials and spec, by their relative paths."""
        with zipfile.ZipFile(
            io.BytesIO(self._sweep("GET", sweep_id, "/files.zip").content)
        ) as zip_:
            paths = map(PurePosixPath, zip_.namelist())
            inside = [str(p) for p in paths if not p.is_absolute() and ".." not in p.parts]
            return {name: zip_.read(name) for name in inside}

    def history(self, sweep_id: str) -> list[Event]:
        return list(map(Event.model_validate, self._sweep("GET", sweep_id, "/history").json()))

    def logs(self, sweep_id: str, *, after: int = 0) -> Logs:
        """What its workers and plug-ins printed, from the ``next`` of an earlier reply on."""
        reply = self._sweep("GET", sweep_id, "/logs", params={"after": after})
        return Logs.model_validate_json(reply.content)

    def follow_logs(self, sweep_id: str, *, patience: float = 60) -> Iterator[LogEntry]:
        """Each entry of the logs as it comes, until the sweep ends. ``patience`` is `watch`'s."""
        return follow(self, sweep_id, patience=patience)

    def cancel(self, sweep_id: str) -> Status:
        """Stop for good. Finished trials are kept."""
        return Status.model_validate_json(self._sweep("POST", sweep_id, "/cancel").content)

    def pause(self, sweep_id: str) -> Status:
        return Status.model_validate_json(self._sweep("POST", sweep_id, "/pause").content)

    def resume(self, sweep_id: str) -> Status:
        return Status.model_validate_json(self._sweep("POST", sweep_id, "/resume").content)

    def retry(self, sweep_id: str) -> Status:
        """Run the trials that failed, or that a cancelled sweep never reached."""
        return Status.model_validate_json(self._sweep("POST", sweep_id, "/retry").content)

    def set_priority(self, sweep_id: str, priority: int) -> Status:
        """Change the priority of a sweep that has not ended."""
        reply = self._sweep("POST", sweep_id, "/priority", json={"priority": priority})
        return Status.model_validate_json(reply.content)

    def delete(self, sweep_id: str) -> None:
        """Forget a sweep that has ended. Its trials stay cached."""
        self._sweep("DELETE", sweep_id)

    def upload(self, path: os.PathLike[str] | str, name: str | None = None) -> StoredFile:
        """Keep a file or folder on the service, under a name that your specs can use."""
        route = _file_route(name or Path(path).absolute().name)
        found = Places(Path.cwd(), anywhere=True).look(os.fspath(path), allow_folder=True)
        if found is None:
            raise InputError(f"There is no file {os.fspath(path)!r}.")
        reply = self._call("PUT", route, params={"sha256": self._send(os.fspath(path), found)})
        return StoredFile.model_validate_json(reply.content)

    def uploads(self, *, limit: int = 100, offset: int = 0, owner: str | None = None) -> FilePage:
        """Your named files. The operator may ask for those of any ``owner``."""
        query = {"limit": limit, "offset": offset} | ({"owner": owner} if owner else {})
        return FilePage.model_validate_json(self._call("GET", "/v1/files", params=query).content)

    def delete_upload(self, name: str, *, owner: str | None = None) -> None:
        """Forget a named file. Sweeps that use it keep their copy."""
        self._call("DELETE", _file_route(name), params={"owner": owner} if owner else None)

    def catalog(self) -> dict[str, Any]:
        """The tasks and models on offer, with their JSON schemas."""
        return self._call("GET", "/v1/catalog").json()

    def add_token(self, name: str) -> NewToken:
        """For the operator: make a person's token, which cannot be had again."""
        reply = self._call("POST", "/v1/tokens", json={"name": name})
        return NewToken.model_validate_json(reply.content)

    def tokens(self) -> list[Person]:
        return list(map(Person.model_validate, self._call("GET", "/v1/tokens").json()))

    def revoke_token(self, name: str) -> Person:
        reply = self._call("DELETE", f"/v1/tokens/{person_name(name)}")
        return Person.model_validate_json(reply.content)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    def _sweep(self, method: str, sweep_id: str, tail: str = "", **request: Any) -> httpx.Response:
        if not (sweep_id.isascii() and sweep_id.isalnum()):
            raise NotFoundError(f"There is no sweep {sweep_id[:64]!r}.")
        return self._call(method, f"/v1/sweeps/{sweep_id}{tail}", **request)

    def _with_files(self, spec: SpecLike) -> dict[str, Any]:
        """The request for a spec whose files are sent. They take no name that others could see."""
        found = local_files(spec, content := self._content(spec), self._settings)
        sent = [f"{self._send(name, path)}:{name}" for name, path in found.items()]
        patience = self._patience(sum(map(files.size, found.values())))
        return {"content": content, "params": {"file": sent}, "timeout": patience}

    def _send(self, name: str, path: Path) -> str:
        """The digest of a file or folder, which the service then has."""
        files.check_size(name, size := files.size(path), self.uploads(limit=1).max_file_bytes)
        if not size:
            raise InputError(f"{name!r} is empty")
        route = f"/v1/contents/{(sha256 := files.digest(path))}"
        try:
            self._call("GET", route)
        except NotFoundError:
            if self._on_sending:
                self._on_sending(f"Sending {name!r} ({size / 2**20:,.1f} MiB).")
            request = {"content": files.pieces(path), "timeout": self._patience(size)}
            self._call("PUT", route, params={"folder": path.is_dir()}, **request)
        return sha256

    def _patience(self, size: int) -> float | None:
        """The service stores or reads a file before it answers."""
        return self._timeout and self._timeout + size / 2**20

    def _content(self, spec: SpecLike) -> bytes:
        """It says which kinds are this program's, if a service could take any for a built-in."""
        content = spec_bytes(spec, self._settings)
        if any(own.kind in built_in(own.role) for own in REGISTERED):
            with suppress(InputError):  # it is for the service to judge, which may have more kinds
                read = SweepSpec.parse(content, settings=self._settings, plugins=manifest_here(""))
                return spec_bytes(read, self._settings)
        return content

    def _call(self, method: str, route: str, **request: Any) -> httpx.Response:
        try:
            reply = self._http.request(method, route, **request)
        except httpx.TransportError as error:
            raise UnavailableError(
                f"No service answers at {self.url} ({error or type(error).__name__}). "
                "Start one with `nstar serve`, or set NSTAR_URL."
            ) from error
        if not reply.is_success:
            raise _error(reply, self.url)
        return reply


def _file_route(name: str) -> str:
    return f"/v1/files/{quote(upload_name(name))}"


def _error(reply: httpx.Response, url: str) -> NstarError:
    try:
        body = reply.json()
        detail, problems = body["detail"], [Problem(**problem) for problem in body["problems"]]
    except (ValueError, KeyError, TypeError):
        return UnavailableError(f"{url} answered {reply.status_code} {reply.reason_phrase}.")
    if problems:
        return SpecError(problems)
    return BY_HTTP_STATUS.get(reply.status_code, UnavailableError)(detail)
