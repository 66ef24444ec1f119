"""The regions of a frame that the mask network receives, each at its own scale."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gaittorch.video.network import CROP_HEIGHT, STRIDE
from gaittorch.walks.components import Box

CROP_MARGIN = 0.1  # of a box's height, on every side


class Crop(NamedTuple):
    """A region of a frame, and the size to which it is resampled."""

    rows: slice
    columns: slice
    size: tuple[int, int]

    @classmethod
    def from_box(cls, box: Box, frame_size: tuple[int, int]) -> Crop:
        """Enclose `box`. Sizes are quantized, since each new one makes convolutions replan."""
        box = box.expand(CROP_MARGIN * box.height)
        scale = min(1.0, CROP_HEIGHT / min(box.height, frame_size[0]))
        slices, size = [], []
        for low, high, limit in zip(box[::2], box[1::2], frame_size, strict=True):
            low, high = max(0, low), min(limit, high)
            side = STRIDE * max(4, math.ceil((high - low) * scale / STRIDE - 0.01))
            length = min(limit, round(side / scale))
            start = min(max(0, round((low + high - length) / 2)), limit - length)
            slices.append(slice(start, start + length))
            size.append(STRIDE * math.ceil(length * scale / STRIDE - 0.1))
        return cls(slices[0], slices[1], (size[0], size[1]))

    @property
    def box(self) -> Box:
        return Box(self.rows.start, self.rows.stop, self.columns.start, self.columns.stop)

    def extract(self, *batches: Tensor) -> Tensor:
        """Crop, concatenate and resize uint8 `(n, 3, H, W)` batches, giving floats in [0, 1]."""
        crops = [frames[:, :, self.rows, self.columns] for frames in batches]
        return resize_frames(torch.cat(crops), self.size)

    def extract_from_thumbnails(self, thumbnails: Tensor, frames: Tensor) -> Tensor:
        """Sample the same region from thumbnails of `frames`, by nearest neighbor."""
        for dim, span, side in zip((2, 3), (self.rows, self.columns), self.size, strict=True):
            positions = torch.linspace(span.start, span.stop - 1, side, device=frames.device)
            positions *= thumbnails.shape[dim] / frames.shape[dim]
            thumbnails = thumbnails.index_select(dim, positions.long())
        return thumbnails

    def get_transform(self, frames: Tensor) -> Tensor:
        """Return the `(3, 3)` matrix from crop to frame coordinates, which both span [-1, 1]."""
        (height, width), (top, bottom, left, right) = frames.shape[2:], self.box
        x_row = [(right - left) / width, 0, (left + right) / width - 1]
        y_row = [0, (bottom - top) / height, (top + bottom) / height - 1]
        return torch.tensor([x_row, y_row, [0, 0, 1]], device="cpu")


def resize_frames(frames: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize uint8 `(n, 3, H, W)` frames to `(n, 3, *size)` floats in [0, 1]."""
    # Only the CPU can resize uint8, which is several times as fast as float.
    frames = (
        frames.contiguous(memory_format=torch.channels_last) if frames.is_cpu else frames.float()
    )
    return F.interpolate(frames, size, mode="bilinear", antialias=True).contiguous() / 255


def merge_nearby_boxes(boxes: list[Box]) -> list[Box]:
    """Merge the boxes whose crops would overlap."""
    merged: list[Box] = []
    for box in boxes:
        while neighbors := [
            other
            for other in merged
            if max(other.compute_gaps(box)) < CROP_MARGIN * max(other.height, box.height)
        ]:
            merged.remove(neighbors[0])
            box = box.merge(neighbors[0])
        merged.append(box)
    return merged
