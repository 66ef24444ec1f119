"""The gait period, and the images of oriented smooth pseudo motion (section II-C)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from gaittorch.ops.filters import compute_cross_correlation
from gaittorch.ops.segments import Spans, arange_like
from gaittorch.transforms.cycles import MAX_PERIOD, estimate_gait_periods

ORIENTATIONS = 8
SEARCH_RADIUS = 0.2  # as a fraction of the period estimated from the legs
MIN_OVERLAP_FRAMES = 5  # between a sequence and its lagged copy
POOLED_SIZE = (32, 22)
AUTOCORRELATION_BYTES = 128 * math.prod(POOLED_SIZE)  # per frame: padded, complex spectra
SPEED_EPSILON = 1e-3  # pixels per frame; below this speed, the soft bins fade out


def compute_autocorrelation(frames: Tensor, spans: Spans) -> Tensor:
    """Return each sequence's normalized autocorrelation `(n, lags)`, ignoring blank frames."""
    pixels = spans.pad(F.adaptive_avg_pool2d(frames, POOLED_SIZE).flatten(1)).double()
    energy = pixels.square().sum(2, keepdim=True)
    is_filled = (energy > 0).double()
    norms = compute_cross_correlation(energy, is_filled) * compute_cross_correlation(
        is_filled, energy
    )
    return compute_cross_correlation(pixels, pixels) / norms.clamp_min(1e-6).sqrt()


def estimate_autocorrelation_periods(frames: Tensor, spans: Spans) -> Tensor:
    """Return each sequence's period P in frames, as float64: the lag of maximum autocorrelation.

    The peaks at 0.5 and 1.5 cycles are nearly as high, so only lags near the period of the legs
    are searched. An aperiodic sequence gets its length, up to `MAX_PERIOD`.
    """
    initial = estimate_gait_periods(frames, spans)
    min_lag, max_lag = ((initial * (1 + sign * SEARCH_RADIUS)).round() for sign in (-1, 1))
    is_candidate = (spans.offsets >= min_lag[:, None]) & (spans.offsets <= max_lag[:, None])
    lags = compute_autocorrelation(frames, spans).masked_fill_(~is_candidate, -torch.inf).argmax(1)
    periods = torch.where(max_lag <= spans.lengths - MIN_OVERLAP_FRAMES, lags, initial.round())
    return torch.where(initial.isnan(), spans.lengths.double().clamp_max(MAX_PERIOD), periods)


def quantize_orientations(flow: Tensor) -> tuple[Tensor, Tensor]:
    """Return the images F_k sparsely: each pixel's orientation k, and its speed.

    Orientation 0 is centered on +x, and each next one turns 45 degrees toward +y, which is down.
    """
    dx, dy = flow.unbind(1)
    bins = torch.atan2(dy, dx).mul_(ORIENTATIONS / (2 * math.pi)).round_().char()
    return bins.bitwise_and_(ORIENTATIONS - 1), torch.hypot(dx, dy)


def compute_oriented_images(flow: Tensor, is_valid: Tensor, cycles: Spans) -> Tensor:
    """Equation 12: return each cycle's mean speed per orientation, `(cycles, 8, H, W)`.

    `flow` is `(T, 2, H, W)`, and zero where the `(T,)` mask `is_valid` is false.
    """
    bins, speed = quantize_orientations(flow)
    sums = flow.new_zeros(len(cycles), ORIENTATIONS, *flow.shape[2:])
    # One frame of each cycle at a time: no indices collide, so the order is fixed on CUDA too.
    for indices, weights in zip(cycles.row_indices.T, cycles.mask.T.to(flow), strict=True):
        speeds = speed.index_select(0, indices).mul_(weights[:, None, None])
        sums.scatter_add_(1, bins.index_select(0, indices)[:, None].long(), speeds[:, None])
    return sums.div_(cycles.pad(is_valid).sum(1).clamp_min(1)[:, None, None, None])


def compute_soft_oriented_images(flow: Tensor, is_valid: Tensor, sharpness: float) -> Tensor:
    """Equation 12 over whole sequences, with differentiable bins: `(B, 8, H, W)`.

    `flow` is `(B, T, 2, H, W)`, and zero where the `(B, T)` mask `is_valid` is false. A speed is
    divided among the orientations by a softmax of `sharpness` times the cosine to each.
    """
    angles = arange_like(ORIENTATIONS, flow) * (2 * math.pi / ORIENTATIONS)
    centers = sharpness * torch.stack([angles.cos(), angles.sin()], dim=1)
    vectors = flow.flatten(3)
    squared_speed = vectors.square().sum(2, keepdim=True)
    inverse_speed = (squared_speed + SPEED_EPSILON**2).rsqrt()
    weights = (centers.expand(*flow.shape[:2], -1, -1) @ (vectors * inverse_speed)).softmax(2)
    sums = (weights * (squared_speed * inverse_speed)).sum(1)
    return (sums / is_valid.sum(1).clamp_min(1)[:, None, None]).unflatten(2, flow.shape[3:])
