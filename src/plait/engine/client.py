"""Starts an engine in a process of its own, and carries messages to and from it."""

import contextlib
import os
import queue
import socket
import subprocess
import sys
import threading
from collections.abc import Callable

import psutil

from plait import errors
from plait.config.options import Options
from plait.engine.messages import (
    Channel,
    EngineInfo,
    Failure,
    FromEngine,
    Ready,
    Start,
    Stop,
    SupplyTokenizer,
    ToEngine,
)

_STOP_SECONDS = 10
_FLUSH_SECONDS = 600


def error_from(failure: Failure) -> errors.PlaitError:
    if failure.kind == errors.RequestError.__name__:
        return errors.RequestError(failure.message, failure.param)
    return getattr(errors, failure.kind, errors.EngineDeadError)(failure.message)


def start_python(module: str, sockets: list[socket.socket]) -> "subprocess.Popen[bytes]":
    """Hands `sockets` over, with their descriptors as its arguments."""
    descriptors = [one.fileno() for one in sockets]
    try:
        return subprocess.Popen(
            # -P: a file in the working folder must not shadow a module.
            [sys.executable, "-P", "-m", module, *map(str, descriptors)],
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            stdout=2,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            # Ctrl-C goes to the front alone, which decides when the engine stops.
            start_new_session=True,
        )
    finally:
        for one in sockets:
            one.close()


class EngineProcess:
    """The engine exits when its connection closes, so it cannot outlive this process."""

    def __init__(self, model: str, options: Options) -> None:
        ours, theirs = socket.socketpair()
        self._process = start_python("plait.worker", [theirs])
        self._channel = Channel(ours.detach(), FromEngine)
        self._channel.send(Start(model, options))
        self._outbox: queue.SimpleQueue[ToEngine] = queue.SimpleQueue()
        self._stop_seconds = _FLUSH_SECONDS if options.disk_cache else _STOP_SECONDS
        self._threads: list[threading.Thread] = []

    def supply_tokenizer(self, serialized: str, end_ids: list[int]) -> None:
        # If the engine has already failed, `wait_until_ready` says why.
        with contextlib.suppress(ConnectionError):
            self._channel.send(SupplyTokenizer(serialized, end_ids))

    def wait_until_ready(self) -> EngineInfo:
        message = self._channel.receive()
        if isinstance(message, Ready):
            return message.info
        raise error_from(message or self._exit_failure())

    def listen(self, handle: Callable[[FromEngine], None]) -> None:
        """Call `handle` from a thread with each message. The last one is always a `Failure`."""

        def read() -> None:
            while (message := self._channel.receive()) and not isinstance(message, Failure):
                handle(message)
            handle(message or self._exit_failure())

        def write() -> None:
            try:
                while True:
                    self._channel.send(message := self._outbox.get())
                    if isinstance(message, Stop):
                        return
            except OSError:
                pass  # The reader reports a broken connection.
            except Exception:
                # Nothing more could reach the engine, and a dead one at least fails /health.
                self._process.kill()
                raise

        self._threads = [threading.Thread(target=work, daemon=True) for work in (read, write)]
        for thread in self._threads:
            thread.start()

    def send(self, message: ToEngine) -> None:
        """Never blocks."""
        self._outbox.put(message)

    @property
    def pid(self) -> int:
        return self._process.pid

    def kill(self) -> None:
        """With its ranks, which would not notice if they are frozen."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for rank in psutil.Process(self.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    rank.kill()
        self._process.kill()

    def close(self) -> None:
        """An interrupt while it waits kills the engine."""
        self.send(Stop())
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(self._stop_seconds if self._threads else 0)
        finally:
            self._process.kill()
            self._process.wait()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()
        self._channel.close()

    def _exit_failure(self) -> Failure:
        code = self._process.wait()
        how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return Failure(errors.EngineDeadError.__name__, f"The engine process {how}.")
