"""Where a step's tokens and states are: planned once on the host, read by every layer."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from plait.sizes import ceil_div

_T = TypeVar("_T")

PIECE_TOKENS = 64
QUERY_TILE_TOKENS = 128
SPLIT_UNIT_TOKENS = 64
MAX_INDEX_SCORES = 1 << 24
"""An indexer takes as many queries at a time as keep its scores under this."""


def attention_tiles(page_size: int, dtype: torch.dtype) -> tuple[int, int]:
    """Queries and context tokens that prefill attention takes at a time."""
    # float32 products run without tensor cores, where large tiles only spill.
    return (32, min(page_size, 32)) if dtype == torch.float32 else (QUERY_TILE_TOKENS, page_size)


class Prefill(NamedTuple):
    """One prefill sequence in Python numbers."""

    tokens: slice
    start: int
    row: int
    source: int
    target: int
    pieces: list[tuple[slice, int]]
    """The tokens of each piece, and the slot for a snapshot after it."""


class DecodeGroup(NamedTuple):
    """Decodes of like length, padded to the longest."""

    tokens: slice | Tensor
    length: int
    slots: Tensor
    """[decodes, pages]"""
    mask: Tensor | None
    """[decodes, 1, 1, length], true for stored tokens. None if there is no padding."""
    padding: tuple[Tensor, ...]
    """The decode and the position of each token that `mask` hides."""


class Streams(Protocol):
    def fork(self, work: Callable[[int, Tensor], object]) -> None:
        """Run `work` for each domain, with its float32 workspace, side by side. Then join."""


@dataclass
class Layout:
    """Tokens are packed: those of each decode sequence, then each prefill's. All int32.

    A source of 0 starts from a zero state. A target of 0 marks a sequence whose output nobody
    reads: a kernel may skip it, but must still write finite values.

    A step with `decode_offsets` checks drafts.
    """

    page_table: Tensor
    num_decodes: int
    """In tokens."""
    longest: int
    """No context is longer."""
    positions: Tensor
    """Per token: its place among its row's stored tokens."""
    rows: Tensor
    """Per token: its row of the page table."""
    sources: Tensor
    """Per sequence."""
    targets: Tensor
    splits: Tensor
    """Decode attention, cut along the context: a list for each domain, or one for the whole device.

    An entry is (a run's first token or -1, index among its splits, their count, workspace row).
    """
    merges: Tensor
    """Likewise, tokens with several splits: (token or -1, place in its run, count, first row)."""
    token_offsets: Tensor
    """Prefill i has the tokens from entry i to entry i + 1."""
    piece_offsets: Tensor
    pieces: Tensor
    """Prefills, cut for recurrent kernels, as (first token, length, prefill, snapshot slot).

    A piece ends wherever a snapshot is wanted, so a snapshot can sit at any token. In a graph,
    prefills, pieces and tiles of length 0 fill these arrays up.
    """
    query_tiles: Tensor
    """Prefills, cut for attention, as (first token, length), longest context first."""
    rotations_at: Tensor | None = None
    """Per token: its row of the rotations. Pruning and images make that differ from its place."""
    rotations: Tensor | None = None
    """In a step with images, the table to use in place of the model's."""
    decode_offsets: Tensor | None = None
    """Decode sequence i has the tokens from entry i to entry i + 1. Otherwise each has one."""
    width: int = 1
    """The most tokens that a decode sequence has, unless its target is 0."""
    run_lengths: Tensor | None = None
    """At the first token of each run: tokens of one decode that read its KV together."""
    longest_run: int = 1
    log_spans: Tensor | None = None
    """Per decode sequence: (row, position of its stored state, logged tokens, whether it is due).

    One that is due adds those logged tokens to its stored state.
    """
    domain_streams: Streams | None = None
    """Given if `splits` has more than one list."""

    @property
    def num_stepped(self) -> int:
        """The number of decode sequences."""
        return self.num_decodes if self.decode_offsets is None else len(self.decode_offsets) - 1

    @property
    def num_runs(self) -> int:
        return usual_runs(self.num_stepped, self.num_decodes, self.longest_run)

    @cached_property
    def decode_steps(self) -> list[tuple[Tensor | slice, Tensor | slice]]:
        """For the reference kernels: each decode's first token, then each one's second, and so on.

        An entry has the sequences, and their tokens.
        """
        if self.decode_offsets is None:
            return [(slice(self.num_decodes),) * 2] if self.num_decodes else []
        offsets, counts = self.decode_offsets, self.decode_offsets.diff()
        every = (torch.where(counts > step)[0] for step in range(int(counts.max())))
        return [(going, offsets[going] + step) for step, going in enumerate(every)]

    def count_splits(self, decode: int) -> int:
        """For the reference kernels."""
        return int((self.splits[..., 0] == decode).sum())

    @property
    def text_positions(self) -> Tensor:
        return self.positions if self.rotations_at is None else self.rotations_at

    @property
    def num_prefills(self) -> int:
        return len(self.token_offsets) - 1

    @cached_property
    def prefills(self) -> list[Prefill]:
        """For the reference kernels, without empty ones. On a GPU this waits for the device."""
        found, pieces = [], self.pieces.tolist()
        tokens, offsets = self.token_offsets.tolist(), self.piece_offsets.tolist()
        for index in range(self.num_prefills):
            first, sequence = tokens[index], self.num_stepped + index
            if first == tokens[index + 1]:
                break
            own = pieces[offsets[index] : offsets[index + 1]]
            found.append(
                Prefill(
                    slice(first, tokens[index + 1]),
                    int(self.positions[first]),
                    int(self.rows[first]),
                    int(self.sources[sequence]),
                    int(self.targets[sequence]),
                    [(slice(begin, begin + length), slot) for begin, length, _, slot in own],
                )
            )
        return found

    def shared(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """For the reference kernels: the first layer to ask makes it, and the others reuse it."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    @cached_property
    def _shared(self) -> dict[Hashable, Any]:
        # Not a field, which `replace` would hand on to a layout with other positions.
        return {}

    def places(self, page_size: int) -> tuple[Tensor, Tensor]:
        """For the reference kernels: each token's page slot, and its offset in that page."""

        def make() -> tuple[Tensor, Tensor]:
            slots = self.page_table[self.rows, self.positions // page_size]
            return slots.long(), self.positions.long() % page_size

        return self.shared(("places", page_size), make)

    def decode_groups(self, page_size: int) -> list[DecodeGroup]:
        """For the reference kernels. Padding stays under half of a group."""

        def group(tokens: slice | Tensor) -> DecodeGroup:
            positions = self.positions[tokens]
            length = int(positions.max()) + 1
            slots = self.page_table[self.rows[tokens], : ceil_div(length, page_size)]
            stored = torch.arange(length, device=slots.device) <= positions[:, None]
            mask = None if stored.all() else stored[:, None, None]
            return DecodeGroup(tokens, length, slots, mask, torch.where(~stored))

        def make() -> list[DecodeGroup]:
            sizes = self.positions[: self.num_decodes].clamp(min=255).add(1).log2().ceil()
            if len(distinct := sizes.unique()) == 1:
                return [group(slice(self.num_decodes))]
            return [group(torch.where(sizes == size)[0]) for size in distinct]

        return self.shared(("decode groups", page_size), make)


def usual_runs(sequences: int, tokens: int, longest_run: int) -> int:
    """About how many runs a step has. It follows from sizes alone, so a graph can rely on it."""
    return max(sequences, ceil_div(tokens, longest_run))
