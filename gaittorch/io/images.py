"""Read an image file or its pages as grayscale arrays in which the subject is bright."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageChops, ImageOps

from gaittorch.io.stacking import stack_frames
from gaittorch.transforms.masks import (
    MAX_LABELS,
    find_border_intensity,
    find_outline,
    get_border_pixels,
)
from gaittorch.transforms.samples import MAX_FRAMES, check_limits

WHITE_RGB = (255, 255, 255)
MIN_TRANSPARENT_BORDER_FRACTION = 0.25  # in a cutout
# A soft mask may be saved with black as its transparent color. It is then either bright except
# for a thin outline, or has a wide outline that fades to black everywhere.
MIN_BRIGHT_INTERIOR_FRACTION = 0.99
MIN_FADED_OUTLINE_FRACTION, MIN_BRIGHT_BODY_FRACTION = 0.9, 0.25
FRAME_DURATION_QUANTILE = 0.1  # of an animation's page durations; gives that of one frame
BIGTIFF_VERSION = 43


def read_image(path: Path, file_count: int) -> NDArray[Any]:
    """Return `(H, W)`, or `(T, H, W)` from several pages.

    Args:
        path: The image file.
        file_count: The number of files in its sequence. With 0, a single image is read as a GEI.
    """
    # Given a path, Pillow 12 memory-maps a TIFF, and corrupts one with a rotated orientation.
    with path.open("rb") as file, Image.open(file) as image:
        _check_header(image, file_count, path)  # before counting pages, which can be slow
        is_tiff = image.format == "TIFF"
        page_count = _count_tiff_pages(path) if is_tiff else getattr(image, "n_frames", 1)
        if page_count == 1:
            return (convert_frame if file_count else convert_gei)(_apply_orientation(image))
        pages = range(bool(image.info.get("default_image")), page_count)  # skips an APNG's poster
        durations = []

        def read_pages() -> Iterator[NDArray[Any]]:
            for page in pages:
                _check_header(image, len(pages), path)
                image.seek(page)
                _check_header(image, len(pages), path)
                yield convert_frame(_apply_orientation(image))
                durations.append(image.info.get("duration", 0))

        frames = stack_frames(read_pages(), len(pages), str(path))
    repeats = _count_repeats(np.array(durations))
    if repeats.max() == 1:
        return frames
    check_limits((int(repeats.sum()), *frames.shape[1:]), frames.itemsize, str(path))
    return frames.repeat(repeats, axis=0)


def convert_frame(image: Image.Image) -> NDArray[Any]:
    """Return a frame `(H, W)`: a cutout's alpha, or else the contrast with the background."""
    if _is_opaque_gray(image):
        return np.asarray(image)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
        if (box := alpha.getbbox()) is None:
            return np.asarray(alpha)
        if not _is_uniform(alpha.crop(box)):
            return _convert_cutout(image, np.asarray(alpha))
        if box != (0, 0, *image.size):  # an opaque image within a transparent margin
            left, top, right, bottom = box
            margins = (top, image.height - bottom), (left, image.width - right)
            return np.pad(_subtract_background(image.crop(box)), margins)
    return _subtract_background(image)


def convert_gei(image: Image.Image) -> NDArray[Any]:
    """Return a GEI `(H, W)`: the visible intensities, or the alpha if they are uniform."""
    if _is_opaque_gray(image):
        return np.asarray(image)
    if not image.has_transparency_data:
        return np.asarray(image.convert("L"))
    gray, alpha = map(np.asarray, image.convert("RGBA").convert("LA").split())
    if not _has_transparent_border(alpha):
        return gray
    visible = gray[alpha > 0]
    return alpha if (visible == visible[:1]).all() else np.where(alpha > 0, gray, 0)


def _is_opaque_gray(image: Image.Image) -> bool:
    # Converting the integer and float modes would clip them.
    return image.mode[0] in "IF" or (image.mode == "L" and not image.has_transparency_data)


def _is_uniform(channel: Image.Image) -> bool:
    minimum, maximum = channel.getextrema()
    return minimum == maximum


