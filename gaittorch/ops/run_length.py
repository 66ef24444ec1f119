"""Run-length encoding of binary images, with connected component labeling and resampling.

A silhouette has a few hundred runs whatever its frame size, so after one pass over the pixels the
cost is proportional to the outline. The arithmetic is exact, and gives identical results on every
device and in every batch.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gaittorch.ops.backends import find_nonzero, get_steps_per_sync
from gaittorch.ops.segments import reduce_groups

BLOCK_ROW_COUNT = 8
SUBPIXEL_BITS = 8
SUBPIXELS = 2**SUBPIXEL_BITS  # `draw_runs` rounds edges to this fraction of a pixel


class Runs(NamedTuple):
    """Foreground intervals `[start, stop)`, in raster order. Each field is `(n,)` int64."""

    frame: Tensor
    row: Tensor
    start: Tensor
    stop: Tensor

    def select(self, mask: Tensor) -> Runs:
        indices = mask.nonzero()[:, 0]
        return Runs(*(field.index_select(0, indices) for field in self))

    def get_extents(self) -> list[Tensor]:
        """Return each run's area, top, bottom, left and right. Bottom and right are exclusive."""
        return [self.stop - self.start, self.row, self.row + 1, self.start, self.stop]


def merge_extents(extents: Sequence[Tensor], groups: Tensor, group_count: int) -> list[Tensor]:
    """Return each group's total area, top, bottom, left and right; all are 0 for an empty group."""
    reductions = ("sum", "amin", "amax", "amin", "amax")
    return [
        reduce_groups(values, groups, group_count, reduction)
        for values, reduction in zip(extents, reductions, strict=True)
    ]


