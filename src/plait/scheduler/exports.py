"""A prefill worker's side of disaggregation: prompts that are computed for a decode worker."""

from dataclasses import astuple, dataclass

import msgspec

from plait.cache.manager import CacheManager
from plait.cache.ops import Errand
from plait.cache.pool import NO_IDS
from plait.scheduler.images import Image
from plait.scheduler.sequence import Running, Sequence

# A hint this near the end is where the next turn will resume, so the state is fetched there.
_MAX_TAIL_TOKENS = 16
# Their patches then take 48 MiB, and an order may have 64.
_MAX_ORDERED_IMAGE_TOKENS = 16384


@dataclass(frozen=True)
class OrderedImages:
    """What an order carries beside its keys, if its prompt has images."""

    prompt: bytes
    images: tuple[Image, ...]
    patches: dict[int, bytes]
    """By index, for the images past the decode worker's own hit."""


def may_order(sequence: Sequence) -> bool:
    """Whether it has a prefill worker, and not too many new images for one order."""
    new = sequence.images.after(sequence.claim.length) if sequence.images else ()
    num_tokens = sum(image.rows * image.columns for _, image in new)
    return sequence.request.peer is not None and num_tokens <= _MAX_ORDERED_IMAGE_TOKENS


def errand_for(sequence: Sequence, fresh_tokens: int) -> Errand | None:
    """What a decode worker asks for. It computes the last tokens itself, and so needs no logits."""
    request, length = sequence.request, len(sequence.request.prompt) - fresh_tokens
    if length < 1 or not may_order(sequence):
        return None
    near = [at for at in request.hints if length - _MAX_TAIL_TOKENS < at <= length]
    length = max(near, default=0) or length
    if request.images and request.images[-1].end > length:
        return None
    # An MTP head's KV at a position depends on the token after it.
    keys, attachment = sequence.tokens[: length + 1], b""
    if sequence.images:
        patches = {index: one.tobytes() for index, one in sequence.images.patches.items()}
        prompt = request.prompt[: length + 1].astype("<i4").tobytes()
        attachment = msgspec.msgpack.encode(OrderedImages(prompt, request.images, patches))
    hints = tuple(at for at in request.hints if at <= length)
    about = request.salt, hints, request.conversation, request.peer
    return Errand(0, length, keys, *about, attachment=attachment, boundaries=request.boundaries)


def offer_computed(cache: CacheManager, running: Running, computed: int) -> bool:
    """Offer the pages that are new and whole; at the end, all the rest. Returns whether it is."""
    lease, export, size = running.lease, running.sequence.request.export, cache.spec.page_size
    assert export and lease.reuse
    ended = computed == running.sequence.end
    length = computed if ended else computed // size * size
    if ended or length > running.offered:
        first = running.offered // size
        state = lease.source if computed == lease.hit_length else lease.state
        ids = lease.pages[first : cache.spec.pages_for(length)], state if ended else NO_IDS
        # The receiver infers `bypassed`, the last count, from the others being 0.
        errand = Errand(export, length, reuse=astuple(lease.reuse)[:-1] if ended else ())
        cache.tiers.exchange.offer(errand, first, ids)
        running.offered = length
    return ended
