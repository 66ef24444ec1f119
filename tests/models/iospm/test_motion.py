import math

import numpy as np
import pytest
import torch

from benchmarks.baselines import iospm as reference
from gaittorch import GaitError, GaitWarning, align, pseudo_motion
from gaittorch.models.iospm.flow import FlowSettings, compute_raw_flow, compute_smooth_flow
from gaittorch.ops import transport
from tests.chunking import set_chunk_bytes
from tests.helpers import clean_walk, disc, seeded

SEQUENCE = align(clean_walk(frames=14, noise=0.5))
parametrize_dense = pytest.mark.parametrize("dense", [False, True], ids=["clusters", "dense"])


@parametrize_dense
@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize(
    ("speed", "degrees"),
    [(0, 0), (0.5, 0), (1, 315), (1, 90), (2, 50), (2.5, 180), (3, 135), (3, 270)],
)
def test_disc_flow_equals_velocity(device, dense, is_binary, speed, degrees):
    velocity = speed * math.cos(math.radians(degrees)), speed * math.sin(math.radians(degrees))
    sequence = disc(velocity) >= 0.5 if is_binary else disc(velocity)
    flow = pseudo_motion(sequence.to(device), dense=dense).cpu()
    assert flow.shape == (7, 2, 128, 88)
    errors = (flow.permute(0, 2, 3, 1) - torch.tensor(velocity)).norm(dim=3)
    assert errors[sequence[:-1] >= 0.5].mean() <= max(0.1 * speed, 0.1)
    assert not flow.permute(0, 2, 3, 1)[sequence[:-1] == 0].any()


@parametrize_dense
def test_raw_flow_has_correct_mean_and_is_less_smooth(device, dense):
    sequence = disc((1.5, -2), size=(90, 70)).to(device)
    raw = pseudo_motion(sequence, dense=dense, smooth=False).permute(0, 2, 3, 1)
    np.testing.assert_allclose(raw[sequence[:-1] > 0.5].mean(0).cpu(), (1.5, -2), atol=0.05)
    raw, smooth = (
        pseudo_motion(SEQUENCE.to(device), dense=dense, smooth=is_smooth)
        for is_smooth in (False, True)
    )
    assert smooth.diff(dim=0).abs().sum() < 0.8 * raw.diff(dim=0).abs().sum()


@pytest.mark.parametrize("settings", [{"blur": 0}, {}, {"blur": 0.5}, {"dense": True}])
def test_flow_correlates_with_reference(device, settings):
    foreground = (SEQUENCE[:-1, None] > 0.5).expand(-1, 2, -1, -1)
    expected = reference.compute_smooth_flow(SEQUENCE.numpy())[foreground]
    actual = pseudo_motion(SEQUENCE.to(device), **settings).cpu()[foreground].numpy()
    assert np.corrcoef(actual, expected)[0, 1] > 0.9
    assert actual.std() == pytest.approx(expected.std(), rel=0.15)


@parametrize_dense
def test_transport_converges_or_warns(dense, monkeypatch):
    _, residual = pseudo_motion(SEQUENCE, dense=dense, return_residual=True)
    assert residual.shape == (13,)
    assert 0 < residual.min() <= residual.max() < 3.5e-4
    monkeypatch.setattr(transport, "MAX_STEPS", 10)
    with pytest.warns(GaitWarning, match="transport did not converge in"):
        assert pseudo_motion(SEQUENCE, dense=dense, return_residual=True)[1].max() > 3.5e-4


def make_corrupted_sequence():
    sequence = SEQUENCE.clone()
    sequence[2, 75:] = 0  # the legs vanish
    sequence[4, :90] = 0
    sequence[6] = sequence[6].roll(35, 1)
    sequence[8] = 0
    sequence[11] = 0
    sequence[11, 0, 0] = 1
    return sequence


@parametrize_dense
@pytest.mark.parametrize("smooth", [False, True])
def test_flow_is_finite_for_corrupted_frames(device, dense, smooth):
    flow = pseudo_motion(make_corrupted_sequence().to(device), dense=dense, smooth=smooth)
    assert flow.isfinite().all()
    assert flow.flatten(1).any(1).tolist() == [index not in (7, 8) for index in range(13)]
    assert not pseudo_motion(
        torch.zeros(3, 40, 40, device=device), dense=dense, smooth=smooth
    ).any()


@parametrize_dense
def test_blank_frame_decouples_sequence(dense):
    flow = pseudo_motion(torch.cat([SEQUENCE[:6], 0 * SEQUENCE[:1], SEQUENCE[6:]]), dense=dense)
    torch.testing.assert_close(
        flow[7:], pseudo_motion(SEQUENCE[6:], dense=dense), atol=0.01, rtol=0
    )


