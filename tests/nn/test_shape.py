import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.func import functional_call

from gaittorch import VIMGR, GaitError, align, cycle_geis, multiscale_image
from gaittorch.nn import GaitEnergy, MultiscaleBlur
from tests.helpers import clean_walk, seeded

IMAGES = torch.rand(3, 48, 30, generator=seeded(), dtype=torch.float64)


def test_gait_energy_matches_whole_sequence_gei(device):
    sequence = align(clean_walk(frames=9).to(device))
    sequence[4] = 0
    torch.testing.assert_close(GaitEnergy()(sequence[None]), cycle_geis(sequence, None))


def test_blur_matches_scipy_and_multiscale_image(device):
    scales = (0, 3, 16, 240)
    actual = MultiscaleBlur(scales).to(device)(IMAGES.to(device)).cpu()
    expected = [
        ndimage.gaussian_filter(IMAGES, scale / 5, mode="constant", truncate=6, axes=(1, 2))
        for scale in scales
    ]
    np.testing.assert_allclose(actual.transpose(0, 1), expected, atol=1e-6)
    concatenated = torch.cat(actual.unbind(1), dim=2)
    np.testing.assert_allclose(concatenated, multiscale_image(IMAGES, scales=scales), atol=1e-6)


def test_scales_pass_gradcheck_and_can_be_trained():
    assert list(MultiscaleBlur().parameters()) == []
    layer, target = MultiscaleBlur([4], learnable=True).double(), MultiscaleBlur([9])(IMAGES)
    assert torch.autograd.gradcheck(
        lambda logs: functional_call(layer, {"log_scales": logs}, IMAGES[:1, :, :5]),
        layer.log_scales,
        fast_mode=True,
    )
    optimizer = torch.optim.Rprop(layer.parameters(), lr=0.1)
    for _ in range(40):
        optimizer.zero_grad()
        (layer(IMAGES) - target).square().sum().backward()
        optimizer.step()
    assert layer.scales.item() == pytest.approx(9, rel=1e-3)
    assert VIMGR(scales=layer.scales).scales == (layer.scales.item(),)


@pytest.mark.parametrize(("scales", "learnable"), [([], False), ([-1], False), ([0, 3], True)])
def test_invalid_scales_raise(scales, learnable):
    with pytest.raises(GaitError, match="scales must"):
        MultiscaleBlur(scales, learnable)
