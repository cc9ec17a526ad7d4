"""Which snapshot to evict. A policy sees no reference counts, so it cannot break correctness."""

from collections import OrderedDict

from plait.cache.tree import Node


class LruPolicy:
    """Evicts the snapshot that was written or used longest ago."""

    def __init__(self) -> None:
        self._nodes: OrderedDict[Node, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._nodes)

    def touch(self, node: Node) -> None:
        self._nodes[node] = None
        self._nodes.move_to_end(node)

    def pop_victim(self) -> Node:
        return self._nodes.popitem(last=False)[0]
