"""Smooth pseudo motion: the minimum-energy flow at the control points (section II-B).

The control points are the nodes of a lattice. Each energy term is quadratic in their flows f, and
is represented by its coefficients. The paper has no equation 9.
"""

import torch
from torch import Tensor

from gaittorch.ops.lattice import (
    DIAGONAL,
    Grid,
    Lattice,
    Quadratic,
    SpectralPreconditioner,
    minimize_energy,
    shift_axis,
)

NEIGHBOR_OFFSETS = ((1, 0, 0), (0, 1, 0), (0, 0, 1))  # in t, y and x


def solve_control_points(
    lattice: Lattice,
    points: Tensor | Grid,
    mass: Tensor,
    flow: Tensor,
    foreground: Tensor,
    *,
    smoothness: float,
    background: float,
) -> tuple[Tensor, Tensor]:
    """Equations 6 and 7: return the flow `(B, 2, t, y, x)` of minimum energy, and the residuals.

    It is differentiable in all tensors but `points`. A node is inactive if no frame with mass has
    a weight on it, so frames without mass can pad a batch.

    Args:
        lattice: Over T frames.
        points, mass, flow: The x, m and f of `RawFlow`.
        foreground: `(B, T, y, x)`, the masks at the nodes, from 0 to 1.
        smoothness, background: Lambda S, which is positive, and lambda B.
    """
    has_mass = (mass.sum(2) > 0).to(mass.dtype)[:, :, None, None]
    coverage = lattice.splat_time(has_mass)
    is_active = coverage > 0
    s_d = make_data_term(lattice, points, mass, flow)
    s_s = make_smooth_term(is_active.expand(-1, -1, *foreground.shape[2:]), smoothness, mass.dtype)
    s_b = make_background_term(lattice, foreground, has_mass, coverage, background)

    total_weight = mass.sum((1, 2)) + s_b.stencil[DIAGONAL].sum((1, 2, 3))
    ridge = total_weight / (is_active.sum((1, 2, 3)) * foreground[0, 0].numel())
    preconditioner = SpectralPreconditioner(lattice, ridge, smoothness)
    return minimize_energy(s_d + s_s + s_b, is_active, preconditioner)


def make_data_term(
    lattice: Lattice, points: Tensor | Grid, mass: Tensor, flow: Tensor
) -> Quadratic:
    """Equation 8: the sum of `mass * |f(point) - flow| ** 2`, without its constant.

    f(point) is a weighted sum of the surrounding nodes. So the square gives each pair of nodes the
    product of their weights, and each node its weight times the raw flow.
    """
    return Quadratic(*lattice.splat(points, mass, mass[..., None] * flow))


def make_smooth_term(is_active: Tensor, smoothness: float, dtype: torch.dtype) -> Quadratic:
    """Equation 10: lambda S times the sum of `|f' - f| ** 2` over adjacent `(B, t, y, x)` nodes.

    Each difference adds `f ** 2 + f' ** 2 - 2 * f * f'`, if both of its nodes are active.
    """
    stencil, edges = {}, []
    for axis, offset in enumerate(NEIGHBOR_OFFSETS, 1):
        stencil[offset] = -smoothness * (is_active & shift_axis(is_active, axis, 1)).to(dtype)
        edges += [stencil[offset], shift_axis(stencil[offset], axis, -1)]
    return Quadratic({DIAGONAL: -sum(edges[1:], edges[0]), **stencil})


def make_background_term(
    lattice: Lattice, foreground: Tensor, has_mass: Tensor, coverage: Tensor, background: float
) -> Quadratic:
    """Equation 11: lambda B times the sum of `delta * |f| ** 2` over the nodes.

    The delta is soft: `1 - foreground`, averaged over the frames with mass by their weights on the
    node. `coverage` is the sum of those weights.
    """
    total = lattice.splat_time((1 - foreground) * has_mass)
    return Quadratic({DIAGONAL: background * (total / coverage.clamp_min(1 / lattice.t.spacing))})
