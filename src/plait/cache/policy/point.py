"""A place where some later request might resume, whether or not a snapshot is there."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum


class Role(IntEnum):
    PROMPT = 0
    """The end of a prompt that has no hint near it."""
    TURN = 1
    """A prompt's last hint: where its next turn should resume."""
    REPEAT = 2
    """The end of a prompt, just past its last hint: only the same prompt needs it."""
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
    REWRITTEN_REPLY = 9
    """The end of a reply that follows a REPEAT, and that the next turn will probably not repeat."""


TURN_ENDS = frozenset({Role.PROMPT, Role.TURN, Role.REPEAT, Role.REPLY, Role.REWRITTEN_REPLY})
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
    holders: int = 0
    """Visits and claims, any of which keeps it from being forgotten."""
    copies: int = 0
    """Tiers that have a snapshot here."""
    was_stored: bool = False
