"""Copies pieces of the pools to and from a flat buffer. Two sides' page sizes need not agree."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plait.cache.spec import Ints, Kind
from plait.engine.peers.protocol import Batch, PeerError, Piece
from plait.runtime.arena import Arena
from plait.runtime.staging import upload
from plait.sizes import ceil_div

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_ALIGN_BYTES = 16


def _aligned(num_bytes: int) -> int:
    return ceil_div(num_bytes, _ALIGN_BYTES) * _ALIGN_BYTES


class _Part(NamedTuple):
    pool: Tensor
    axis: int
    cuts: list[slice]
    """The runs of `axis` that are copied."""
    shape: list[int]
    """Of one token, or of a state."""
    group_tokens: int


def _tokens(batch: Batch, group: int) -> range:
    """A group that a batch's end cuts is sent whole, and again with the next batch."""
    return range(batch.start // group * group, ceil_div(batch.end, group) * group)


class Packer:
    def __init__(self, arena: Arena, pieces: Sequence[Piece]) -> None:
        self._arena, arrays = arena, {array.name: array for array in arena.spec.arrays}
        self._pieces: tuple[list[_Part], ...] = [], []
        """By kind."""
        for name, runs in pieces:
            if (array := arrays.get(name)) is None:
                raise PeerError(f"this rank has no {name}")
            shape, pool = list(array.shape), arena.arrays[name]
            if not runs or any(first + length > shape[array.shard_axis] for first, length in runs):
                raise PeerError(f"{name} does not have those parts")
            shape[array.shard_axis] = sum(length for _, length in runs)
            axis = pool.ndim - len(shape) + array.shard_axis
            cuts = [slice(first, first + length) for first, length in runs]
            self._pieces[array.kind].append(
                _Part(pool.view(_INTEGERS[pool.itemsize]), axis, cuts, shape, array.group_tokens)
            )

    def count(self, kind: Kind) -> int:
        return len(self._pieces[kind])

    def num_bytes(self, batch: Batch) -> int:
        return sum(_aligned(size) for *_, size in self._parts(batch))

    def batches(self, kind: Kind, start: int, end: int, room_bytes: int) -> Iterator[Batch]:
        """Cut `start` to `end` into as few batches as fit in `room_bytes` each."""
        while start < end and self._pieces[kind]:
            count = end - start
            while (size := self.num_bytes(Batch(kind, start, start + count))) > room_bytes:
                if count == 1:
                    raise PeerError("one array is larger than the other side's buffer")
                count = max(1, min(count - 1, count * room_bytes // size))
            yield Batch(kind, start, start + count)
            start += count

    def copy(
        self, batch: Batch, slots: Ints, first_page: int, buffer: Tensor, *, out: bool
    ) -> None:
        """Queue the copy. `slots` has the state's slot, or the pages' from `first_page` on."""
        device, offset = self._arena.device, 0

        @cache
        def cells(group: int) -> tuple[Tensor, ...] | int:
            if batch.kind is Kind.STATE:
                return int(slots[0])
            tokens = _tokens(batch, group)
            pages, places = np.divmod(
                np.arange(tokens.start, tokens.stop), self._arena.spec.page_size
            )
            return tuple(upload({"a": slots[pages - first_page], "b": places}, device).values())

        # One large copy over the bus is far quicker than many small ones.
        flat = buffer[: self.num_bytes(batch)]
        near = torch.empty_like(flat, device=device) if flat.device != device else flat
        if near is not flat and not out:
            near.copy_(flat, non_blocking=True)
        for (pool, axis, cuts, _, group), shape, size in self._parts(batch):
            packed = near[offset : offset + size].view(pool.dtype).view(shape)
            offset += _aligned(size)
            parts = packed.split([cut.stop - cut.start for cut in cuts], axis - pool.ndim)
            for cut, part in zip(cuts, parts, strict=True):
                own = pool[(slice(None),) * axis + (cut,)]
                if out:
                    part.copy_(own[cells(group)])
                else:
                    own[cells(group)] = part
        if near is not flat and out:
            flat.copy_(near, non_blocking=True)

    def _parts(self, batch: Batch) -> Iterator[tuple[_Part, list[int], int]]:
        """Each with its shape and its bytes in the buffer."""
        paged, pieces = batch.kind is Kind.PAGE, self._pieces[batch.kind]
        for part in pieces if paged else pieces[batch.start : batch.end]:
            shape = [len(_tokens(batch, part.group_tokens)), *part.shape] if paged else part.shape
            yield part, shape, int(np.prod(shape)) * part.pool.itemsize
