import numpy as np
import pytest
import skfuzzy
import torch
from scipy.spatial.distance import cdist

from gaittorch import align
from gaittorch.ops.cluster import fit_fuzzy_cmeans, sample_mass
from tests.helpers import clean_walk

FRAMES = align(clean_walk(frames=12))[::4].double()


def test_samples_lie_on_foreground_and_match_moments(device):
    (points,) = sample_mass(FRAMES.to(device), [600])
    pixels = np.argwhere(np.ones((128, 88)))[:, ::-1]
    for frame, actual in zip(FRAMES.numpy(), points.cpu().numpy(), strict=True):
        assert frame[tuple(actual.round().astype(int).T[::-1])].min() > 0
        np.testing.assert_allclose(actual.mean(0), np.average(pixels, 0, frame.ravel()), atol=0.15)
        deviation = np.cov(pixels.T, aweights=frame.ravel()).diagonal() ** 0.5
        np.testing.assert_allclose(actual.std(0), deviation, rtol=0.03)


def test_samples_are_translation_equivariant():
    shifted = torch.nn.functional.pad(FRAMES, (7, 0, 3, 0))
    torch.testing.assert_close(
        sample_mass(shifted, [50])[0], sample_mass(FRAMES, [50])[0] + torch.tensor([7, 3])
    )


@pytest.mark.parametrize(("dtype", "atol"), [(torch.float64, 1e-6), (torch.float32, 0.05)])
def test_clusters_match_scikit_fuzzy(device, dtype, atol):
    points, initial_centers = sample_mass(FRAMES, [600, 40])
    centers, weights, _ = fit_fuzzy_cmeans(
        points.to(device, dtype),
        initial_centers.to(device, dtype),
        min_decrease=-1,
        max_steps=15,
        relaxation=1,
    )
    for frame in range(len(FRAMES)):
        affinity = 1 / (cdist(initial_centers[frame], points[frame], "sqeuclidean") + 1e-12)
        expected, membership, *_ = skfuzzy.cmeans(
            points[frame].numpy().T, 40, 2, error=0, maxiter=15, init=affinity / affinity.sum(0)
        )
        np.testing.assert_allclose(centers[frame].cpu(), expected, atol=atol)
        np.testing.assert_allclose(weights[frame].cpu(), membership.mean(1), atol=atol / 100)


def test_over_relaxation_lowers_objective_in_fewer_steps(device):
    points, initial_centers = (x.to(device) for x in sample_mass(FRAMES, [600, 100]))

    def compute_objective(**options):
        centers, *_ = fit_fuzzy_cmeans(points, initial_centers, min_decrease=-1, **options)
        return torch.cdist(centers, points).pow(-2).sum(1).reciprocal().sum(1)

    assert (compute_objective(max_steps=9) < compute_objective(max_steps=15, relaxation=1)).all()


def test_single_pixel_has_finite_clusters(device):
    image = torch.zeros(1, 30, 30, device=device)
    image[0, 4, 9] = 1
    centers, weights, _ = fit_fuzzy_cmeans(
        *sample_mass(image, [60, 10]), min_decrease=1e-3, max_steps=99
    )
    assert (centers.cpu() - torch.tensor([9, 4])).abs().max() <= 0.5
    assert weights.sum().item() == pytest.approx(1)
