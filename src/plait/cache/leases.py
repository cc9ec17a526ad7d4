"""A request's way through the cache, from its announcement to its end."""

import secrets
from collections.abc import Hashable, Sequence

import numpy as np

from plait.cache.boundaries import ANYWHERE, Boundaries
from plait.cache.device import Home
from plait.cache.lease import Lease, Prefetch, Pruning, Reuse
from plait.cache.ops import Errand
from plait.cache.peer_transfers import Fetch
from plait.cache.policy.point import ESSENTIAL, SPECULATIVE, Point, Role
from plait.cache.policy.tracker import MIN_GAIN_TOKENS, ReuseTracker, TrackedRequest
from plait.cache.pool import NO_IDS
from plait.cache.resume import Resumer, Want
from plait.cache.spec import KEY_BITS, UNFINISHED_KEYS, CacheSpec, Ints
from plait.cache.tiers import Tiers
from plait.cache.tree import Match
from plait.sizes import ceil_div


class Leases:
    """A request goes `open`, `acquire`, then `extend`, `reserve_snapshots` and `commit` as it
    advances, then `release`.
    """

    def __init__(self, spec: CacheSpec, tiers: Tiers, tracker: ReuseTracker, reuse: bool) -> None:
        self.spec, self.tiers, self.reuse, self.totals = spec, tiers, reuse, Reuse()
        self.totals_in_blocks = Reuse()
        """For other clients to see. `totals` would show a hit on a guess at someone's text."""
        self.keeps_replies = tracker.places_snapshots
        self._tracker, self._device, self._memory = tracker, tiers.device, tiers.memory
        self._resumer = Resumer(spec, tiers, tracker)
        self._pages, self._states = tiers.memory.pools
        self._holding: set[Lease] = set()
        self._states_each = int(spec.state_bytes > 0)

    def open(
        self,
        prompt: Ints,
        salt: str = "",
        hints: Sequence[int] = (),
        *,
        reuse: bool = True,
        group: Hashable = None,
        pruning: Pruning | None = None,
        boundaries: Boundaries = ANYWHERE,
    ) -> Lease:
        """Announce a request. `hints` are boundaries at which later prompts may diverge.

        Without `reuse`, it neither reads what is cached nor adds to it.
        """
        tracked = self._track(prompt, salt, hints, boundaries) if reuse and self.reuse else None
        return Lease(salt, tracked, group, pruning, Prefetch())

    def open_for(
        self,
        errand: Errand,
        prompt: Ints,
        hints: Sequence[int],
        *,
        group: Hashable = None,
        pruning: Pruning | None = None,
    ) -> Lease:
        """Like `open`, for a request whose prefix a peer may compute."""
        if not self.reuse:
            salt, hints = f"private {secrets.token_hex(16)}", ()
        else:
            salt = errand.salt
        tracked = self._track(prompt, salt, hints, errand.boundaries)
        return Lease(salt, tracked, group, pruning, Prefetch(errand, is_private=not self.reuse))

    def acquire(self, lease: Lease, tokens: Ints, spare: tuple[int, int] = (0, 0)) -> bool:
        """Take memory for `tokens`, resuming as late as possible but before the last of them.

        False means no room, or `lease.loading`: ask again after a release or a transfer.
        `spare` more pages and states must fit as well, but are not taken.
        """
        if lease.loading:
            return False
        lease.fit_pruning(len(tokens), self.spec.page_size)
        num_pages, domains = self._pages_for(len(tokens) + lease.extra_tokens), self._memory.domains
        # With nothing else held, whatever fits the budget must start.
        alone = not self._holding and not self.tiers.num_transfers
        if alone and num_pages > self._device.max_pages():
            return False
        spare = (
            (0, 0)
            if alone
            else (ceil_div(spare[0], domains.count), ceil_div(spare[1], domains.count))
        )
        match = self._resumer.start(Want(lease, lease.keys_for(tokens), num_pages, spare, alone))
        if match is None:
            return False
        lease.room = 0
        self.extend(lease, len(tokens) + lease.extra_tokens)
        self._holding.add(lease)
        self._resumer.placement.live[lease.domain] += 1
        if (
            match.node is not None
            and match.node.point is not None
            and not lease.prefetch.is_private
        ):
            # A lower tier may have dropped its copy since.
            self.tiers.transfers.offer(match.node.point)
        if lease.reuse is None:
            lease.reuse = lease.account(len(tokens), stateless=not self._states_each)
            self.totals += lease.reuse
            self.totals_in_blocks += lease.reuse.in_blocks(self.spec.block_tokens)
        lease.prefetch.loads.clear()
        self._end_errand(lease)
        if lease.tracked:
            lease.wanted = {at for at in lease.tracked.points if match.length < at < len(tokens)}
            # Without state a hit can end at any block, and a snapshot there costs nothing.
            free = not self._states_each and match.length in lease.tracked.points
            # An empty tier means that it took the hit's last page over, and is writing to it.
            if free and self._device.tiers[lease.domain].nodes:
                self._publish(lease, tokens[: match.length], NO_IDS, Role.INNER)
        return True

    def extend(self, lease: Lease, num_tokens: int) -> bool:
        """Give `lease` room for `num_tokens` in all, or change nothing and return False."""
        stored = num_tokens - lease.dropped
        num_new = self._pages_for(stored) - len(lease.pages)
        if num_new > 0:
            home = self._home(lease, num_new)
            if not self._device.fits(home, num_new, 0):
                return False
            lease.pages = np.concatenate([lease.pages, self._device.allocate(home, num_new, 0)[0]])
        room = self.spec.pages_for(stored) * self.spec.page_size + lease.dropped
        lease.room = max(lease.room, room)
        return True

    def add_pages(self, leases: Sequence[Lease]) -> bool:
        """`extend` each lease by one page, in one allocation. All or nothing."""
        if self._pages.slot_bytes:
            new = self._device.page_each([self._home(lease, 1) for lease in leases])
            if new is None:
                return False
            for index, lease in enumerate(leases):
                lease.pages = np.concatenate((lease.pages, new[index : index + 1]))
        for lease in leases:
            lease.room += self.spec.page_size
        return True

    def blocks(self, lease: Lease, growing: Sequence[Lease]) -> bool:
        """After `add_pages(growing)` has failed: whether `lease` holds memory that they lack."""
        spare = self._device.spare_after([self._home(one, 1) for one in growing])
        held = {lease.domain, *self._pages.domains_of(lease.pages).tolist()}
        return min(spare) >= 0 or any(spare[domain] < 0 for domain in held)

    def prune(self, lease: Lease, dropped: int) -> None:
        """The extra pages now hold all but `dropped` tokens: let go of the others.

        Commit first. What was published stays exact, and nothing more will be.
        """
        first = len(lease.pages) - lease.extra_tokens // self.spec.page_size
        self._pages.unlease(lease.pages[:first])
        lease.pages, lease.room = lease.pages[first:], lease.extra_tokens + dropped
        lease.dropped, lease.extra_tokens, lease.exact_length = dropped, 0, 0

    def expect_fork(self, lease: Lease, position: int) -> None:
        """Another request will leave this one's prompt at `position`, which is still ahead."""
        if not self._tracker.places_snapshots:
            return
        served = any(0 <= position - other < MIN_GAIN_TOKENS for other in self._sure(lease))
        if lease.tracked and position < len(lease.tracked.hashes) and not served:
            self._tracker.mark(lease.tracked, position, Role.SHARED)
            lease.wanted.add(position)

    def reserve_snapshots(self, lease: Lease, start: int, end: int, spare_states: int = 0) -> None:
        """Add to `lease.snapshots` what a step from `start` to `end` should save, room allowing.

        Only essential snapshots may use the last `spare_states`.
        """
        if lease.tracked is None:
            return
        points = [lease.tracked.points[at] for at in sorted(lease.wanted) if start < at <= end]
        points.sort(key=lambda one: (one.role not in ESSENTIAL, one.role in SPECULATIVE))
        home, each = Home(lease.domain), self._states_each
        for point in points:
            needed = 1 if point.role in ESSENTIAL else 1 + spare_states
            if self._device.fits(home, 0, needed * each) and (
                point.role not in SPECULATIVE
                or self._memory.make_room(0, each, lease.domain)
                or self._device.tiers[lease.domain].ranking.prefers(point)
            ):
                lease.snapshots[point.position] = self._device.allocate(home, 0, each)[1]
            else:
                lease.wanted.remove(point.position)

    def commit(self, lease: Lease, tokens: Ints) -> None:
        """The steps that compute `tokens` have finished: publish the snapshots among them."""
        self._states.unlease(lease.source)
        lease.source = NO_IDS
        for position in sorted(lease.snapshots):
            if position <= len(tokens):
                state = lease.snapshots.pop(position)
                lease.wanted.discard(position)
                self._publish(lease, tokens[:position], state, Role.INNER)
                self._states.unlease(state)

    def pause(self, lease: Lease, tokens: Ints) -> None:
        """Give the memory back, but keep the live state, that of `tokens`, to `acquire` from."""
        within_block = len(tokens) % self.spec.block_tokens
        if within_block and lease.hit_length < len(tokens) and lease.may_share(len(tokens)):
            # Others can cause pauses, and could guess the few tokens from one to the next.
            lease.secret = len(tokens) - 1, -1 - secrets.randbits(KEY_BITS)
            keys, tokens = lease.keys_for(tokens), NO_IDS
            assert lease.tracked
            lease.tracked.boundaries = lease.boundaries.plus(len(keys))
            with self._tracker.passing(keys, lease.salt, Role.CONFIGURED) as point:
                self._store(lease, point, keys, lease.state)
        self._give_back(lease, tokens, Role.CONFIGURED)

    def release(self, lease: Lease, tokens: Ints = NO_IDS) -> None:
        """End `lease`. If its live state is exactly that of `tokens`, pass them to keep it."""
        if lease in self._holding:
            finished = lease.reuse is not None and len(tokens) >= lease.reuse.total
            role = lease.tracked.reply_role if finished and lease.tracked else Role.INNER
            self._give_back(lease, tokens if self._tracker.places_snapshots else NO_IDS, role)
        self._end_errand(lease)
        if lease.tracked:
            self._tracker.end(lease.tracked)

    def discard(self, lease: Lease) -> None:
        """End `lease`, and drop from every tier what it has added since its hit."""
        points = lease.tracked.points if lease.tracked else {}
        for tier in self.tiers.all:
            for position, point in points.items():
                if position > lease.hit_length and point in tier.nodes:
                    tier.remove(point)
        self.release(lease)

    def page_slots(self, pages: Ints) -> Ints:
        return self._pages.slot_of[pages]

    def state_slots(self, states: Ints) -> Ints:
        return self._states.slot_of[states]

    def _matches(self, tokens: Ints, salt: str, boundaries: Boundaries) -> list[Match]:
        """Each tier's best hit for a prompt."""
        boundaries = self._tracker.with_configured(boundaries, len(tokens))
        return [tier.tree.match(tokens[:-1], salt, boundaries) for tier in self.tiers.all]

    def _track(
        self, prompt: Ints, salt: str, hints: Sequence[int], boundaries: Boundaries
    ) -> TrackedRequest:
        boundaries = self._tracker.with_configured(boundaries.plus(*hints), len(prompt))
        known = max(match.known_length for match in self._matches(prompt, salt, boundaries))
        return self._tracker.begin(prompt, salt, hints, boundaries, known)

    def _sure(self, lease: Lease) -> list[int]:
        points = lease.tracked.points if lease.tracked else {}
        return [at for at in lease.wanted if points[at].role not in SPECULATIVE]

    def _pages_for(self, num_tokens: int) -> int:
        return self.spec.pages_for(num_tokens) if self._pages.slot_bytes else 0

    def _home(self, lease: Lease, more_pages: int) -> Home:
        return Home(lease.domain, self._device.outgrows_domain(len(lease.pages) + more_pages))

    def _end_errand(self, lease: Lease) -> None:
        if isinstance(lease.prefetch.pending, Fetch):
            self.tiers.exchange.leave(lease.prefetch.pending)
        lease.prefetch.pending = lease.prefetch.errand = None
        if lease.prefetch.is_private and lease.tracked:
            for tier in self._device.tiers:
                for point in tier.nodes.keys() & lease.tracked.points.values():
                    tier.remove(point)
            self._tracker.end(lease.tracked)
            lease.tracked = None

    def _give_back(self, lease: Lease, tokens: Ints, role: Role) -> None:
        if lease.hit_length < len(tokens) <= lease.exact_length:
            self._publish(lease, tokens, lease.state, role)
        self._holding.remove(lease)
        self._resumer.placement.live[lease.domain] -= 1
        self._pages.unlease(lease.pages)
        for state in (lease.state, lease.source, *lease.snapshots.values()):
            self._states.unlease(state)
        lease.pages = lease.state = lease.source = NO_IDS
        lease.snapshots, lease.wanted, lease.dropped = {}, set(), 0

    def _publish(self, lease: Lease, tokens: Ints, state: Ints, role: Role) -> None:
        """`role` applies if the policy has no point here yet."""
        if lease.tracked and tokens[-1] >= UNFINISHED_KEYS:
            self._store(lease, self._tracker.mark_end(lease.tracked, tokens, role), tokens, state)

    def _store(self, lease: Lease, point: Point, tokens: Ints, state: Ints) -> None:
        tier = self._device.tiers[lease.domain]
        tier.publish(point, tokens, lease.salt, lease.pages, state, lease.boundaries)
        self.tiers.transfers.offer(point)
