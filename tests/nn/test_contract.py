"""The contract of every layer."""

import copy
import io
from functools import cache

import pytest
import torch

from gaittorch import GaitError, align
from gaittorch.nn import (
    WRSL,
    GaitEnergy,
    MultiscaleBlur,
    OrientedMotion,
    PseudoMotion,
    TransportLoss,
)
from tests.helpers import clean_walk, seeded

FACTORIES = {
    "energy": GaitEnergy,
    "blur": lambda: MultiscaleBlur((20, 60), learnable=True),
    "flow": lambda: PseudoMotion(blur=1, steps=(2, 2, 2)),
    "oriented": lambda: OrientedMotion(blur=1),
    "head": lambda: WRSL(6, 3, temperature=0.5),
    "loss": lambda: TransportLoss(blur=2),
}
SEQUENCE_LAYERS = ["energy", "flow", "oriented", "loss"]
parametrize_all_layers = pytest.mark.parametrize("name", FACTORIES)
parametrize_sequence_layers = pytest.mark.parametrize("name", SEQUENCE_LAYERS)


def make_soft_masks(*shape, seed=0):
    return 0.05 + 0.9 * torch.rand(shape, generator=seeded(seed))


def make_layer(name):
    layer = FACTORIES[name]()
    if name == "blur":
        layer.log_scales.data += 0.3
    return layer.fit(make_soft_masks(9, 8, 10, seed=1), "abc" * 3) if name == "head" else layer


def apply_layer(name, layer, sequences, lengths=None):
    if name == "loss":
        return layer(sequences, sequences.flip(3), lengths)
    return layer(sequences, lengths) if name in SEQUENCE_LAYERS else layer(sequences[:, 0])


def compute_output_and_gradient(call, sequences):
    sequences = sequences.clone().requires_grad_()
    result = call(sequences)
    weights = torch.randn(result.shape, generator=seeded()).to(result)
    return result.detach(), torch.autograd.grad(result, sequences, weights)[0]


@cache
def make_two_sequences():
    return [align(clean_walk(period, frames=n), size=(32, 22)) for period, n in ((24, 7), (18, 4))]


@parametrize_all_layers
def test_gradcheck(device, name):
    layer, sequences = (
        make_layer(name).to(device, torch.float64),
        make_soft_masks(2, 3, 8, 10).to(device).double(),
    )
    assert torch.autograd.gradcheck(
        lambda x: apply_layer(name, layer, x, [3, 2]),
        sequences.requires_grad_(),
        fast_mode=True,
        nondet_tol=1e-12,
    )


@parametrize_all_layers
@pytest.mark.parametrize(
    "frame_mask", [(0, 0, 0), (1, 1, 1), (1, 0, 1)], ids=["blank", "same", "gap"]
)
def test_gradients_are_finite_on_blank_and_identical_frames(device, name, frame_mask):
    frame = torch.zeros(8, 10).index_fill_(1, torch.tensor([4, 5]), 1)
    sequences, layer = (
        (frame * torch.tensor(frame_mask)[:, None, None])[None],
        make_layer(name).to(device),
    )
    result, gradient = compute_output_and_gradient(
        lambda x: apply_layer(name, layer, x), sequences.to(device)
    )
    assert result.isfinite().all()
    assert gradient.isfinite().all()


@parametrize_all_layers
def test_output_is_invariant_to_copy_state_dict_and_default_device(device, name):
    layer, sequences = make_layer(name), make_soft_masks(2, 3, 8, 10).to(device)
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    loaded = FACTORIES[name]().to(device)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    expected = apply_layer(name, layer.to(device), sequences, [3, 2])
    assert expected.device == sequences.device
    for other in (loaded, copy.deepcopy(layer)):
        with torch.device("meta"):
            actual = apply_layer(name, other, sequences, [3, 2])
        torch.testing.assert_close(actual, expected)


