"""Gives each image its run of tokens, where the chat template wrote one placeholder."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from plait.errors import RequestError
from plait.text.images.patches import Patches
from plait.text.images.reader import ReadImage


@dataclass(frozen=True)
class PromptImage:
    start: int
    """Its first token in the prompt. It has `rows * columns`."""
    rows: int
    columns: int
    digest: bytes
    """The SHA-256 of its file."""
    patches: Callable[[], Patches]
    """For an image that was seen before, each call decodes it: keep it off the event loop."""


class ChatTokens(NamedTuple):
    token_ids: list[int]
    hints: list[int]
    joints: list[int]
    """The start and the end of what the template has written between each two messages."""
    images: tuple[PromptImage, ...] = ()


def with_images(chat: ChatTokens, images: Sequence[ReadImage], placeholder: int) -> ChatTokens:
    tokens = np.array(chat.token_ids)
    places = np.flatnonzero(tokens == placeholder)
    if len(places) != len(images):
        raise RequestError(
            f"The chat has {len(images)} images, but its template shows {len(places)}.", "messages"
        )
    widths = np.ones_like(tokens)
    widths[places] = [image.grid.num_tokens for image in images]
    moved = [0, *itertools.accumulate(widths.tolist())]
    placed = tuple(
        PromptImage(moved[place], *image.grid, image.digest, image.patches)
        for place, image in zip(places, images, strict=True)
    )
    hints, joints = ([moved[at] for at in own] for own in (chat.hints, chat.joints))
    return ChatTokens(tokens.repeat(widths).tolist(), hints, joints, placed)
