from functools import partial

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from gaittorch import align
from gaittorch.models.gabor_bands.features import (
    BandLayout,
    compute_asymmetry,
    compute_texture,
    compute_thumbnails,
)
from gaittorch.models.gabor_bands.metric import BandMetric, StepImages
from gaittorch.models.gabor_bands.nuisance import NUISANCE_TRANSFORMS
from tests.helpers import clean_walk, seeded

LAYOUT = BandLayout(rows=4, columns=2, band_rows=2, band_stride=1)
extract_texture = partial(compute_texture, layout=LAYOUT)


def make_noise(count, seed, device):
    return torch.rand(count, 2, 32, 22, generator=seeded(seed), dtype=torch.float64).to(device)


def test_scores_match_loop_over_bands(device):
    gallery, probes = make_noise(12, 0, device), make_noise(3, 1, device)
    classes = torch.arange(12, device=device) % 4
    steps = StepImages(gallery, torch.arange(12, device=device))
    actual = BandMetric(LAYOUT, ["shift"]).fit(steps, classes, 4, None)(
        StepImages(probes, classes[:3])
    )

    gallery_textures, probe_textures = (
        extract_texture(x).flatten(2).cpu().numpy() for x in (gallery, probes)
    )
    means, mean_images = (
        gallery_textures.reshape(3, 4, 4, -1).mean(0),
        gallery.view(3, 4, 2, 32, 22).mean(0),
    )
    shifted = [
        NUISANCE_TRANSFORMS["shift"](mean_images.flatten(0, 1), s).view_as(mean_images)
        for s in (-1, 1)
    ]
    effects = (
        torch.cat([extract_texture(x) - extract_texture(mean_images) for x in shifted])
        .flatten(2)
        .cpu()
        .numpy()
    )
    residuals = gallery_textures - np.tile(means, (3, 1, 1)), effects
    bands = [lambda x, top=top: x[:, top : top + 2].reshape(len(x), -1) for top in range(3)]
    scatters = [sum(band(x).T @ band(x) / len(x) for x in residuals) for band in bands]
    floor = 0.05 * np.mean([np.diag(scatter) for scatter in scatters])
    expected = 0
    for band, scatter in zip(bands, scatters, strict=True):
        values, vectors = np.linalg.eigh(scatter + 0.2 * np.diag(np.diag(scatter) + floor))
        whitened = (
            band(x - means.mean(0)) @ vectors / np.sqrt(values) for x in (probe_textures, means)
        )
        expected += np.exp(-2 * cdist(*whitened, "cosine")) / 3
    np.testing.assert_allclose(actual.cpu(), expected, rtol=1e-9)


def test_asymmetry_is_half_difference_from_mirror_image(device):
    images = make_noise(2, 0, device)
    expected = (extract_texture(images) - extract_texture(images.flip(3))) / 2
    torch.testing.assert_close(compute_asymmetry(extract_texture(images)), expected)


@pytest.mark.parametrize("name", NUISANCE_TRANSFORMS)
def test_nuisance_transform_is_small_and_depends_on_sign(device, name):
    gei = compute_thumbnails(align(clean_walk().to(device)).mean(0, keepdim=True))
    positive, negative = (NUISANCE_TRANSFORMS[name](gei, sign) for sign in (1, -1))
    assert (positive - negative).norm() > 0.05 * gei.norm()
    assert max((positive - gei).norm(), (negative - gei).norm()) < 0.6 * gei.norm()


def test_view_transform_approaches_rendered_view(device):
    side, oblique = (
        compute_thumbnails(align(clean_walk(view=view, frames=48).to(device)).mean(0, keepdim=True))
        for view in (90, 45)
    )
    assert (NUISANCE_TRANSFORMS["view"](side, 1) - oblique).norm() < (
        NUISANCE_TRANSFORMS["view"](side, -1) - oblique
    ).norm()
