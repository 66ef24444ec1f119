"""Silhouette alignment: remove noise, scale each body to one height and center it."""

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from gaittorch.ops.backends import get_chunk_bytes
from gaittorch.ops.run_length import (
    Runs,
    compute_median_columns,
    draw_runs,
    find_runs,
    label_runs,
    merge_extents,
)
from gaittorch.ops.segments import Spans, reduce_groups
from gaittorch.transforms.batch import FrameStatus, SequenceBatch, make_sequence_batches
from gaittorch.transforms.samples import MIN_SIDE, Sample, as_sequence, check_size

DEFAULT_SIZE = (128, 88)
RUN_BYTES = 256  # working memory per run; a frame has about one run per row

# A component joins the body across a gap of this many times the square root of its area. Masks
# break at the neck, the waist and the knees, so the vertical limit is the larger.
VERTICAL_GAP_RATIO = 3.0
HORIZONTAL_GAP_RATIO = 1.5
MERGE_ITERATIONS = 3  # from the torso to the thigh, the shin and the foot
MIN_FRAGMENT_AREA = 0.01  # of the largest component's area

CROPPED_HEIGHT = 0.9  # a body that fills this fraction of the frame's height is already cropped
MIN_BODY_AREA = 0.05  # of the sequence's typical area; less is noise in an empty frame
# A body that lacks its head or legs would be scaled wrongly. It is detected by its height, which
# deviates by this fraction from the running median.
MAX_HEIGHT_DEVIATION = 0.15
MEDIAN_RADIUS = 7  # frames
# The mass imbalance between an aligned frame's halves that rounding can cause, in pixels per row.
# Centering to a whole pixel, as other tools do, leaves up to 1.
CENTERING_TOLERANCE = 1 / 100
MIN_ALIGNED_FRACTION = 0.75  # of the frames; the others lost a fragment beyond the frame's side


def align(walk: Sample, *, size: tuple[int, int] = DEFAULT_SIZE, name: str = "the walk") -> Tensor:
    """Denoise, scale and center a sequence of silhouettes.

    Pixels above half of the sequence's maximum are foreground. Small, distant components are
    removed, and the fragments of a body are kept. Each body is scaled to the full height at its
    own aspect ratio, and its median column is centered with subpixel precision.

    A frame is unusable if it has no body, if the frame's edge truncates the body, or if the body's
    height is far from that in the neighboring frames. Such frames are trimmed at the ends, and set
    to zero elsewhere to preserve the timing. Aligning the result again, even after conversion to
    uint8, does not resample it.

    Args:
        walk: `(T, H, W)` bool, integer or float frames. The computation runs on their device.
        size: The height and the width of the result, in pixels.
        name: The name of the sequence in error messages.

    Returns:
        `(T', *size)` float32 in [0, 1], where `T' <= T`.

    Raises:
        UnusableWalkError: If `walk` is not a silhouette sequence, or no frame is usable.
        GaitError: If `size` is invalid.

    Examples:
        >>> masks = torch.zeros(5, 120, 160, dtype=torch.bool)
        >>> masks[1:, 20:100, 30:50] = True
        >>> align(masks, size=(64, 44)).shape  # the empty first frame is trimmed
        torch.Size([4, 64, 44])
    """
    size = check_size(size)
    return next(
        align_batch(SequenceBatch.from_sequences([as_sequence(walk, name)], [name]), size).unpack()
    )


def align_each(
    walks: Iterable[Sample], *, size: tuple[int, int] = DEFAULT_SIZE
) -> Iterator[Tensor]:
    """Align many sequences. Consecutive ones of the same frame size are processed as one batch.

    Args:
        walks: `(T, H, W)` sequences. They are read ahead by at most one chunk of memory.
        size: The height and the width of the results, in pixels.

    Returns:
        An iterator over the result of `align` for each sequence. Each may be a view of its batch.

    Raises:
        UnusableWalkError: When the iterator reaches a sequence that `align` rejects.
        GaitError: If `size` is invalid.
    """
    size = check_size(size)
    names = (f"walk {index}" for index in itertools.count())
    named = map(lambda name, walk: (name, as_sequence(walk, name)), names, walks, strict=False)
    batches = map(
        partial(align_batch, size=size),
        make_sequence_batches(named, partial(estimate_frame_bytes, size=size)),
    )
    return (frames for batch in batches for frames in batch.unpack())


