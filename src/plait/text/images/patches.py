"""Cuts an image into the patches that the vision tower takes."""

import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from plait.config.checkpoint import Checkpoint
from plait.config.image_processor import load_image_processor
from plait.text.images.decoding import BadImage, decoded, opened

Patches = NDArray[np.uint8]
"""[patches, 3, pixels in a patch]. The tower rescales and normalises them."""

_SKIPPED = dict.fromkeys(("do_convert_rgb", "do_resize", "do_rescale", "do_normalize"), False)
# Of tokens. The processor makes several copies in float32, which are quick only while small.
_STRIP_ROWS = 4


class Grid(NamedTuple):
    """An image's size in tokens."""

    rows: int
    columns: int

    @property
    def num_tokens(self) -> int:
        return self.rows * self.columns


class Patcher:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._processor = load_image_processor(checkpoint)
        # A file of a few kilobytes can take a gigabyte to decode and resize.
        self._turns = threading.Semaphore(4)

    def count_tokens(self, file: bytes) -> int:
        """From the header alone. Turning an image upright does not change the count."""
        width, height = opened(file).size
        try:
            patches = self._processor.get_number_of_image_patches(height, width, {})
        except ValueError as error:
            raise BadImage(f"cannot be resized: {error}") from None
        return patches // self._processor.merge_size**2

    def cut(self, file: bytes) -> tuple[Grid, Patches]:
        side = self._processor.patch_size * self._processor.merge_size
        with self._turns:
            image, step = self._resized(decoded(file), side), _STRIP_ROWS * side
            width, height = image.size
            boxes = ((0, top, width, min(top + step, height)) for top in range(0, height, step))
            values = np.concatenate([self._patches(image.crop(box)) for box in boxes])
        return Grid(height // side, width // side), values.reshape(len(values), 3, -1)

    def _patches(self, strip: Image) -> Patches:
        # The tower repeats the frame itself. So these are an eighth of the usual bytes.
        made = self._processor(strip, **_SKIPPED, temporal_patch_size=1)
        return made["pixel_values"].astype(np.uint8)

    def _resized(self, image: Image, side: int) -> Image:
        """As the processor would, but without its slow copies to NumPy and back."""
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        own = self._processor
        limits = own.size.shortest_edge, own.size.longest_edge
        height, width = smart_resize(image.height, image.width, side, *limits)
        return image.resize((width, height), own.resample)
