"""Decoding of image files to uint8 arrays."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tensortree.data.image_cache import LazyArray
from tensortree.data.pixel_ranges import (
    PixelRanges,
    SampleType,
    find_inlier_range,
    fit_pixel_range,
    scale_to_uint8,
    select_bounds,
)
from tensortree.errors import TensortreeError

if TYPE_CHECKING:
    from PIL import Image, ImageFile

type ImageShape = tuple[int, int, int]  # height, width, channels

DEFAULT_MAX_SIDE_LENGTH = 64
MAX_PIXEL_COUNT = 2**28
_FORMATS = ["AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP"]
_EXIF_ORIENTATION_TAG = 274
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_PNG_ORIENTATION_MARKERS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")
# Pillow keeps only the high byte of 16-bit color. Each raw mode maps to one that selects the low byte.
_LOW_BYTE_RAW_MODES = {"LA;16B": "RGBA"} | {
    f"{mode};16{order}": f"{mode};16{opposite_order}"
    for mode in ("RGB", "RGBA", "RGBX")
    for order, opposite_order in {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}.items()
}


def measure_images(files: list[Path]) -> LazyArray:
    """Return `(height, width, has_color, is_float, minimum, maximum, *inlier_range)` for each file.

    The last four values are NaN for an 8-bit image, whose pixels are not decoded.
    """
    return LazyArray((len(files), 8), np.float64, lambda index: _measure_image(files[index]))


def decode_images(files: list[Path], shape: ImageShape, ranges: PixelRanges) -> LazyArray:
    """Return the images as uint8, rotated by their orientation and resized to `shape`."""
    return LazyArray((len(files), *shape), np.uint8, lambda index: _decode_image(files[index], shape, ranges))


def infer_image_shape(measurements: np.ndarray, size: int | Sequence[int] | None) -> ImageShape:
    """Return the shape to decode to: `size` or the scaled median size, with 3 channels if any has color."""
    median_size = np.median(measurements[:, :2], axis=0)
    default_size = np.maximum(median_size * min(1, DEFAULT_MAX_SIDE_LENGTH / median_size.max()), 1).round()
    height, width = map(int, np.broadcast_to(size or default_size, 2))
    return height, width, 3 if measurements[:, 2].any() else 1


def infer_pixel_ranges(measurements: np.ndarray) -> PixelRanges:
    """Return one range for all integer images with more than 8 bits, and one for all float images."""
    wide_images = measurements[~np.isnan(measurements[:, 4])]
    is_float, bounds = wide_images[:, 3], wide_images[:, 4:]
    masks: dict[SampleType, np.ndarray] = {"integer": is_float == 0, "float": is_float == 1}
    return {
        sample_type: fit_pixel_range(sample_type, *select_bounds(bounds[mask]))
        for sample_type, mask in masks.items()
        if mask.any()
    }


@contextlib.contextmanager
def allow_large_images() -> Iterator[None]:
    """Raise Pillow's global pixel limit, which rejects 200-megapixel photos, within this context."""
    from PIL import Image

    previous_limit = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = previous_limit and max(previous_limit, MAX_PIXEL_COUNT)
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = previous_limit


@contextlib.contextmanager
def _open_image(file: Path) -> "Iterator[ImageFile.ImageFile]":
    """Open `file`, and report any decoder error in the context with the file's path."""
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(file, formats=_FORMATS) as image:
            if Image.MAX_IMAGE_PIXELS and image.width * image.height > Image.MAX_IMAGE_PIXELS:
                raise ValueError(f"{image.width}x{image.height} exceeds {Image.MAX_IMAGE_PIXELS:,} pixels")
            yield image
    except Exception as error:  # each Pillow decoder raises different exception types
        is_unidentified = isinstance(error, UnidentifiedImageError)
        cause = f"expected one of the formats {', '.join(_FORMATS)}" if is_unidentified else error
        raise TensortreeError(f"{file} cannot be read as an image ({cause}). Fix or remove it.") from None


