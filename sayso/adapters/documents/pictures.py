"""Converts a picture to a size and format that models accept. This runs in the child process."""

import io

import filetype  # type: ignore[import-untyped]
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from sayso.adapters.child_process import MissingParser, Unreadable
from sayso.runtime.core import diagnostics
from sayso.runtime.core.i18n import Text

LONGEST_SIDE = 1568  # Providers scale anything larger down themselves.
MAX_BYTES = 2**20
FORMATS: tuple[str, ...] = ("PNG", "JPEG", "GIF", "WEBP", "AVIF", "BMP", "TIFF")


def convert(data: bytes) -> bytes:
    kind, formats = filetype.guess_mime(data), FORMATS
    if data[4:8] == b"ftyp" and kind != "image/avif":
        if extra := diagnostics.missing_extra("documents", "pi_heif"):
            raise MissingParser(f"It needs {extra}")
        import pi_heif

        pi_heif.register_heif_opener(decode_threads=1)  # Each thread would reserve memory.
        formats += ("HEIF",)
    try:
        image = Image.open(io.BytesIO(data), formats=formats)
        return _downscale(image, data)
    except UnidentifiedImageError:
        if kind and kind.removeprefix("image/").upper() not in FORMATS:
            raise Unreadable(
                Text(
                    "It is a picture that Sayso cannot open ({kind}). Save it as PNG or JPEG.",
                    kind=kind,
                )
            ) from None
        raise Unreadable("It is damaged, or a kind of picture that Sayso cannot open.") from None
    except OSError as error:
        raise Unreadable(Text("The picture could not be decoded ({error}).", error=error)) from None
    except Image.DecompressionBombError:
        raise Unreadable("It is too large: it has over 178 million pixels.") from None


def _downscale(image: Image.Image, data: bytes) -> bytes:
    small = max(image.size) <= LONGEST_SIDE and len(data) <= MAX_BYTES
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    image.load()  # A picture that is cut short fails here, not at the provider.
    upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    if small and upright and image.format in ("PNG", "JPEG") and image.mode != "CMYK":
        return data
    colours = ImageOps.exif_transpose(image).convert("RGBA")
    flat = Image.alpha_composite(Image.new("RGBA", colours.size, "white"), colours).convert("RGB")
    if (
        image.format not in ("JPEG", "MPO", "HEIF")
        and len(sharp := _encode(flat, "PNG")) <= MAX_BYTES
    ):
        return sharp
    return _encode(flat, "JPEG")


def _encode(image: Image.Image, kind: str) -> bytes:
    image.save(out := io.BytesIO(), kind, quality=85)
    return out.getvalue()
