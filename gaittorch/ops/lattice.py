"""Trilinear fields on a space-time lattice, and the minimization of their quadratic energies."""

import math
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gaittorch.ops.segments import arange_like, make_chunks
from gaittorch.ops.solvers import attach_implicit_gradient, solve_conjugate_gradients

type Offset = tuple[int, int, int]  # from one node to another, in t, y and x
type Stencil = dict[Offset, Tensor]

DIAGONAL: Offset = (0, 0, 0)
# Low-frequency errors decay slowest, so the preconditioner solves for these modes separately.
PRECONDITIONER_MODES = (10, 8)  # in y and x
PRECONDITIONER_RADIUS = 10  # nodes in t


def make_triangle_matrix(positions: Tensor, centers: Tensor, radius: float = 1) -> Tensor:
    """Return `max(0, 1 - |position - center| / radius)`, shape `(*positions.shape, centers)`.

    With centers at unit spacing and `radius=1`, these are the weights of linear interpolation.
    """
    distances = (positions[..., None] - centers).abs_()
    return (distances.neg_() if radius == 1 else distances.div_(-radius)).add_(1).clamp_min_(0)


def shift_axis(values: Tensor, axis: int, shift: int) -> Tensor:
    """Return `result[i] = values[i + shift]` along `axis`, padded with zeros."""
    if shift == 0:
        return values
    return F.pad(values, (0, 0) * (values.ndim - 1 - axis) + (-shift, shift))


class Grid(NamedTuple):
    """The Cartesian product of x and y coordinates, in row-major order."""

    x: Tensor
    y: Tensor


