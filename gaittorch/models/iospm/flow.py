"""Pseudo motion: the transport of a silhouette's mass from frame to frame (section II-A)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from gaittorch import defaults
from gaittorch.errors import GaitError, UnusableWalkError
from gaittorch.models.iospm.smoothing import solve_control_points
from gaittorch.ops.backends import exact_dtype
from gaittorch.ops.cluster import fit_fuzzy_cmeans, sample_mass
from gaittorch.ops.lattice import Axis, Grid, Lattice
from gaittorch.ops.linalg import compute_distances
from gaittorch.ops.segments import arange_like, make_chunks
from gaittorch.ops.solvers import check_convergence, get_tolerance
from gaittorch.ops.transport import compute_grid_flow, compute_point_flow, pool_cells
from gaittorch.transforms.samples import Sample, as_numeric_tensor, as_sequence
from gaittorch.utils.validation import check_integer, check_range

POINTS_PER_CLUSTER = 6
CLUSTER_TOLERANCE = 2e-3  # the objective's relative decrease per step
MAX_CLUSTER_STEPS = 300
MAX_CLUSTERS = 2000
MIN_BLUR = 0.01  # pixels; below this, use the exact EMD
FRAME_MASS = 100  # the sum of a frame's m in equation 8, which sets the scale of the lambdas


@dataclass(frozen=True, kw_only=True)
class FlowSettings:
    """The parameters of pseudo motion.

    Attributes:
        dense: Transport mass on a grid instead of clusters: faster, and differentiable.
        n_clusters: The number of clusters per frame.
        blur: The entropic regularization, in pixels. 0 is the paper's exact EMD, through POT.
        steps: The lattice spacing: x and y in pixels, t in frames.
        smoothness: Lambda S, the weight of differences between adjacent nodes.
        background: Lambda B, the weight of motion outside the silhouette.
    """

    dense: bool = False
    n_clusters: int = defaults.N_CLUSTERS
    blur: float = defaults.BLUR
    steps: Sequence[int] = defaults.STEPS
    smoothness: float = defaults.SMOOTHNESS
    background: float = defaults.BACKGROUND

    def __post_init__(self) -> None:
        check_integer("n_clusters", self.n_clusters, 1, MAX_CLUSTERS)
        if self.blur != 0:
            check_range("blur", self.blur, MIN_BLUR, 1000)
        check_range("smoothness", self.smoothness, 1e-4, 1e4)
        check_range("background", self.background, 0, 1e4)
        if not (isinstance(self.steps, Sequence) and len(self.steps) == 3):
            raise GaitError(f"steps must be three integers, for x, y and t, not {self.steps}")
        for spacing in self.steps:
            check_integer("each of steps", spacing, 1, 1000)
        if self.dense and self.blur == 0:
            raise GaitError("blur must be above 0 with dense=True; the exact EMD needs clusters")

    @property
    def cell_size(self) -> int:
        """The dense grid's cell, in pixels. A Gaussian this wide spreads like exp(-d / blur)."""
        return max(1, round(2 * self.blur))

    def scale_to_height(self, height: int) -> FlowSettings:
        """Scale the lengths in pixels from `defaults.PIXEL_HEIGHT` to `height`."""
        scale = height / defaults.PIXEL_HEIGHT
        x, y = (max(1, round(spacing * scale)) for spacing in self.steps[:2])
        blur = self.blur and max(MIN_BLUR, self.blur * scale)
        return replace(self, blur=blur, steps=(x, y, self.steps[2]))


class RawFlow(NamedTuple):
    """Equation 2's flows from each frame to the next, averaged by their point of origin.

    In equation 8, the flows that leave one point have exactly the effect of their mean.
    """

    points: Tensor | Grid  # (B, T - 1, K, 2), x then y, or the dense mode's cell centers
    mass: Tensor  # (B, T - 1, K); sums to 1, or to 0 where either frame is blank
    flow: Tensor  # (B, T - 1, K, 2), pixels per frame
    residual: Tensor  # (B, T - 1)

    @property
    def is_valid(self) -> Tensor:
        """`(B, T - 1)`: true where neither frame is blank."""
        return self.mass.sum(2) > 0


def sample_foreground(images: Tensor, cluster_count: int) -> list[Tensor]:
    """Equation 1: sample the set X of `(n, H, W)` evenly; return it and initial cluster centers."""
    return sample_mass(images, [POINTS_PER_CLUSTER * cluster_count, cluster_count])


def cluster_frames(images: Tensor, indices: Tensor, cluster_count: int) -> tuple[Tensor, Tensor]:
    """Return the fuzzy c-means centers `(n, K, 2)` and weights `(n, K)` of `images[indices]`."""
    centers = images.new_empty(len(indices), cluster_count, 2)
    weights, decrease = centers.new_empty(centers.shape[:2]), centers.new_empty(len(indices))
    frame_bytes = 8 * POINTS_PER_CLUSTER * cluster_count**2 + 12 * images[0].numel()
    for chunk in make_chunks(len(indices), frame_bytes, images.device):
        points, initial_centers = sample_foreground(images[indices[chunk]], cluster_count)
        centers[chunk], weights[chunk], decrease[chunk] = fit_fuzzy_cmeans(
            points, initial_centers, min_decrease=CLUSTER_TOLERANCE, max_steps=MAX_CLUSTER_STEPS
        )
    check_convergence("the pseudo motion's clustering", decrease, CLUSTER_TOLERANCE)
    return centers, weights


