"""Pose thumbnails of each step, their Gabor texture, and the walking direction that it shows."""

import math
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gaittorch.features.encoder import AlignedSequences, Encoder, Features
from gaittorch.features.templates import TemplateBatch
from gaittorch.ops.filters import GaborBank
from gaittorch.ops.lattice import make_triangle_matrix
from gaittorch.ops.segments import arange_like, make_chunks
from gaittorch.transforms.cycles import Cycles, get_leg_rows
from gaittorch.views import MirrorRule

THUMBNAIL_SIZE = (32, 22)  # a higher resolution adds more clothing and noise than identity
PHASES_PER_STEP = 3
STEPS_PER_CYCLE = 2
MIN_FRAME_WEIGHT = 1e-3  # for every frame of the cycle, so that a blank step is not 0 / 0
WAVELENGTHS = (3.0, 5.0, 8.0, 13.0)  # thumbnail pixels
ORIENTATIONS = 6
GABOR_STRIDE = 2  # pixels
IMAGE_BYTES = 400_000  # working memory per thumbnail


class BandLayout(NamedTuple):
    """The grid on which texture is pooled, and the height and stride of a band in its rows."""

    rows: int
    columns: int
    band_rows: int
    band_stride: int


def compute_thumbnails(images: Tensor, size: tuple[int, int] = THUMBNAIL_SIZE) -> Tensor:
    """Scale `(..., H, W)` to the height of `size`, and crop or pad about the center column."""
    (height, width), (rows, columns) = images.shape[-2:], size

    def make_resampler(input_length: int, output_length: int) -> Tensor:
        centers = (arange_like(output_length, images) - (output_length - 1) / 2) * (height / rows)
        margin = math.ceil(columns * height / rows)
        pixels = arange_like(input_length + 2 * margin, images) - margin - (input_length - 1) / 2
        # A triangle as wide as the coarser of the two grids interpolates and does not alias.
        weights = make_triangle_matrix(pixels, centers, max(1, height / rows))
        return (weights / weights.sum(0))[margin:-margin]

    return make_resampler(height, rows).T @ images @ make_resampler(width, columns)


def compute_gei_thumbnails(samples: TemplateBatch) -> Tensor:
    """Return the thumbnails `(cycles, 32, 22)` of all GEIs."""
    return samples.in_parts(lambda chunk: compute_thumbnails(chunk.geis), by_cycle=True)


