"""Who may come in: the Host and Origin checks, and the token."""

import base64
import hashlib
import hmac
import ipaddress
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from nstar.errors import ForbiddenError, InputError, UnauthorizedError
from nstar.settings import Settings
from nstar_api.errors import error_reply


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    address = _address(host)
    return host == "localhost" if address is None else address.is_loopback


def _token(settings: Settings) -> str:
    return settings.token.get_secret_value().strip() if settings.token else ""


def require_token(settings: Settings, host: str) -> None:
    if not is_loopback(host) and not _token(settings):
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

    def __init__(self, app: ASGIApp, *, settings: Settings, host: str) -> None:
        self._app = app
        self._wide = not is_loopback(host)
        public = urlsplit(settings.public_url or "")
        self._public_origin = (
            f"{public.scheme}://{public.netloc}".lower() if public.netloc else None
        )
        names = [host, public.netloc, *settings.allowed_hosts.split(",")]
        names += [socket.gethostname()] if self._wide else []
        self._names = {_host_name(name.strip()) for name in names} - {""}
        token = _token(settings)
        self._digest = hashlib.sha256(token.encode()).digest() if token else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refused = self._rejection(Headers(scope=scope), scope) if scope["type"] == "http" else None
        await (refused or self._app)(scope, receive, send)

    def _rejection(self, headers: Headers, scope: Scope) -> Response | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        name = _host_name(host)
        # An address cannot be rebound, so a service on all interfaces answers to any of them.
        if not (is_loopback(name) or name in self._names or (self._wide and _address(name))):
            unknown = "This Host is not the service's. Add it to NSTAR_ALLOWED_HOSTS."
            return error_reply(ForbiddenError(unknown))
        own = (f"http://{host}", f"https://{host}", self._public_origin)
        if origin is not None and origin.lower() not in own:
            return error_reply(ForbiddenError("Requests from another Origin are refused."))
        if scope["path"] == "/healthz" or self._has_token(headers.get("authorization", "")):
            return None
        wrong = "The token is missing or wrong. Set NSTAR_TOKEN to the service's."
        reply = error_reply(UnauthorizedError(wrong))
        browser = "text/html" in headers.get("accept", "") or "sec-fetch-mode" in headers
        reply.headers["WWW-Authenticate"] = (
            'Basic realm="nstar: the token is the password", charset="UTF-8"'
            if browser
            else "Bearer"
        )
        return reply

    def _has_token(self, authorization: str) -> bool:
        if self._digest is None:
            return True
        scheme, _, value = authorization.partition(" ")
        given = value.strip().encode("latin-1")
        if scheme.lower() == "basic":
            try:
                given = base64.b64decode(given).partition(b":")[2]
            except ValueError:
                return False
        elif scheme.lower() != "bearer":
            return False
        # Digests have one length, so the comparison does not give away the token's.
        return hmac.compare_digest(hashlib.sha256(given).digest(), self._digest)
