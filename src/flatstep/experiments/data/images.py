"""Decoding of one image file of any mode and size."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from flatstep.errors import InputError
from flatstep.experiments.data.dataset import Array
from flatstep.experiments.image_format import ImageFormat

_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
# Above this mean value of its darkest channel, an image has little contrast on white.
_MAX_VALUE_ON_WHITE = 224
# Pillow keeps the high byte of 16-bit color. The raw mode of the other byte order selects the low.
_LOW_BYTE_SUFFIXES = {"16B": "16L", "16L": "16B", "16N": "16B"}


class HighBitDepthError(Exception):
    """An image has more than 8 bits per channel, and the format has no `white_level`."""


def read_image_size(file: str, *, is_rotated: bool) -> tuple[int, int]:
    """Return the (width, height) of the image, after its EXIF rotation if `is_rotated`."""
    with _open_image(file) as image:
        is_transposed = image.getexif().get(ExifTags.Base.Orientation) in _TRANSPOSING_ORIENTATIONS
        return (image.height, image.width) if is_rotated and is_transposed else image.size


def decode_image(file: str, image_format: ImageFormat) -> Array:
    """Return the resized and center-cropped image, as an HWC array with three channels."""
    size = image_format.width, image_format.height
    if image_format.dtype == "float32":
        return _decode_float_image(file, image_format)
    with _open_image(file) as image:
        if image_format.white_level is None and _has_high_bit_depth(image):
            raise HighBitDepthError
        image.draft(None, (2 * max(size),) * 2)  # JPEG supports decoding at a reduced size
        ImageOps.exif_transpose(image, in_place=True)
        rgb = _convert_to_rgb(image, image_format)
        return np.asarray(rgb if rgb.size == size else ImageOps.fit(rgb, size))


def read_high_depth_values(file: str) -> Array | None:
    """Return the unscaled HWC values of an image with more than 8 bits per channel, or None."""
    with _open_image(file) as image:
        if not _has_high_bit_depth(image):
            return None
        values = np.atleast_3d(np.asarray(ImageOps.exif_transpose(image), dtype=np.float32))
    if values.shape[2] > 1:
        values = values[..., :3] * 256 + _read_low_bytes(file)
    if not np.isfinite(values).all():
        raise InputError(f"The image {file!r} contains NaN or infinity.")
    return values


def _decode_float_image(file: str, image_format: ImageFormat) -> Array:
    assert image_format.white_level is not None
    if (values := read_high_depth_values(file)) is None:
        raise InputError(
            f"The image {file!r} has 8 bits per channel, and the training images have more bits "
            "and another range. Convert all images to one bit depth."
        )
    size, scale = (image_format.width, image_format.height), 255 / image_format.white_level
    planes = [ImageOps.fit(Image.fromarray(p * scale), size) for p in np.unstack(values, axis=2)]
    return np.broadcast_to(np.stack(list(map(np.asarray, planes)), 2), (*size[::-1], 3))


def _get_raw_mode(arguments: object) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _has_high_bit_depth(image: Image.Image) -> bool:
    raw_modes = (_get_raw_mode(tile.args) for tile in getattr(image, "tile", ()))
    return image.mode[0] in "IF" or any(mode[-3:] in _LOW_BYTE_SUFFIXES for mode in raw_modes)


def _read_low_bytes(file: str) -> Array:
    with _open_image(file) as image:
        tiles = image.tile  # type: ignore[attr-defined]
        raw_mode = _get_raw_mode(tiles[0].args)
        is_gray = raw_mode.startswith("LA")  # its four bytes are read as RGBA
        raw_mode = "RGBA" if is_gray else raw_mode[:-3] + _LOW_BYTE_SUFFIXES[raw_mode[-3:]]
        tiles[:] = [
            tile._replace(args=(raw_mode, *tile.args[1:]) if type(tile.args) is tuple else raw_mode)
            for tile in tiles
        ]
        return np.asarray(ImageOps.exif_transpose(image))[..., slice(1, 2) if is_gray else slice(3)]


def _convert_to_rgb(image: Image.Image, image_format: ImageFormat) -> Image.Image:
    if image.mode[0] in "IF":  # Pillow would clip integer and float modes instead of scaling them
        scaled = np.asarray(image, dtype=np.float32) * (255 / (image_format.white_level or 255))
        image = Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        color = "black" if image_format.version > 1 and _is_near_white(image) else "white"
        image = Image.alpha_composite(Image.new("RGBA", image.size, color), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _is_near_white(image: Image.Image) -> bool:
    red, green, blue, alpha = np.unstack(np.asarray(image), axis=2)
    darkest = np.minimum(np.minimum(red, green), blue)
    return bool(alpha.any() and np.average(darkest, weights=alpha) > _MAX_VALUE_ON_WHITE)


@contextmanager
def _open_image(file: str) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InputError(
            f"The image {file!r} has more than {Image.MAX_IMAGE_PIXELS:,} pixels. Downscale it."
        ) from error
    except UnidentifiedImageError as error:
        raise InputError(
            f"Cannot read the image {file!r}: it is corrupt, or in a format that Pillow does not "
            "support, such as HEIC. Convert it to PNG or JPEG, or remove it."
        ) from error
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"Cannot read the image {file!r}: {error}") from error


@contextmanager
def reject_oversized_images() -> Iterator[None]:
    """Make Pillow's size limit an error. Enter it in the thread that starts the decoding."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        yield
