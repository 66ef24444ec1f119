"""Read a silhouette sequence or a GEI from a file or a directory."""

import os
import re
import stat
import struct
import warnings
import zlib
from collections.abc import Iterable
from pathlib import Path
from tokenize import TokenError
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError
from torch import Tensor

from gaittorch.errors import GaitWarning, TooLargeError, UnusableWalkError
from gaittorch.io.arrays import read_npy, read_npz, read_pickle
from gaittorch.io.images import read_image
from gaittorch.io.stacking import stack_frames
from gaittorch.transforms.samples import MAX_GRAY_BORDER_FRACTION, as_tensor, check_limits, is_gei
from gaittorch.utils.formats import (
    PICKLE_SUFFIX,
    RGB_IMAGE_SUFFIXES,
    STILL_SUFFIXES,
    SUFFIXES,
    describe_unsupported_file,
    is_recording_file,
)
from gaittorch.utils.labels import get_natural_sort_key

MIN_PHOTOGRAPH_INTENSITIES = 16  # distinct values
# Pillow, NumPy and zipfile report a damaged file with any of these.
DECODING_ERRORS = (
    *(OSError, ValueError, SyntaxError, EOFError, TypeError, LookupError, TokenError),
    *(OverflowError, struct.error, BadZipFile, zlib.error, RuntimeError, MemoryError),
)
_GEI_NAME = re.compile(r"(?i)(?:.*[-_. ])?gei\.\w+")  # GREW stores a GEI among the frames
_READERS = {".npy": read_npy, ".npz": read_npz, PICKLE_SUFFIX: read_pickle}


def read_sequence(path: str | os.PathLike[str]) -> Tensor:
    """Read a silhouette sequence from a directory of frames or from one file.

    Part labels, colored masks and cutouts become white on black, EXIF orientation is applied, and
    crops of different sizes are padded to one size. A damaged frame in a directory becomes a blank
    frame, with a warning, so that the timing is preserved.

    Args:
        path: A directory of frames, read in natural order; or an animation, multi-page TIFF,
            `.npy`, `.npz` or `.pkl` file, which may be alone in a directory.

    Returns:
        Intensities `(T, H, W)` on the CPU, as uint8, float32 or float64.

    Raises:
        FileNotFoundError: If `path` does not exist.
        UnusableWalkError: If it cannot be decoded, or exceeds the size limits.

    Examples:
        >>> from tempfile import TemporaryDirectory
        >>> with TemporaryDirectory() as directory:
        ...     np.save(Path(directory, "walk.npy"), np.zeros((30, 64, 44), np.uint8))
        ...     read_sequence(directory).shape
        torch.Size([30, 64, 44])
    """
    sample = read_sample(Path(path))
    return sample[None] if sample.ndim == 2 else sample


def read_sample(path: Path) -> Tensor:
    """Read a sequence `(T, H, W)`, or a GEI `(H, W)` if `path` is a file with one image."""
    if stat.S_ISDIR(path.stat().st_mode):  # unlike `is_dir`, this raises for a missing path
        return as_tensor(_read_directory(path), str(path))
    array = _read_file(path, file_count=0)
    if array.ndim == 3 and len(array) == 1:  # one frame, or a GEI with a channel axis
        image = as_tensor(array[0], str(path))
        if is_gei(image):
            return image
    return as_tensor(array, str(path))


def filter_sample_names(names: Iterable[str]) -> list[str]:
    """Return the names of visible images and arrays, or of pickles if there are none.

    Among frames, a pickle is another tool's metadata.
    """
    visible = [name for name in names if not name.startswith(".")]
    images = [name for name in visible if name.lower().endswith(SUFFIXES)]
    return images or [name for name in visible if name.lower().endswith(PICKLE_SUFFIX)]


def filter_clip_names(directory: Path, names: Iterable[str]) -> list[str]:
    """Return the sorted names of visible videos and `.passes` files."""
    return sorted(
        name for name in names if not name.startswith(".") and is_recording_file(directory / name)
    )