def _has_transparent_border(alpha: NDArray[Any]) -> bool:
    return bool(
        (get_border_pixels(alpha) <= alpha.max() // 2).mean() >= MIN_TRANSPARENT_BORDER_FRACTION
    )


def _convert_cutout(image: Image.Image, alpha: NDArray[Any]) -> NDArray[Any]:
    gray = image.convert("L")
    if not _has_transparent_border(alpha):  # the subject is transparent, or a few pixels are
        return alpha.max() - alpha if _is_uniform(gray) else _subtract_background(image)
    return np.asarray(gray) if _is_soft_mask(np.asarray(gray), alpha) else alpha


def _is_soft_mask(gray: NDArray[Any], alpha: NDArray[Any]) -> bool:
    opaque = alpha == 255
    if gray.max() < 255 or not np.array_equal(opaque, gray > 0):
        return False
    edge, bright = find_outline(opaque), gray > 127
    interior = opaque & ~edge
    if (bright & interior).sum() >= MIN_BRIGHT_INTERIOR_FRACTION * interior.sum():
        return True
    is_faded = (gray[edge] < 64).sum() >= MIN_FADED_OUTLINE_FRACTION * edge.sum()
    return bool(is_faded and bright.sum() >= MIN_BRIGHT_BODY_FRACTION * opaque.sum())


def _subtract_background(image: Image.Image) -> NDArray[Any]:
    """Return grays unchanged, and colors as their distance from a uniform background."""
    if image.mode == "1":
        return np.asarray(image.convert("L"))
    image = image.convert("RGB")
    colors = cast(list[tuple[int, tuple[int, ...]]], image.getcolors(256) or [])
    if len(colors) == 1:  # a blank frame of any color
        return np.zeros((image.height, image.width), np.uint8)
    if colors and all(len(set(color)) == 1 for _, color in colors):
        return np.asarray(image.getchannel(0))
    background = tuple(find_border_intensity(np.asarray(channel)) for channel in image.split())
    # A photograph's background is not uniform, unless overexposure has made it white.
    if None in background or (background == WHITE_RGB and not 0 < len(colors) <= MAX_LABELS):
        return np.asarray(image.convert("L"))
    background_image = Image.new("RGB", image.size, tuple(map(int, background)))
    difference = ImageChops.difference(image, background_image)
    red, green, blue = map(np.asarray, difference.split())
    distance = np.asarray(difference.convert("L"))
    return np.maximum(distance, (red | green | blue) > 0)  # no color may round to the background


def _check_header(image: Image.Image, frame_count: int, path: Path) -> None:
    itemsize = 4 if image.mode[0] in "IF" else 1
    check_limits((frame_count, image.height, image.width), itemsize, str(path))


def _apply_orientation(image: Image.Image) -> Image.Image:
    image.load()
    # Most masks have no metadata, and skip the EXIF lookup.
    if image.info and image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        return ImageOps.exif_transpose(image)
    return image


def _count_repeats(durations: NDArray[Any]) -> NDArray[np.int64]:
    """Return each page's frame count. Encoders merge identical frames into one longer page."""
    if not durations.any():
        return np.ones(len(durations), np.int64)
    frame_duration = np.quantile(durations[durations > 0], FRAME_DURATION_QUANTILE, method="lower")
    return np.maximum(1, np.rint(durations / frame_duration)).astype(np.int64)


def _count_tiff_pages(path: Path) -> int:
    """Count up to `MAX_FRAMES + 1` pages. Pillow's own count takes quadratic time."""
    with path.open("rb") as file:
        byte_order = "<" if file.read(2) == b"II" else ">"

        def read_int(code: str) -> int:
            return struct.unpack(byte_order + code, file.read(struct.calcsize(code)))[0]

        is_bigtiff = read_int("H") == BIGTIFF_VERSION
        file.seek(8 if is_bigtiff else 4)
        count_code, entry_bytes, offset_code = ("Q", 20, "Q") if is_bigtiff else ("H", 12, "I")
        seen: set[int] = set()
        while len(seen) <= MAX_FRAMES and (offset := read_int(offset_code)) and offset not in seen:
            seen.add(offset)
            file.seek(offset)
            file.seek(read_int(count_code) * entry_bytes, 1)
        return len(seen)
