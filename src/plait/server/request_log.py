"""One log line for each POST request: its id and figures, never its text."""

import contextlib
import logging
import os
import queue
import threading
import time
import uuid
from dataclasses import dataclass, field

from prometheus_client import Counter
from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger("plait.requests")

CLIENT_LEFT = 499
_MAX_UNWRITTEN_LINES = 10_000


@dataclass
class Record:
    """A request's line in the making, at `scope["record"]`."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    arrived: float = field(default_factory=time.monotonic)
    status: int | None = None
    """What became of it. A stream can fail after its status has been sent."""
    figures: dict[str, object] = field(default_factory=dict)


class RequestLog:
    def __init__(self, app: ASGIApp, requests: Counter) -> None:
        self._app, self._requests = app, requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            await self._app(scope, receive, send)
            return
        record = scope["record"] = Record()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", record.id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            # The path itself is the client's text.
            route, status = getattr(scope.get("route"), "path", "other"), record.status or 500
            self._requests.labels(route, status).inc()
            total_ms = round((time.monotonic() - record.arrived) * 1e3)
            line = {"id": record.id, "route": route, "status": status, **record.figures}
            logger.info("%s total_ms=%d", " ".join(f"{k}={v}" for k, v in line.items()), total_ms)


class UnblockedStderr(logging.Handler):
    """Drops lines rather than stall the server when nobody reads its standard error."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[bytes] = queue.Queue(_MAX_UNWRITTEN_LINES)
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(f"{self.format(record)}\n".encode())

    def close(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(b"")
        self._writer.join(1)
        super().close()

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while line := self._lines.get():
                os.write(2, line)