def transport_clusters(
    centers: Tensor, weights: Tensor, sources: Tensor, blur: float
) -> tuple[Tensor, Tensor]:
    """Equations 2 to 5: transport the clusters of the frames `sources` to those of the next frames.

    The cost is mass times distance (2), every cluster sends and receives its own weight (3 and 4),
    and no flow is negative (5). Returns each cluster's mean displacement, and the residuals.
    """
    flow = centers.new_empty(len(sources), *centers.shape[1:])
    residual = centers.new_empty(len(sources))
    for chunk in make_chunks(len(sources), 12 * centers.shape[1] ** 2, centers.device):
        source, target = sources[chunk], sources[chunk] + 1
        flow[chunk], residual[chunk] = compute_point_flow(
            centers[source], weights[source], centers[target], weights[target], blur
        )
    return flow, residual


def _transport_cells(
    images: Tensor, indices: Tensor, sources: Tensor, cell_size: int
) -> tuple[Grid, Tensor, Tensor, Tensor]:
    """The dense mode: return the fields of `RawFlow`, with one row for each of `sources`."""
    cells = pool_cells(images, cell_size)[indices]
    y, x = (cell_size * arange_like(n, cells) + (cell_size - 1) / 2 for n in cells.shape[1:])
    mass = cells.new_empty(len(sources), *cells.shape[1:])
    flow, residual = cells.new_empty(*mass.shape, 2), cells.new_empty(len(sources))
    for chunk in make_chunks(len(sources), 80 * len(y) * len(x), cells.device):
        mass[chunk], flow[chunk], residual[chunk] = compute_grid_flow(
            cells[sources[chunk]], cells[sources[chunk] + 1]
        )
    return Grid(x, y), mass.flatten(1), cell_size * flow.flatten(1, 2), residual


def compute_raw_flow(masks: Tensor, settings: FlowSettings) -> RawFlow:
    """Section II-A, for `(B, T, H, W)` masks in [0, 1], which blank frames may pad."""
    is_filled = masks.amax((2, 3)) > 0
    is_valid = is_filled[:, :-1] & is_filled[:, 1:]
    pairs = is_valid.nonzero().unbind(1)
    images, filled_indices = masks.flatten(0, 1), is_filled.flatten().nonzero()[:, 0]
    sources = (is_filled.flatten().cumsum(0).view_as(is_filled) - 1)[pairs]  # in filled_indices

    def pad(values: Tensor) -> Tensor:
        return values.new_zeros(*is_valid.shape, *values.shape[1:]).index_put(pairs, values)

    points: Tensor | Grid
    if settings.dense:
        points, mass, flow, residual = _transport_cells(
            images, filled_indices, sources, settings.cell_size
        )
    else:
        centers, weights = cluster_frames(images.detach(), filled_indices, settings.n_clusters)
        flow, residual = transport_clusters(centers, weights, sources, settings.blur)
        points, mass = pad(centers[sources]), weights[sources]
    check_convergence("the pseudo motion's transport", residual, get_tolerance(masks.dtype))
    return RawFlow(points, pad(mass), pad(flow), pad(residual))


def rasterize_raw_flow(masks: Tensor, raw: RawFlow, settings: FlowSettings) -> Tensor:
    """Give each foreground pixel the flow of its cell or nearest cluster: `(B, T - 1, 2, H, W)`."""
    height, width = masks.shape[2:]
    y, x = torch.cartesian_prod(*(torch.arange(n, device=masks.device) for n in (height, width))).T
    flow = raw.flow.flatten(0, 1)
    if isinstance(raw.points, Grid):
        nearest = y // settings.cell_size * len(raw.points.x) + x // settings.cell_size
    else:
        points = raw.points.flatten(0, 1)
        pixels = torch.stack([x, y], dim=1).to(points)
        chunks = make_chunks(len(points), 4 * len(pixels) * settings.n_clusters, masks.device)
        nearest = torch.cat([compute_distances(pixels, points[c]).argmin(2) for c in chunks])
    # Unlike that of a gather, this gradient is summed in a fixed order on CUDA.
    flow = flow[torch.arange(len(flow), device=flow.device)[:, None], nearest].mT
    return flow.reshape(len(masks), -1, 2, height, width) * _compute_foreground_weights(masks, raw)


