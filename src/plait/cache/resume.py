"""Starts a lease: finds its best hit, brings that to one domain, and takes the memory."""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from plait.cache.device import Home
from plait.cache.lease import Lease
from plait.cache.ops import Copy, Errand
from plait.cache.peer_transfers import Fetch
from plait.cache.policy.placement import Placement
from plait.cache.policy.point import Point, Role
from plait.cache.policy.tracker import MIN_GAIN_TOKENS, ReuseTracker
from plait.cache.pool import NO_IDS
from plait.cache.spec import CacheSpec, Ints, Kind
from plait.cache.tier import Tier
from plait.cache.tier_transfers import Ids
from plait.cache.tiers import Tiers
from plait.cache.tree import Match

# A request whose loads keep failing, or keep being evicted before it can start, computes instead.
_MAX_LOADS = 4


class Want(NamedTuple):
    """What a lease needs in order to start."""

    lease: Lease
    tokens: Ints
    num_pages: int
    spare: tuple[int, int]
    """Pages and states that must fit as well, in one domain."""
    alone: bool
    """No other lease or transfer holds memory, so waiting would free none."""


def snapshot_of(match: Match) -> Ints:
    return NO_IDS if match.node is None or match.node.snapshot is None else match.node.snapshot


class Resumer:
    def __init__(self, spec: CacheSpec, tiers: Tiers, tracker: ReuseTracker) -> None:
        self._spec, self._tiers, self._tracker = spec, tiers, tracker
        self._device, (self._pages, self._states) = tiers.device, tiers.memory.pools
        self._states_each = int(spec.state_bytes > 0)
        self.placement = Placement(len(self._device.tiers))

    def start(self, want: Want) -> Match | None:
        """The hit that the lease now holds, or None if it has to wait."""
        lease, trees = want.lease, [tier.tree for tier in self._device.tiers]
        usable = want.tokens[: -lease.fresh_tokens] if lease.tracked else NO_IDS
        matches = [tree.match(usable, lease.salt, lease.boundaries) for tree in trees]
        lengths = [match.length for match in matches]
        best, spills = lengths.index(max(lengths)), self._device.outgrows_domain(want.num_pages)
        pulls = self._pulls(lease, lengths)
        homes = [Home(domain, spills) for domain in self.placement.order(pulls, lease.group)]
        pending, loads = lease.prefetch.pending, lease.prefetch.loads
        fetched = isinstance(pending, Fetch) and bool(pending.reuse)
        if not fetched and len(loads) < _MAX_LOADS and self._load(want, homes, matches):
            return None
        if lease.prefetch.errand and self._fetch(want, lease.prefetch.errand, homes, matches):
            return None
        for home in homes:
            match = matches[home.domain]
            if match.length < matches[best].length:
                if spills or not self._copy_across(want, home, match, best, matches[best]):
                    continue
                # That may have evicted from any tree.
                matches = [tree.match(usable, lease.salt, lease.boundaries) for tree in trees]
                match = matches[home.domain]
            if self._take(want, home, match):
                self.placement.choose(home.domain, pulls, lease.group)
                return match
        return None

    def _pulls(self, lease: Lease, lengths: list[int]) -> list[int]:
        """The hit in each domain, or 0 for a common prefix: that would draw all requests to one."""
        if lease.tracked is None:
            return [0] * len(lengths)
        least = lease.tracked.common_length + self._spec.page_size
        return [length if length >= least else 0 for length in lengths]

    def _fits(self, want: Want, home: Home, shared: Ints, pages: int, states: int) -> bool:
        """Whether `want` fits, reusing `shared`, with `pages` and `states` more on top."""
        pages += want.num_pages - len(shared) + want.spare[Kind.PAGE]
        states += self._states_each + want.spare[Kind.STATE]
        return self._device.fits(home, pages, states, shared)

    def _take(self, want: Want, home: Home, match: Match) -> bool:
        lease, node, source = want.lease, match.node, snapshot_of(match)
        found = self._device.tiers[home.domain].tree.pages_of(node, match.length)
        num_whole = match.length // self._spec.page_size
        shared, partial = found[:num_whole], found[num_whole:]
        fits = self._fits(want, home, found, len(partial), sum(self._states.count_idle(source)))
        if not fits and not want.alone:
            return False
        if node is not None and node.point is not None:
            for tier in self._tiers.all:
                tier.touch(node.point)
        self._pages.lease(found)
        self._states.lease(source)
        if fits or node is None:
            num_new = want.num_pages - len(shared)
            new, lease.state = self._device.allocate(home, num_new, self._states_each)
            if len(partial):
                # Another sequence may be writing the rest of this page.
                slots = self._pages.slot_of[partial], self._pages.slot_of[new[:1]]
                self._tiers.ops.append(Copy(Kind.PAGE, *slots))
                self._pages.unlease(partial)
            lease.pages = np.concatenate([shared, new])
        else:
            # No room for copies of the snapshot and the last page: become their only holder.
            self._device.clear()
            self._states.lease(source)
            lease.pages, lease.state = found, source
        lease.source, lease.hit_length, lease.domain = source, match.length, home.domain
        return True

    def _whole_pages(self, home: Home, here: Match, length: int) -> Ints:
        """The full pages that `home` already has of a prefix of `length` tokens."""
        known = min(here.known_length, length) // self._spec.page_size * self._spec.page_size
        return self._device.tiers[home.domain].tree.pages_of(here.known_node, known)

    def _fits_with_prefix(self, want: Want, home: Home, shared: Ints) -> bool:
        """The request must fit too, or a prefix brought for it would only be evicted again."""
        return self._fits(want, home, shared, bool(self._pages.slot_bytes), self._states_each)

    def _copy_across(self, want: Want, home: Home, here: Match, domain: int, there: Match) -> bool:
        lease, shared = want.lease, self._whole_pages(home, here, there.length)
        pages = self._device.tiers[domain].tree.pages_of(there.node, there.length)[len(shared) :]
        # Pages that have spilled to `home` would need room there twice.
        at_home = self._pages.by_domain(pages)[home.domain]
        if len(at_home) or not self._fits_with_prefix(want, home, shared):
            return False
        prefix = want.tokens[: there.length]
        self._pages.lease(shared)
        pages, state = self._device.copy(home, pages, snapshot_of(there))
        pages = np.concatenate([shared, pages])
        with self._point_after(lease, prefix) as point:
            self._device.tiers[home.domain].publish(point, prefix, lease.salt, pages, state)
        self._pages.unlease(pages)
        self._states.unlease(state)
        return True

    def _point_after(self, lease: Lease, prefix: Ints) -> AbstractContextManager[Point]:
        """The secret key of a pause must stay out of the hashes of the lease's own tokens."""
        assert lease.tracked
        if lease.secret and lease.secret[0] < len(prefix):
            return self._tracker.passing(prefix, lease.salt, Role.CONFIGURED)
        return nullcontext(self._tracker.mark_end(lease.tracked, prefix, Role.INNER))

    def _load(self, want: Want, homes: list[Home], matches: list[Match]) -> bool:
        """Whether to wait for a better hit from a lower tier. Starts its load if there is room."""
        lease, salt, have = want.lease, want.lease.salt, max(match.length for match in matches)
        least = have + (MIN_GAIN_TOKENS if have else 1)
        usable = want.tokens[: -lease.fresh_tokens]
        tier, there = self._tiers.best_below(usable, salt, lease.boundaries, least)
        if tier is None or lease.tracked is None:
            return False
        prefix = want.tokens[: there.length]
        pending = self._tiers.transfers.load_of(prefix, salt)
        if pending is None:
            if (room := self._room_for(want, prefix, homes, matches)) is None:
                return True
            into, shared, new = room
            keys = tier.tree.pages_of(there.node, there.length)[len(shared) :], snapshot_of(there)
            pending = self._tiers.transfers.load(tier, into, prefix, salt, shared, keys, new)
        lease.prefetch.pending = pending
        lease.prefetch.loads.append((tier.name, have))
        return True

    def _fetch(self, want: Want, errand: Errand, homes: list[Home], matches: list[Match]) -> bool:
        """Whether to wait for a peer to compute the prompt. Asks for it if there is room."""
        assert errand.peer
        lease, exchange, have = want.lease, self._tiers.exchange, max(one.length for one in matches)
        if have >= errand.length or len(want.tokens) - have <= errand.peer.max_local_tokens:
            return False
        prefix = want.tokens[: errand.length]
        if (fetch := exchange.fetch_of(prefix, lease.salt)) is None:
            if (room := self._room_for(want, prefix, homes, matches)) is None:
                return True
            fetch = exchange.fetch(errand, room[0], lease.salt, *room[1:])
        lease.prefetch.pending, lease.prefetch.errand = fetch, None
        fetch.awaited_by += 1
        return True

    def _room_for(
        self, want: Want, prefix: Ints, homes: list[Home], matches: list[Match]
    ) -> tuple[Tier, Ints, Ids] | None:
        """Make room to load or fetch `prefix`: its tier, the pages already there, and new ids."""
        for home in homes:
            shared = self._whole_pages(home, matches[home.domain], len(prefix))
            if want.alone or self._fits_with_prefix(want, home, shared):
                self._pages.lease(shared)
                num_pages = self._spec.pages_for(len(prefix)) * bool(self._pages.slot_bytes)
                new = self._device.allocate(home, num_pages - len(shared), self._states_each)
                with self._point_after(want.lease, prefix):
                    self.placement.choose(home.domain, [0] * len(homes))
                return self._device.tiers[home.domain], shared, new
        return None
