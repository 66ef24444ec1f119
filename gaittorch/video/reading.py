"""Read a video as a stream of foreground masks, or of tracklets."""

import os
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from gaittorch.errors import GaitError, GaitWarning
from gaittorch.ops.backends import Device, resolve_device
from gaittorch.transforms.masks import dilate_masks
from gaittorch.transforms.samples import Sample, as_numeric_tensor, compute_gray_fraction
from gaittorch.video.decoding import FrameBatch, open_source, read_batches, report_progress
from gaittorch.video.pretrained import load_default_segmenter
from gaittorch.video.segmentation import subtract_background
from gaittorch.walks.passes import MIN_SECONDS, Pass, find_passes

MIN_FRAME_RATE, MAX_FRAME_RATE = 10, 120  # the range of ordinary cameras

# Detection of videos whose frames are already masks.
MIN_FOREGROUND_INTENSITY = 128
GRAY_RANGE = (0.15, 0.75)  # relative to the foreground intensity
# Less foreground is noise, or a foot that enters the frame and is blurred by compression.
MIN_FOREGROUND_FRACTION, MIN_FOREGROUND_PIXELS = 0.002, 128
MAX_BACKGROUND_NOISE = 2  # intensity levels
RINGING_BLOCK_SIZE = 16  # pixels; compression artifacts stay within a block of a mask's edge
MAX_DIM_FRACTION = 0.001  # of the pixels


class Segmenter(Protocol):
    """A custom person segmenter. It is called on consecutive batches of a video's frames."""

    def __call__(self, frames: Tensor, /) -> Sample:
        """Map `(T, 3, H, W)` uint8 RGB to `(T, H, W)` masks: true or above 0.5 on people."""


def read_video(
    path: str | os.PathLike[str],
    *,
    segmenter: Segmenter | str | None = None,
    device: Device = None,
    progress: Callable[[int, int], None] | None = None,
    dropped: bool = False,
) -> Iterator[Pass]:
    """Yield the tracklets of a video. A tracklet (`Pass`) is one subject walking in one direction.

    The video is streamed, so memory does not grow with its duration.

    Args:
        path: A local video file, or a directory of RGB frames.
        segmenter: None for a fixed camera, "pretrained" for a moving one, or a `Segmenter`.
        device: The device for segmentation and for the silhouettes. None selects CUDA if available.
        progress: Called with the seconds of video processed, and their total.
        dropped: Whether to yield rejected tracklets too, with the reason in `Pass.dropped`.

    Yields:
        The tracklets, in the order in which their tracks end.

    Raises:
        FileNotFoundError: If `path` does not exist.
        UnusableWalkError: If the video cannot be decoded or exceeds a size limit, or if the camera
            moves throughout and `segmenter` is None.
        GaitError: If `segmenter` is invalid, or returns masks of the wrong shape.

    Examples:
        >>> import tempfile
        >>> from gaittorch.synthetic.person import Person
        >>> from gaittorch.synthetic.video import Walker, render_video
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = Path(directory, "clip.mp4")
        ...     _ = render_video(path, [Walker(Person(), height=0.7)], size=(96, 128))
        ...     [tracklet.track for tracklet in read_video(path)]
        [1]
    """
    with closing(read_masks(path, segmenter=segmenter, device=device, progress=progress)) as stream:
        timed_masks = ((masks, batch.times) for batch, masks in stream)
        for tracklet in find_passes(timed_masks, name=str(path)):
            if dropped or tracklet.dropped is None:
                yield tracklet


def read_masks(
    path: str | os.PathLike[str],
    *,
    segmenter: Segmenter | str | None = None,
    device: Device = None,
    progress: Callable[[int, int], None] | None = None,
) -> Generator[tuple[FrameBatch, Tensor]]:
    """Segment a video without tracking.

    Args:
        path, segmenter, device, progress: As for `read_video`.

    Yields:
        `((frames, times), masks)` for each batch of up to 8 frames: `(T, 3, H, W)` uint8 RGB,
        `(T,)` float64 seconds on the CPU, and `(T, H, W)` bool.

    Raises:
        FileNotFoundError, UnusableWalkError, GaitError: As for `read_video`.
    """
    path = Path(path)
    device = resolve_device(device)
    if segmenter is not None and segmenter != "pretrained" and not callable(segmenter):
        raise GaitError(f"segmenter must be 'pretrained', a callable or None, not {segmenter!r}")
    with open_source(path) as source, closing(read_batches(source, str(path))) as cpu_batches:
        batches = (FrameBatch(frames.to(device), times) for frames, times in cpu_batches)
        segmented = _segment_batches(batches, segmenter, str(path))
        yield from report_progress(
            segmented, lambda pair: float(pair[0].times[0]), source.duration, progress
        )
    if source.damage:
        warnings.warn(GaitWarning(f"{path}: {source.damage}", "a damaged video"), stacklevel=2)