def estimate_frame_bytes(frames: Tensor, size: tuple[int, int]) -> int:
    """Estimate the working memory for aligning one of `(T, H, W)` frames to `size`."""
    return frames.nbytes // len(frames) + RUN_BYTES * frames.shape[1] + 8 * size[0] * size[1]


def align_batch(batch: SequenceBatch, size: tuple[int, int]) -> SequenceBatch:
    """Apply `align` to a batch. Rejections are recorded in the result, and not raised."""
    batch, max_values = batch.validate()
    if all(batch.rejections):
        return batch
    frames, spans, needs_alignment, normalized = (
        batch.frames,
        batch.spans,
        batch.get_valid_mask(),
        None,
    )
    if frames.shape[1:] == size:
        normalized = frames.float() / max_values.float()[:, None, None]
        needs_alignment &= ~_is_aligned(normalized, spans)
        if not needs_alignment.any():
            return batch.trim_blank_frames(normalized, normalized.amax((1, 2)) > 0)

    # No pixel exceeds its maximum, so rejected and already aligned sequences yield no runs.
    thresholds = max_values / 2 if frames.is_floating_point() else max_values // 2
    is_raw = spans.repeat_per_row(needs_alignment)
    images, extents = _align_in_chunks(frames, torch.where(is_raw, thresholds, max_values), size)
    statuses = _classify_frames(spans.pad(extents.T), *frames.shape[1:])[spans.mask]
    images.mul_((statuses == FrameStatus.NONE)[:, None, None])
    if normalized is not None and not needs_alignment.all():
        images = torch.where(is_raw[:, None, None], images, normalized)
        statuses = torch.where(is_raw, statuses, FrameStatus.BLANK * (normalized.amax((1, 2)) <= 0))
    _, top, bottom, left, right = extents
    body_sizes = torch.stack([bottom - top, right - left], dim=1)
    return batch.trim_unusable_frames(images, statuses, body_sizes)


def _is_aligned(frames: Tensor, spans: Spans) -> Tensor:
    """Return whether each sequence's frames, in [0, 1], fill the height and are centered."""
    _, height, width = frames.shape
    columns, half = frames.sum(1), width // 2
    imbalance = (columns[:, :half].sum(1) - columns[:, -half:].sum(1)).abs()
    middle = columns[:, half:-half].sum(1)  # at an odd width, this mass may belong to either side
    is_centered = imbalance <= middle + CENTERING_TOLERANCE * height
    is_full_height = frames[:, :: height - 1].amax(2).amin(1) > 0
    # A body that is wider than the frame has lost mass, so its balance is uninformative.
    is_clipped = columns[:, :: width - 1].amax(1) > 0
    is_informative = (columns.amax(1) > 0) & ~(is_full_height & is_clipped)
    aligned_counts = spans.pad(is_informative & is_full_height & is_centered).sum(1)
    return aligned_counts > MIN_ALIGNED_FRACTION * spans.pad(is_informative).sum(1)


