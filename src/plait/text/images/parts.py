"""Takes the image out of a content part. A URL or a path is refused, never followed."""

import base64
import io
from collections.abc import Mapping
from typing import Any

from PIL import Image

from plait.text.images.decoding import BadImage, check_pixels, reading, upright_rgb

MAX_IMAGE_BYTES = 32 << 20
# OpenAI's two APIs use the first, transformers the next two, and vLLM the last.
_KEYS = ("image_url", "image", "url", "image_pil")


def file_in(part: Mapping[str, Any]) -> bytes:
    """The bytes of an image file. A Pillow image is saved as one, without loss."""
    given = next((part[key] for key in _KEYS if part.get(key) is not None), None)
    if isinstance(given, Mapping):
        given = given.get("url")
    if isinstance(given, Image.Image):
        return _as_png(given)
    if isinstance(given, str):
        given = _from_url(given)
    if not isinstance(given, bytes | bytearray):
        raise BadImage(f"has no data in its {part['type']} part. Send a data: URL with base64")
    if len(given) > MAX_IMAGE_BYTES:
        raise BadImage(f"has {len(given)} bytes, and the limit is {MAX_IMAGE_BYTES}")
    return bytes(given)


def _from_url(url: str) -> bytes:
    header, _, data = url.partition(",")
    if header[:5].lower() != "data:" or header[-7:].lower() != ";base64":
        raise BadImage(
            "must come as data, such as data:image/png;base64,... "
            "plait fetches no URL and opens no path"
        )
    try:
        # Line breaks and spare padding are skipped.
        return base64.b64decode(data + "==")
    except ValueError as error:
        raise BadImage(f"is not valid base64: {error}") from None


def _as_png(image: Image.Image) -> bytes:
    check_pixels(image)
    with reading():
        upright_rgb(image.copy()).save(file := io.BytesIO(), "PNG", compress_level=0)
    return file.getvalue()
