"""The listening socket, and uvicorn on it."""

import logging
import signal
import socket
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import h11
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from upsnet.errors import InputError
from upsnet.serving import TOKEN
from upsnet.serving.guard import REASON, Access

log = logging.getLogger(__name__)


def listen(host: str, port: int, token: str) -> tuple[socket.socket, Access]:
    """Open the port, and return who may use it. Call it before loading the model, so that mistakes show at once."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        is_loopback = ip_address(address[0]).is_loopback
        if not is_loopback and not token:
            raise InputError(
                f"Other machines can reach `--host {host}`, so it needs a token. Set {TOKEN} to a long random text, "
                "such as `python -c 'import secrets; print(secrets.token_hex())'` prints."
            )
        listener = socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot listen on `{host}`, port {port}: {error}. Change `--host` or `--port`.") from error
    # Connections inherit this. Asyncio sets it only on its own sockets, and without it an answer can wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener, Access(token, host if is_loopback else None)


class _Connection(h11.Connection):
    """Puts an answer's `REASON` header into its status line, which an ASGI application cannot set."""

    def send(self, event: Any) -> Any:
        if isinstance(event, h11.Response) and (reason := dict(event.headers).get(REASON.encode())):
            event = h11.Response(status_code=event.status_code, headers=event.headers, reason=reason)
        return super().send(event)


class _Protocol(H11Protocol):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.conn = _Connection(h11.SERVER)


def create_server(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(app, http=_Protocol, ws="none", log_config=None, access_log=False, proxy_headers=False)
    return uvicorn.Server(config)


def serve(app: ASGIApp, listener: socket.socket, weights: Path) -> None:
    """Answer requests until SIGTERM or Ctrl-C, and then finish those in flight."""
    server, (host, port) = create_server(app), listener.getsockname()[:2]
    # Uvicorn raises the signal again when it is done. The default handler would make a clean stop look like a kill.
    earlier = signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    try:
        log.info("Serving %s at http://%s:%d", weights, f"[{host}]" if ":" in host else host, port)
        server.run([listener])
    finally:
        signal.signal(signal.SIGTERM, earlier)
