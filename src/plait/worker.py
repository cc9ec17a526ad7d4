"""The engine's process: `python -m plait.worker SOCKET_DESCRIPTOR`."""

import contextlib
import gc
import math
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import cache

from llguidance import LLTokenizer

from plait.config.checkpoint import Checkpoint
from plait.engine import messages
from plait.engine.client import error_from
from plait.engine.engine import Engine
from plait.engine.messages import Channel, Failure, SupplyTokenizer, ToEngine, failure_of
from plait.engine.replicas import Replicas
from plait.errors import ConfigError, EngineDeadError, PlaitError, RequestError

Inbox = queue.SimpleQueue[ToEngine | Failure | Callable[[], None]]


class _ToFront(Channel):
    def send_encoded(self, message: bytes) -> None:
        try:
            super().send_encoded(message)
        except ConnectionError:
            # The front is gone, and `_read` has not yet had its turn to see that.
            os._exit(1)


def _read(channel: Channel, inbox: Inbox, tokenizer: Future[SupplyTokenizer]) -> None:
    try:
        while message := channel.receive():
            if isinstance(message, SupplyTokenizer):
                tokenizer.set_result(message)
            else:
                inbox.put(message)
    except Exception:
        traceback.print_exc()
    # The front is gone. Leave at once, even in the middle of loading or of a step.
    os._exit(1)


def _handle(engine: Engine | Replicas, channel: Channel, message: ToEngine) -> None:
    if isinstance(message, messages.Add):
        for request in message.requests:
            try:
                engine.add(request)
            except RequestError as error:
                channel.send(messages.Refused(request.id, failure_of(error)))
    elif isinstance(message, messages.SupplyImage):
        engine.supply_image(message.request_id, message.index, message.patches)
    elif isinstance(message, messages.Abort):
        for request_id in message.request_ids:
            engine.abort(request_id)
    elif isinstance(message, messages.CutShort):
        engine.cut_short(message.request_id, message.length)
    elif isinstance(message, messages.Call):
        try:
            value = getattr(engine, message.method)(*message.arguments)
            channel.send(messages.Returned(message.call_id, value))
        except ConfigError as error:
            channel.send(messages.Returned(message.call_id, None, failure_of(error)))


def _serve(channel: Channel, inbox: Inbox, tokenizer: Future[SupplyTokenizer]) -> None:
    # Collecting while everything is imported finds nothing, and takes half a second.
    gc.disable()
    # Imported only now, so that the reader is already watching the front during this slow import.
    from plait.build import start_engine, take_orders
    from plait.text.vocabulary import load_vocabulary

    gc.freeze()
    gc.enable()
    start = inbox.get()
    assert isinstance(start, messages.Start)

    @cache
    def vocabulary(size: int) -> LLTokenizer:
        supplied = tokenizer.result()
        return load_vocabulary(supplied.serialized, supplied.end_ids, size)

    checkpoint = Checkpoint.open(start.model, start.options)
    started = start_engine(checkpoint, start.options, inbox.put, vocabulary=vocabulary)
    engine, info = started.engine, started.info
    if start.options.role == "prefill":
        info = replace(info, card=take_orders(started, start.options, inbox.put))
    # Loading holds the GIL for about a second, so it must not wait for the first grammar.
    with contextlib.suppress(RequestError):
        _ = engine.token_masks.vocabulary
    # A full collection over everything imported would stall a step for a tenth of a second.
    gc.freeze()
    # A service manager signals every process, and requests should drain all the same.
    signal.signal(signal.SIGTERM, lambda *_: inbox.put(messages.Stop(start.options.drain_seconds)))
    channel.send(messages.Ready(info))
    _step_until_stopped(engine, channel, inbox)
    # Ends the open requests now: writing out the disk tier may take a while.
    channel.send(failure_of(EngineDeadError("The engine was stopped.")))
    engine.close()


def _step_until_stopped(engine: Engine | Replicas, channel: Channel, inbox: Inbox) -> None:
    deadline = math.inf
    while deadline == math.inf or (engine.busy and time.monotonic() < deadline):
        if not (inbox.empty() and engine.busy):
            message = inbox.get()
            if isinstance(message, Failure):
                raise error_from(message)
            if isinstance(message, messages.Stop):
                deadline = min(deadline, time.monotonic() + message.drain_seconds)
            if callable(message):
                message()
            else:
                _handle(engine, channel, message)
        elif (progress := engine.step()) and (
            len(progress.request_ids)
            or progress.scores
            or progress.errors
            or progress.wanted_images
        ):
            channel.send(messages.Stepped(progress))


def main() -> None:
    channel = _ToFront(int(sys.argv[1]), ToEngine)
    inbox: Inbox = queue.SimpleQueue()
    tokenizer: Future[SupplyTokenizer] = Future()
    threading.Thread(target=_read, args=(channel, inbox, tokenizer), daemon=True).start()
    status = 1
    try:
        _serve(channel, inbox, tokenizer)
        status = 0
    except Exception as error:
        if not isinstance(error, PlaitError):
            traceback.print_exc()
        channel.send(failure_of(error))
    finally:
        # The interpreter's own exit takes seconds with torch, and can hang on a faulted GPU.
        os._exit(status)


if __name__ == "__main__":
    main()
