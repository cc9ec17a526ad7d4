"""Runs cache operations: those within the device at once, transfers on a thread for each tier."""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Protocol

import psutil
import torch
from torch import Tensor

from plait.cache.ops import Copy, Discard, Partition, Resize, Transfer, Transferred
from plait.cache.spec import Kind
from plait.disk.store import DiskStore
from plait.errors import EngineDeadError
from plait.runtime.arena import Arena
from plait.runtime.stores.host import HostStore, Slab

# Slots cannot move while a batch of them is copied, so this bounds how long a step can wait.
_BATCH_BYTES = 256 << 20


Wait = Callable[[], object]
"""Returns once a transfer may touch its slots."""


def bind_thread(device: torch.device) -> None:
    """A new thread is on GPU 0, where its first CUDA call would take memory for a context."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


class Peers(Protocol):
    def start(self, transfer: Transfer, wait: Wait) -> None:
        """Never blocks. It calls `TransferRunner.report` at the end."""

    def withdraw(self, ticket: int) -> None: ...

    def close(self) -> None:
        """No slot is touched after this."""


class _TransferThread:
    """A thread that does its work in order, with a CUDA stream of its own."""

    def __init__(
        self, device: torch.device, failures: "queue.SimpleQueue[Transferred | Exception]"
    ) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._work: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._device, self._failures = device, failures
        # Not an executor from concurrent.futures: those refuse the flush at interpreter exit.
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def put(self, work: Callable[[], object]) -> None:
        self._work.put(work)

    def marker(self) -> threading.Event:
        """Set once everything put so far is done."""
        reached = threading.Event()
        self.put(reached.set)
        return reached

    def close(self) -> None:
        self._work.put(None)
        self._thread.join()

    def _run(self) -> None:
        bind_thread(self._device)
        with torch.cuda.stream(self.stream) if self.stream else contextlib.nullcontext():
            while work := self._work.get():
                try:
                    work()
                except Exception as error:
                    self._failures.put(error)


class TransferRunner:
    def __init__(self, arena: Arena, device: torch.device) -> None:
        self.arena, self._device = arena, device
        self.host = HostStore(arena.spec, pinned=device.type == "cuda")
        self.disk: DiskStore | None = None
        self.disk_timeout_seconds = math.inf
        self._disk_busy_since = math.inf
        self.peers: Peers | None = None
        self._reports: queue.SimpleQueue[Transferred | Exception] = queue.SimpleQueue()
        self._threads: dict[str, _TransferThread] = {}
        self._staging: Slab | None = None
        self._open: dict[int, Transfer] = {}
        """Transfers that touch the device. Their slots are kept up to date."""
        self.unreported = 0
        self._slots_lock = threading.Lock()
        self._fence: torch.cuda.Event | None = None
        """Completes once the device has finished the latest move of slots."""

    def apply(self, op: Copy | Partition | Transfer | Discard | Resize) -> None:
        if isinstance(op, Copy | Partition):
            self._rearrange(op)
        elif isinstance(op, Discard) and op.tier == "peer":
            assert self.peers
            for ticket in op.keys:
                self.peers.withdraw(ticket)
        elif isinstance(op, Resize | Discard):
            store = self.disk if self.disk and op.tier == "disk" else self.host
            if isinstance(op, Resize):
                self._thread_for(op.tier).put(partial(store.resize, op.budget_bytes))
            else:
                self._thread_for(op.tier).put(partial(store.discard, op.keys))
        else:
            op = replace(op, pages=op.pages.copy(), states=op.states.copy())
            self.unreported += 1
            wait: Wait
            if "device" in (op.source, op.target):
                self._open[op.id] = op
                # Earlier steps may still be writing these slots, or reading their last contents.
                fence = self._new_fence()
                wait = fence.synchronize if fence else lambda: None
            else:
                wait = self._thread_for("host").marker().wait
            if "peer" in (op.source, op.target):
                assert self.peers
                self.peers.start(op, wait)
                return
            thread = self._thread_for("disk" if "disk" in (op.source, op.target) else "host")
            thread.put(partial(self._transfer, op, thread, wait))

    def poll(self, wait_seconds: float) -> list[Transferred]:
        if self._is_disk_stuck():
            # No thread can be taken out of a system call, and its transfers hold their memory.
            raise EngineDeadError(
                f"The disk cache has not answered for {self.disk_timeout_seconds:g} s."
            )
        reports: list[Transferred] = []
        with contextlib.suppress(queue.Empty):
            while True:
                report = self._reports.get(timeout=0 if reports else wait_seconds)
                if isinstance(report, Exception):
                    raise report
                self._open.pop(report.id, None)
                self.unreported -= 1
                reports.append(report)
        return reports

    def settle(self) -> None:
        """Call with no transfer between tiers open. Raises what a resize or discard has raised."""
        for thread in self._threads.values():
            thread.marker().wait()
        for report in self.poll(0):
            self.unreported += 1
            self.report(report)

    def report(self, report: Transferred | Exception) -> None:
        self._reports.put(report)

    def new_stream(self) -> "torch.cuda.Stream | None":
        """Bind the calling thread to the device, and make a stream for it."""
        bind_thread(self._device)
        return torch.cuda.Stream(self._device) if self._device.type == "cuda" else None

    def max_budget_bytes(self, tier: str, ranks: int) -> int:
        """This rank's share of `tier`, with `ranks` ranks on the machine."""
        if tier == "disk":
            return self.disk.room_bytes // ranks if self.disk else 2**63
        return self.host.num_bytes + int(psutil.virtual_memory().available * 0.9) // ranks

    def close(self) -> None:
        if self.peers:
            self.peers.close()
        if self._is_disk_stuck():
            del self._threads["disk"]
        while self._threads:
            self._threads.popitem()[1].close()
        self.host.close()
        if self._staging:
            self._staging.close()
        if self.disk:
            self.disk.folder.close()

    def _on_disk(self, work: Callable[..., bool], *arguments: object) -> bool:
        self._disk_busy_since = time.monotonic()
        try:
            return work(*arguments)
        finally:
            self._disk_busy_since = math.inf

    def _is_disk_stuck(self) -> bool:
        return time.monotonic() - self._disk_busy_since > self.disk_timeout_seconds

    def _thread_for(self, tier: str) -> _TransferThread:
        if tier not in self._threads:
            self._threads[tier] = _TransferThread(self._device, self._reports)
        return self._threads[tier]

    def _new_fence(self) -> torch.cuda.Event | None:
        if self._device.type != "cuda":
            return None
        fence = torch.cuda.Event(blocking=True)
        fence.record()
        return fence

    def _rearrange(self, op: Copy | Partition) -> None:
        if isinstance(op, Partition):
            # A new budget maps everything afresh, which no copy may be in the middle of.
            with self._slots_lock if self.arena.remaps(op) else contextlib.nullcontext():
                self.arena.apply(op)
            return
        if not (op.is_move and self._open):
            self.arena.apply(op)
            return
        with self._slots_lock:
            self.arena.apply(op)
            self._fence = self._new_fence()
            moved = dict(zip(op.sources.tolist(), op.targets.tolist(), strict=True))
            for transfer in self._open.values():
                slots = transfer.places(op.kind)[int(transfer.target == "device")]
                slots[:] = [moved.get(slot, slot) for slot in slots.tolist()]

    @contextlib.contextmanager
    def slots_held(self, stream: "torch.cuda.Stream | None") -> Iterator[None]:
        """Slots stay put until the copies that are queued on `stream` within this have ended."""
        # Mostly waits here, outside the lock, where it holds up no step.
        if fence := self._fence:
            fence.synchronize()
        with self._slots_lock, torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            if stream and self._fence:
                stream.wait_event(self._fence)
            yield
            if stream:
                stream.synchronize()

    def _transfer(self, op: Transfer, thread: _TransferThread, wait: Wait) -> None:
        wait()
        failed: frozenset[int] = frozenset()
        if op.target == "disk":
            failed = self._write_disk(op, thread)
        elif op.source == "disk":
            failed = self._read_disk(op, thread)
        else:
            self._copy_host(op, thread)
        self._reports.put(Transferred(op.id, failed))

    def _copy_host(self, op: Transfer, thread: _TransferThread) -> None:
        loading = op.target == "device"
        for kind, pool in self.arena.slots.items():
            keys, slots = op.places(kind)[:: 1 if loading else -1]
            if not loading:
                self.host.allocate(kind, keys)
            flat, step = pool.view(-1), max(1, _BATCH_BYTES // pool.shape[1])
            for first in range(0, len(keys), step):
                batch = slice(first, first + step)
                with self.slots_held(thread.stream):
                    for offset, own in self.host.runs(kind, keys[batch], slots[batch]):
                        there = flat[offset : offset + len(own)]
                        target, source = (there, own) if loading else (own, there)
                        target.copy_(source, non_blocking=True)

    def _write_disk(self, op: Transfer, thread: _TransferThread) -> frozenset[int]:
        """The snapshot's file comes last, so that it never names a page that is not there."""
        assert self.disk and op.record
        unwritten = [*op.pages[1].tolist(), op.record.key]
        for index, key in enumerate(unwritten):
            kind = Kind.STATE if key == op.record.key else Kind.PAGE
            buffer, places = self._buffer(kind), op.places(kind)[0]
            at = index if kind is Kind.PAGE else 0
            if len(buffer) and op.source == "host":
                self.host.read(kind, int(places[at]), buffer)
            elif len(buffer):
                with self.slots_held(thread.stream):
                    buffer.copy_(self.arena.slots[kind][int(places[at])], non_blocking=True)
            record = op.record if kind else None
            if not self._on_disk(self.disk.write, kind, key, buffer.numpy(), record):
                return frozenset(unwritten[index:])
        return frozenset()

    def _read_disk(self, op: Transfer, thread: _TransferThread) -> frozenset[int]:
        assert self.disk
        for kind, pool in self.arena.slots.items():
            buffer, (keys, slots) = self._buffer(kind), op.places(kind)
            for index, key in enumerate(keys.tolist()):
                if not self._on_disk(self.disk.read, kind, key, buffer.numpy()):
                    return frozenset([key])
                with self.slots_held(thread.stream):
                    pool[int(slots[index])].copy_(buffer, non_blocking=True)
        return frozenset()

    def _buffer(self, kind: Kind) -> Tensor:
        spec = self.arena.spec
        if self._staging is None:
            self._staging = Slab(max(1, *map(spec.slot_bytes, Kind)), self._device.type == "cuda")
        return self._staging.bytes[: spec.slot_bytes(kind)]
