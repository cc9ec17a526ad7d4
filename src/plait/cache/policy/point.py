"""A place where some later request might resume, whether or not a snapshot is there."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum


class Role(IntEnum):
    PROMPT = 0
    """The end of a prompt that came without hints."""
    TURN = 1
    """A prompt's last hint: where its next turn should resume."""
    REPEAT = 2
    """The end of a prompt with hints, which only the same prompt can use."""
    REPLY = 3
    OPENING = 4
    """A prompt's first hint: the end of what other conversations may share."""
    INNER = 5
    """Any other hint: where an edit would resume."""
    SHARED = 6
    """Several prompts have gone different ways from here."""
    SUPERSEDED = 7
    """Its conversation has moved on."""
    CONFIGURED = 8
    """Periodic, at a fixed offset, or where a request was paused."""


TURN_ENDS = frozenset({Role.PROMPT, Role.TURN, Role.REPEAT, Role.REPLY})
ESSENTIAL = frozenset({Role.PROMPT, Role.TURN, Role.SHARED})
"""When states are short, these get theirs first."""
SPECULATIVE = frozenset({Role.INNER, Role.SUPERSEDED})
"""These get a snapshot only if it displaces nothing better."""


@dataclass(eq=False, slots=True)
class Point:
    key: int
    position: int
    row: int
    """In the table of reuse rates; -1 once the point is forgotten."""
    role: Role = Role.INNER
    uses: int = 0
    turns: int = 0
    """How many times its conversation had come back when it was made."""
    siblings: list[Point] = field(default_factory=list)
    """The points that the same request made."""
    visits: int = 0
    """Open requests that count on it."""
    copies: int = 0
    """Tiers that have a snapshot here."""
    was_stored: bool = False
