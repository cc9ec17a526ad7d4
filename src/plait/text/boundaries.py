"""Finds the places in a chat where one of its own earlier turns may have left a snapshot."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from plait.cache.boundaries import Boundaries


def boundaries_of(
    token_ids: Sequence[int], hints: Sequence[int], ending: Sequence[int], controls: Collection[int]
) -> Boundaries:
    """`ending` is what the template writes after a user's text, up to where the reply begins.

    An earlier prompt ended within such an ending. An earlier reply was saved at its end, or a token
    before it if it was cut short. None of these is inside a message's text.
    """
    positions, runs = set(hints), list(_runs(ending, controls))
    for at in np.flatnonzero(np.isin(token_ids, list(controls))).tolist():
        positions.update((at - 1, at, at + 1))
        for run in runs:
            for length, (ours, theirs) in enumerate(
                zip(run, token_ids[at : at + len(run)], strict=False), 1
            ):
                if ours != theirs:
                    break
                positions.add(at + length)
    return Boundaries(frozenset(positions), len(token_ids) - 1)


def _runs(ending: Sequence[int], controls: Collection[int]) -> Iterator[Sequence[int]]:
    """From each of its control tokens to its end."""
    return (ending[at:] for at, token in enumerate(ending) if token in controls)