def compute_cycle_poses(frames: Tensor, cycles: Cycles) -> Tensor:
    """Return the mean thumbnail of each phase of each step, `(cycles, 2, 3, 32, 22)`.

    Phase 0 has the widest stride. Frames are weighted by their phase difference, so the result is
    independent of the walking speed and frame rate, and nearly so of where a cycle starts.
    """
    thumbnails, spans, present = (
        compute_thumbnails(frames),
        cycles.spans,
        cycles.is_present.double(),
    )
    # The summation order depends on the batch's padding. In float64 that does not reach the result.
    legs = get_leg_rows(thumbnails).sum(1).double()
    offsets = (arange_like(legs.shape[1], legs) - (legs.shape[1] - 1) / 2).abs()
    spread = spans.pad(legs @ offsets / legs.sum(1).clamp_min(1e-6))
    spread = (spread - spread.sum(1, keepdim=True) / present.sum(1, keepdim=True)) * present
    angles = spans.offsets * (STEPS_PER_CYCLE * math.tau / cycles.period[:, None])
    peak_angle = torch.atan2((spread * angles.sin()).sum(1), (spread * angles.cos()).sum(1))
    phase_offsets = arange_like(PHASES_PER_STEP, legs)[:, None] * (math.tau / PHASES_PER_STEP)
    phases = peak_angle[:, None, None] + phase_offsets

    steps = (spans.offsets * STEPS_PER_CYCLE // spans.lengths[:, None])[:, None]
    is_in_step = (steps == arange_like(STEPS_PER_CYCLE, steps)[:, None])[:, :, None]
    weights = (1 + torch.cos(angles[:, None] - phases))[:, None] * is_in_step + MIN_FRAME_WEIGHT
    weights = F.normalize(weights.flatten(1, 2) * present[:, None], p=1, dim=2).to(thumbnails)
    return spans.sum_weighted(thumbnails, weights).unflatten(1, (STEPS_PER_CYCLE, PHASES_PER_STEP))


class PoseEncoder(Encoder):
    """`compute_cycle_poses`, with one row per GEI of a sequence. A precomputed GEI has none."""

    names: tuple[str, ...] = ("poses",)
    flips, ready_geis, in_workers, in_sections = True, "bare", True, True

    def forward(self, walks: AlignedSequences) -> Features:
        return {"poses": walks.split_by_sequence(compute_cycle_poses(walks.frames, walks.cycles))}


def compute_texture(images: Tensor, layout: BandLayout) -> Tensor:
    """Pool the square roots of the Gabor magnitudes of `(n, K, 32, 22)` thumbnails.

    Returns `(n, rows, K, wavelengths, orientations, columns)`.
    """
    image_count, phase_count = images.shape[:2]
    bank, pooling = _make_filters(layout.columns, images.dtype)
    pooling = pooling.to(images.device)
    channels = len(WAVELENGTHS), ORIENTATIONS, layout.columns
    result = images.new_empty(image_count, layout.rows, phase_count, *channels)
    for chunk in make_chunks(image_count, IMAGE_BYTES * phase_count, images.device):
        pooled = pooling @ bank(images[chunk].flatten(0, 1)).sqrt_().flatten(2)
        pooled = pooled.view(*channels, layout.rows, -1, chunk.stop - chunk.start, phase_count)
        result[chunk] = pooled.mean(4).permute(4, 3, 5, 0, 1, 2)
    return result


@cache
def _make_filters(column_count: int, dtype: torch.dtype) -> tuple[GaborBank, Tensor]:
    """Return the filter bank, and overlapping pooling windows over the body's central columns."""
    x = torch.linspace(-1, 1, THUMBNAIL_SIZE[1] // GABOR_STRIDE, dtype=dtype, device="cpu")
    centers = torch.linspace(-0.6, 0.6, column_count, device="cpu").to(dtype)[:, None]
    centers -= centers.mean()  # centers a single window too
    windows = torch.exp(-0.5 * ((x - centers) * column_count / 1.2) ** 2)
    bank = GaborBank(THUMBNAIL_SIZE, WAVELENGTHS, ORIENTATIONS, GABOR_STRIDE, x)
    return bank, windows / windows.sum(1, keepdim=True)


def compute_asymmetry(textures: Tensor) -> Tensor:
    """Return the component of `textures` that changes sign when the image is mirrored."""
    return (textures - textures.flip(-2, -1).roll(1, -2)) / 2


class WalkingDirectionDetector(MirrorRule):
    """Learns the gallery's dominant asymmetry, and mirrors any sample that opposes it.

    That includes gallery samples. If subjects were enrolled in both directions, the direction
    would otherwise be the largest difference between them.
    """

    principal_axis: Tensor

    def fit(self, gallery: TemplateBatch) -> Tensor:
        features = gallery.in_parts(_compute_direction_features)
        exact = features.double()
        axis = torch.linalg.eigh(exact.T @ exact).eigenvectors[:, -1]
        self.principal_axis = torch.where((exact @ axis).sum() < 0, -axis, axis).to(features.dtype)
        return features @ self.principal_axis < 0

    def add(self, samples: TemplateBatch) -> Tensor:
        return self.forward(samples)

    def forward(self, probes: TemplateBatch) -> Tensor:
        return probes.in_parts(_compute_direction_features) @ self.principal_axis < 0


def _compute_direction_features(samples: TemplateBatch) -> Tensor:
    # One column, so that an off-center body does not appear asymmetric.
    layout = BandLayout(rows=8, columns=1, band_rows=8, band_stride=1)
    thumbnails = samples.sample_means(compute_thumbnails(samples.geis))[:, None]
    return F.normalize(compute_asymmetry(compute_texture(thumbnails, layout)).flatten(1), dim=1)
