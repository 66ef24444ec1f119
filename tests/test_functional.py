from functools import partial

import numpy as np
import ot
import pytest
import torch
from scipy import ndimage
from scipy.sparse.linalg import spsolve

from benchmarks.baselines import iospm as reference
from benchmarks.simulated_gpu import simulate_gpu
from gaittorch import GaitError, align, pseudo_motion
from gaittorch.functional import (
    apply_gaussian_blur,
    compute_emd_flow,
    compute_iospm,
    regularize_flow,
)
from gaittorch.models.iospm.flow import FlowSettings
from gaittorch.models.iospm.matching import MotionFeatures
from gaittorch.nn import OrientedMotion
from tests.helpers import clean_walk, disc, seeded

SEQUENCE = align(clean_walk(frames=5), size=(64, 44))
OPERATIONS = {
    "blur": lambda x: apply_gaussian_blur(x, 1.5),
    "flow": lambda x: compute_emd_flow(x[:, 0], x[:, 1], dense=True, blur=1),
    "regularize": lambda x: regularize_flow(torch.stack([x[:, 1:], -x[:, :-1]], 2), x),
    "iospm": lambda x: compute_iospm(x, dense=True, blur=1, sharpness=4),
}
parametrize_operations = pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)


def make_soft_masks(*shape, seed=0):
    return 0.05 + 0.9 * torch.rand(shape, generator=seeded(seed), dtype=torch.float64)


@pytest.mark.parametrize("sigma", [0, 0.7, 3, 40])
@pytest.mark.parametrize("shape", [(20, 13), (2, 3, 20, 13)])
def test_blur_matches_scipy(device, sigma, shape):
    images = make_soft_masks(*shape)
    expected = ndimage.gaussian_filter(images, sigma, mode="constant", truncate=6, axes=(-2, -1))
    actual = apply_gaussian_blur(images.to(device), sigma)
    np.testing.assert_allclose(actual.cpu(), expected, atol=1e-7)


def test_blur_keeps_uint8_intensity_scale():
    images = (255 * SEQUENCE).byte()
    expected = apply_gaussian_blur(images.float(), 2)
    assert torch.equal(apply_gaussian_blur(images, 2), expected)
    assert expected.max() > 250


def test_dense_flow_matches_pot_debiased_barycentric_map(device):
    source, target = 0.5 + make_soft_masks(2, 2, 6, 5) / 2
    actual = compute_emd_flow(source.to(device), target.to(device), dense=True, blur=0.5)
    pixels = np.argwhere(np.ones((6, 5)))[:, ::-1].astype(float)
    for flow, *images in zip(actual.cpu(), source.numpy(), target.numpy(), strict=True):
        a, b = (image.ravel() / image.sum() for image in images)
        plan, self_plan = (ot.sinkhorn(a, m, ot.dist(pixels) / 2, 1, stopThr=1e-12) for m in (b, a))
        expected = (plan - self_plan) @ pixels / a[:, None]
        np.testing.assert_allclose(flow.flatten(1).T, expected, atol=1e-5)


@pytest.mark.parametrize("settings", [{}, {"blur": 0}, {"dense": True}], ids=str)
def test_mean_flow_equals_translation_and_blank_pair_has_no_flow(device, settings):
    shifts = [(2, -1), (0, 3), (1, 1)]
    pairs = torch.stack([disc(shift, frames=2, radius=12, size=(48, 48)) > 0.5 for shift in shifts])
    pairs[2, 1] = False
    source, target = pairs.to(device).unbind(1)
    flow = compute_emd_flow(source, 255 * target.byte(), n_clusters=30, **settings)
    means = flow.sum((2, 3)) / source.sum((1, 2))[:, None]
    np.testing.assert_allclose(means[:2].cpu(), shifts[:2], atol=0.1)
    assert not flow[2].any()
    assert not flow.permute(0, 2, 3, 1)[~source].any()


def test_regularized_flow_matches_direct_sparse_solve(device):
    masks, flow = make_soft_masks(2, 4, 9, 7).round(), make_soft_masks(2, 3, 2, 9, 7, seed=1)
    settings = {"steps": (3, 2, 1), "smoothness": 0.7, "background": 0.3}
    actual = regularize_flow(flow.to(device), masks.to(device), **settings).cpu()
    points, spacings = np.argwhere(np.ones((3, 9, 7))), (1, 2, 3)
    interpolate = reference.make_interpolation_matrix(points, (3, 5, 3), np.array(spacings))
    for result, raw, mask in zip(actual, flow.numpy(), masks[:, :-1].numpy(), strict=True):
        mass = (100 * mask / mask.sum((1, 2), keepdims=True)).ravel()
        samples, damping = raw.transpose(0, 2, 3, 1).reshape(-1, 2), 0.3 * (1 - mask[:, ::2, ::3])
        field = spsolve(
            *reference.make_normal_equations(points, mass, samples, damping, spacings, 0.7)
        )
        expected = (interpolate @ field) * mask.reshape(-1, 1)
        np.testing.assert_allclose(result.permute(0, 2, 3, 1).reshape(-1, 2), expected, atol=1e-6)


