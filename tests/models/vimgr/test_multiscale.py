import numpy as np
import pytest
import torch
from scipy import ndimage

from benchmarks.baselines.vimgr import multiscale
from gaittorch import GaitError, multiscale_image
from gaittorch.models.vimgr.multiscale import MultiscaleProjection
from tests.helpers import seeded


def make_noise(*shape):
    return torch.rand(shape, generator=seeded(), dtype=torch.float64)


def test_sigmas_scale_with_the_image_height(device):
    geis = make_noise(2, 80, 50)
    blurred = [
        ndimage.gaussian_filter(geis, (0, s, s), mode="constant", truncate=8)
        for s in (1, 16 / 3, 7)
    ]
    expected = np.concatenate(blurred, axis=2)
    np.testing.assert_allclose(multiscale_image(geis.to(device)).cpu(), expected, atol=1e-7)
    np.testing.assert_allclose(multiscale(geis.numpy()), expected, atol=1e-7)


@pytest.mark.parametrize("scales", [(3, 16, 21), (0,), (21, 5)])
@pytest.mark.parametrize("size", [(240, 240), (128, 88), (32, 22)])
def test_projection_preserves_multiscale_image_distances(device, size, scales):
    geis = make_noise(5, *size).to(device)
    torch.testing.assert_close(
        torch.pdist(MultiscaleProjection(scales, 0.01).fit(size, device)(geis).flatten(1)),
        torch.pdist(multiscale_image(geis, scales=scales).flatten(1)),
        rtol=1e-5,
        atol=0,
    )


@pytest.mark.parametrize("scales", [(12,), (40,), (60, 100), (240,)])
@pytest.mark.parametrize("size", [(240, 100), (128, 88), (40, 22)])
def test_projection_of_coarse_scales_is_accurate_in_float32(device, size, scales):
    geis = make_noise(5, *size).to(device)
    features = MultiscaleProjection(scales, 0.01).fit(size, device)(geis.float())
    expected = torch.pdist(multiscale_image(geis, scales=scales).flatten(1))
    torch.testing.assert_close(
        torch.pdist(features.flatten(1).double()), expected, rtol=2e-3, atol=0
    )


def test_uint8_array_matches_float_tensor():
    gei = torch.randint(256, (12, 9), generator=seeded(), dtype=torch.uint8)
    assert torch.equal(multiscale_image(gei.numpy()), multiscale_image(gei.float()))


@pytest.mark.parametrize(
    ("shape", "scales", "message"),
    [((9,), (3,), "geis has shape"), ((9, 9), (), "scales must"), ((9, 9), (-1,), "scales must")],
)
def test_invalid_input_raises(shape, scales, message):
    with pytest.raises(GaitError, match=message):
        multiscale_image(torch.ones(shape), scales=scales)
