"""Stack frames into one sequence. Crops of different sizes are centered on one background."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gaittorch.errors import UnusableWalkError
from gaittorch.transforms.masks import get_border_pixels
from gaittorch.transforms.samples import check_limits, format_size

MARGIN = 2  # pixels around the largest crop, so that no body touches the frame's edge
MAX_OUTLIER_FRACTION = 0.2  # with two sizes, if one is this rare, the frames are not crops
BACKGROUND_TOLERANCE = 0.05  # of the intensity range, to allow for lossy compression


def stack_frames(frames: Iterable[NDArray[Any] | None], length: int, name: str) -> NDArray[Any]:
    """Stack `length` frames into `(T, H, W)`. None is a blank frame; at least one must be given.

    The output is allocated at the first frame, so frames of one size are never held twice.
    """
    output: NDArray[Any] | None = None
    stored: dict[int, NDArray[Any]] = {}  # views of `output`, if they have its size
    max_size, is_blank = (0, 0), True
    for index, frame in enumerate(frames):
        if frame is None:
            continue
        max_size = max(max_size[0], frame.shape[0]), max(max_size[1], frame.shape[1])
        check_limits((length, *max_size), frame.itemsize, name)
        if output is None or is_blank:  # blank frames determine neither size nor bit depth
            output, is_blank = np.zeros((length, *frame.shape), frame.dtype), not frame.any()
            stored.clear()
        if (frame.shape, frame.dtype) == (output.shape[1:], output.dtype):
            output[index] = frame
            stored[index] = output[index]
        elif frame.any():
            if frame.dtype != output.dtype:  # the darker frames would count as blank
                dtypes = f"{output.dtype} and {frame.dtype}"
                raise UnusableWalkError(name, f"its frames differ in bit depth: {dtypes}")
            stored[index] = frame
    if output is None:
        raise UnusableWalkError(name, f"none of its {length} frames can be read")
    if len({frame.shape for frame in stored.values()}) == 1:
        return output
    return _center_crops(stored, length, output.dtype, name)


def _center_crops(
    crops: dict[int, NDArray[Any]], length: int, dtype: np.dtype[Any], name: str
) -> NDArray[Any]:
    sizes = Counter(crop.shape for crop in crops.values())
    if len(sizes) == 2 and min(sizes.values()) <= MAX_OUTLIER_FRACTION * sizes.total():
        both_sizes = " and ".join(map(format_size, sorted(sizes)))
        raise UnusableWalkError(name, f"its frames differ in size: {both_sizes}")
    height, width = (max(sides) + 2 * MARGIN for sides in zip(*sizes, strict=True))
    check_limits((length, height, width), dtype.itemsize, name)
    output = np.full((length, height, width), _estimate_background([*crops.values()], name), dtype)
    for index, crop in crops.items():
        top, left = (height - crop.shape[0]) // 2, (width - crop.shape[1]) // 2
        output[index, top : top + crop.shape[0], left : left + crop.shape[1]] = crop
    return output


def _estimate_background(crops: list[NDArray[Any]], name: str) -> float:
    borders = np.concatenate([get_border_pixels(crop) for crop in crops]).astype(float)
    background = float(np.quantile(borders, 0.5, method="lower"))
    intensity_range = float(max(map(np.max, crops))) - float(min(map(np.min, crops)))
    if np.median(np.abs(borders - background)) > BACKGROUND_TOLERANCE * intensity_range:
        raise UnusableWalkError(
            name,
            "its crops have no plain background and look like photographs; "
            "segment them into white-on-black silhouettes",
        )
    return background
