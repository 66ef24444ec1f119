import numpy as np
import pytest
import torch

from benchmarks.simulated_gpu import simulate_gpu
from gaittorch.ops.solvers import converge, solve_conjugate_gradients
from tests.helpers import seeded


def halve(x):
    return [x / 2], x / 2


def test_each_problem_stops_at_tolerance_or_max_rounds(device):
    initial = torch.tensor([1.0, 8.0, 3.0, 4096.0], device=device)
    (actual,), residual = converge(halve, [initial], [], max_residual=1, max_rounds=10)
    assert actual.tolist() == residual.tolist() == [0.5, 1, 0.75, 4]


def test_conjugate_gradients_match_numpy(device):
    factors = torch.randn(4, 30, 60, generator=seeded(), dtype=torch.float64)
    matrices, rhs = factors @ factors.mT, factors[:, :, :1].clone()
    rhs[1] = 0
    device_matrices = matrices.to(device)
    actual, residual = solve_conjugate_gradients(
        lambda x, matrix: matrix @ x,
        lambda x, matrix: x / matrix.diagonal(0, 1, 2)[..., None],
        rhs.to(device),
        device_matrices,
    )
    np.testing.assert_allclose(actual.cpu(), np.linalg.solve(matrices, rhs), atol=1e-8)
    assert residual.max() < 2e-8


@pytest.mark.parametrize("max_rounds", [1, 3, 41, 100])
def test_gpu_synchronizes_rarely_and_matches_cpu_exactly(max_rounds):
    def halve_in_place(x):
        return [x.div_(2)], x.clone()

    initial, events = 2.0 ** torch.arange(0, 64, 3), []
    expected = converge(halve_in_place, [initial.clone()], [], 1, max_rounds)
    with simulate_gpu(record=lambda event, _: events.append(event)) as gpu:
        (actual,), residual = converge(halve_in_place, [initial.to(gpu)], [], 1, max_rounds)
    assert torch.equal(actual, expected[0][0])
    assert torch.equal(residual, expected[1])
    assert events.count("read") <= min(max_rounds, 63) / 2.5