def test_blank_padding_does_not_change_regularized_flow():
    masks, flow = make_soft_masks(1, 5, 9, 7), make_soft_masks(1, 4, 2, 9, 7, seed=1)
    masks[:, 3:] = 0
    padded = regularize_flow(flow, masks)
    torch.testing.assert_close(padded[:, :2], regularize_flow(flow[:, :2], masks[:, :3]))
    assert not padded[:, 2:].any()


def test_composed_stages_approximate_pseudo_motion():
    raw = compute_emd_flow(SEQUENCE[:-1], SEQUENCE[1:])
    torch.testing.assert_close(raw, pseudo_motion(SEQUENCE, smooth=False), atol=1e-3, rtol=0)
    actual, expected = regularize_flow(raw[None], SEQUENCE[None])[0], pseudo_motion(SEQUENCE)
    assert np.corrcoef(actual.flatten(), expected.flatten())[0, 1] > 0.95


def test_iospm_is_mean_speed_per_nearest_orientation(device):
    batch = torch.stack([SEQUENCE, SEQUENCE.flip(2)]).double().to(device)
    batch[1, 3:] = 0
    actual = compute_iospm(batch, n_clusters=20).cpu()
    for images, sequence in zip(actual, (batch[0], batch[1, :3]), strict=True):
        dx, dy = pseudo_motion(sequence, n_clusters=20).cpu().numpy().swapaxes(0, 1)
        bins = np.real((dx + 1j * dy)[..., None] * np.exp(-1j * np.pi / 4 * np.arange(8))).argmax(3)
        expected = [(np.hypot(dx, dy) * (bins == k)).mean(0) for k in range(8)]
        np.testing.assert_allclose(images, expected, atol=1e-5)


def test_iospm_times_period_is_model_feature():
    sequence = (255 * align(clean_walk(12, frames=12))).byte()
    features = MotionFeatures().fit([sequence], FlowSettings(dense=True), torch.float32)
    actual = compute_iospm(sequence[None], dense=True)[0].flatten(1)
    period = (features.images.sum() / actual.sum()).round()
    assert 11 <= period <= 13
    assert (period * actual - features.images[:, 0]).abs().sum() < 0.01 * features.images.sum()


def test_soft_iospm_matches_layer():
    actual = compute_iospm(SEQUENCE[None], dense=True, sharpness=8)
    torch.testing.assert_close(actual, OrientedMotion()(SEQUENCE[None]))


@parametrize_operations
def test_gradcheck(device, operation):
    masks = make_soft_masks(2, 3, 6, 8).to(device).requires_grad_()
    assert torch.autograd.gradcheck(operation, masks, fast_mode=True, nondet_tol=1e-12)


def test_clusters_and_hard_bins_have_no_gradient():
    masks = SEQUENCE[:2].clone().requires_grad_()
    assert not compute_emd_flow(masks[:1], masks[1:], n_clusters=5).requires_grad
    assert not compute_iospm(masks[None], dense=True).requires_grad
    assert not compute_iospm(masks[None], sharpness=8, n_clusters=5).requires_grad


@parametrize_operations
def test_output_ignores_autocast_and_follows_input_dtype_and_device(operation):
    masks = make_soft_masks(2, 3, 6, 8).float()
    expected = operation(masks)
    with torch.device("meta"), torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(operation(masks), expected)
    for dtype in (torch.float64, torch.bfloat16):
        torch.testing.assert_close(
            operation(masks.to(dtype)), expected.to(dtype), atol=0.02, rtol=0
        )
    with simulate_gpu() as gpu:
        assert operation(masks.to(gpu)).device == gpu


@pytest.mark.parametrize(
    ("operation", "shapes", "message"),
    [
        (partial(apply_gaussian_blur, sigma=1), [(8,)], "images must"),
        (partial(apply_gaussian_blur, sigma=-1), [(8, 8)], "sigma must"),
        (compute_emd_flow, [(2, 8, 8), (1, 8, 8)], "one shape"),
        (compute_emd_flow, [(8, 8), (8, 8)], r"\(B, H, W\)"),
        (compute_emd_flow, [(0, 8, 8), (0, 8, 8)], "source must be non-empty"),
        (lambda x: compute_emd_flow(x, x / 0), [(1, 8, 8)], "target must be finite"),
        (regularize_flow, [(1, 3, 2, 8, 8), (1, 3, 8, 8)], r"shape \(1, 2, 2, 8, 8\)"),
        (lambda x, y: regularize_flow(x / 0, y), [(1, 1, 2, 8, 8), (1, 2, 8, 8)], "flow must be"),
        (compute_iospm, [(3, 8, 8)], "sequences must"),
        (compute_iospm, [(2, 1, 8, 8)], "two frames"),
        (partial(compute_iospm, sharpness=-1), [(1, 2, 8, 8)], "sharpness must"),
    ],
)
def test_invalid_input_raises(operation, shapes, message):
    with pytest.raises(GaitError, match=message):
        operation(*map(torch.ones, shapes))
