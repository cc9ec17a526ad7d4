"""Which of several places a request should run in: the domains of a device, or whole ranks."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

_MIN_LEAD, _LEAD_SHARE = 8, 1 / 4
_MAX_GROUPS = 1 << 14


class Placement:
    def __init__(self, count: int) -> None:
        self.live = [0] * count
        self._turn = 0
        self._groups: OrderedDict[Hashable, int] = OrderedDict()

    def order(self, pulls: Sequence[int], group: Hashable = None) -> list[int]:
        """Every place, best first. `pulls` are the tokens that are worth going there for.

        The rest of a group follows its first member, whatever the load.
        """
        count, fewest = len(self.live), min(self.live)
        most = fewest + max(_MIN_LEAD, sum(self.live) * _LEAD_SHARE)
        home = self._groups.get(group)
        return sorted(
            range(count),
            key=lambda at: (
                at != home,
                self.live[at] > most,
                -pulls[at],
                (at - self._turn) % count,
            ),
        )

    def choose(self, place: int, pulls: Sequence[int], group: Hashable = None) -> None:
        """Only a request that had no reason to go to `place` uses up its turn."""
        alone_there = pulls[place] == max(pulls) and pulls.count(pulls[place]) == 1
        if not alone_there and group not in self._groups:
            self._turn = place + 1
        if group is not None:
            self._groups[group] = place
            self._groups.move_to_end(group)
            if len(self._groups) > _MAX_GROUPS:
                self._groups.popitem(last=False)
