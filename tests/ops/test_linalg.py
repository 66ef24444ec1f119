import numpy as np
import pytest
import scipy
import torch
from sklearn.decomposition import PCA

from gaittorch import GaitError
from gaittorch.ops.linalg import (
    compute_discriminants,
    compute_distances,
    compute_leading_subspace,
    compute_principal_axes,
    compute_whitening,
    invert_matrices,
)
from tests.helpers import seeded


def make_scatters(seed, size=9):
    samples = torch.randn(3, size, 3 * size, generator=seeded(seed), dtype=torch.float64)
    return samples @ samples.mT


def test_principal_axes_match_scikit_learn(device):
    images = torch.randn(20, 6, 5, generator=seeded(), dtype=torch.float64)
    centered = images - images.mean(0)
    values, axes = compute_principal_axes(images.to(device), images.mean(0).to(device))
    expected = PCA().fit(centered.reshape(-1, 5).numpy())
    np.testing.assert_allclose(values.cpu(), expected.singular_values_**2)
    np.testing.assert_allclose(abs(expected.components_ @ axes.cpu().numpy()), np.eye(5), atol=1e-9)


def test_whitening_maps_the_scatter_to_the_identity(device):
    scatter = make_scatters(0).to(device)
    whitening = compute_whitening(scatter)
    np.testing.assert_allclose(
        (whitening.mT @ scatter @ whitening).cpu(), [np.eye(9)] * 3, atol=1e-12
    )


@pytest.mark.parametrize("size", [9, 50])
def test_discriminants_span_the_generalized_eigenvectors(device, size):
    between, within = make_scatters(1, size), make_scatters(2, size)
    actual = compute_discriminants(between.to(device), within.to(device), 4).cpu()
    for directions, b, w in zip(actual, between.numpy(), within.numpy(), strict=True):
        expected = scipy.linalg.eigh(b, w)[1][:, -4:]
        np.testing.assert_allclose(directions @ directions.T, expected @ expected.T, atol=1e-10)


def test_discriminants_fall_back_to_float64(monkeypatch):
    def eigh(matrices, original_eigh=torch.linalg.eigh):
        if matrices.dtype == torch.float32:
            raise torch.linalg.LinAlgError("failed to converge")
        return original_eigh(matrices)

    problem = make_scatters(1).float(), make_scatters(2).float(), 4
    expected = compute_discriminants(*problem)
    monkeypatch.setattr(torch.linalg, "eigh", eigh)
    actual = compute_discriminants(*problem)
    torch.testing.assert_close(actual @ actual.mT, expected @ expected.mT)


@pytest.mark.parametrize("count", [1, 7, 39])
@pytest.mark.parametrize(
    "values",
    [np.linspace(1, 2, 40), np.logspace(-9, 3, 40), np.arange(40) // 36, np.ones(40), np.zeros(40)],
    ids=["flat", "steep", "low rank", "equal", "zero"],
)
def test_leading_subspace_has_the_leading_eigenvalues(device, values, count):
    rotations = torch.linalg.qr(make_scatters(0, 40)).Q
    matrices = (rotations * torch.tensor(values)) @ rotations.mT
    basis = compute_leading_subspace(matrices.to(device), count).cpu()
    np.testing.assert_allclose(basis.mT @ basis, [np.eye(count)] * 3, atol=1e-12)
    eigenvalues = np.linalg.eigvalsh(basis.mT @ matrices @ basis)
    np.testing.assert_allclose(
        eigenvalues, [values[-count:]] * 3, atol=1e-11 * values.max() + 1e-300
    )


def test_distances_match_scipy(device):
    points = torch.randn(12, 7, generator=seeded(), dtype=torch.float64)
    expected = scipy.spatial.distance.cdist(points[:5], points)
    np.testing.assert_allclose(
        compute_distances(points[:5].to(device), points.to(device)).cpu(), expected, atol=1e-7
    )


@pytest.mark.parametrize("count", [3, 40])
def test_whitening_is_the_inverse_cholesky_factor(device, count):
    vectors = torch.randn(count, 80, 160, generator=seeded(), dtype=torch.float64)
    scatter = vectors @ vectors.mT
    expected = np.linalg.inv(np.linalg.cholesky(scatter.numpy(), upper=True))
    np.testing.assert_allclose(compute_whitening(scatter.to(device)).cpu(), expected, atol=1e-12)


def test_inverse_matches_numpy(device):
    np.testing.assert_allclose(
        invert_matrices(make_scatters(0).to(device)).cpu(), np.linalg.inv(make_scatters(0))
    )


@pytest.mark.parametrize("index", [2, 28])
def test_one_indefinite_matrix_in_a_large_batch_raises(device, index):
    scatter = torch.eye(30, device=device).repeat(40, 1, 1)
    scatter[7, index, index] = -1
    with pytest.raises(GaitError, match="1 of 40 scatter matrices"):
        compute_whitening(scatter)


@pytest.mark.parametrize("entry", [-1, torch.nan])
def test_negative_or_nan_diagonal_entry_raises(device, entry):
    scatter = make_scatters(0).to(device)
    scatter[1, 4, 4] = entry
    with pytest.raises(GaitError, match="1 of 3 scatter matrices are not positive definite"):
        compute_whitening(scatter)
