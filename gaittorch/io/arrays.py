"""Read a sequence or a GEI from `.npy`, `.npz` and `.pkl` files, checking shapes before data.

Each reader returns `(H, W)` or `(T, H, W)`, and takes `file_count` as `read_image` does.
"""

import math
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gaittorch.errors import UnusableWalkError
from gaittorch.io.images import convert_frame, convert_gei
from gaittorch.io.pickles import LazyArray, load_lazy_arrays
from gaittorch.io.stacking import stack_frames
from gaittorch.transforms.samples import check_limits

CHANNEL_COUNTS = (1, 3, 4)


def read_npy(path: Path, file_count: int) -> NDArray[Any]:
    with path.open("rb") as file:
        return read_npy_stream(file, file_count, str(path))


def read_npz(path: Path, file_count: int) -> NDArray[Any]:
    with ZipFile(path) as archive:
        entries = archive.infolist()
        if len(entries) != 1:
            raise UnusableWalkError(str(path), f"expected one array, found {len(entries)}")
        with archive.open(entries[0]) as file:
            return read_npy_stream(file, file_count, str(path))


def read_npy_stream(file: IO[bytes], file_count: int, name: str) -> NDArray[Any]:
    npy = np.lib.format
    is_version_1 = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    _check_header(shape, dtype, file_count, name)
    file.seek(0)
    return _convert_to_gray(npy.read_array(file), file_count, name)


def read_pickle(path: Path, file_count: int) -> NDArray[Any]:
    """Read a pickled array, or a pickled list of frames."""
    name = str(path)
    with path.open("rb") as file:
        loaded = load_lazy_arrays(file, name)
        if isinstance(loaded, LazyArray):
            _check_header(loaded.shape, loaded.dtype, file_count, name)
            return _convert_to_gray(loaded.read(), file_count, name)
        for shape, dtype in {(frame.shape, frame.dtype) for frame in loaded}:
            if math.prod(shape) and _check_header(shape, dtype, len(loaded), name) > 1:
                raise UnusableWalkError(name, f"expected a list of frames, found one of {shape}")
        return stack_frames((_to_frame(x.read(), name) for x in loaded), len(loaded), name)


def _to_frame(array: NDArray[Any], name: str) -> NDArray[Any]:
    if not array.size:  # the crop of a frame in which a detector found nobody
        return np.zeros((1, 1), array.dtype)
    frame = _convert_to_gray(array, 1, name)
    return frame.reshape(frame.shape[-2:])


def _check_header(shape: tuple[int, ...], dtype: np.dtype[Any], file_count: int, name: str) -> int:
    """Validate an array's shape and dtype, and return its frame count."""
    if dtype.kind not in "buif":
        raise ValueError(f"it holds {dtype}, not numbers")
    gray_shape, channel_count = _split_shape(shape)
    if len(gray_shape) not in (2, 3) or min(shape) < 1 or (channel_count > 1 and dtype != np.uint8):
        raise UnusableWalkError(
            name, f"expected (T, H, W) or (H, W), in grey or in 8-bit colour; found {shape}"
        )
    frame_count, itemsize = math.prod(gray_shape[:-2]), max(dtype.itemsize, channel_count)
    check_limits((max(frame_count, file_count), *gray_shape[-2:]), itemsize, name)
    return frame_count


def _split_shape(shape: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
    """Return the shape without channel and batch axes, and the channel count."""
    channel_count = 1
    if len(shape) > 2 and shape[-1] in CHANNEL_COUNTS:
        shape, channel_count = shape[:-1], shape[-1]
    if len(shape) == 4 and 1 in shape[:2]:
        shape = (shape[0] * shape[1], *shape[2:])
    return shape, channel_count


def _convert_to_gray(array: NDArray[Any], file_count: int, name: str) -> NDArray[Any]:
    gray_shape, channel_count = _split_shape(array.shape)
    if channel_count == 1:
        return array.reshape(gray_shape)
    if len(gray_shape) == 2:
        return (convert_frame if file_count else convert_gei)(Image.fromarray(array))
    images = map(Image.fromarray, array.reshape(*gray_shape, channel_count))
    return stack_frames(map(convert_frame, images), gray_shape[0], name)