def compute_smooth_flow(masks: Tensor, raw: RawFlow, settings: FlowSettings) -> Tensor:
    """Section II-B, interpolated to every foreground pixel: `(B, T - 1, 2, H, W)`."""
    _, frame_count, height, width = masks.shape
    dx, dy, dt = settings.steps
    lattice = Lattice(Axis(frame_count - 1, dt), Axis(height, dy), Axis(width, dx))
    field, residual = solve_control_points(
        lattice,
        raw.points,
        FRAME_MASS * raw.mass,
        raw.flow,
        lattice.sample_nodes(masks[:, :-1]),
        smoothness=settings.smoothness,
        background=settings.background,
    )
    check_convergence("the pseudo motion's smoothing", residual, get_tolerance(masks.dtype))
    return lattice.interpolate(field).mul_(_compute_foreground_weights(masks, raw))


def _compute_foreground_weights(masks: Tensor, raw: RawFlow) -> Tensor:
    """Return 1 on valid frames' foreground, falling to 0 over the darker half of a soft edge."""
    return (masks[:, :-1] * (2 * raw.is_valid)[:, :, None, None]).clamp_max_(1)[:, :, None]


def normalize_intensity(sequences: Tensor) -> Tensor:
    """Scale each of float `(B, T, H, W)` so that its foreground value is 1."""
    # A soft mask keeps its scale, so that its gradient does not pass through its brightest pixel.
    peak = sequences.amax((1, 2, 3), keepdim=True)
    return sequences / torch.where(peak > 2, peak, 1)


def clamp_masks(masks: Tensor) -> Tensor:
    """`clamp(0, 1)`, but a pixel of exactly 0 or 1 keeps its gradient in every version of torch."""
    clamped = masks.clamp(0, 1)
    return torch.where(clamped == masks, masks, clamped) if masks.requires_grad else clamped


def compute_flow(
    masks: Tensor, settings: FlowSettings, *, smooth: bool = True
) -> tuple[Tensor, Tensor]:
    """Return the flow `(B, T - 1, 2, H, W)` and residuals of masks in [0, 1], chunk by chunk."""
    chunk_size = make_chunks(len(masks), 16 * masks[0].numel(), masks.device)[0].stop
    flows, residuals = [], []
    with torch.autocast(masks.device.type, enabled=False):
        for chunk in masks.split(chunk_size):
            raw = compute_raw_flow(chunk, settings)
            flow = (compute_smooth_flow if smooth else rasterize_raw_flow)(chunk, raw, settings)
            if chunk_size == len(masks):
                return flow, raw.residual
            flows.append(flow)
            residuals.append(raw.residual)
        return torch.cat(flows), torch.cat(residuals)


@overload
def pseudo_motion(
    walk: Sample, *, smooth: bool = ..., return_residual: Literal[False] = ..., **settings: Any
) -> Tensor: ...
@overload
def pseudo_motion(
    walk: Sample, *, smooth: bool = ..., return_residual: Literal[True], **settings: Any
) -> tuple[Tensor, Tensor]: ...
def pseudo_motion(
    walk: Sample, *, smooth: bool = True, return_residual: bool = False, **settings: Any
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute IOSPM's flow from each silhouette to the next, on the input's device.

    Nothing is aligned. With `dense=True`, the flow is differentiable in soft masks.

    Args:
        walk: A sequence `(T, H, W)` or `(T, 1, H, W)`, or a batch `(B, T, H, W)` padded with blank
            frames. Masks are bool, integer or float, with the foreground at 1 or 255.
        smooth: If false, return the raw flow of each pixel's cluster or cell.
        return_residual: Also return the transport's marginal error `(T - 1,)` or `(B, T - 1)`, as a
            fraction of each frame's mass.
        **settings: `dense`, `n_clusters`, `blur`, `steps`, `smoothness` and `background`, as in
            `IOSPM`, but not scaled with the height.

    Returns:
        The flow `(T - 1, 2, H, W)` or `(B, T - 1, 2, H, W)`: x then y, in pixels per frame. It is
        zero outside the silhouette, and from or to a blank frame.

    Raises:
        UnusableWalkError: If `walk` has fewer than two frames, or NaN or infinite values.
        GaitError: If a setting is out of range.

    Examples:
        >>> masks = torch.zeros(2, 32, 32)
        >>> masks[0, 8:24, 6:22] = masks[1, 8:24, 8:24] = 1
        >>> round(float(pseudo_motion(masks)[0, 0, 16, 14]))
        2
    """
    flow_settings, inputs = FlowSettings(**settings), as_numeric_tensor(walk, "walk")
    is_batch = inputs.ndim == 4 and inputs.shape[1] != 1 and len(inputs) > 0
    if is_batch:
        sequences = torch.stack([as_sequence(x, f"walk[{i}]") for i, x in enumerate(inputs)])
    else:
        sequences = as_sequence(inputs, "walk")[None]
    if sequences.shape[1] < 2:
        raise UnusableWalkError("walk", "motion needs at least two frames, found 1")
    if not sequences.isfinite().all():
        raise UnusableWalkError("walk", "expected finite values, found NaN or infinity")
    masks = clamp_masks(normalize_intensity(sequences.to(exact_dtype(sequences))))
    flow, residual = compute_flow(masks, flow_settings, smooth=smooth)
    flow = flow if sequences.dtype == torch.float64 else flow.float()
    flow, residual = (flow, residual) if is_batch else (flow[0], residual[0])
    return (flow, residual) if return_residual else flow
