"""Pictures, made fit for a model. Only the child imports this."""

import io

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from sayso.adapters.child import Unreadable

LONGEST_SIDE = 1568  # Providers scale anything larger down themselves.
MAX_BYTES = 2**20
FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "AVIF", "BMP", "TIFF")


def fitted(data: bytes) -> bytes:
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        raise Unreadable(f"It is damaged, or not a picture in {', '.join(FORMATS)}.") from None
    except Image.DecompressionBombError:
        raise Unreadable("It is too large: it has over 178 million pixels.") from None
    small = max(image.size) <= LONGEST_SIDE and len(data) <= MAX_BYTES
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    image.load()  # A picture that is cut short fails here, not at the provider.
    upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    if small and upright and image.format in ("PNG", "JPEG") and image.mode != "CMYK":
        return data
    colours = ImageOps.exif_transpose(image).convert("RGBA")
    flat = Image.alpha_composite(Image.new("RGBA", colours.size, "white"), colours).convert("RGB")
    if image.format not in ("JPEG", "MPO") and len(sharp := _saved(flat, "PNG")) <= MAX_BYTES:
        return sharp
    return _saved(flat, "JPEG")


def _saved(image: Image.Image, kind: str) -> bytes:
    image.save(out := io.BytesIO(), kind, quality=85)
    return out.getvalue()