@dataclass(frozen=True)
class Axis:
    """`length` frames or pixels, with nodes `spacing` apart, up to or beyond the last."""

    length: int
    spacing: int

    @property
    def node_count(self) -> int:
        return -(-(self.length - 1) // self.spacing) + 1

    def compute_weights(self, positions: Tensor) -> Tensor:
        """Return the interpolation weights `(..., node_count)` at `positions`."""
        coordinates = positions.clamp(0, self.length - 1) / self.spacing
        return make_triangle_matrix(coordinates, arange_like(self.node_count, positions))

    def make_interpolation_matrix(self, like: Tensor) -> Tensor:
        return self.compute_weights(arange_like(self.length, like))

    def compute_laplacian_modes(self, mode_count: int, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return the lowest eigenvectors `(node_count, mode_count)` and their eigenvalues."""
        node_count = self.node_count
        frequencies = arange_like(min(mode_count, node_count), like) * (math.pi / node_count)
        modes = torch.outer(arange_like(node_count, like) + 0.5, frequencies).cos_()
        return F.normalize(modes, dim=0), 2 - 2 * frequencies.cos()


@dataclass(frozen=True)
class Lattice:
    """In shapes, T, H and W count frames and pixels, and t, y and x count nodes."""

    t: Axis
    y: Axis
    x: Axis

    def sample_nodes(self, volume: Tensor) -> Tensor:
        """Sample `(B, T, H, W)` to `(B, T, y, x)`, replicating the border."""
        y, x = (
            (torch.arange(a.node_count, device=volume.device) * a.spacing).clamp_max_(a.length - 1)
            for a in (self.y, self.x)
        )
        return volume[:, :, y[:, None], x]

    def interpolate(self, field: Tensor) -> Tensor:
        """Interpolate `(B, C, t, y, x)` to `(B, T, C, H, W)`."""
        field = field.transpose(1, 2)
        if self.t.spacing > 1:
            field = torch.einsum("Tt,btcyx->bTcyx", self.t.make_interpolation_matrix(field), field)
        y_weights, x_weights = (a.make_interpolation_matrix(field) for a in (self.y, self.x))
        return y_weights @ (field @ x_weights.T)

    def splat(self, points: Tensor | Grid, mass: Tensor, values: Tensor) -> tuple[Stencil, Tensor]:
        """Accumulate point samples on the surrounding nodes.

        Args:
            points: `(B, T, K, 2)`, x then y, or a grid of K points common to all frames.
            mass: `(B, T, K)`.
            values: `(B, T, K, C)`.

        Returns:
            For each non-negative offset, the sums `(B, t, y, x)` of `mass` times the weights of
            a node and of its neighbor at that offset; and the sums `(B, C, t, y, x)` of `values`
            times a node's weight.
        """
        channels = torch.cat([mass[:, :, None], values.mT], dim=2).flatten(0, 1)
        if isinstance(points, Grid):
            planes = self._splat_space(points, channels)
        else:
            frame_bytes = 40 * mass.shape[2] * (self.y.node_count + self.x.node_count)
            chunks = make_chunks(len(channels), frame_bytes, mass.device)
            points = points.flatten(0, 1)
            planes = torch.cat([self._splat_space(points[c], channels[c]) for c in chunks])
        planes = planes.view(*mass.shape[:2], *planes.shape[1:])
        stencil = {}
        for t, y, x in product((0, 1) if self.t.spacing > 1 else (0,), (-1, 0, 1), (-1, 0, 1)):
            if (t, y, x) >= DIAGONAL:
                # The product of two nodes' weights is symmetric, so negative offsets are shifts.
                plane = planes[:, :, 2 * abs(y) + abs(x)]
                plane = shift_axis(shift_axis(plane, 2, min(y, 0)), 3, min(x, 0))
                stencil[t, y, x] = self.splat_time(plane, offset=t)
        return stencil, self.splat_time(planes[:, :, 4:]).transpose(1, 2).contiguous()

    def splat_time(self, frames: Tensor, *, offset: int | None = None) -> Tensor:
        """Accumulate `(B, T, ...)` to `(B, t, ...)` by the nodes' interpolation weights.

        With `offset`, each weight is multiplied by that of the neighbor at that offset.
        """
        if self.t.spacing == 1:
            return frames
        weights = self.t.make_interpolation_matrix(frames)
        if offset is not None:
            weights = weights * shift_axis(weights, 1, offset)
        return torch.einsum("Tt,bT...->bt...", weights, frames)

    def _splat_space(self, points: Tensor | Grid, channels: Tensor) -> Tensor:
        """Map the mass and values `(frames, 1 + C, K)` to `(frames, 4 + C, y, x)`.

        The first four planes are the spatial stencil. Matrix products replace a scatter, whose
        summation order would vary on CUDA.
        """
        x, y = points if isinstance(points, Grid) else points.unbind(2)
        x_weights, y_weights = self.x.compute_weights(x), self.y.compute_weights(y)

        def accumulate(channel: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
            if isinstance(points, Grid):
                return rows.T @ (channel.reshape(-1, len(y), len(x)) @ columns)
            return rows.mT @ (columns * channel[..., None])

        y_products, x_products = (
            [weights * shift_axis(weights, weights.ndim - 1, shift) for shift in (0, 1)]
            for weights in (y_weights, x_weights)
        )
        mass, *values = channels.unbind(1)
        planes = [accumulate(mass, *pair) for pair in product(y_products, x_products)]
        return torch.stack(planes + [accumulate(v, y_weights, x_weights) for v in values], dim=1)


@dataclass(frozen=True)
class Quadratic:
    """The energy `f @ A @ f - 2 * b @ f` of each channel of a field `(B, C, t, y, x)`.

    Attributes:
        stencil: The upper triangle of the symmetric A. For each offset, the entries
            `(B, t, y, x)` between a node and its neighbor at that offset.
        linear: b, of the field's shape; None for zero.
    """

    stencil: Stencil
    linear: Tensor | None = None

    def __add__(self, other: Quadratic) -> Quadratic:
        common = self.stencil.keys() & other.stencil.keys()
        sums = {offset: self.stencil[offset] + other.stencil[offset] for offset in common}
        linears = [term.linear for term in (self, other) if term.linear is not None]
        linear = sum(linears[1:], linears[0]) if linears else None
        return Quadratic(self.stencil | other.stencil | sums, linear)


class SpectralPreconditioner:
    """The inverse of `ridge * I + smoothness * Laplacian` on the lowest spatial modes.

    Args:
        lattice: The field's lattice.
        ridge: `(B,)`, the mean weight of a node's squared value.
        smoothness: The weight of the squared difference between two neighbors.

    Attributes:
        basis: `(y * x, modes)`.
        kernels: `(B, 1, taps, 1, modes)`, each mode's temporal impulse response. It is that of an
            infinite sequence, so padding does not change it.
    """

    def __init__(self, lattice: Lattice, ridge: Tensor, smoothness: float) -> None:
        (y_modes, y_eigenvalues), (x_modes, x_eigenvalues) = (
            axis.compute_laplacian_modes(mode_count, ridge)
            for axis, mode_count in zip((lattice.y, lattice.x), PRECONDITIONER_MODES, strict=True)
        )
        ridge, radius = ridge.detach().nan_to_num(1)[:, None, None], PRECONDITIONER_RADIUS
        eigenvalues = (y_eigenvalues[:, None] + x_eigenvalues).flatten() + ridge / smoothness
        decay = 2 * (eigenvalues.sqrt() / 2).asinh()
        lag = (arange_like(2 * radius + 1, ridge)[:, None] - radius).abs()
        taper = 1 - lag / (radius + 1)  # a truncated response would not be positive definite
        kernels = taper * (-decay * lag).exp() / (2 * smoothness * decay.sinh())
        self.basis, self.kernels = torch.kron(y_modes, x_modes), kernels[:, None, :, None]

    def __call__(self, residual: Tensor, kernels: Tensor, is_active: Tensor) -> Tensor:
        """Apply to flattened fields. The solver passes the `kernels` of the pending problems."""
        modes = residual.unflatten(2, (-1, len(self.basis))) @ self.basis
        padded = F.pad(modes, (0, 0, PRECONDITIONER_RADIUS, PRECONDITIONER_RADIUS))
        windows = padded.unfold(2, modes.shape[2], 1)
        return ((windows.mT * kernels).sum(2).mul_(is_active) @ self.basis.T).flatten(2)


def minimize_energy(
    energy: Quadratic, is_active: Tensor, preconditioner: SpectralPreconditioner
) -> tuple[Tensor, Tensor]:
    """Return the field f with `A @ f = b`, differentiable in A and b, and the residuals `(B,)`.

    `is_active` is `(B, t, 1, 1)` bool. The energy omits the other nodes, whose field is zero.
    """
    assert energy.linear is not None
    rhs, (height, width) = energy.linear.flatten(2), energy.linear.shape[3:]
    upper = {offset: band for offset, band in energy.stencil.items() if offset != DIAGONAL}
    # On the flattened lattice each neighbor is at a fixed distance, so the matrix is banded.
    shifts = [(t * height + y) * width + x for t, y, x in upper]
    diagonal = torch.where(is_active, energy.stencil[DIAGONAL], 1)
    bands = [band.flatten(1)[:, None] for band in (diagonal, *upper.values())]
    operands = preconditioner.kernels, is_active.transpose(1, 2).to(rhs.dtype), *bands

    def multiply(field: Tensor, _: Tensor, __: Tensor, diagonal: Tensor, *upper: Tensor) -> Tensor:
        result = diagonal * field
        for shift, band in zip(shifts, upper, strict=True):
            if shift > 0:
                result[..., :-shift].addcmul_(band[..., :-shift], field[..., shift:])
                result[..., shift:].addcmul_(band[..., :-shift], field[..., :-shift])
        return result

    def precondition(residual: Tensor, kernels: Tensor, mask: Tensor, *bands: Tensor) -> Tensor:
        return preconditioner(residual, kernels, mask).addcdiv_(residual, bands[0])

    def solve(rhs: Tensor) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            return solve_conjugate_gradients(multiply, precondition, rhs, *operands)

    field, residual = solve(rhs)
    if rhs.requires_grad or diagonal.requires_grad:
        error = rhs - multiply(field, *operands)
        field = attach_implicit_gradient(field, error, lambda gradient: solve(gradient)[0])
    return field.view(energy.linear.shape), residual