def contains_photographs(directory: Path, names: list[str]) -> bool:
    """Return whether the images are photographs. Decoding one silhouette is enough for False."""
    names = sorted(name for name in names if name.lower().endswith(RGB_IMAGE_SUFFIXES))
    if len(names) < 2:
        return False
    results = (_is_photograph(directory / names[len(names) * i // 4]) for i in (2, 1, 3))
    readable = (result for result in results if result is not None)
    return next(readable, False) and all(readable)


def _is_photograph(path: Path) -> bool | None:
    try:
        image = _read_file(path, file_count=1)
    except UnusableWalkError:
        return None
    borders, max_value = image[..., [0, -1]], image.max()
    gray_fraction = ((borders > 0.05 * max_value) & (borders < 0.98 * max_value)).mean()
    is_shaded = image.ndim == 2 and gray_fraction > MAX_GRAY_BORDER_FRACTION
    return bool(is_shaded and len(np.unique(image)) >= MIN_PHOTOGRAPH_INTENSITIES)


def _read_directory(directory: Path) -> NDArray[Any]:
    entries = os.listdir(directory)  # noqa: PTH208 - a Path for each frame would cost more
    names = sorted(filter_sample_names(entries), key=get_natural_sort_key)
    names = [name for name in names if not _GEI_NAME.fullmatch(name)] or names
    if not names:
        raise UnusableWalkError(str(directory), _explain_no_frames(directory, entries))
    check_limits((len(names), 1, 1), 1, str(directory))
    errors = []

    def read_frame(name: str) -> NDArray[Any] | None:
        try:
            array = _read_file(directory / name, file_count=len(names))
        except TooLargeError:
            raise
        except UnusableWalkError as error:
            if len(names) == 1 and not name.lower().endswith(STILL_SUFFIXES):
                raise
            errors.append(str(error))
            return None
        if array.ndim == 2 or len(array) == 1:
            return array.reshape(array.shape[-2:])
        if len(names) > 1:
            raise UnusableWalkError(str(directory), f"{name} is a whole walk, not a frame")
        return array

    frames: Iterable[NDArray[Any] | None] = map(read_frame, names)
    if len(names) == 1:
        [only] = frames = list(frames)
        if only is not None and only.ndim == 3:
            return only
    sequence = stack_frames(frames, len(names), str(directory))
    if errors:
        count = "the frame is" if len(errors) == 1 else f"{len(errors)} damaged frames are"
        warnings.warn(GaitWarning(f"{errors[0]}; {count} left out", "damaged frame"), stacklevel=4)
    return sequence


def _explain_no_frames(directory: Path, entries: list[str]) -> str:
    if subdirectories := sorted(directory.glob("[!.]*/")):
        example = _find_first_recording(subdirectories[0])
        return f"it holds folders, and is not one walk; give each walk, like {example}"
    if len(clips := filter_clip_names(directory, entries)) > 1:
        example = directory / clips[0]
        return f"the folder holds {len(clips)} videos; give each of them, like {example}"
    for name in sorted(entries):
        if not name.startswith(".") and (
            description := describe_unsupported_file(directory / name)
        ):
            return f"the folder holds no frames, and {name} is {description}"
    return "the folder holds no image files"


def _find_first_recording(directory: Path) -> Path:
    """Return the first video or directory of frames at or below `directory`."""
    for parent, subdirectories, files in directory.walk():
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        if filter_sample_names(files):
            return parent
        if clips := filter_clip_names(parent, files):
            return parent / clips[0]
    return directory


def _read_file(path: Path, file_count: int) -> NDArray[Any]:
    """Return `(H, W)` or `(T, H, W)`. `file_count` is as for `read_image`."""
    try:
        return _READERS.get(path.suffix.lower(), read_image)(path, file_count)
    except UnusableWalkError:
        raise
    except Image.DecompressionBombError as error:
        raise TooLargeError(str(path), f"the image is over the limit ({error})") from error
    except DECODING_ERRORS as error:
        description = describe_unsupported_file(path)
        is_unknown = type(error) is UnidentifiedImageError
        cause = "it is no known kind of image or video" if is_unknown else error
        reason = f"it is {description}" if description else f"the file cannot be read ({cause})"
        raise UnusableWalkError(str(path), reason) from error
