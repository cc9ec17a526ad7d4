"""A decode rank's client: orders a prompt, and pulls its parts from the ranks that have them."""

import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from plait.cache.ops import Transfer, Transferred
from plait.cache.spec import Kind
from plait.engine.peers import protocol
from plait.engine.peers.layouts import find_sources
from plait.engine.peers.protocol import Batch, PeerConnection, PeerError, PeerSettings, Piece
from plait.runtime.peers.packing import Packer
from plait.runtime.peers.transports import Tcp
from plait.runtime.stores.transfers import TransferRunner, Wait, bind_thread

logger = logging.getLogger("plait")


@dataclass
class _Job:
    transfer: Transfer
    deadline: float
    thread: threading.Thread | None = None
    connections: list[PeerConnection] = field(default_factory=list)
    failure: Exception | None = None
    """The first error. It aborts the job's other connections too."""

    def fail(self, error: Exception) -> None:
        self.failure = self.failure or error
        for peer in self.connections:
            peer.abort()


class _Cancelled(PeerError):
    pass


class Fetcher:
    def __init__(
        self, transfers: TransferRunner, settings: PeerSettings, transport: Tcp, ranks: int
    ) -> None:
        """`ranks` is the number of decode ranks that fetch each prompt."""
        self._transfers, self._settings = transfers, settings
        self._transport, self._ranks = transport, ranks
        self._jobs: dict[int, _Job] = {}

    def start(self, transfer: Transfer, wait: Wait) -> None:
        assert transfer.errand
        job = _Job(transfer, time.monotonic() + self._settings.timeout_seconds)
        job.thread = threading.Thread(target=self._run, args=(job, wait), daemon=True)
        self._jobs[transfer.errand.ticket] = job
        job.thread.start()

    def withdraw(self, ticket: int) -> None:
        if job := self._jobs.get(ticket):
            job.fail(_Cancelled())

    def close(self) -> None:
        for job in list(self._jobs.values()):
            job.fail(_Cancelled())
            assert job.thread
            job.thread.join()
        self._transport.close()

    def _run(self, job: _Job, wait: Wait) -> None:
        transfer, errand = job.transfer, job.transfer.errand
        assert errand and errand.peer
        report: Transferred | Exception = Transferred(transfer.id, frozenset([errand.ticket]))
        try:
            report = self._fetch(job, wait)
        except (PeerError, OSError) as error:
            if not isinstance(why := job.failure or error, _Cancelled):
                logger.warning("Computing a prompt here, not at %s: %s.", errand.peer.name, why)
        except Exception as error:
            report = error
        del self._jobs[errand.ticket]
        self._transfers.report(report)

    def _fetch(self, job: _Job, wait: Wait) -> Transferred:
        errand = job.transfer.errand
        assert errand and errand.peer
        tokens, addresses = errand.tokens.astype("<i4").tobytes(), errand.peer.ranks
        about = errand.salt, errand.hints, errand.conversation, errand.attachment
        with self._connect(job, errand.peer.scheduler) as scheduler:
            scheduler.send(
                protocol.Order(errand.ticket, self._ranks, tokens, *about, errand.boundaries)
            )
            layout = scheduler.expect(protocol.Accepted).layout
            sources = find_sources(layout, self._transfers.arena.spec.arrays)
            if not sources.keys() <= set(range(len(addresses))):
                raise PeerError("it named a rank that it does not have")
            bind_thread(self._transfers.arena.device)
            wait()
            with ThreadPoolExecutor(max(1, len(sources))) as threads:
                pulls = [
                    threads.submit(self._pull, job, addresses[at], *sources[at]) for at in sources
                ]
            results = [pull.result() for pull in pulls]
            scheduler.send(protocol.Received())
        reuse, num_bytes = max((one for one, _ in results), default=()), sum(n for _, n in results)
        return Transferred(job.transfer.id, reuse=reuse, num_bytes=num_bytes)

    def _pull(
        self, job: _Job, address: tuple[str, int], theirs: tuple[Piece, ...], own: tuple[Piece, ...]
    ) -> tuple[tuple[int, ...], int]:
        transfer, errand, transport = job.transfer, job.transfer.errand, self._transport
        assert errand
        packer, stream = Packer(self._transfers.arena, own), self._transfers.new_stream()
        first = errand.length
        if transfer.pages.size and packer.count(Kind.PAGE):
            first = int(transfer.pages[0, 0]) * self._transfers.arena.spec.page_size
        reached, ends, total_bytes = [first, 0], [errand.length, packer.count(Kind.STATE)], 0

        def unpack(batch: Batch, buffer: Tensor) -> None:
            places = transfer.places(batch.kind)
            with self._transfers.slots_held(stream):
                packer.copy(batch, places[1], int(places[0, 0]), buffer, out=False)

        with self._connect(job, address) as peer:
            peer.send(protocol.Pull(errand.ticket, first, theirs, transport.room_bytes))
            source = transport.open_as_target(peer)
            while isinstance(batch := peer.receive(), Batch):
                in_order = reached[batch.kind] == batch.start < batch.end <= ends[batch.kind]
                if not in_order or (size := packer.num_bytes(batch)) > transport.room_bytes:
                    raise PeerError("it sent what was not asked for")
                transport.receive(peer, source, batch, size, partial(unpack, batch))
                reached[batch.kind], total_bytes = batch.end, total_bytes + size
            if not isinstance(batch, protocol.Done) or reached != ends:
                raise PeerError("it ended before everything was sent")
        return batch.reuse, total_bytes

    @contextmanager
    def _connect(self, job: _Job, address: tuple[str, int]) -> Iterator[PeerConnection]:
        try:
            with PeerConnection.to(address, job.deadline) as peer:
                job.connections.append(peer)
                if job.failure:
                    raise job.failure
                peer.introduce(self._settings)
                yield peer
        except Exception as error:
            job.fail(error)
            raise
