"""How slot numbers divide among locality domains: parts of a device with memory of their own."""

import math
from dataclasses import dataclass

from plait.cache.spec import CacheSpec, Kind

# Slots are int32.
_MAX_SLOTS = 2**31 - 1


@dataclass(frozen=True)
class Domains:
    """Domain d has the slots from `d * span + 1` on, so a slot's domain is stored nowhere."""

    count: int = 1
    spans: tuple[int, int] = (_MAX_SLOTS, _MAX_SLOTS)
    """Slot numbers that each domain has, by kind."""

    def __post_init__(self) -> None:
        if self.count < 1 or min(self.spans) < 1 or self.count * max(self.spans) > _MAX_SLOTS:
            raise ValueError(f"{self.count} domains of {self.spans} slots cannot be numbered.")

    @classmethod
    def over(
        cls, spec: CacheSpec, count: int, max_budget_bytes: int, granularity_bytes: int
    ) -> "Domains":
        """Room for any budget up to this one. Each domain begins where memory can be mapped."""

        def span(slot_bytes: int) -> int:
            if not slot_bytes:
                return 1
            unit = granularity_bytes // math.gcd(granularity_bytes, slot_bytes) if count > 1 else 1
            most = min(-(-max_budget_bytes // (count * slot_bytes)), _MAX_SLOTS // count - unit)
            return max(1, -(-most // unit)) * unit

        return cls(count, (span(spec.slot_bytes(Kind.PAGE)), span(spec.slot_bytes(Kind.STATE))))

    def first_slot(self, kind: Kind, domain: int) -> int:
        return domain * self.spans[kind] + 1
