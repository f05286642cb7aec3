"""What every request passes first: who may ask, and how much they may send."""

import asyncio
import base64
import html
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from upsnet.console import printable
from upsnet.serving import TOKEN

PUBLIC = ("/health", "/", "/page.js", "/page.css")  # these need no token, as they tell nothing of the model
STALLED_SECONDS = 30.0  # an upload that is silent for longer loses its place in the queue
LINGER_SECONDS = 5.0
LABEL_STUDIO = "/label-studio"  # where the ML backend's routes begin
REASON = "upsnet-reason"  # a header, which the server also makes the phrase of the status line
_LONGEST_REASON = 600  # characters


@dataclass(frozen=True)
class Access:
    token: str = field(repr=False)  # empty if none is needed
    loopback_name: str | None  # what the user called the address, if it is a loopback one

    def check(self, headers: Headers, path: str) -> None:
        """Refuse a request that another site made a browser send, or that lacks the token."""
        host = headers.get("host", "").lower()
        # A site can point its own name at loopback, and the browser then takes this server for that site.
        if self.loopback_name is not None and not self._is_local(host):
            raise HTTPException(
                403, f"The `Host` must be localhost or a loopback address. To be reached by other names, the server "
                f"needs `--host` and {TOKEN}."
            )  # fmt: skip
        if any(origin.lower() not in (f"http://{host}", f"https://{host}") for origin in headers.getlist("origin")):
            raise HTTPException(403, "Pages of another `Origin` may not use this server.")
        given = _token(headers.get("authorization", ""))
        if self.token and path not in PUBLIC and not secrets.compare_digest(given, os.fsencode(self.token)):
            advice = f"Send the server's {TOKEN} as `Authorization: Bearer TOKEN`, or as the password of basic auth."
            raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})

    def _is_local(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in ("localhost", str(self.loopback_name).lower()) or ip_address(name).is_loopback
        except ValueError:
            return False


def _token(authorization: str) -> bytes:
    """Return a header's bearer token, or its password, which is all that Label Studio can send."""
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return credentials.strip().encode("latin-1") if scheme.lower() == "bearer" else b""


def refusal(path: str, status: int, detail: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    """Return the answer that refuses a request. Label Studio ignores its body, and shows its status line as HTML."""
    detail, headers = detail.encode(errors="backslashreplace").decode(), dict(headers or {})
    if path.startswith(LABEL_STUDIO):
        line = html.escape(printable(" ".join(detail.split()))[:_LONGEST_REASON].strip(), quote=False)
        headers[REASON] = line.encode("ascii", "xmlcharrefreplace").decode()
    return JSONResponse({"detail": detail}, status, headers)


class Guard:
    """The middleware that applies an `Access`, and limits the size of a body and the pauses in it."""

    def __init__(self, app: ASGIApp, access: Access, max_bytes: int) -> None:
        self._app, self._access, self._max_bytes = app, access, max_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        app, headers, exchange = self._app, Headers(scope=scope), _Exchange(receive, send, self._max_bytes)
        try:
            self._access.check(headers, scope["path"])
            exchange.check_size(int(headers.get("content-length", 0)))
        except HTTPException as error:
            app = refusal(scope["path"], error.status_code, error.detail, error.headers)
        await app(scope, exchange.receive, exchange.send)


class _Exchange:
    """The messages of one request and its answer."""

    def __init__(self, receive: Receive, send: Send, max_bytes: int) -> None:
        self._receive, self._send, self._max_bytes = receive, send, max_bytes
        self._size, self._has_more = 0, True

    def check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise HTTPException(413, f"A body may have {self._max_bytes:,} bytes (`--max-megabytes`). Send less.")

    async def receive(self) -> Message:
        try:
            async with asyncio.timeout(STALLED_SECONDS if self._has_more else None):
                message = await self._next()
        except TimeoutError:
            self._has_more = False
            reason = f"No more of the body came for {STALLED_SECONDS:g} seconds. Send it again."
            raise HTTPException(408, reason, {"Connection": "close"}) from None
        self._size += len(message.get("body", b""))
        self.check_size(self._size)
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.body" and not message.get("more_body") and self._has_more:
            # Many clients read the answer only once they have sent all. Closing now would give them a reset instead.
            await self._send({**message, "more_body": True})
            with suppress(TimeoutError):
                async with asyncio.timeout(LINGER_SECONDS):
                    while self._has_more:
                        await self._next()
            message = {"type": "http.response.body"}
        await self._send(message)

    async def _next(self) -> Message:
        message = await self._receive()
        self._has_more = message.get("more_body", False)
        return message
