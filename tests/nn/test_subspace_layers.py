import numpy as np
import pytest
import scipy
import torch
from safetensors.torch import load, save

from benchmarks.baselines.vimgr import compute_classifier_distances
from benchmarks.simulated_gpu import simulate_gpu
from gaittorch import GaitError
from gaittorch.nn.subspace import LDA2D, PCA2D
from tests.helpers import seeded

LABELS = torch.arange(22) % 5
IMAGES = torch.randn(22, 7, 6, generator=seeded(), dtype=torch.float64)
IMAGES += torch.randn(5, 7, 6, generator=seeded(1), dtype=torch.float64)[LABELS]
CENTERED = (IMAGES - IMAGES.mean(0)).numpy()
each_layer = pytest.mark.parametrize("layer_type", [PCA2D, LDA2D])


def fit_layer(layer, images):
    return layer.fit(images) if isinstance(layer, PCA2D) else layer.fit(images, LABELS)


def test_pca_matches_numpy_svd(device):
    output = PCA2D(3).fit(IMAGES.to(device))(IMAGES.to(device)).cpu().numpy()
    expected = CENTERED @ np.linalg.svd(CENTERED.reshape(-1, 6))[2][:3].T
    np.testing.assert_allclose(output * np.sign(output[0, 0] * expected[0, 0]), expected, atol=1e-9)


@pytest.mark.parametrize("n_components", [2, 7])
def test_lda_matches_scipy_up_to_a_rotation(device, n_components):
    class_means = np.stack([CENTERED[label == LABELS].mean(0) for label in range(5)])[LABELS]
    within, between = (
        np.einsum("nhw,nkw->hk", x, x) / 22 for x in (CENTERED - class_means, class_means)
    )
    within += 0.1 * within.diagonal().mean() * np.eye(7)
    expected = scipy.linalg.eigh(between, within)[1][:, -n_components:].T @ CENTERED
    layer = LDA2D(n_components, ridge=0.1).fit(IMAGES.to(device), LABELS)
    output = layer(IMAGES.to(device)).cpu().numpy()
    assert output.shape == (22, n_components, 6)
    columns, expected_columns = np.hstack(output), np.hstack(expected)
    np.testing.assert_allclose(
        columns.T @ columns, expected_columns.T @ expected_columns, atol=1e-9
    )


def test_pca_then_lda_is_a_base_classifier_of_the_paper():
    features = PCA2D(3).fit(IMAGES)(IMAGES)
    embedded = LDA2D(4).fit(features, LABELS)(features).flatten(1)
    centroids = torch.stack([embedded[label == LABELS].mean(0) for label in range(5)])
    [expected] = compute_classifier_distances(
        IMAGES.numpy(), LABELS.numpy(), IMAGES[:, None].numpy(), np.arange(3)[None]
    )
    np.testing.assert_allclose(torch.cdist(embedded, centroids), expected, rtol=1e-8)


@each_layer
def test_gradcheck_with_two_batch_dimensions(device, layer_type):
    inputs = IMAGES[:2, None].to(device, copy=True).requires_grad_()
    assert torch.autograd.gradcheck(fit_layer(layer_type(2), IMAGES.to(device)), inputs)


@each_layer
def test_unfitted_layer_loads_a_state_dict(layer_type):
    fitted, loaded = fit_layer(layer_type(2), IMAGES), layer_type(2)
    with pytest.raises(GaitError, match="call fit first"):
        loaded(IMAGES)
    loaded.load_state_dict(load(save(fitted.state_dict())))
    assert torch.equal(loaded(IMAGES), fitted(IMAGES))


@each_layer
def test_uint8_input_on_simulated_gpu_matches_float_on_cpu(layer_type):
    images = (20 * IMAGES + 128).clamp(0, 255).byte()
    with simulate_gpu() as gpu:
        output = fit_layer(layer_type(2), images.to(gpu))(images.to(gpu))
        assert (output.device, output.dtype) == (gpu, torch.float32)
    expected = fit_layer(layer_type(2), images.float())(images.float())
    torch.testing.assert_close(torch.pdist(output.flatten(1)), torch.pdist(expected.flatten(1)))


@each_layer
@pytest.mark.parametrize(
    ("n_components", "images", "message"),
    [
        (0, IMAGES, "n_components must"),
        (8, IMAGES, "n_components must"),
        (2, IMAGES[0], "expected non-empty"),
        (2, IMAGES / 0, "NaN"),
    ],
)
def test_invalid_fit_input_raises(layer_type, n_components, images, message):
    with pytest.raises(GaitError, match=message):
        fit_layer(layer_type(n_components), images)


@each_layer
def test_input_of_another_size_raises(layer_type):
    with pytest.raises(GaitError, match=r"expected the fitted \(\.\.\., 7, 6\)"):
        fit_layer(layer_type(2), IMAGES)(IMAGES.mT)


@pytest.mark.parametrize(("labels", "message"), [("ab", "length 2"), ("a" * 22, "2 classes")])
def test_invalid_labels_raise(labels, message):
    with pytest.raises(GaitError, match=message):
        LDA2D(2).fit(IMAGES, labels)
