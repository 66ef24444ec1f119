"""The default segmenter, for a fixed camera: a mask network runs on the regions that change."""

import warnings
from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from gaittorch.errors import GaitWarning, UnusableWalkError
from gaittorch.transforms.masks import dilate_masks
from gaittorch.video.background import BatchChanges, detect_changes
from gaittorch.video.crops import Crop, merge_nearby_boxes
from gaittorch.video.decoding import FrameBatch
from gaittorch.video.network import load_mask_network
from gaittorch.walks.components import Box, find_components

MAX_REGION_COUNT = 24  # the largest of a batch
MIN_CHANGED_PIXELS = 4  # in a 3x3 patch of the thumbnail
REGION_KERNEL_SIZE = (7, 3)  # thumbnail rows and columns; low contrast fragments a body
MIN_SUBJECT_HEIGHT = 0.45  # of a crop's height; a smaller subject is cropped again, more tightly

MAX_SHAKE_SECONDS = 2.5  # frames in shorter camera motion are still segmented
MAX_MOTION_FRACTION = 0.8  # of the duration; a video with more camera motion is rejected
MIN_MOTION_SECONDS = 0.5  # less is too little evidence of a moving camera
MOTION_REMEDY = "fix the camera, or use the segmenter 'pretrained'"


def subtract_background(
    batches: Iterable[FrameBatch], name: str
) -> Iterator[tuple[FrameBatch, Tensor]]:
    """Yield each batch with its `(T, H, W)` bool masks, which are empty while the camera moves."""
    time = motion_seconds = last_static_time = 0.0
    has_skipped_frames = False
    pending: list[BatchChanges] = []  # until the camera motion is known to be brief
    for changes in detect_changes(batches):
        pending.append(changes)
        previous_time, time = time, float(changes.batch.times[-1])
        if not changes.has_camera_motion:
            yield from ((item.batch, _segment_batch(item)) for item in pending)
            pending, last_static_time = [], time
            continue
        motion_seconds += time - previous_time
        if time - last_static_time > MAX_SHAKE_SECONDS:
            yield from ((item.batch, _make_empty_masks(item.batch.frames)) for item in pending)
            pending, has_skipped_frames = [], True
    motion = f"the camera moves for {motion_seconds:.1f} of {time:.1f} seconds"
    if motion_seconds > max(MAX_MOTION_FRACTION * time, MIN_MOTION_SECONDS):
        raise UnusableWalkError(name, f"{motion}; {MOTION_REMEDY}")
    yield from ((item.batch, _segment_batch(item)) for item in pending)
    if has_skipped_frames or motion_seconds > max(time / 2, MIN_MOTION_SECONDS):
        message = f"{name}: {motion}, so tracklets may be missed; {MOTION_REMEDY}"
        warnings.warn(GaitWarning(message, "a moving camera"), stacklevel=2)


def _make_empty_masks(frames: Tensor) -> Tensor:
    return frames.new_zeros((len(frames), *frames.shape[2:]), dtype=torch.bool)


def _segment_batch(changes: BatchChanges) -> Tensor:
    (frames, _), background, registration, changed, _ = changes
    masks = _make_empty_masks(frames)
    frame_size = (masks.shape[1], masks.shape[2])
    displacement = registration.max_displacement + background.stabilization.max_displacement
    drift_pixels = float(displacement) * max(frame_size) / 2

    def run_network(box: Box) -> tuple[Crop, Tensor]:
        crop = Crop.from_box(box.expand(min(drift_pixels, box.height / 4)), frame_size)
        network = load_mask_network(frames.device)
        return crop, network(crop.extract(frames), background.render_crop(crop, registration))

    for region in _find_changed_regions(changed, frame_size):
        crop, logits = run_network(region)
        if (subject_box := _find_foreground_box(logits, crop)) is None:
            continue
        if refined_box := _refine_box(subject_box, crop, frame_size):
            crop, logits = run_network(refined_box)
        crop_masks = masks[:, crop.rows, crop.columns]
        crop_masks |= F.interpolate(logits, crop_masks.shape[1:], mode="bilinear")[:, 0] > 0
    return masks


def _find_changed_regions(changed: Tensor, frame_size: tuple[int, int]) -> list[Box]:
    """Return boxes in frame pixels that enclose the changes of all `(T, 1, h, w)` thumbnails."""
    counts = changed.byte()
    counts = counts[..., :-2, :] + counts[..., 1:-1, :] + counts[..., 2:, :]
    counts = counts[..., :-2] + counts[..., 1:-1] + counts[..., 2:]
    mask = F.pad(counts.amax(0) >= MIN_CHANGED_PIXELS, (1, 1, 1, 1)).cpu()
    if not mask.any():
        return []
    components = next(find_components(dilate_masks(mask, REGION_KERNEL_SIZE).byte(), 0))
    y_scale, x_scale = frame_size[0] / mask.shape[1], frame_size[1] / mask.shape[2]
    boxes = [
        Box(top * y_scale, bottom * y_scale, left * x_scale, right * x_scale)
        for top, bottom, left, right in (item.box for item in components[:MAX_REGION_COUNT])
    ]
    return merge_nearby_boxes(boxes)


def _find_foreground_box(logits: Tensor, crop: Crop) -> Box | None:
    """Return the box in frame pixels that encloses all positive logits."""
    mask, edges = (logits.amax((0, 1)) > 0).cpu(), []
    if not mask.any():
        return None
    for lines, span in ((mask.any(1), crop.rows), (mask.any(0), crop.columns)):
        first, last = lines.nonzero()[[0, -1], 0].tolist()
        edges += [span.start + (span.stop - span.start) * i / len(lines) for i in (first, last + 1)]
    return Box(*edges)


def _refine_box(subject: Box, crop: Crop, frame_size: tuple[int, int]) -> Box | None:
    """Return a box for a second crop, if `crop` truncates the subject or downscales it too much."""
    frame_box = Box(0, frame_size[0], 0, frame_size[1])
    for subject_edge, crop_edge, frame_edge in zip(subject, crop.box, frame_box, strict=True):
        if abs(subject_edge - crop_edge) < 1 and crop_edge != frame_edge:
            return subject.expand(subject.height / 3)
    if subject.height < MIN_SUBJECT_HEIGHT * crop.box.height and crop.size[0] < crop.box.height:
        return subject.expand(subject.height / 10)
    return None
