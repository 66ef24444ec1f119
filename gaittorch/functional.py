"""The papers' stages as functions of batched tensors. They run the same code as the models.

Masks are bool, integer or float, with the foreground at 1 or 255, and blank frames may pad a
batch. Results are on the input's device, in its dtype if that is floating point, else in float32.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gaittorch.errors import GaitError
from gaittorch.models.iospm.flow import (
    FlowSettings,
    RawFlow,
    clamp_masks,
    compute_flow,
    compute_smooth_flow,
    normalize_intensity,
)
from gaittorch.models.iospm.orientation import compute_oriented_images, compute_soft_oriented_images
from gaittorch.nn.batches import cast_like_input, find_valid_pairs
from gaittorch.ops.backends import exact_dtype
from gaittorch.ops.filters import apply_gaussian_blurs
from gaittorch.ops.lattice import Grid
from gaittorch.ops.segments import Spans, arange_like
from gaittorch.transforms.samples import MAX_SIDE
from gaittorch.utils.validation import check_range

__all__ = ["apply_gaussian_blur", "compute_emd_flow", "compute_iospm", "regularize_flow"]


def apply_gaussian_blur(images: Tensor, sigma: float) -> Tensor:
    """Blur images with VI-MGR's Gaussian filter, with zero padding. It is differentiable.

    The filter's impulse response is computed by FFT, and applied as one matrix per axis.

    Args:
        images: `(..., H, W)`. Intensities are not rescaled.
        sigma: The standard deviation, in pixels; 0 is no blur.

    Returns:
        The blurred images, of the same shape.

    Raises:
        GaitError: If `images` is empty or has fewer than two axes, or `sigma` is out of range.

    Examples:
        >>> impulse = F.pad(torch.ones(1, 1, 1), (8, 8, 8, 8))
        >>> round(float(apply_gaussian_blur(impulse, 1.0).max()), 3)  # 1 / (2 pi)
        0.159
    """
    if images.ndim < 2 or images.numel() == 0:
        raise GaitError(f"images must be non-empty (..., H, W), found {tuple(images.shape)}")
    sigma = check_range("sigma", sigma, 0, MAX_SIDE)
    return cast_like_input(apply_gaussian_blurs(images, [sigma]).squeeze(-3), images)


def compute_emd_flow(source: Tensor, target: Tensor, **settings: Any) -> Tensor:
    """Compute the earth mover's flow from each source mask to its target (IOSPM, equations 2-5).

    Args:
        source, target: Masks `(B, H, W)`.
        **settings: `n_clusters`, `blur` and `dense`, as in `IOSPM` but not scaled with the height.
            The solver is Sinkhorn's, or with `blur=0` the exact one. With `dense=True`, the flow is
            differentiable in both masks; otherwise it has no gradient.

    Returns:
        `(B, 2, H, W)`, x then y, in pixels: the flow of each source pixel's cluster or cell. It is
        zero on the background, and if either mask is blank.

    Raises:
        GaitError: If a shape or setting is invalid, or a mask is not finite.

    Examples:
        >>> source = F.pad(torch.ones(1, 16, 16), (8, 8, 8, 8))
        >>> flow = compute_emd_flow(source, source.roll(3, dims=2))
        >>> round(float(flow[0, 0, 16, 16]))
        3
    """
    if source.ndim != 3 or source.shape != target.shape:
        raise GaitError(
            "source and target must be (B, H, W) of one shape, "
            f"found {tuple(source.shape)} and {tuple(target.shape)}"
        )
    flow_settings = FlowSettings(**settings)
    inputs = {"source": source, "target": target}
    masks = torch.cat([_prepare_masks(x[:, None], name) for name, x in inputs.items()], dim=1)
    masks = masks if flow_settings.dense else masks.detach()
    return cast_like_input(compute_flow(masks, flow_settings, smooth=False)[0][:, 0], source)


def regularize_flow(flow: Tensor, masks: Tensor, **settings: Any) -> Tensor:
    """Fit a flow that is smooth in space and time to a raw flow (IOSPM, equations 6-11).

    Each pixel is a sample of the data term, weighted by its fraction of the frame's mass. The
    result is differentiable in `flow` and `masks`.

    Args:
        flow: `(B, T - 1, 2, H, W)`, from each frame to the next.
        masks: `(B, T, H, W)`.
        **settings: `steps`, `smoothness` and `background`, as in `IOSPM` but not scaled with the
            height.

    Returns:
        The smooth flow, of the same shape and units. It is zero on the background, and from or to
        a blank frame.

    Raises:
        GaitError: If a shape or setting is invalid, or an input is not finite.

    Examples:
        >>> masks = F.pad(torch.ones(1, 3, 16, 16), (8, 8, 8, 8))
        >>> raw = compute_emd_flow(masks[0, :-1], masks[0, 1:])[None]
        >>> regularize_flow(raw, masks).shape
        torch.Size([1, 2, 2, 32, 32])
    """
    flow_settings = FlowSettings(**settings)
    _check_sequences(masks, "masks")
    batch_size, frame_count, height, width = masks.shape
    if flow.shape != (expected := (batch_size, frame_count - 1, 2, height, width)):
        raise GaitError(f"flow must have shape {expected} like masks, found {tuple(flow.shape)}")
    _check_finite(flow, "flow")
    masks = _prepare_masks(masks.to(torch.promote_types(masks.dtype, exact_dtype(flow))), "masks")
    mass = F.normalize(masks[:, :-1].flatten(2), p=1, dim=2) * find_valid_pairs(masks)[..., None]
    pixels = Grid(arange_like(width, masks), arange_like(height, masks))
    raw = RawFlow(pixels, mass, flow.to(masks.dtype).flatten(3).mT, mass.new_zeros(mass.shape[:2]))
    with torch.autocast(masks.device.type, enabled=False):
        return cast_like_input(compute_smooth_flow(masks, raw, flow_settings), flow)


def compute_iospm(sequences: Tensor, *, sharpness: float | None = None, **settings: Any) -> Tensor:
    """Compute the images of oriented smooth pseudo motion (IOSPM, equation 12).

    The mean is over all pairs of consecutive non-blank frames, so each sequence should be a whole
    number of gait cycles. `IOSPM` compares such images of single cycles, times the period.

    Args:
        sequences: Aligned masks `(B, T, H, W)`.
        sharpness: None gives the paper's hard orientation bins. A number gives the soft bins of
            `nn.OrientedMotion`. The result has a gradient only with soft bins and `dense=True`.
        **settings: `dense`, `n_clusters`, `blur`, `steps`, `smoothness` and `background`, as in
            `IOSPM` but not scaled with the height.

    Returns:
        `(B, 8, H, W)`: the mean speed in each orientation, in pixels per frame. Orientation 0 is
        +x, and each next one turns 45 degrees toward +y, which is down.

    Raises:
        GaitError: If a shape or setting is invalid, or a mask is not finite.

    Examples:
        >>> square = F.pad(torch.ones(16, 16), (8, 8, 8, 8))
        >>> sequences = torch.stack([square, square.roll(2, dims=0)])[None]  # moving down
        >>> int(compute_iospm(sequences).sum((2, 3)).argmax())
        2
    """
    flow_settings = FlowSettings(**settings)
    sharpness = None if sharpness is None else check_range("sharpness", sharpness, 0, 1e6)
    _check_sequences(sequences, "sequences")
    masks = _prepare_masks(sequences, "sequences")
    masks = masks if flow_settings.dense and sharpness is not None else masks.detach()
    (flow, _), is_valid = compute_flow(masks, flow_settings), find_valid_pairs(masks)
    with torch.autocast(masks.device.type, enabled=False):
        if sharpness is None:
            spans = Spans.from_lengths([flow.shape[1]] * len(flow), flow.device)
            images = compute_oriented_images(flow.flatten(0, 1), is_valid.flatten(), spans)
        else:
            images = compute_soft_oriented_images(flow, is_valid, sharpness)
    return cast_like_input(images, sequences)


def _check_sequences(sequences: Tensor, name: str) -> None:
    if sequences.ndim != 4 or sequences.shape[1] < 2:
        raise GaitError(
            f"{name} must be (B, T, H, W) with at least two frames, found {tuple(sequences.shape)}"
        )


def _check_finite(values: Tensor, name: str) -> None:
    if not values.isfinite().all():
        raise GaitError(f"{name} must be finite, found NaN or infinity")


def _prepare_masks(masks: Tensor, name: str) -> Tensor:
    """Convert `(B, T, H, W)` to floats in [0, 1]."""
    if masks.numel() == 0:
        raise GaitError(f"{name} must be non-empty, but has an axis of size 0")
    _check_finite(masks, name)
    return clamp_masks(normalize_intensity(masks.to(exact_dtype(masks))))