@parametrize_all_layers
def test_output_ignores_autocast_and_follows_input_dtype(device, name):
    layer, sequences = make_layer(name).to(device), make_soft_masks(2, 3, 8, 10).to(device)
    expected = compute_output_and_gradient(lambda x: apply_layer(name, layer, x), sequences)
    mixed = torch.autocast(device.type, dtype=torch.bfloat16)(lambda x: apply_layer(name, layer, x))
    torch.testing.assert_close(compute_output_and_gradient(mixed, sequences), expected)
    for dtype in (torch.float64, torch.bfloat16):
        actual = apply_layer(name, layer.to(dtype), sequences.to(dtype))
        assert actual.dtype == (torch.float32 if name == "loss" and dtype.itemsize < 4 else dtype)
        torch.testing.assert_close(actual.float(), expected[0], atol=0.02, rtol=0.02)


@parametrize_all_layers
def test_layer_compiles_to_one_graph(device, name):
    layer, sequences = make_layer(name).to(device), make_soft_masks(2, 3, 8, 10).to(device)
    lengths = torch.tensor([3, 2], device=device)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        compute_output_and_gradient(lambda x: apply_layer(name, compiled, x, lengths), sequences),
        compute_output_and_gradient(lambda x: apply_layer(name, layer, x, lengths), sequences),
    )


def test_compiled_layer_accepts_packed_batch_and_checks_lengths(device):
    layer, packed = make_layer("oriented"), make_soft_masks(1, 5, 8, 10).to(device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    lengths = torch.tensor([3, 2])
    torch.testing.assert_close(compiled(packed, lengths), layer(packed, lengths))
    with pytest.raises(GaitError, match="sum to T in a packed"):
        compiled(packed, lengths + 1)


@parametrize_sequence_layers
@pytest.mark.parametrize("padding", [1.0, torch.nan])
def test_output_is_invariant_to_padding_and_packing(device, name, padding):
    layer, sequences = make_layer(name), [sequence.to(device) for sequence in make_two_sequences()]
    padded = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=padding)
    actual, gradient = compute_output_and_gradient(
        lambda x: apply_layer(name, layer, x, [7, 4]), padded
    )
    assert gradient.isfinite().all()
    assert gradient[1, :4].any()
    assert not gradient[1, 4:].any()
    packed = apply_layer(name, layer, torch.cat(sequences)[None], torch.tensor([[7, 4]]))
    torch.testing.assert_close(packed, actual)
    long, short = (apply_layer(name, layer, sequence[None]) for sequence in sequences)
    if name == "flow":
        short = torch.cat([short, torch.zeros_like(short)], dim=1)
    expected_output = (7 * long + 4 * short) / 11 if name == "loss" else torch.cat([long, short])
    torch.testing.assert_close(actual, expected_output, atol=2e-3, rtol=1e-4)


@parametrize_sequence_layers
def test_binary_masks_have_gradient_on_foreground_and_background(name):
    masks = (make_two_sequences()[0][None] > 0.5).float()
    _, gradient = compute_output_and_gradient(
        lambda x: apply_layer(name, make_layer(name), x), masks
    )
    assert gradient[masks == 0].any()
    assert gradient[masks == 1].any()


@parametrize_sequence_layers
def test_output_is_invariant_to_mask_dtype_and_scale(device, name):
    layer, masks = make_layer(name), (make_two_sequences()[0][None] > 0.5).to(device)
    expected = apply_layer(name, layer, masks.float())
    for inputs in (masks, masks.byte(), masks.byte() * 255, masks * 255.0):
        assert torch.equal(apply_layer(name, layer, inputs), expected)


@parametrize_sequence_layers
@pytest.mark.parametrize(
    ("shape", "lengths", "message"),
    [
        ((2, 1, 3, 8, 8), None, "no channel axis"),
        ((2, 3, 8, 8), [3], "size 1, expected batch size 2"),
        ((2, 3, 8, 8), [3, 4], "from 0 to"),
        ((2, 3, 8, 8), [3, -1], "from 0 to"),
        ((2, 3, 8, 8), [1.0, 0.5], "must be integers"),
        ((1, 6, 8, 8), [3, 2], "sum to T in a packed"),
    ],
)
def test_invalid_batch_raises(name, shape, lengths, message):
    with pytest.raises(GaitError, match=message):
        apply_layer(name, make_layer(name), torch.ones(shape), lengths)