def describe_unusual_timing(path: Path) -> str | None:
    """Describe the declared frame rate and duration, if either can explain a lack of tracklets."""
    with open_source(path) as source:
        frame_rate, seconds = source.frame_rate, source.duration
    if MIN_FRAME_RATE <= frame_rate <= MAX_FRAME_RATE and not 0 < seconds < MIN_SECONDS:
        return None
    duration = f" and a duration of {seconds:.2f} s" if seconds else ""
    return (
        f"the video declares {frame_rate:g} frames per second{duration}, and a tracklet needs "
        f"{MIN_SECONDS} s at {MIN_FRAME_RATE} or more frames per second; if the declared rate is "
        "wrong, rewrite the file with the true rate"
    )


def _segment_batches(
    batches: Iterator[FrameBatch], segmenter: Segmenter | str | None, name: str
) -> Iterator[tuple[FrameBatch, Tensor]]:
    # Black frames and titles are ambiguous, so frames count as masks until a batch shows otherwise.
    for batch in batches:
        if (masks := _binarize_mask_frames(batch.frames)) is None:
            break
        yield batch, masks
    else:
        return
    batches = chain([batch], batches)
    if segmenter is None:
        yield from subtract_background(batches, name)
    else:
        segment = load_default_segmenter() if isinstance(segmenter, str) else segmenter
        yield from ((batch, _run_segmenter(segment, batch.frames)) for batch in batches)


def _binarize_mask_frames(frames: Tensor) -> Tensor | None:
    """Threshold `(T, 3, H, W)` frames if they are masks; return None for natural images."""
    intensities = frames[:, 0].maximum(frames[:, 1]).maximum(frames[:, 2])
    max_value = max(MIN_FOREGROUND_INTENSITY, int(intensities.amax()))
    last_frame = intensities[-1:] / max_value
    fraction = (last_frame > GRAY_RANGE[0]).float().mean()
    has_body = fraction > max(MIN_FOREGROUND_FRACTION, MIN_FOREGROUND_PIXELS / last_frame.numel())
    if fraction > 0.5 or (has_body and compute_gray_fraction(last_frame, *GRAY_RANGE) > 0.25):
        return None
    if _compute_dim_fraction(intensities[-1], max_value) > MAX_DIM_FRACTION:
        return None
    return intensities > max_value // 2


def _compute_dim_fraction(intensities: Tensor, max_value: int) -> float:
    """Return the fraction of `(H, W)` pixels in dim 3x3 patches that differ from the background.

    A mask's background is uniform, except near its bright regions. A dark scene is not, although
    a lamp or a clock in it may look like a mask.
    """
    image, block = intensities[None].float(), RINGING_BLOCK_SIZE
    block_maxima = F.max_pool2d(image, block, ceil_mode=True)
    is_near_bright = F.max_pool2d(block_maxima, 3, 1, 1)[0] > max_value / 2
    is_near_bright = is_near_bright.repeat_interleave(block, 0).repeat_interleave(block, 1)
    is_explained = (image[0] - image[:, ::4, ::4].median()).abs() <= MAX_BACKGROUND_NOISE
    is_explained |= is_near_bright[: image.shape[1], : image.shape[2]]
    is_dim = ~dilate_masks(is_explained, (3, 3))[1:-1, 1:-1]
    return int(is_dim.count_nonzero()) / is_dim.numel()


def _run_segmenter(segmenter: Segmenter, frames: Tensor) -> Tensor:
    with torch.no_grad():
        masks = as_numeric_tensor(segmenter(frames), "the segmenter's output")
    if masks.shape != (expected := (len(frames), *frames.shape[2:])):
        raise GaitError(
            f"segmenter must return masks of shape {expected}, not {tuple(masks.shape)}"
        )
    return (masks.to(frames.device) > 0.5).contiguous()
