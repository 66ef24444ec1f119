import numpy as np
import ot
import pytest
import torch
from geomloss import SamplesLoss

from gaittorch import GaitError, GaitWarning, align
from gaittorch.nn import TransportLoss
from gaittorch.ops import transport
from tests.helpers import clean_walk, disc

SEQUENCE = align(clean_walk(frames=7))
SMALL = align(clean_walk(frames=7), size=(16, 12)).double()
POINTS = torch.cartesian_prod(torch.arange(16.0), torch.arange(12.0)).double()


def test_loss_and_gradient_match_geomloss(device):
    source, target = SMALL[0].clone().requires_grad_(), SMALL[6].roll(1, 1)
    oracle = SamplesLoss(p=2, blur=1.5, diameter=20, scaling=0.995, backend="tensorized")
    expected = oracle(*(x for im in (source, target) for x in (im.flatten() / im.sum(), POINTS)))
    actual = TransportLoss(blur=1.5)(source.to(device), target.to(device))
    assert actual.item() == pytest.approx(expected.item(), rel=1e-3)
    gradient, expected_gradient = (
        torch.autograd.grad(loss, source)[0] for loss in (actual, expected)
    )
    assert (gradient - expected_gradient).norm() < 0.02 * expected_gradient.norm()


def test_loss_is_close_to_exact_transport_cost():
    a, b = SMALL[0], SMALL[6].roll(2, 1)
    masses = ((x / x.sum()).flatten().numpy() for x in (a, b))
    exact = ot.emd2(*masses, ot.dist(POINTS.numpy()) / 2)
    assert TransportLoss(blur=1)(a, b).item() == pytest.approx(exact, rel=0.15)


@pytest.mark.parametrize("shift", [(0.5, 0), (2, 0), (3, -4), (200, 0)])
def test_translation_costs_half_its_square(device, shift):
    frames = disc(shift, frames=2, radius=15, size=(60, 450)).to(device)
    actual = TransportLoss()(frames[:1], frames[1:]).item()
    assert actual == pytest.approx(np.square(shift).sum() / 2, rel=0.03)


def test_loss_is_symmetric_zero_on_equal_frames_and_ignores_blanks(device):
    loss, sequence = TransportLoss(), SEQUENCE.to(device)
    divergence = loss(sequence[:3], sequence[4:])
    assert loss(sequence[4:], sequence[:3]).item() == pytest.approx(divergence.item(), rel=1e-3)
    assert abs(loss(sequence, sequence)) < 1e-6 < 1 < divergence
    with_blank = loss(sequence[:4], torch.cat([sequence[4:], 0 * sequence[:1]]))
    assert with_blank.item() == pytest.approx(divergence.item())


def test_loss_is_finite_for_corrupted_frames_and_keeps_grad_mode():
    corrupted = SEQUENCE[:3].clone()
    corrupted[0, 70:], corrupted[1, :90], corrupted[2] = 0, 0, 0
    corrupted[2, 0, 0] = corrupted[2, -1, -1] = 1
    with torch.no_grad():
        assert 100 < TransportLoss()(corrupted, SEQUENCE[:3]) < 2000
        assert not torch.is_grad_enabled()


def test_shape_mismatch_raises_and_non_convergence_warns(monkeypatch):
    with pytest.raises(GaitError, match="shapes differ"):
        TransportLoss()(SEQUENCE, SEQUENCE[:2])
    monkeypatch.setattr(transport, "MAX_STEPS", 10)
    with pytest.warns(GaitWarning, match="transport loss did not converge"):
        TransportLoss()(SEQUENCE[0], SEQUENCE[6])
