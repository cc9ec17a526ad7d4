"""An image file's bytes into pixels, within limits."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

# Pillow knows dozens more, whose readers are less tried. One of them runs Ghostscript.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MAX_IMAGE_PIXELS = 1 << 26


class BadImage(Exception):
    """Its message goes on from "Image 3"."""


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise BadImage(f"is damaged, or in none of the formats {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise BadImage(f"has far more pixels than the limit of {MAX_IMAGE_PIXELS}") from None
    except Exception as error:  # Pillow's readers raise many types, down to SyntaxError.
        raise BadImage(f"cannot be read: {error}") from None


def check_pixels(image: Image.Image) -> None:
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise BadImage(
            f"has {image.width} by {image.height} pixels, and the limit is {MAX_IMAGE_PIXELS}"
        )


def opened(file: bytes) -> Image.Image:
    """Reads only the header."""
    with reading():
        image = Image.open(io.BytesIO(file), formats=FORMATS)
    check_pixels(image)
    return image


def decoded(file: bytes) -> Image.Image:
    # Only `verify` reads a PNG's checksums, and it leaves the image unusable.
    checked, image = opened(file), opened(file)
    with reading():
        checked.verify()
        return upright_rgb(image)


def upright_rgb(image: Image.Image) -> Image.Image:
    """It may change `image`, since each copy of a screenshot takes milliseconds."""
    image.load()
    # Pillow turns the pixels and then writes the EXIF data again, which odd tags make it fail at.
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16"):
        # Pillow would clip these to 255, which leaves nearly every pixel white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    # Some versions of transformers drop transparency, and dark text on it then vanishes. Doing
    # this here also gives a file the same pixels under all of them, as a cache's key needs.
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
