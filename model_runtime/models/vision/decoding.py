"""Reads a picture's file with Pillow."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS = 64_000_000
MAX_ASPECT = 200
_TURNED = (5, 6, 7, 8)  # the EXIF orientations that swap width and height


class BadPicture(ValueError):
    """Its message is the end of a sentence about the picture."""


def measure(data: bytes) -> tuple[int, int]:
    """The width and height as it is shown. It is decoded too, to find any damage."""
    with _opened(data) as image:
        width, height = image.size
        image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
        image.load()
        return (
            (height, width) if image.getexif().get(ExifTags.Base.Orientation) in _TURNED else (width, height)
        )


def decode(data: bytes) -> Image.Image:
    """Its first frame as a person sees it: upright, in RGB, and on white where it is transparent."""
    with _opened(data) as file:
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip at 255
            image = image.convert("I").point(lambda value: value / 257)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    too_large = f"has over {MAX_PIXELS:,} pixels"
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise BadPicture(f"{too_large}: it is {image.width:,} by {image.height:,}")
            if max(image.size) > MAX_ASPECT * min(image.size):
                raise BadPicture(f"is over {MAX_ASPECT} times as long as it is wide")
            yield image
    except BadPicture:
        raise
    except Image.DecompressionBombError:
        raise BadPicture(too_large) from None
    except UnidentifiedImageError:
        raise BadPicture("is not a PNG, JPEG, WebP or GIF file") from None
    except Exception as error:  # Pillow raises many kinds for a damaged file
        raise BadPicture(f"is damaged: {error}") from None
