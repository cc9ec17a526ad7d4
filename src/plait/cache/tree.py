"""A radix tree of token prefixes, whose nodes hold pages and perhaps a snapshot.

Paths branch only between blocks of tokens. So neither a hit nor the memory in use shows how far
into a block two prompts agree, unless one is a prefix of the other that ends at a boundary.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from plait.cache.boundaries import ANYWHERE, NOWHERE, Boundaries
from plait.cache.policy.point import Point
from plait.cache.pool import NO_IDS
from plait.cache.spec import CacheSpec, Ints

_ID_BYTES = 4


class RefCounts(Protocol):
    """Reference counts, of ids on the device or of keys in a lower tier."""

    def hold(self, ids: Ints) -> None: ...

    def drop(self, ids: Ints) -> None: ...


def common_length(first: Ints, second: Ints) -> int:
    length = min(len(first), len(second))
    if not length:
        return 0
    differs = first[:length] != second[:length]
    index = int(differs.argmax())
    return index if differs[index] else length


@dataclass(eq=False, slots=True)
class Node:
    """Tokens `start` to `end` of a prefix, and their pages.

    A node has whole blocks, unless it is a tail: a leaf with the partial block before a snapshot.
    """

    parent: Node | None
    salt: str
    start: int
    tokens: Ints
    pages: Ints
    children: dict[bytes, Node] = field(default_factory=dict)
    """Keyed by a child's first block, or by all the tokens of a tail."""
    tail_lengths: Counter[int] = field(default_factory=Counter)
    """How many children are tails of each length."""
    snapshot: Ints | None = None
    """The state after `end` tokens: one id, or no id for a model without state."""
    point: Point | None = None
    """What the policy knows of the snapshot."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def path(self) -> list[Node]:
        nodes = [self]
        while nodes[-1].parent is not None:
            nodes.append(nodes[-1].parent)
        return nodes[::-1]

    def prefix(self) -> Ints:
        return np.concatenate([node.tokens for node in self.path()])

    def subtree(self) -> Iterator[Node]:
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack += node.children.values()


@dataclass(frozen=True, slots=True)
class Match:
    """What a tree has for some tokens. Valid until the tree next changes."""

    length: int = 0
    """Tokens that need no computing."""
    known_length: int = 0
    """Tokens whose KV is there, with or without a snapshot to resume from."""
    node: Node | None = None
    """The node that holds the last of the `length` tokens."""
    known_node: Node | None = None


class PrefixTree:
    """Holds references of its own to pages and states, so removing a node harms no lease.

    Every leaf has a snapshot: KV that no snapshot can use is freed at once.
    """

    def __init__(self, spec: CacheSpec, pages: RefCounts, states: RefCounts) -> None:
        self._spec, self._page_size, self._block = spec, spec.page_size, spec.block_tokens
        self._pages, self._states = pages, states
        self._roots: dict[str, Node] = {}
        self._last: tuple[Ints, tuple[str, Boundaries], Match] | None = None
        """A prompt is matched when it is queued, opened and started, often in one step."""

    def match(self, tokens: Ints, salt: str, boundaries: Boundaries = ANYWHERE) -> Match:
        if salt not in self._roots:
            return Match()
        how = salt, boundaries
        if not (self._last and self._last[1] == how and np.array_equal(self._last[0], tokens)):
            self._last = tokens.copy(), how, self._match(tokens, salt, boundaries)
        return self._last[2]

    def _match(self, tokens: Ints, salt: str, boundaries: Boundaries) -> Match:
        # Without state there is nothing to rewind, so any block's end is a place to resume.
        anywhere = not self._spec.state_bytes
        best, node, length, known = None, None, 0, 0
        for node, known in self._walk(tokens, salt, boundaries):
            if anywhere or (node.snapshot is not None and known == node.end):
                best, length = node, known
        return Match(length, known, best, node)

    def pages_of(self, last: Node | None, length: int) -> Ints:
        """The pages of the first `length` tokens on the path that ends in `last`."""
        parts = [node.pages for node in last.path()] if last else [NO_IDS]
        return np.concatenate(parts)[: self._spec.pages_for(length)]

    def insert(
        self,
        tokens: Ints,
        salt: str,
        pages: Ints,
        state: Ints,
        boundaries: Boundaries = NOWHERE,
        *,
        adopt: bool,
    ) -> Node:
        """Record that `pages` and `state` hold `tokens`. An existing snapshot there stays.

        With `adopt`, nodes that have a part of `tokens` take over `pages`, so KV that was computed
        twice is kept once. Within a block, only those that end at `boundaries` do.
        """
        last = self._roots.get(salt) or Node(None, salt, 0, NO_IDS, NO_IDS)
        self._roots[salt], self._last = last, None
        for node, known in list(self._walk(tokens, salt, boundaries.plus(len(tokens)))):
            if known < node.end:
                node = self._split(node, known)
            if adopt:
                self._set_pages(node, pages[self._page_span(node)])
            if len(node.tokens) >= self._block or known == len(tokens):
                last = node
        for end in (len(tokens) - len(tokens) % self._block, len(tokens)):
            if last.end < end:
                own = tokens[last.end : end].astype(np.int32)
                last = self._attach(Node(last, salt, last.end, own, NO_IDS))
                self._set_pages(last, pages[self._page_span(last)])
        if last.snapshot is None:
            last.snapshot = state
            self._states.hold(state)
        return last

    def remove_snapshot(self, node: Node) -> None:
        assert node.snapshot is not None
        self._states.drop(node.snapshot)
        node.snapshot = self._last = None
        while node.snapshot is None and not node.children:
            self._pages.drop(node.pages)
            if node.parent is None:
                del self._roots[node.salt]
                break
            del node.parent.children[self._key(node.tokens)]
            if len(node.tokens) < self._block:
                node.parent.tail_lengths -= Counter([len(node.tokens)])
            node = node.parent

    def nodes(self) -> Iterator[Node]:
        for root in self._roots.values():
            yield from root.subtree()

    def nodes_on(self, tokens: Ints, salt: str) -> list[Node]:
        """The nodes on the path of `tokens`, from the root down."""
        return [node for node, _ in self._walk(tokens, salt)]

    def check(self) -> None:
        for node in self.nodes():
            assert node.children or node.snapshot is not None, "KV that no snapshot can use"
            span = self._page_span(node)
            assert len(node.pages) == (span.stop - span.start) * bool(self._spec.kv_bytes_per_token)
            assert not (node.children and node.end % self._block)
            lengths = [len(child.tokens) for child in node.children.values()]
            assert node.tail_lengths == Counter(one for one in lengths if one < self._block)
            for key, child in node.children.items():
                assert (child.parent, child.start, self._key(child.tokens)) == (node, node.end, key)

    def _walk(
        self, tokens: Ints, salt: str, boundaries: Boundaries = ANYWHERE
    ) -> Iterator[tuple[Node, int]]:
        """Each node that has a part of `tokens`, with where that part ends. Ends only rise."""
        # A long conversation has a node for every turn, and bytes compare faster than arrays.
        text, block = tokens.astype(np.int32, copy=False).tobytes(), self._block
        node, known = self._roots.get(salt), 0
        while node is not None:
            at, children = known * _ID_BYTES, node.children
            for length in sorted(node.tail_lengths):
                key, end = text[at : at + length * _ID_BYTES], known + length
                if end <= len(tokens) and end in boundaries and (tail := children.get(key)):
                    yield tail, end
            if known + block > len(tokens):
                return
            node = children.get(text[at : at + block * _ID_BYTES])
            if node is not None and text.startswith(node.tokens.data, at):
                known += len(node.tokens)
                yield node, known
            elif node is not None:
                common = common_length(node.tokens, tokens[known:])
                yield node, known + common - common % block
                return

    def _key(self, tokens: Ints) -> bytes:
        return tokens[: self._block].astype(np.int32, copy=False).tobytes()

    def _attach(self, node: Node) -> Node:
        assert node.parent is not None
        node.parent.children[self._key(node.tokens)] = node
        if len(node.tokens) < self._block:
            node.parent.tail_lengths[len(node.tokens)] += 1
        return node

    def _page_span(self, node: Node) -> slice:
        return slice(node.start // self._page_size, self._spec.pages_for(node.end))

    def _set_pages(self, node: Node, pages: Ints) -> None:
        if node.pages.tobytes() != pages.tobytes():
            self._pages.hold(pages)
            self._pages.drop(node.pages)
            node.pages = pages.copy()

    def _split(self, node: Node, position: int) -> Node:
        """Put a new node, ending at `position`, above `node`."""
        cut = position - node.start
        # Copies, so that neither half keeps the other's tokens alive.
        tokens, pages = node.tokens[:cut].copy(), node.pages[: cut // self._page_size].copy()
        upper = self._attach(Node(node.parent, node.salt, node.start, tokens, pages))
        node.parent, node.start = upper, position
        node.tokens, node.pages = node.tokens[cut:].copy(), node.pages[len(pages) :].copy()
        self._attach(node)
        return upper
