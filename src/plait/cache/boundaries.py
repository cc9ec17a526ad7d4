"""Where a prompt may resume inside a block."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Boundaries:
    """A chat has them at the edges of its messages.

    Anyone can leave a snapshot at the end of a guess. If a chat could resume there, in the middle
    of a message, what it then leaves in the cache would show whether the guess was right.
    """

    positions: frozenset[int] = frozenset()
    open_from: float = 0
    """Every position from here on is one too."""
    turn_ends: frozenset[int] = frozenset()
    """The lengths of its earlier prompts, whose last tokens this one may lack."""

    def __contains__(self, position: int) -> bool:
        return position >= self.open_from or position in self.positions

    def may_resume_at(self, position: int, block_tokens: int) -> bool:
        """Every prompt may at a block's end."""
        return position in self or not position % block_tokens

    def plus(self, *positions: int) -> "Boundaries":
        new = [one for one in positions if one not in self]
        return replace(self, positions=self.positions.union(new)) if new else self


ANYWHERE, NOWHERE = Boundaries(), Boundaries(open_from=math.inf)
