"""Any image file becomes bytes ``[height, width, channels]``, as a viewer would show it."""

import io
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
from PIL import ExifTags, Image, ImageOps

from lightning_glorot._utils.errors import InputError
from lightning_glorot._utils.text import printable
from lightning_glorot.datamodules.files.source import Row

MOST_PIXELS = 170_000_000
LONGEST_DEFAULT_SIDE = 224
_WHITES = (1, 255, 65535)


class Unreadable(InputError):
    """A file that is no image, or a damaged one."""


class BrighterThanWhite(InputError):
    """A 32-bit image shows that the whole set has a larger range than was assumed."""

    def __init__(self, mode: str, white: float) -> None:
        self.mode, self.white = mode, white


def decode(
    row: Row, size: tuple[int, int], channels: int | None, whites: Mapping[str, float]
) -> tuple[np.ndarray, int]:
    """Scale and crop to ``size``, (height, width). With ``channels=None``, grey stays grey.

    ``whites`` has the value of white for each 32-bit mode, which no file states.

    Also returns the image's key, a checksum of its grey levels at full size. No option and no other
    image changes that, and copies in other lossless formats share it.
    """
    try:
        with _open(row) as file:
            ImageOps.exif_transpose(file, in_place=True)
            image = _opaque_bytes(file, row.name, whites)
            grey = image if image.mode == "L" else image.convert("L")
            alone = _opaque_bytes(file, row.name, None) if _is_32_bit(file) else grey
            key = zlib.crc32(alone.tobytes())
            image = grey if channels == 1 else image
            if image.size != size[::-1]:
                image = ImageOps.fit(image, size[::-1], Image.Resampling.BICUBIC)
            pixels = np.asarray(image).reshape(*size, -1)
    except InputError:
        raise
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise Unreadable(
            f"Cannot read the image {printable(row.name)} ({type(error).__name__}). Fix or remove "
            "it, or set skip_unreadable=True."
        ) from error
    return pixels[..., :1] if (pixels == pixels[..., :1]).all() else pixels, key


def usual_size(rows: Iterable[Row]) -> tuple[int, int]:
    """The commonest (height, width) of these images, scaled down if it is large."""
    sizes: Counter[tuple[int, int]] = Counter()
    for row in rows:
        try:
            with _open(row) as image:
                on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
                sizes[image.size if on_its_side else image.size[::-1]] += 1
        except InputError:
            raise
        except Exception:
            continue  # ``decode`` will name it.
    height, width = max(sorted(sizes), key=sizes.__getitem__, default=(1, 1))
    shrink = min(1, LONGEST_DEFAULT_SIDE / max(height, width))
    return max(1, round(height * shrink)), max(1, round(width * shrink))


def _open(row: Row) -> Image.Image:
    """Read the header alone, and refuse a huge image before it takes any memory."""
    try:
        image = Image.open(io.BytesIO(row.data) if isinstance(row.data, bytes) else row.data or "")
        if image.width * image.height <= MOST_PIXELS:
            return image
        image.close()
    except Image.DecompressionBombError:
        pass
    raise InputError(f"{printable(row.name)} has more than {MOST_PIXELS:,} pixels. Scale it down.")


def _is_32_bit(image: Image.Image) -> bool:
    """Pillow also opens the 16-bit images of other formats in its 32-bit integer mode."""
    return image.mode == "F" or (image.mode == "I" and image.format == "TIFF")


def _opaque_bytes(image: Image.Image, name: str, whites: Mapping[str, float] | None) -> Image.Image:
    """Mode L or RGB. Pillow's own conversion would clip deep images, not scale them.

    Without ``whites``, a 32-bit image gets the least white that covers its own values.
    """
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image)
        if not (values.min() >= 0 and values.max() <= _WHITES[-1]):
            raise Unreadable(
                f"The 32-bit image {printable(name)} has values from {values.min():g} to "
                f"{values.max():g}. Scale them into the range 0 to 1, 255 or 65,535."
            )
        least = min(w for w in _WHITES if w >= values.max()) if _is_32_bit(image) else _WHITES[-1]
        white = whites[image.mode] if whites and _is_32_bit(image) else least
        if least > white:
            raise BrighterThanWhite(image.mode, least)
        return Image.fromarray(np.rint(values / white * 255).astype(np.uint8))
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("L", "RGB") else image.convert("RGB")
