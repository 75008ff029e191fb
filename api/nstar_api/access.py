"""Who may come in: the Host and Origin checks, and the token."""

import ipaddress
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from nstar.errors import ForbiddenError, InputError, NstarError, UnauthorizedError
from nstar.settings import Settings
from nstar_api.errors import error_reply
from nstar_api.identity import Doorkeeper


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    address = _address(host)
    return host == "localhost" if address is None else address.is_loopback


def require_token(settings: Settings, host: str) -> None:
    if not is_loopback(host) and not settings.bearer:
        raise InputError(
            f"Listening on {host or 'every address'} lets other machines in, so it needs a token. "
            "Set NSTAR_TOKEN, for instance to the output of `openssl rand -hex 32`."
        )


def _host_name(authority: str) -> str:
    try:
        return "" if "@" in authority else urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""


class AccessControl:
    """Middleware that refuses a request before its body is read.

    The Host check defeats DNS rebinding, and the Origin check a page that posts across sites.
    Browsers give the token as the password of HTTP Basic, which unlike a cookie is not shared with
    other ports of the same host.
    """

    def __init__(
        self, app: ASGIApp, *, settings: Settings, doorkeeper: Doorkeeper, host: str
    ) -> None:
        self._app, self._doorkeeper = app, doorkeeper
        self._wide = not is_loopback(host)
        public = urlsplit(settings.public_url or "")
        self._public_origin = (
            f"{public.scheme}://{public.netloc}".lower() if public.netloc else None
        )
        names = [host, public.netloc, *settings.allowed_hosts.split(",")]
        names += [socket.gethostname()] if self._wide else []
        self._names = {_host_name(name.strip()) for name in names} - {""}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] == "http":
            request = Request(scope)
            try:
                self._check_site(request.headers)
                if scope["path"] != "/healthz":
                    request.state.identity = await self._doorkeeper.admit(request.headers)
            except NstarError as error:
                answer = _refusal(error, request.headers)
        await answer(scope, receive, send)

    def _check_site(self, headers: Headers) -> None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        name = _host_name(host)
        # An address cannot be rebound, so a service on all interfaces answers to any of them.
        if not (is_loopback(name) or name in self._names or (self._wide and _address(name))):
            raise ForbiddenError("This Host is not the service's. Add it to NSTAR_ALLOWED_HOSTS.")
        own = (f"http://{host}", f"https://{host}", self._public_origin)
        if origin is not None and origin.lower() not in own:
            raise ForbiddenError("Requests from another Origin are refused.")


def _refusal(error: NstarError, headers: Headers) -> Response:
    reply = error_reply(error)
    if isinstance(error, UnauthorizedError):
        browser = "text/html" in headers.get("accept", "") or "sec-fetch-mode" in headers
        reply.headers["WWW-Authenticate"] = (
            'Basic realm="nstar: the token is the password", charset="UTF-8"'
            if browser
            else "Bearer"
        )
    return reply
