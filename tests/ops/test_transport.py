import sys

import numpy as np
import ot
import pytest
import torch

from gaittorch import GaitError
from gaittorch.ops.transport import compute_grid_flow, compute_point_flow, compute_transport_plan
from tests.helpers import disc, seeded


def make_point_clouds(dtype=torch.float64):
    x, y = 40 * torch.rand(2, 3, 30, 2, generator=seeded(1), dtype=dtype)
    a, b = torch.rand(2, 3, 30, generator=seeded(2), dtype=dtype).softmax(2)
    return x, a, y, b


@pytest.mark.parametrize("blur", [4, 1, 0.3], ids=["scaling", "steeper", "log domain"])
@pytest.mark.parametrize(("dtype", "atol"), [(torch.float64, 1e-7), (torch.float32, 2e-4)])
def test_plan_and_residual_match_pot(device, blur, dtype, atol):
    x, a, y, b = make_point_clouds()
    cost = torch.cdist(x, y)
    plans, residual = compute_transport_plan(*(t.to(device, dtype) for t in (a, b, cost)), blur)
    expected = [
        ot.sinkhorn(*problem, blur, numItermax=10**6, stopThr=1e-11)
        for problem in zip(a.numpy(), b.numpy(), cost.numpy(), strict=True)
    ]
    np.testing.assert_allclose(plans.cpu(), expected, atol=atol)
    np.testing.assert_allclose(
        residual.cpu(), (plans.sum(1).cpu() - b).abs().sum(1), atol=atol / 100
    )
    assert residual.max() <= torch.finfo(dtype).eps ** 0.5


def test_plan_approaches_exact_emd_as_blur_decreases(device):
    x, a, y, b = make_point_clouds(torch.float32)
    cost = torch.cdist(x, y)
    exact = np.stack(
        [ot.emd(*problem) for problem in zip(a.numpy(), b.numpy(), cost.numpy(), strict=True)]
    )
    blurs = (4, 1, 0.25, 0.02, 0)
    plans = [
        compute_transport_plan(a.to(device), b.to(device), cost.to(device), blur)[0].cpu().numpy()
        for blur in blurs
    ]
    errors = [np.abs(plan - exact).sum() / 6 for plan in plans]
    assert errors == sorted(errors, reverse=True)
    assert errors[-2] < 0.1
    assert errors[-1] < 1e-5
    assert (plans[-2] * cost.numpy()).sum() == pytest.approx((exact * cost.numpy()).sum(), rel=1e-3)


def test_exact_plan_without_pot_raises(monkeypatch):
    monkeypatch.setitem(sys.modules, "ot", None)
    with pytest.raises(GaitError, match="needs POT"):
        compute_point_flow(*make_point_clouds(), blur=0)


@pytest.mark.parametrize("shift", [(0, 0), (2, 0), (-300, 150)])
def test_translated_points_flow_by_translation(device, shift):
    x, a, *_ = (t.to(device) for t in make_point_clouds(torch.float32))
    flow, _ = compute_point_flow(x, a, x + x.new_tensor(shift), a, blur=2)
    torch.testing.assert_close(flow, x.new_tensor(shift).expand_as(flow), atol=0.05, rtol=0)


def test_grid_flow_matches_pot_debiased_barycentric_map(device):
    images = torch.rand(2, 1, 6, 5, generator=seeded(), dtype=torch.float64)
    a, b = (image.ravel() / image.sum() for image in images.numpy())
    cells = np.argwhere(np.ones((6, 5)))[:, ::-1].astype(float)
    destinations, self_destinations = (
        ot.sinkhorn(a, m, ot.dist(cells) / 2, 1, stopThr=1e-12) @ cells / a[:, None] for m in (b, a)
    )
    _, flow, _ = compute_grid_flow(*images.to(device))
    np.testing.assert_allclose(
        flow.cpu().reshape(-1, 2), destinations - self_destinations, atol=1e-5
    )


def test_grid_flow_gradcheck(device):
    images = (0.1 + torch.rand(2, 2, 4, 3, generator=seeded(), dtype=torch.float64)).to(device)
    assert torch.autograd.gradcheck(
        lambda x: compute_grid_flow(*x)[:2], images.requires_grad_(), eps=1e-4, atol=1e-3
    )


@pytest.mark.parametrize("cells", [1, 5, 14, 40])
def test_grid_flow_preserves_mean_of_large_translation(device, cells):
    source, target = disc((cells, 0), frames=2, radius=3, size=(20, 96)).to(device).split(1)
    mass, flow, residual = compute_grid_flow(source, target)
    np.testing.assert_allclose((mass[..., None] * flow).sum((0, 1, 2)).cpu(), (cells, 0), atol=0.02)
    assert residual.item() < 4e-4
