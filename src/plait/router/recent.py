"""A table that cannot grow without bound."""

from collections import OrderedDict
from typing import Generic, TypeVar

import xxhash

V = TypeVar("V")


class RecentTable(Generic[V]):
    """Forgets the key that was set longest ago. Keys are hashed, as a client picks their size."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: OrderedDict[int, V] = OrderedDict()

    def get(self, key: str) -> V | None:
        return self._values.get(_hashed(key))

    def set(self, key: str, value: V) -> None:
        self._values[hashed := _hashed(key)] = value
        self._values.move_to_end(hashed)
        if len(self._values) > self._capacity:
            self._values.popitem(last=False)


def _hashed(key: str) -> int:
    return xxhash.xxh3_128_intdigest(key.encode(errors="surrogatepass"))
