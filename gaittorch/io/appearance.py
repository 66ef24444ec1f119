"""Appearance descriptors, which tell whether two tracklets of a recording show one subject."""

from collections import deque

import numpy as np
import torch
from torch import Tensor

from gaittorch.features.extraction import Aligner
from gaittorch.features.sequence import AppearanceDescriptor, GaitSequence, PartColors
from gaittorch.walks.passes import Pass

SHAPE_SIZE = (64, 44)
BODY_PARTS = ((0.2, 0.45), (0.55, 0.7), (0.7, 0.9))  # trunk, thighs, shins; fractions of height
SAMPLED_ROW_COUNT = 120  # a frame is subsampled to about this height
BUFFER_SECONDS = 60  # longer than any tracklet
MAX_MASK_BACKGROUND = 2  # 8-bit intensity; a video this dark holds masks, and has no colors
# The largest usual distances between one subject's tracklets in one recording.
MAX_SHAPE_DISTANCE, MAX_COLOR_DISTANCE = 0.07, 0.1
SHAPE_WEIGHT = 0.5  # of the shape distance, when it is added to the color distance


class ColorSampleBuffer:
    """Holds the foreground colors of some recent frames until their tracklets are complete."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, Tensor, Tensor]] = deque()

    def add(self, frame: Tensor, mask: Tensor, time: float) -> None:
        """Sample a uint8 `frame` `(3, H, W)` within `mask` `(H, W)`. `time` is in seconds."""
        stride = max(1, len(mask) // SAMPLED_ROW_COUNT)
        if frame[:, ::stride, ::stride].amax(0).median() <= MAX_MASK_BACKGROUND:
            return
        points = mask[::stride, ::stride].nonzero() * stride
        self._samples.append((time, points.cpu(), frame[:, points[:, 0], points[:, 1]].T.cpu()))
        while self._samples[0][0] < time - BUFFER_SECONDS:
            self._samples.popleft()

    def compute_colors(self, tracklet: Pass) -> PartColors | None:
        """Return the median color of each of `BODY_PARTS`, or None if one has no samples."""
        positions, colors = [], []
        for time, points, pixels in self._samples:
            if not tracklet.start <= time <= tracklet.end:
                continue
            index = int((tracklet.times - time).abs().argmin())
            mask, (left, top, _, _) = tracklet.frames[index].cpu(), tracklet.boxes[index]
            y, x = points[:, 0] - top, points[:, 1] - left
            is_inside = (y >= 0) & (y < mask.shape[0]) & (x >= 0) & (x < mask.shape[1])
            is_inside[is_inside.clone()] = mask[y[is_inside], x[is_inside]] > 0
            if is_inside.any():
                rows = mask.amax(1).nonzero()
                positions.append((y[is_inside] - rows[0]) / (rows[-1] - rows[0] + 1))
                colors.append(pixels[is_inside])
        if not positions:
            return None
        position, color = torch.cat(positions), torch.cat(colors).float() / 255
        parts = [color[(position >= low) & (position < high)] for low, high in BODY_PARTS]
        if not all(map(len, parts)):
            return None
        return torch.stack([part.median(0).values for part in parts]).tolist()


def compute_appearance(frames: Tensor, colors: PartColors | None) -> AppearanceDescriptor | None:
    """Describe a tracklet `(T, H, W)`. Return None if no frame has a complete body to align."""
    aligner = Aligner(True, SHAPE_SIZE, frames.device)
    [sequence] = aligner.extract_silhouettes([GaitSequence("the tracklet", frames)])
    if (silhouettes := sequence.frames) is None:
        return None
    row_widths = silhouettes[silhouettes.amax((1, 2)) > 0].mean(0).sum(1)
    return AppearanceDescriptor(row_widths.cpu().numpy(), colors)


def compute_appearance_distance(a: AppearanceDescriptor, b: AppearanceDescriptor) -> float:
    """Return a distance that is below 1 if both can plausibly be the same subject."""
    shape = float(np.abs(a.row_widths - b.row_widths).sum() / (a.row_widths + b.row_widths).sum())
    if a.colors is None or b.colors is None:
        return shape / MAX_SHAPE_DISTANCE
    color = float(np.abs(np.subtract(a.colors, b.colors)).max(1).mean())
    return (color + SHAPE_WEIGHT * shape) / MAX_COLOR_DISTANCE
