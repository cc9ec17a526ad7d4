"""Works out a `Layout`'s arrays on the host: splits for attention, and pieces for scans."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from plait.cache.spec import Ints
from plait.kernels.layout import PIECE_TOKENS, QUERY_TILE_TOKENS, SPLIT_UNIT_TOKENS, usual_runs
from plait.sizes import ceil_div, ramps

MAX_PROGRAMS_PER_PROCESSOR = 4
# Where programs run one at a time, nothing hides a split's start and end. They cost this much.
_SPLIT_COST_UNITS = 3


def _offsets(counts: Ints, first: int = 0) -> Ints:
    offsets = np.full(len(counts) + 1, first, np.int32)
    offsets[1:] += np.cumsum(counts, dtype=np.int32)
    return offsets


def _cut(bounds: Ints, size: int) -> tuple[Ints, Ints]:
    """The start and length of parts of at most `size` that never cross one of `bounds`."""
    parts = ceil_div(np.diff(bounds), size)
    firsts = np.repeat(bounds[:-1], parts) + ramps(parts) * size
    return firsts, np.minimum(size, np.repeat(bounds[1:], parts) - firsts)


@cache
def count_processors(device: torch.device) -> int:
    """A CPU counts as a small GPU, so that it follows the same plans."""
    if device.type == "cpu":
        return 8
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def programs_per_processor(programs: int, processors: int) -> int:
    """Decode attention is fastest when one wave of programs fills every multiprocessor alike.

    `programs` is the number that it would launch with no splits.
    """
    return min(max(ceil_div(programs, processors), 2), MAX_PROGRAMS_PER_PROCESSOR)


class Splitting(NamedTuple):
    processors: int
    """The multiprocessors of the whole device."""
    programs_each: int = 1
    """The programs that one split launches."""
    bound_by_memory: bool = True
    """If False, a multiprocessor runs one program at a time."""
    domains: Ints | None = None
    """Each decode sequence's domain, if the step forks."""
    num_domains: int = 1
    longest_run: int = 1

    def wanted(self, per_processor: int) -> int:
        """The target number of splits in a domain, which also bounds its workspace rows."""
        return max(1, per_processor * self.processors // (self.num_domains * self.programs_each))


def plan_decodes(
    lengths: Ints, splitting: Splitting, counts: Ints | None = None
) -> dict[str, Ints]:
    """Share attention out evenly, however unequal the lengths. Sizes depend only on the counts.

    `lengths` are by token. With drafts, `counts` has the tokens of each sequence.
    """
    processors, programs_each, bound_by_memory, domains, num_domains, longest_run = splitting
    firsts, arrays, num_runs = np.arange(len(lengths)), {}, len(lengths)
    if counts is None:
        longest_run = 1
    else:
        domains = None if domains is None else domains.repeat(counts)
        num_runs = usual_runs(len(counts), len(lengths), longest_run)
    if counts is not None and longest_run > 1:
        firsts, run_lengths = _cut(_offsets(counts), longest_run)
        arrays["run_lengths"] = np.zeros(len(lengths), np.int32)
        arrays["run_lengths"][firsts] = run_lengths
    programs, all_units = num_runs * programs_each, ceil_div(lengths, SPLIT_UNIT_TOKENS)
    per_processor = programs_per_processor(programs, processors)
    if not bound_by_memory and 2 * programs > processors:
        per_processor = MAX_PROGRAMS_PER_PROCESSOR
    wanted = splitting.wanted(per_processor)
    most_merges = min(len(lengths), max(1, wanted // 2) * longest_run)
    splits = np.full((num_domains, len(lengths) + wanted, 4), -1, np.int32)
    merges = np.full((num_domains, most_merges, 4), -1, np.int32)
    for domain in range(num_domains):
        own = firsts if domains is None else firsts[domains[firsts] == domain]
        units = all_units[own].astype(np.int64)
        if bound_by_memory:
            parts = _parts(units, wanted)
        else:
            parts = _parts_in_waves(units, splitting.wanted(1), wanted)
        # The longest start first, so that none is left to finish alone.
        order = np.argsort(-units / parts, kind="stable")
        own, parts = own[order], parts[order]
        first_rows = _offsets(parts * (parts > 1) * longest_run)[:-1]
        whole = np.stack([own, np.zeros_like(own), parts, first_rows], axis=1)
        cut, places = whole.repeat(parts, axis=0), ramps(parts)
        cut[:, 1], cut[:, 3] = places, cut[:, 3] + places
        several = whole[parts > 1]
        if arrays:
            several = _for_each_token(several, arrays["run_lengths"][several[:, 0]])
        splits[domain, : len(cut)], merges[domain, : len(several)] = cut, several
    return arrays | {"splits": splits, "merges": merges}


def _parts(units: Ints, wanted: int) -> Ints:
    return np.minimum(np.maximum(units * wanted // max(1, units.sum()), 1), units)


def _parts_in_waves(units: Ints, wave: int, most: int) -> Ints:
    """For the number of waves that ends soonest. More are more even, but each has its own cost."""

    def duration(parts: Ints) -> int:
        longest_first = np.sort(ceil_div(units, parts).repeat(parts))[::-1]
        return int((longest_first[::wave] + _SPLIT_COST_UNITS).sum())

    return min((_parts(units, wanted) for wanted in range(wave, most + 1, wave)), key=duration)


def _for_each_token(merges: Ints, run_lengths: Ints) -> Ints:
    """A token's workspace rows follow those of the token before it."""
    places, merges = ramps(run_lengths), merges.repeat(run_lengths, axis=0)
    merges[:, 0] += places
    merges[:, 1] = places
    merges[:, 3] += places * merges[:, 2]
    return merges


def plan_prefills(starts: Ints, counts: Ints, snapshots: Ints, num_decodes: int) -> dict[str, Ints]:
    """`snapshots` has three rows: the index among these prefills, the position, the slot."""
    token_offsets = _offsets(counts, num_decodes)
    owners, positions, slots = snapshots
    ends = token_offsets[owners] + positions - starts[owners]
    firsts, lengths = _cut(np.union1d(token_offsets, ends), PIECE_TOKENS)
    pieces = np.zeros((len(firsts), 4), np.int32)
    pieces[:, 0], pieces[:, 1] = firsts, lengths
    pieces[:, 2] = np.searchsorted(token_offsets, firsts, side="right") - 1
    pieces[np.searchsorted(firsts + lengths, ends), 3] = slots
    return {
        "token_offsets": token_offsets,
        "piece_offsets": np.searchsorted(firsts, token_offsets).astype(np.int32),
        "pieces": pieces,
        "query_tiles": np.stack(_cut(token_offsets, QUERY_TILE_TOKENS), axis=1)[::-1],
    }


_NO_PREFILLS = {
    "token_offsets": np.zeros(1, np.int32),
    "piece_offsets": np.zeros(1, np.int32),
    "pieces": np.zeros((0, 4), np.int32),
    "query_tiles": np.zeros((0, 2), np.int32),
}


def plan_layout(
    rows: Ints,
    starts: Ints,
    counts: Ints,
    snapshots: Ints,
    num_stepped: int,
    splitting: Splitting,
    has_drafts: bool = False,
) -> dict[str, Ints]:
    """Every array of a `Layout` but the state slots. Arguments are per sequence, as in a plan."""
    if num_stepped == len(rows) and not has_drafts:
        decodes = plan_decodes(starts + 1, splitting)
        return {"positions": starts, "rows": rows} | decodes | _NO_PREFILLS
    positions, widths = np.repeat(starts, counts) + ramps(counts), counts[:num_stepped]
    arrays, num_decodes = {"positions": positions, "rows": rows.repeat(counts)}, int(widths.sum())
    arrays |= plan_decodes(positions[:num_decodes] + 1, splitting, widths if has_drafts else None)
    if has_drafts:
        arrays["decode_offsets"] = _offsets(widths)
    if num_stepped == len(rows):
        return arrays | _NO_PREFILLS
    own = snapshots - np.array([[num_stepped], [0], [0]], np.int32)
    return arrays | plan_prefills(starts[num_stepped:], counts[num_stepped:], own, num_decodes)
