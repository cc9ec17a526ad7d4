"""Where prompts part ways: the places to snapshot so that a shared prefix is computed once."""

from collections.abc import Iterable

from plait.cache.lease import Lease
from plait.cache.policy.tracker import MIN_GAIN_TOKENS
from plait.cache.spec import CacheSpec
from plait.cache.tree import common_length
from plait.scheduler.sequence import Running, Sequence


def fork_between(first: Sequence, second: Sequence, after: int, block_tokens: int) -> int | None:
    """The last block's end where both could resume, if that is well past `after`."""
    fork = _common_length(first, second, after) // block_tokens * block_tokens
    return fork if fork >= after + MIN_GAIN_TOKENS else None


def snapshot_to_await(
    sequence: Sequence, hit_length: int, leaders: Iterable[Running], spec: CacheSpec
) -> tuple[Lease, int] | None:
    """A snapshot that one of `leaders` is about to publish and that beats `hit_length`."""
    least = hit_length + MIN_GAIN_TOKENS
    for leader in leaders:
        common, wanted = _common_length(sequence, leader.sequence, hit_length), leader.lease.wanted
        useful = [at for at in wanted if least <= at <= common]
        boundaries, block = sequence.request.boundaries, spec.block_tokens
        useful = [at for at in useful if boundaries.may_resume_at(at, block)]
        fork = common - common % block
        if not spec.state_bytes and fork >= max(useful, default=least):
            # Any later snapshot publishes the KV up to the fork, and that is all it takes.
            # One that is far off takes longer to wait for than the prefix does to compute.
            near = (at for at in wanted if fork <= at <= max(fork, leader.committed) + fork)
            useful = sorted(near)[:1] or useful
        if useful:
            return leader.lease, max(useful)
    return None


def _common_length(first: Sequence, second: Sequence, after: int) -> int:
    """How many tokens both could take from the cache. It may be 0 unless well past `after`."""
    limit = min(len(first.tokens), len(second.tokens)) - 1
    least = after + MIN_GAIN_TOKENS
    if least > limit or first.request.salt != second.request.salt:
        return 0
    # One token rules out most pairs without comparing whole prompts.
    if first.tokens[least - 1] != second.tokens[least - 1]:
        return 0
    return common_length(first.tokens[:limit], second.tokens)
