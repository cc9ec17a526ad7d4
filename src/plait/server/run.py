"""Starts the engine and the HTTP server, and stops both."""

import asyncio
import gc
import ipaddress
import logging
import signal
import socket
from types import FrameType

import msgspec
import uvicorn

from plait.config.options import Options
from plait.errors import ConfigError
from plait.frontend.async_llm import AsyncLLM
from plait.server.app import make_app
from plait.server.request_log import UnblockedStderr

logger = logging.getLogger("plait")

# Someone at a terminal is waiting.
_INTERRUPT_DRAIN_SECONDS = 2
# Longer than clients keep an idle connection, so that none is closed as a request is sent on it.
_KEEP_ALIVE_SECONDS = 75


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, llm: AsyncLLM) -> None:
        super().__init__(config)
        self._llm, self._drain_seconds = llm, llm.options.drain_seconds

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT:
            self._drain_seconds = min(self._drain_seconds, _INTERRUPT_DRAIN_SECONDS)
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Stopping the engine ends the remaining requests with a proper error.
        deadline = asyncio.get_running_loop().call_later(self._drain_seconds, self._llm.stop)
        self.config.timeout_graceful_shutdown = int(self._drain_seconds) + 3
        await super().shutdown(sockets)
        deadline.cancel()


def _bind(host: str, port: int) -> socket.socket:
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


def serve(model: str, options: Options) -> None:
    # Bound first, so that a port in use is reported before minutes of loading.
    with (
        _bind(options.host, options.port) as listener,
        AsyncLLM(model, **msgspec.structs.asdict(options)) as llm,
    ):
        for line in llm.maker.info.summary:
            logger.info(line)
        address, port = listener.getsockname()[:2]
        if not options.api_key and not ipaddress.ip_address(address).is_loopback:
            logger.warning("Anyone who can reach %s can use this server: set --api-key.", address)
        name = options.served_model_name or model
        config = uvicorn.Config(
            make_app(llm, name),
            log_level="warning",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            ws="none",
        )
        requests = logging.getLogger("plait.requests")
        requests.addHandler(UnblockedStderr())
        requests.propagate = False
        gc.freeze()
        host = f"[{address}]" if ":" in address else address
        logger.info("Serving %s at http://%s:%d", name, host, port)
        _Server(config, llm).run([listener])