def find_runs(images: Tensor, threshold: Tensor | float) -> Runs:
    """Encode the pixels of `(T, H, W)` images above `threshold`, which is a scalar or `(T,)`."""
    count, height, width = images.shape
    # Empty rows are skipped in blocks, because the maximum over one short row is slow.
    block_rows = math.gcd(height, BLOCK_ROW_COUNT)
    blocks = images.reshape(-1, block_rows * width)
    limits = torch.as_tensor(threshold, dtype=images.dtype, device=images.device)
    limits = limits.view(-1, 1).expand(count, height // block_rows).flatten()
    occupied = (blocks.amax(1) > limits).nonzero()[:, 0]
    # Unlike `>`, the in-place comparison is vectorized on the CPU.
    above = blocks.index_select(0, occupied).gt_(limits.index_select(0, occupied)[:, None])
    # The padding closes every run inside its line, so edges alternate between start and stop.
    stride = width + 2
    mask = F.pad(above.byte().view(-1, width), (1, 1)).view(-1)
    start, stop = find_nonzero((mask[1:] ^ mask[:-1]).view(torch.bool)).view(-1, 2).unbind(1)
    line = start // stride
    offset = line * stride
    line = block_rows * occupied.index_select(0, line // block_rows) + line % block_rows
    return Runs(line // height, line % height, start - offset, stop - offset)


def label_runs(runs: Runs, height: int, width: int) -> tuple[Tensor, Tensor]:
    """Label the 8-connected components, by union-find with pointer jumping.

    Returns:
        Each run's label `(n,)`, and each component's first run. Labels are in raster order.
    """
    stride = width + 2
    line = (runs.frame * (height + 1) + runs.row) * stride  # a spare row separates frames
    start, stop = line + runs.start, line + runs.stop
    indices = torch.arange(len(line), device=line.device)

    def find_first_neighbor(shift: int) -> Tensor:
        other = torch.searchsorted(stop, start + shift).clamp_max_(len(line) - 1)
        other_start, other_stop = start.index_select(0, other), stop.index_select(0, other)
        touches = (other_start <= stop + shift) & (other_stop >= start + shift)
        return torch.where(touches, other, indices)

    # Runs in a row are disjoint, so of two that touch, one is the other's first neighbor.
    root, upper, lower = find_first_neighbor(-stride), indices, find_first_neighbor(stride)
    # Each jump halves the chains, and initially none is longer than the frame's height.
    jumps = 1 + get_steps_per_sync(line.device, height.bit_length())
    while True:
        root = _find_roots(root, jumps)
        upper, lower = root.index_select(0, upper), root.index_select(0, lower)
        unmerged = (upper != lower).nonzero()[:, 0]
        if len(unmerged) == 0:
            break
        upper, lower = upper[unmerged], lower[unmerged]
        root.scatter_reduce_(0, upper.maximum(lower), upper.minimum(lower), "amin")
    is_root = root == indices
    return (is_root.cumsum(0) - 1).index_select(0, root), is_root.nonzero()[:, 0]


def _find_roots(parent: Tensor, jumps_per_check: int) -> Tensor:
    while True:
        for _ in range(jumps_per_check):
            previous, parent = parent, parent.index_select(0, parent)
        if torch.equal(previous, parent):
            return parent


def compute_median_columns(runs: Runs, frame_count: int, width: int) -> Tensor:
    """Return the float64 x that halves each frame's mass. Pixel i spans `[i, i + 1)`."""
    increments = runs.frame.new_zeros(frame_count * (width + 1))
    line, ones = runs.frame * (width + 1), torch.ones_like(runs.frame)
    increments.scatter_add_(0, line + runs.start, ones).scatter_add_(0, line + runs.stop, -ones)
    mass = increments.view(frame_count, -1).cumsum(1).double()
    mass_before = mass.cumsum(1) - mass
    # 0/0 marks a gap with half of the mass on each side: its middle is flip-equivariant.
    left_fraction = ((mass.sum(1, keepdim=True) / 2 - mass_before) / mass).nan_to_num_(0.5)
    return left_fraction.clamp_(0, 1).sum(1)


def draw_runs(runs: Runs, origin: Tensor, scale: Tensor, size: tuple[int, int]) -> Tensor:
    """Resample by area, giving the covered fraction of each pixel as `(T, *size)` float32.

    Frame t's point `(y, x)` maps to `((y, x) - origin[t]) * scale[t]`. Each nonempty input row is
    resampled horizontally, and each output row is a weighted sum of those. All sums have few
    enough bits to be exact in float32.
    """
    height, width = size
    is_line_start = (runs.frame * 2**32 + runs.row).diff(prepend=runs.row.new_full((1,), -1)) > 0
    first = is_line_start.nonzero()[:, 0]
    frame, row = runs.frame.index_select(0, first), runs.row.index_select(0, first)
    x_edges = _transform_intervals(runs.start, runs.stop, runs.frame, origin[:, 1], scale, width)
    lines = _compute_line_coverage(x_edges, is_line_start.cumsum(0) - 1, len(first), width)
    y_edges = _transform_intervals(row, row + 1, frame, origin[:, 0], scale, height)
    top, bottom = y_edges + frame * (height * SUBPIXELS)  # frames are stacked vertically
    return _sum_lines(lines, top, bottom, len(scale) * height).view(-1, height, width)


def _transform_intervals(
    low: Tensor, high: Tensor, frame: Tensor, origin: Tensor, scale: Tensor, length: int
) -> Tensor:
    """Map `[low, high)` along one axis to `(2, n)` output positions, in subpixels."""
    positions = torch.stack([low, high]) - origin.index_select(0, frame)
    positions *= scale.index_select(0, frame)
    return positions.clamp_(0, length).mul_(SUBPIXELS).round_().long()


def _compute_line_coverage(edges: Tensor, line: Tensor, count: int, width: int) -> Tensor:
    """Return the `(count, width)` subpixel coverage of `(2, n)` edges, as a cumulative sum."""
    pixel, remainder = edges >> SUBPIXEL_BITS, (edges & (SUBPIXELS - 1)).float()
    cells = pixel + line * (width + 2)
    deltas = torch.stack(
        [SUBPIXELS - remainder[0], remainder[1] - SUBPIXELS, remainder[0], -remainder[1]]
    )
    increments = remainder.new_zeros(count, width + 2)
    increments.view(-1).scatter_add_(0, torch.cat([cells, cells + 1]).view(-1), deltas.view(-1))
    return increments[:, :width].cumsum(1)


def _sum_lines(lines: Tensor, top: Tensor, bottom: Tensor, count: int) -> Tensor:
    """Sum `lines`, each spanning the subpixels `[top, bottom)`, into `count` rows of pixels."""
    first = top >> SUBPIXEL_BITS
    row_counts = ((bottom + SUBPIXELS - 1) >> SUBPIXEL_BITS) - first
    line = torch.repeat_interleave(row_counts)
    row = (first + row_counts - row_counts.cumsum(0)).index_select(0, line)
    row += torch.arange(len(line), device=line.device)
    edge = row * SUBPIXELS
    overlap = bottom.index_select(0, line).clamp_max_(edge + SUBPIXELS)
    overlap -= top.index_select(0, line).clamp_min_(edge)
    line_counts = row.new_zeros(count).scatter_add_(0, row, torch.ones_like(row))
    weights = overlap.float() / SUBPIXELS**2
    return F.embedding_bag(
        line, lines, line_counts.cumsum(0) - line_counts, mode="sum", per_sample_weights=weights
    )
