"""Binds the port, runs an app on it, and drains it on a signal."""

import asyncio
import contextlib
import gc
import ipaddress
import logging
import signal
import socket
from collections.abc import Awaitable, Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from plait.errors import ConfigError
from plait.server.request_log import UnblockedStderr

logger = logging.getLogger("plait")

# Someone at a terminal is waiting.
_INTERRUPT_DRAIN_SECONDS = 2
# Longer than clients keep an idle connection, so that none is closed as a request is sent on it.
_KEEP_ALIVE_SECONDS = 75


def bind(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        # Only listening claims the port. Early clients wait in the queue until the model is ready.
        listener.listen()
    except OSError as error:
        raise ConfigError(f"Cannot listen on {host} port {port}: {error.strerror}.") from error
    return listener


class DrainingServer(uvicorn.Server):
    """After `drain_seconds`, `end_requests` must give each remaining request a proper error."""

    def __init__(
        self,
        app: ASGIApp,
        drain_seconds: float,
        end_requests: Callable[[], None],
        other_work: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """`other_work` waits for what did not come over HTTP, which gets the same time."""
        super().__init__(
            uvicorn.Config(
                app, log_level="warning", timeout_keep_alive=_KEEP_ALIVE_SECONDS, ws="none"
            )
        )
        self._drain_seconds, self._end_requests = drain_seconds, end_requests
        self._other_work = other_work

    def run_on(self, listener: socket.socket, name: str, *, has_key: bool) -> None:
        address, port = listener.getsockname()[:2]
        if not has_key and not ipaddress.ip_address(address).is_loopback:
            logger.warning("Anyone who can reach %s can use this server: set --api-key.", address)
        requests = logging.getLogger("plait.requests")
        requests.addHandler(UnblockedStderr())
        requests.propagate = False
        gc.freeze()
        host = f"[{address}]" if ":" in address else address
        logger.info("Serving %s at http://%s:%d", name, host, port)
        self.run([listener])

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT:
            self._drain_seconds = min(self._drain_seconds, _INTERRUPT_DRAIN_SECONDS)
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = asyncio.get_running_loop().call_later(self._drain_seconds, self._end_requests)
        self.config.timeout_graceful_shutdown = int(self._drain_seconds) + 3
        await super().shutdown(sockets)
        if self._other_work:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(deadline.when()):
                    await self._other_work()
        deadline.cancel()