def _measure_image(file: Path) -> np.ndarray:
    with _open_image(file) as image:
        has_color = image.getbands()[0] not in ("1", "L", "I", "F")
        if (samples := _read_wide_samples(file, image, include_color=True)) is not None:
            is_float = samples.dtype.kind == "f"
            bounds = samples.min(), samples.max(), *find_inlier_range(samples)
            return np.array([*samples.shape[:2], has_color, is_float, *bounds], float)
        width, height = image.size[::-1] if _is_transposed(file, image) else image.size
        return np.array([height, width, has_color, False, *[np.nan] * 4])


def _is_transposed(file: Path, image: "Image.Image") -> bool:
    """Return whether the orientation swaps the width and the height of `image.size`."""
    if image.format == "TIFF" or image.width == image.height:  # Pillow rotates a TIFF's size itself
        return False
    if image.format == "PNG":  # `getexif` decodes the pixels, because the metadata may follow them
        content = file.read_bytes()
        if not any(marker in content for marker in _PNG_ORIENTATION_MARKERS):
            return False
    return image.getexif().get(_EXIF_ORIENTATION_TAG) in _TRANSPOSED_ORIENTATIONS


def _decode_image(file: Path, shape: ImageShape, ranges: PixelRanges) -> np.ndarray:
    from PIL import Image, ImageOps

    with _open_image(file) as source:
        source.draft(None, (2 * max(shape[:2]),) * 2)  # JPEG decoding is much faster at a reduced scale
        samples = _read_wide_samples(file, source, include_color="integer" in ranges)
        image = ImageOps.exif_transpose(source)
    if samples is not None:
        alpha = image.getchannel("A") if image.mode == "RGBA" else None
        image = Image.fromarray(scale_to_uint8(samples, ranges, file))
        if alpha:
            image.putalpha(alpha)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if shape[2] == 1 else "RGB")
    return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR)).reshape(shape)


def _read_wide_samples(file: Path, image: "ImageFile.ImageFile", include_color: bool) -> np.ndarray | None:
    """Return the rotated samples, without alpha, if they have more than 8 bits, and otherwise None."""
    from PIL import ImageOps

    if image.mode.startswith(("I", "F")):
        samples = np.asarray(ImageOps.exif_transpose(image))
        if not np.isfinite(samples).all():
            raise ValueError("it has pixels that are NaN or infinite")
        return samples
    if not include_color or (raw_mode := _get_raw_mode(image)) not in _LOW_BYTE_RAW_MODES:
        return None
    high_bytes, low_bytes = (_decode_raw(file, mode) for mode in (raw_mode, _LOW_BYTE_RAW_MODES[raw_mode]))
    if raw_mode == "LA;16B":  # as RGBA, the second channel is the low byte of the gray value
        low_bytes = low_bytes[..., 1:2]
    return np.asarray(high_bytes[..., :3].astype(np.uint16) << 8 | low_bytes[..., :3])


def _get_raw_mode(image: "ImageFile.ImageFile") -> str:
    """Return Pillow's name for the layout of the samples in the file."""
    if image.format not in ("PNG", "PPM", "TIFF") or not image.tile:
        return image.mode
    tile = image.tile[0]
    if (tile.codec_name, tile.args) == ("ppm", ("RGB", 65_535)):
        return "RGB;16B"
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def _decode_raw(file: Path, raw_mode: str) -> np.ndarray:
    """Return the rotated pixels of `file`, unpacked with `raw_mode` instead of the file's own."""
    from PIL import Image, ImageOps

    with Image.open(file, formats=_FORMATS) as image:
        for index, tile in enumerate(image.tile):
            if tile.codec_name == "ppm":
                tile = tile._replace(codec_name="raw", args=None)
            arguments = (raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode
            image.tile[index] = tile._replace(args=arguments)
        return np.asarray(ImageOps.exif_transpose(image))
