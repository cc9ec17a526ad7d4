"""Finds the places in a chat where one of its own earlier turns may have left a snapshot."""

import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from plait.cache.boundaries import Boundaries
from plait.text.images.prompt import ChatTokens


def find_joints(text: str, joints: Sequence[str]) -> list[int]:
    """The start and the end of each of `joints_of` in `text`."""
    offsets: list[int] = []
    for index, joint in enumerate(joints):
        # Its last white space may be part of a message's first token.
        for found in re.finditer(re.escape(joint.rstrip()), text) if joint.strip() else ():
            # A reply that was cut short was saved before its last token.
            offsets += found.start() - (index == 1), found.end()
    return offsets


def boundaries_of(chat: ChatTokens, ending: Sequence[int], controls: Collection[int]) -> Boundaries:
    """All lie in what the template has written, and none inside a message's text.

    `ending` follows a user's text in a prompt. Around tool calls, a chat has only parts of it.
    """
    token_ids, positions, runs = chat.token_ids, set(chat.hints), list(_runs(ending, controls))
    for start, end in zip(chat.joints[::2], chat.joints[1::2], strict=True):
        positions.update(range(start, end + 1))
    for at in np.flatnonzero(np.isin(token_ids, list(controls))).tolist():
        positions.update((at, at + 1))
        for run in runs:
            pairs = zip(run, token_ids[at : at + len(run)], strict=False)
            for length, (ours, theirs) in enumerate(pairs, 1):
                if ours != theirs:
                    break
                positions.add(at + length)
    turn_ends = frozenset(start + len(ending) for start in chat.joints[::2])
    return Boundaries(frozenset(positions), len(token_ids) - 1, turn_ends)


def _runs(ending: Sequence[int], controls: Collection[int]) -> Iterator[Sequence[int]]:
    """From each of its control tokens to its end."""
    return (ending[at:] for at, token in enumerate(ending) if token in controls)
