import numpy as np
import pytest
import torch
from scipy import ndimage

from gaittorch import GaborBands, GaitFusion, align
from gaittorch.models.gabor_bands.features import compute_thumbnails
from gaittorch.models.gabor_bands.metric import (
    MAX_ZOOM,
    BandMetric,
    StepImages,
    apply_zoom,
    estimate_zooms,
)
from gaittorch.models.gabor_bands.model import SHAPE
from gaittorch.models.gabor_bands.nuisance import NUISANCE_TRANSFORMS
from tests.helpers import seeded


@pytest.fixture(scope="module")
def geis(walkers):
    return [
        torch.stack([align(sequence).mean(0) for sequence in x])
        for x in (walkers.gallery, walkers.probes)
    ]


def test_zoom_matches_scipy_scaling_about_top_center(device):
    images = torch.rand(3, 2, 32, 22, generator=seeded(), dtype=torch.float64)
    zooms = torch.tensor([0, -0.07, 0.1], dtype=torch.float64)
    actual = apply_zoom(images.to(device), zooms.to(device)).cpu()
    for image, zoom, result in zip(images.numpy(), zooms.tolist(), actual, strict=True):
        scales, offset = [1, 1 + zoom, 1 + zoom], [0, 0.5 * zoom, -10.5 * zoom]
        expected = ndimage.affine_transform(image, scales, offset, order=1, mode="grid-constant")
        np.testing.assert_allclose(result, expected, atol=1e-12)


@pytest.mark.parametrize(("error", "expected"), [(-0.08, MAX_ZOOM), (0, 0), (0.08, -MAX_ZOOM)])
def test_estimated_zoom_opposes_scale_error(geis, error, expected):
    gallery, probes = (compute_thumbnails(x)[:, None] for x in geis)
    gallery_indices, probe_indices = torch.arange(len(gallery)), torch.arange(len(probes))
    metric = BandMetric(SHAPE, tuple(NUISANCE_TRANSFORMS)).fit(
        StepImages(gallery, gallery_indices), gallery_indices // 2, 6, None
    )
    rescaled = apply_zoom(probes, torch.full((len(probes),), error))
    actual = estimate_zooms(metric, StepImages(rescaled, probe_indices), len(probes))
    assert actual.median() == pytest.approx(expected, abs=MAX_ZOOM / 4)


def test_zoom_correction_raises_genuine_score_with_occluded_feet(walkers, geis):
    enlarged = apply_zoom(geis[1][:, None], torch.full((len(geis[1]),), -0.08))[:, 0]
    corrected, uncorrected = (
        model.fit(geis[0], walkers.labels).match(enlarged).scores.diagonal()
        for model in (GaitFusion(network_share=0, align=False), GaborBands(align=False))
    )
    assert corrected.mean() > uncorrected.mean() + 0.05
