"""Layers for motion: IOSPM's flow and oriented images, and an optimal transport loss."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gaittorch import defaults
from gaittorch.errors import GaitError
from gaittorch.models.iospm.flow import FlowSettings, clamp_masks, compute_flow
from gaittorch.models.iospm.orientation import compute_soft_oriented_images
from gaittorch.nn.batches import (
    Lengths,
    cast_like_input,
    find_filled_frames,
    find_valid_pairs,
    prepare_batch,
    register_operator,
)
from gaittorch.ops.backends import check_float64, exact_dtype
from gaittorch.ops.segments import make_chunks
from gaittorch.ops.solvers import check_convergence, get_tolerance
from gaittorch.ops.transport import compute_grid_divergence, pool_cells
from gaittorch.utils.validation import check_range

SHARPNESS = 8.0  # a flow along one orientation puts 8% of its speed in each adjacent bin
LOSS_BLUR = 4.0  # pixels, the cell size of the dense flow


class PseudoMotion(nn.Module):
    """Maps `(B, T, H, W)` to the flow `(B, T - 1, 2, H, W)` of `pseudo_motion(dense=True)`.

    The flow is x then y, in pixels per frame, and zero from or to a blank frame. Gradients are
    implicit, so their memory is independent of the iteration count.

    Args:
        blur, steps, smoothness, background: See `IOSPM`. The defaults suit a height of 128 pixels,
            and are not scaled.

    Raises:
        GaitError: If an argument is out of range, or in `forward` if T is below 2.
    """

    def __init__(
        self,
        *,
        blur: float = defaults.BLUR,
        steps: Sequence[int] = defaults.STEPS,
        smoothness: float = defaults.SMOOTHNESS,
        background: float = defaults.BACKGROUND,
    ) -> None:
        super().__init__()
        self.settings = FlowSettings(
            dense=True, blur=blur, steps=steps, smoothness=smoothness, background=background
        )

    def forward(self, walks: Tensor, lengths: Lengths = None) -> Tensor:
        frames, settings = prepare_batch(walks, lengths), self.settings
        if frames.shape[1] < 2:
            raise GaitError("walks must have at least two frames, found 1; a GEI has no motion")
        values = [settings.blur, settings.smoothness, settings.background, *settings.steps]
        return cast_like_input(_compute_dense_flow([frames], [float(x) for x in values]), walks)

    def extra_repr(self) -> str:
        names = ("blur", "steps", "smoothness", "background")
        return ", ".join(f"{name}={getattr(self.settings, name)}" for name in names)


def _get_flow_shape(tensors: list[Tensor]) -> list[int]:
    batch_size, frame_count, height, width = tensors[0].shape
    return [batch_size, frame_count - 1, 2, height, width]


@register_operator("pseudo_motion", _get_flow_shape)
def _compute_dense_flow(tensors: list[Tensor], values: list[float]) -> Tensor:
    (frames,), (blur, smoothness, background, *spacings) = tensors, values
    steps = [int(spacing) for spacing in spacings]
    settings = FlowSettings(
        dense=True, blur=blur, steps=steps, smoothness=smoothness, background=background
    )
    return compute_flow(clamp_masks(frames.to(exact_dtype(frames))), settings)[0].to(frames.dtype)


class OrientedMotion(nn.Module):
    """Maps `(B, T, H, W)` to the mean speed per orientation, `(B, 8, H, W)` in pixels per frame.

    Orientation 0 is +x, and each next one turns 45 degrees toward +y, which is down.

    Args:
        sharpness: The soft bins' inverse temperature. Large values approach IOSPM's hard bins.
        **settings: The arguments of `PseudoMotion`.

    Raises:
        GaitError: If an argument is out of range, or in `forward` if T is below 2.

    Examples:
        >>> masks = torch.zeros(1, 2, 32, 32)
        >>> masks[0, 0, 6:22, 8:24] = masks[0, 1, 8:24, 8:24] = 1  # moving down
        >>> int(OrientedMotion()(masks).sum((2, 3)).argmax())
        2
    """

    def __init__(self, *, sharpness: float = SHARPNESS, **settings: Any) -> None:
        super().__init__()
        self.sharpness = check_range("sharpness", sharpness, 0, 1e6)
        self.motion = PseudoMotion(**settings)

    def forward(self, walks: Tensor, lengths: Lengths = None) -> Tensor:
        frames = prepare_batch(walks, lengths)
        is_valid = find_valid_pairs(frames)
        with torch.autocast(frames.device.type, enabled=False):
            images = compute_soft_oriented_images(self.motion(frames), is_valid, self.sharpness)
        return cast_like_input(images, walks)

    def extra_repr(self) -> str:
        return f"sharpness={self.sharpness}"


class TransportLoss(nn.Module):
    """The mean Sinkhorn divergence between two batches of silhouettes, in square pixels.

    It equals geomloss's `SamplesLoss("sinkhorn", p=2)` with each frame's mass normalized to 1, so
    a shift of d pixels costs `d ** 2 / 2`. Pairs with a blank frame are ignored.

    Args:
        blur: The resolution, in pixels. Frames are averaged over cells of this size.

    Raises:
        GaitError: If `blur` is outside 1 to 1000.
    """

    def __init__(self, *, blur: float = LOSS_BLUR) -> None:
        super().__init__()
        self.blur = check_range("blur", blur, 1, 1000)

    def forward(self, source: Tensor, target: Tensor, lengths: Lengths = None) -> Tensor:
        """Compare `source` with `target` frame by frame.

        Args:
            source, target: Sequences `(B, T, H, W)`, or images `(B, H, W)` or `(H, W)`.
            lengths: `(B,)`, the frame counts of both batches of sequences.

        Returns:
            A scalar.

        Raises:
            GaitError: If the shapes differ, or the device has no float64.
        """
        check_float64(source.device, "TransportLoss")
        if source.shape != target.shape:
            raise GaitError(
                f"source and target shapes differ: {tuple(source.shape)} and {tuple(target.shape)}"
            )
        if source.ndim in (2, 3) and lengths is None:
            source, target = (x.reshape(-1, 1, *x.shape[-2:]) for x in (source, target))
        a, b = (clamp_masks(prepare_batch(x, lengths)).flatten(0, 1) for x in (source, target))
        dtype = torch.promote_types(a.dtype, b.dtype)
        return _compute_mean_divergence([a.to(dtype), b.to(dtype)], [self.blur])

    def extra_repr(self) -> str:
        return f"blur={self.blur}"


@register_operator("transport_loss", lambda tensors: [], gradient_count=2)
def _compute_mean_divergence(images: list[Tensor], settings: list[float]) -> Tensor:
    (blur,), dtype = settings, images[0].dtype
    cell_size, is_valid = int(blur), find_filled_frames(images[0]) & find_filled_frames(images[1])
    source, target = (pool_cells(x, cell_size)[is_valid].double() for x in images)
    if len(source) == 0:
        return (source + target).sum().to(dtype)  # 0, with gradients of 0
    results = [
        compute_grid_divergence(
            source[chunk], target[chunk], blur / cell_size, get_tolerance(dtype)
        )
        for chunk in make_chunks(len(source), 200 * source[0].numel(), source.device)
    ]
    divergences, residuals = map(torch.cat, zip(*results, strict=True))
    check_convergence("the transport loss", residuals, get_tolerance(dtype))
    return (cell_size**2 * divergences.mean()).to(dtype)
