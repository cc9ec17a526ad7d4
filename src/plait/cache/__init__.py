"""KV pages and recurrent state under one byte budget. Needs only numpy."""

from plait.cache.manager import CacheManager, Lease
from plait.cache.ops import Copy, Op, Partition
from plait.cache.spec import CacheArray, CacheSpec, Kind
from plait.cache.tree import Match

__all__ = [
    "CacheArray",
    "CacheManager",
    "CacheSpec",
    "Copy",
    "Kind",
    "Lease",
    "Match",
    "Op",
    "Partition",
]