@parametrize_dense
def test_flow_is_invariant_to_batching_padding_and_chunking(device, dense, monkeypatch):
    settings, sequences = (
        FlowSettings(dense=dense, steps=(4, 4, 3)),
        torch.stack([SEQUENCE, SEQUENCE.flip(2)]).to(device),
    )
    sequences[1, 8:] = 0
    batched = compute_smooth_flow(sequences, compute_raw_flow(sequences, settings), settings)[1, :7]
    set_chunk_bytes(monkeypatch, 1)
    single_flow = pseudo_motion(sequences[1, :8], dense=dense, steps=(4, 4, 3))
    torch.testing.assert_close(batched, single_flow, atol=0.01, rtol=0)


@parametrize_dense
@pytest.mark.parametrize("chunk_bytes", [2**25, 1])
def test_uint8_batch_matches_single_sequences(device, dense, chunk_bytes, monkeypatch):
    masks = SEQUENCE[:4, ::2, ::2] > 0.5
    batch = torch.stack([masks.byte() * 255, masks.flip(2).byte()]).to(device)
    batch[1, 3] = 0
    settings = {"dense": dense, "n_clusters": 20}
    set_chunk_bytes(monkeypatch, chunk_bytes)
    flow, residual = pseudo_motion(batch, return_residual=True, **settings)
    assert (flow.shape, residual.shape) == ((2, 3, 2, 64, 44), (2, 3))
    expected = [pseudo_motion(x[:, None] > 0, **settings) for x in (batch[0], batch[1, :3])]
    torch.testing.assert_close([flow[0], flow[1, :2]], expected, atol=0.01, rtol=0)
    assert not flow[1, 2].any()


@parametrize_dense
def test_flow_is_invariant_to_dtype_autocast_and_default_device(device, dense):
    mask = (SEQUENCE[:4] > 0.5).to(device)
    expected = pseudo_motion(mask, dense=dense)
    assert torch.equal(pseudo_motion(mask.byte() * 255, dense=dense), expected)
    with torch.device("meta"), torch.autocast(device.type, dtype=torch.bfloat16):
        assert torch.equal(pseudo_motion(mask.half(), dense=dense), expected)
    torch.testing.assert_close(
        pseudo_motion(mask.double().cpu(), dense=dense).float(), expected.cpu(), atol=0.05, rtol=0
    )


@parametrize_dense
@pytest.mark.skipif(not torch.cuda.is_available(), reason="only CUDA has TF32")
def test_flow_is_invariant_to_tf32(dense, allow_tf32):
    expected = pseudo_motion(SEQUENCE.cuda(), dense=dense)
    allow_tf32()
    assert (pseudo_motion(SEQUENCE.cuda(), dense=dense) - expected).abs().mean() < 1e-3


@pytest.mark.parametrize("smooth", [False, True])
def test_dense_flow_gradcheck(device, smooth):
    sequence = (0.05 + 0.9 * torch.rand(3, 8, 9, generator=seeded(), dtype=torch.float64)).to(
        device
    )
    assert torch.autograd.gradcheck(
        lambda x: pseudo_motion(x, dense=True, smooth=smooth, blur=1),
        sequence.requires_grad_(),
        eps=1e-4,
        atol=1e-3,
        fast_mode=True,
    )


def test_silhouette_gradient_is_finite_and_matches_float64(device):
    def compute_gradient(sequence):
        sequence = sequence.to(device, copy=True).requires_grad_()
        pseudo_motion(sequence, dense=True).square().mean().backward()
        return sequence.grad

    single, double = compute_gradient(SEQUENCE), compute_gradient(SEQUENCE.double())
    assert (single - double).norm() < 0.02 * double.norm()
    assert compute_gradient(make_corrupted_sequence()).isfinite().all()
    assert compute_gradient(SEQUENCE[:1].repeat(3, 1, 1)).isfinite().all()


@pytest.mark.parametrize(
    ("sequence", "settings", "message"),
    [
        (SEQUENCE[0], {}, "a ready GEI has no motion"),
        (SEQUENCE[:1], {}, "two frames"),
        (SEQUENCE / 0, {}, "NaN"),
        (SEQUENCE[..., None].expand(-1, -1, -1, 3), {}, r"walk\[0\]"),  # a color axis
        (SEQUENCE, {"n_clusters": 0}, "n_clusters must"),
        (SEQUENCE, {"blur": -1}, "blur must"),
        (SEQUENCE, {"blur": 0, "dense": True}, "needs clusters"),
        (SEQUENCE, {"steps": 4}, "steps must"),
        (SEQUENCE, {"steps": (4, 0, 1)}, "steps must"),
        (SEQUENCE, {"smoothness": 0}, "smoothness must"),
        (SEQUENCE, {"background": float("nan")}, "background must"),
    ],
)
def test_invalid_input_raises(sequence, settings, message):
    with pytest.raises(GaitError, match=message):
        pseudo_motion(sequence, **settings)