def _align_in_chunks(
    frames: Tensor, thresholds: Tensor, size: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Return the aligned frames, and their bodies' `(5, F)` extents (see `merge_extents`)."""
    # `make_chunks` rounds down to a power of two, and would split a batch that was sized to fit.
    count = math.ceil(
        len(frames) * estimate_frame_bytes(frames, size) / get_chunk_bytes(frames.device)
    )
    if count == 1:
        return _align_frames(frames, thresholds, size)
    images, extents = frames.new_empty((len(frames), *size), dtype=torch.float32), []
    chunks = (tensor.chunk(count) for tensor in (frames, thresholds, images))
    for chunk_frames, chunk_thresholds, chunk_images in zip(*chunks, strict=True):
        chunk_images[:], chunk_extents = _align_frames(chunk_frames, chunk_thresholds, size)
        extents.append(chunk_extents)
    return images, torch.cat(extents, dim=1)


def _align_frames(
    frames: Tensor, thresholds: Tensor, size: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    count, height, width = frames.shape
    runs, extents = _select_body_runs(find_runs(frames, thresholds), count, height, width)
    _, top, bottom, _, _ = extents
    scale = size[0] / (bottom - top).clamp_min(1).double()
    left = compute_median_columns(runs, count, width) - size[1] / 2 / scale
    return draw_runs(runs, torch.stack([top.double(), left], dim=1), scale, size), extents


def _select_body_runs(runs: Runs, frame_count: int, height: int, width: int) -> tuple[Runs, Tensor]:
    """Grow each frame's body from its largest component. Return the bodies' runs and extents."""
    labels, first_runs = label_runs(runs, height, width)
    frame, label_count = runs.frame[first_runs], len(first_runs)
    area, top, bottom, left, right = extents = merge_extents(
        runs.get_extents(), labels, label_count
    )

    def merge_components(is_selected: Tensor) -> list[Tensor]:
        # The others go to a spare group, since boolean indexing would wait for the device.
        return merge_extents(extents, torch.where(is_selected, frame, frame_count), frame_count + 1)

    # Ties in area are broken by raster order.
    rank = area * label_count - torch.arange(label_count, device=frame.device)
    is_in_body = rank == reduce_groups(rank, frame, frame_count, "amax")[frame]
    bodies = merge_components(is_in_body)
    fragment_size = area.double().sqrt() * (area >= MIN_FRAGMENT_AREA * bodies[0][frame])
    max_y_gap, max_x_gap = VERTICAL_GAP_RATIO * fragment_size, HORIZONTAL_GAP_RATIO * fragment_size
    for _ in range(MERGE_ITERATIONS):
        _, body_top, body_bottom, body_left, body_right = torch.stack(bodies)[:, frame]
        y_gap = torch.maximum(body_top - bottom, top - body_bottom)
        x_gap = torch.maximum(body_left - right, left - body_right)
        is_in_body = (y_gap < max_y_gap) & (x_gap < max_x_gap)
        bodies = merge_components(is_in_body)
    return runs.select(is_in_body[labels]), torch.stack(bodies)[:, :frame_count]


def _classify_frames(extents: Tensor, height: int, width: int) -> Tensor:
    """Return each frame's `FrameStatus`, from zero-padded `(sequences, T, 5)` body extents."""
    area, top, bottom, left, right = extents.unbind(2)
    body_height, total_area = bottom - top, area.sum(1, keepdim=True)

    def is_majority(condition: Tensor) -> Tensor:
        # Weighted by area, so that frames that contain only noise have no influence.
        return 2 * (area * condition).sum(1, keepdim=True) > total_area

    # If the head or the feet touch an edge in most frames, the sequence was cropped that way.
    at_top, at_bottom = top == 0, bottom == height
    statuses = FrameStatus.CUT_AT_TOP * (at_top & ~is_majority(at_top))
    statuses.masked_fill_(at_bottom & ~is_majority(at_bottom), FrameStatus.CUT_AT_BOTTOM)
    statuses.masked_fill_((left == 0) | (right == width), FrameStatus.CUT_AT_SIDE)
    statuses.masked_fill_(is_majority(body_height >= CROPPED_HEIGHT * height), FrameStatus.NONE)
    statuses.masked_fill_(body_height < MIN_SIDE, FrameStatus.SPECK)
    statuses.masked_fill_(body_height == 0, FrameStatus.BLANK)

    usable_area = (area * (statuses == FrameStatus.NONE)).double()
    sum_of_squares = usable_area.square().sum(1, keepdim=True)
    is_small = usable_area < MIN_BODY_AREA * sum_of_squares / usable_area.sum(1, keepdim=True)
    statuses.masked_fill_(is_small & (statuses == FrameStatus.NONE), FrameStatus.SPECK)
    heights = torch.where(statuses == FrameStatus.NONE, body_height.double(), torch.nan)
    padded = F.pad(heights, (MEDIAN_RADIUS, MEDIAN_RADIUS), value=torch.nan)
    medians = padded.unfold(1, 2 * MEDIAN_RADIUS + 1, 1).nanquantile(0.5, dim=2)
    is_outlier = (heights - medians).abs() > MAX_HEIGHT_DEVIATION * medians
    return statuses.masked_fill_(is_outlier, FrameStatus.WRONG_HEIGHT)
