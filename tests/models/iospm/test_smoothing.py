import numpy as np
import pytest
import torch
from scipy.interpolate import RegularGridInterpolator
from scipy.sparse.linalg import spsolve

from benchmarks.baselines.iospm import make_interpolation_matrix, make_normal_equations
from gaittorch.models.iospm.smoothing import (
    make_background_term,
    make_data_term,
    make_smooth_term,
    solve_control_points,
)
from gaittorch.ops.lattice import Axis, Grid, Lattice
from tests.helpers import seeded

SHAPE = (6, 14, 11)


def make_problem(spacings, shape=SHAPE, samples=9):
    generator, lattice = seeded(), Lattice(*map(Axis, shape, spacings, strict=True))

    def sample_uniform(*size):
        return torch.rand(2, shape[0], *size, generator=generator, dtype=torch.float64)

    points = sample_uniform(samples, 2) * torch.tensor([shape[2] - 1, shape[1] - 1])
    return lattice, (
        points,
        sample_uniform(samples),
        sample_uniform(samples, 2),
        sample_uniform(lattice.y.node_count, lattice.x.node_count),
    )


def solve(lattice, points, mass, flow, damping, smoothness):
    foreground = 1 - damping / 2
    return solve_control_points(
        lattice, points, mass, flow, foreground, smoothness=smoothness, background=2
    )


def evaluate_energy(term, field):
    """Evaluate the first problem's energy at a field (2, t, y, x), entry by entry."""
    total = 0 if term.linear is None else -2 * (term.linear[0].numpy() * field).sum()
    for offset, band in term.stencil.items():
        for node in np.argwhere(band[0].numpy()):
            product = field[:, *node] @ field[:, *(node + offset)]
            total += (2 if any(offset) else 1) * float(band[0, *node]) * product
    return total


def make_random_field(lattice):
    return np.random.default_rng(0).normal(
        size=(2, lattice.t.node_count, lattice.y.node_count, lattice.x.node_count)
    )


@pytest.mark.parametrize("spacings", [(1, 4, 4), (2, 3, 5)])
def test_data_term_matches_equation_8(spacings):
    lattice, (points, mass, flow, _) = make_problem(spacings)
    field = make_random_field(lattice)
    nodes = [np.arange(n) * spacing for n, spacing in zip(field.shape[1:], spacings, strict=True)]
    coordinates = np.column_stack([np.arange(SHAPE[0]).repeat(9), points[0].flatten(0, 1).flip(1)])
    interpolated = RegularGridInterpolator(nodes, np.moveaxis(field, 0, -1))(coordinates)
    m, f = mass[0].numpy().reshape(-1, 1), flow[0].numpy().reshape(-1, 2)
    actual = evaluate_energy(make_data_term(lattice, points, mass, flow), field) + (m * f**2).sum()
    assert actual == pytest.approx((m * (interpolated - f) ** 2).sum())


def test_smooth_term_matches_equation_10():
    field = make_random_field(make_problem((1, 4, 4))[0])
    term = make_smooth_term(torch.ones(1, *field.shape[1:], dtype=torch.bool), 0.7, torch.float64)
    expected = 0.7 * sum((np.diff(field, axis=axis) ** 2).sum() for axis in (1, 2, 3))
    assert evaluate_energy(term, field) == pytest.approx(expected)


def test_background_term_matches_equation_11_for_binary_mask():
    lattice, (*_, noise) = make_problem((1, 4, 4))
    field, foreground, ones = (
        make_random_field(lattice),
        noise.round(),
        noise.new_ones(2, SHAPE[0], 1, 1),
    )
    expected = 0.3 * (field[:, foreground[0].numpy() == 0] ** 2).sum()
    term = make_background_term(lattice, foreground, ones, ones, 0.3)
    assert evaluate_energy(term, field) == pytest.approx(expected)


@pytest.mark.parametrize("spacings", [(1, 4, 4), (1, 1, 1), (2, 3, 5), (4, 20, 20), (9, 13, 2)])
def test_field_matches_direct_sparse_solve(device, spacings):
    lattice, data = make_problem(spacings)
    fields, _ = solve(lattice, *(x.to(device) for x in data), smoothness=0.7)
    frames = np.arange(SHAPE[0])
    time_weights = make_interpolation_matrix(
        np.outer(frames, [1, 0, 0]), (lattice.t.node_count, 1, 1), 1.0 * np.array(spacings)
    ).toarray()
    for field, points, mass, values, damping in zip(
        fields.cpu(), *(x.numpy() for x in data), strict=True
    ):
        coordinates = np.column_stack([frames.repeat(9), points.reshape(-1, 2)[:, ::-1]])
        node_damping = np.tensordot((time_weights / time_weights.sum(0)).T, damping, 1)
        system = make_normal_equations(
            coordinates, mass.ravel(), values.reshape(-1, 2), node_damping, spacings, 0.7
        )
        np.testing.assert_allclose(field.flatten(1).T, spsolve(*system), atol=1e-6)


def test_preconditioner_converges_quickly_with_weak_ridge(device, monkeypatch):
    """With the diagonal alone as the preconditioner, this takes over 80 steps."""
    monkeypatch.setattr("gaittorch.ops.solvers.CG_MAX_STEPS", 24)
    lattice, (points, mass, values, damping) = make_problem((1, 4, 4), (40, 128, 88))
    data = (x.to(device, torch.float32) for x in (points, mass, values, damping / 50))
    assert solve(lattice, *data, smoothness=1)[1].max() < 3.5e-4


def test_grid_and_point_inputs_give_same_field(device):
    lattice, (_, *data) = make_problem((2, 4, 3), samples=12)
    data = [x.to(device) for x in data]
    x, y = (data[0].new_tensor(positions) for positions in ([1, 4.5, 9], [0, 2.2, 7, 13]))
    points = torch.cartesian_prod(y, x).flip(1).expand(2, 6, -1, -1)
    torch.testing.assert_close(
        solve(lattice, Grid(x, y), *data, 1)[0], solve(lattice, points, *data, 1)[0]
    )


@pytest.mark.parametrize("spacing", [1, 2, 4])
def test_massless_padding_does_not_change_field(spacing):
    padded, (points, mass, values, damping) = make_problem((spacing, 4, 4), shape=(12, 14, 11))
    mass[:, 6:] = 0
    short = Lattice(Axis(6, spacing), padded.y, padded.x)
    expected = solve(short, points[:, :6], mass[:, :6], values[:, :6], damping[:, :6], 1)[0]
    actual = solve(padded, points, mass, values, damping, 1)[0]
    torch.testing.assert_close(padded.interpolate(actual)[:, :6], short.interpolate(expected))


@pytest.mark.parametrize("spacing", [1, 2])
def test_control_points_gradcheck(device, spacing):
    lattice, data = make_problem((spacing, 3, 3), shape=(3, 5, 4), samples=2)
    points, *others = (x[:1].to(device) for x in data)
    inputs = [x.requires_grad_() for x in others]
    assert torch.autograd.gradcheck(
        lambda *x: solve(lattice, points, *x, 0.5)[0], inputs, eps=1e-4, atol=1e-3
    )
