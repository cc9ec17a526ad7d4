"""Where prompts part ways: the places to snapshot so that a shared prefix is computed once."""

from collections.abc import Iterable

from plait.cache.tree import common_length
from plait.scheduler.sequence import Sequence

# A snapshot costs a whole state and waiting for one costs a step. Fewer tokens repay neither.
MIN_GAIN_TOKENS = 16


def fork_between(first: Sequence, second: Sequence, after: int) -> int | None:
    """The furthest position where both could resume, if that is well past `after`."""
    limit = min(len(first.tokens), len(second.tokens)) - 1
    least = after + MIN_GAIN_TOKENS
    if least > limit or first.request.salt != second.request.salt:
        return None
    # One token rules out most pairs without comparing whole prompts.
    if first.tokens[least - 1] != second.tokens[least - 1]:
        return None
    length = common_length(first.tokens[:limit], second.tokens)
    return length if length >= least else None


def spaced(forks: Iterable[int], after: int) -> list[int]:
    """Of forks close together only the first, which serves all their branches."""
    kept = []
    for fork in sorted(forks):
        if fork >= after + MIN_GAIN_TOKENS:
            kept.append(fork)
            after = fork
    return kept


def snapshot_to_await(
    sequence: Sequence, hit_length: int, leaders: Iterable[Sequence]
) -> tuple[Sequence, int] | None:
    """A snapshot that one of `leaders` is about to publish and that beats `hit_length`."""
    for leader in leaders:
        fork = fork_between(sequence, leader, hit_length) or 0
        useful = [p for p in leader.snapshot_points if hit_length + MIN_GAIN_TOKENS <= p <= fork]
        if useful:
            return leader, max(useful)
    return None
