import math

import pytest
import torch

from gaittorch import GaitError, align, pseudo_motion
from gaittorch.models.iospm.orientation import compute_oriented_images
from gaittorch.nn import OrientedMotion, PseudoMotion
from gaittorch.ops import solvers, transport
from gaittorch.ops.segments import Spans
from tests.helpers import clean_walk, disc

SEQUENCE = align(clean_walk(frames=8), size=(64, 44))


def test_layer_matches_dense_pseudo_motion(device):
    settings = {"blur": 1.5, "steps": (3, 2, 2), "smoothness": 0.5, "background": 0.1}
    actual = PseudoMotion(**settings)(SEQUENCE[None].to(device))[0]
    torch.testing.assert_close(actual, pseudo_motion(SEQUENCE.to(device), dense=True, **settings))


def test_saved_tensor_memory_is_independent_of_iteration_count(monkeypatch):
    def measure_saved_bytes():
        sizes = []

        def pack(tensor):
            sizes.append(tensor.nbytes)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            PseudoMotion()(SEQUENCE[None].clone().requires_grad_())
        return sum(sizes)

    default_bytes = measure_saved_bytes()
    monkeypatch.setattr(transport, "STEPS_PER_CHECK", 500)
    monkeypatch.setattr(solvers, "CG_STEPS_PER_CHECK", 100)
    assert measure_saved_bytes() == default_bytes > 0


def test_soft_bins_preserve_speed_and_converge_to_hard_bins(device):
    sequence = SEQUENCE.to(device, copy=True)
    sequence[3] = 0
    flow = pseudo_motion(sequence, dense=True)
    hard = compute_oriented_images(flow, flow.flatten(1).any(1), Spans.from_tensor(flow))
    soft, sharp = OrientedMotion()(sequence[None]), OrientedMotion(sharpness=1e5)(sequence[None])
    torch.testing.assert_close(soft.sum(1), hard.sum(1), atol=1e-3, rtol=0)
    assert (sharp - hard).abs().sum() < 0.005 * hard.sum() < (soft - hard).abs().sum()


@pytest.mark.parametrize("orientation", [0, 1, 2, 5])
def test_disc_activates_orientation_of_its_velocity(orientation):
    angle = orientation * math.pi / 4
    sequence = disc((2 * math.cos(angle), 2 * math.sin(angle)), frames=3, radius=12, size=(48, 48))
    center = OrientedMotion()(sequence[None])[0, :, 24, 24]
    assert center.argmax() == orientation
    assert center.sum() == pytest.approx(2, rel=0.1)


@pytest.mark.slow
def test_inductor_compiled_layer_accepts_any_length(device):
    layer = PseudoMotion()
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for frames in (3, 5):
        sequences = SEQUENCE[None, :frames].to(device)
        torch.testing.assert_close(compiled(sequences), layer(sequences))


def test_single_frame_raises():
    with pytest.raises(GaitError, match="two frames"):
        OrientedMotion()(SEQUENCE[:, None])
