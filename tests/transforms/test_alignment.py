import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.baselines.silhouettes import align_frame
from gaittorch import GaitError, UnusableWalkError, align, read_sequence
from gaittorch.ops.segments import Spans
from gaittorch.transforms import alignment
from gaittorch.transforms.alignment import _is_aligned
from tests.chunking import set_chunk_bytes, spy_on
from tests.helpers import clean_walk, seeded

SEQUENCE = F.pad(clean_walk(frames=20), (30, 30, 40, 5))
ALIGNED = align(SEQUENCE)


def test_noisy_frames_match_the_scipy_reference(device):
    sequence = clean_walk(frames=30, noise=1.2)
    expected = [align_frame(frame) for frame in sequence.numpy()]
    aligned = align(sequence.to(device))
    assert aligned.device.type == device.type
    np.testing.assert_allclose(aligned.cpu(), expected, atol=0.005)


def test_result_is_identical_for_every_device_and_chunk_size(device, monkeypatch):
    set_chunk_bytes(monkeypatch, 1)
    align_frames = spy_on(monkeypatch, alignment, "_align_frames")
    assert torch.equal(align(SEQUENCE.to(device)).cpu(), ALIGNED)
    assert align_frames.call_count == len(SEQUENCE)


def test_rectangle_keeps_its_aspect_ratio_and_is_centered(device):
    frame = torch.zeros(1, 100, 100, device=device)
    frame[:, 10:74, 21:36] = 1
    expected = torch.zeros(1, 32, 22)
    expected[:, :, 7:15] = torch.tensor([0.75, 1, 1, 1, 1, 1, 1, 0.75])
    assert torch.equal(align(frame, size=(32, 22)).cpu(), expected)


def test_half_of_the_mass_lies_on_each_side():
    torch.testing.assert_close(
        ALIGNED[..., :44].sum((1, 2)), ALIGNED[..., 44:].sum((1, 2)), rtol=1e-3, atol=0
    )


@given(margins=st.tuples(*[st.integers(0, 33)] * 4))
def test_alignment_is_translation_invariant(margins):
    assert torch.equal(align(F.pad(SEQUENCE, margins)), ALIGNED)


def test_aligning_commutes_with_mirroring():
    torch.testing.assert_close(align(SEQUENCE.flip(2)).flip(2), ALIGNED, atol=1 / 128, rtol=0)


def test_alignment_is_scale_invariant():
    large = SEQUENCE[:3].repeat_interleave(9, 1).repeat_interleave(9, 2)
    torch.testing.assert_close(align(large), ALIGNED[:3], atol=1 / 128, rtol=0)


@pytest.mark.parametrize(
    "convert",
    [
        lambda sequence: sequence,
        lambda sequence: sequence.astype(np.uint8),
        lambda sequence: sequence.astype(np.uint8) * 255,
        lambda sequence: (sequence * 65535).astype(">u2"),
        lambda sequence: sequence.astype(np.int64),
        lambda sequence: sequence.astype(np.float16),
        lambda sequence: sequence * 255.0,
        lambda sequence: np.asfortranarray(sequence),
        lambda sequence: sequence[::-1].copy()[::-1],
        lambda sequence: np.broadcast_to(sequence, sequence.shape),
        lambda sequence: list(sequence),
        lambda sequence: torch.from_numpy(sequence).bfloat16().requires_grad_(),
    ],
)
def test_array_type_does_not_change_the_result(convert):
    assert torch.equal(align(convert(SEQUENCE.numpy())), ALIGNED)


def test_distant_small_components_are_removed(device):
    sequence = SEQUENCE.clone()
    sequence[:, 2:6, 60:66] = sequence[:, 100:104, 2:6] = sequence[:, 0, 0] = True
    assert torch.equal(align(sequence.to(device)).cpu(), ALIGNED)


def test_fragmented_body_keeps_its_head_and_feet(device):
    sequence, top = SEQUENCE.clone(), int(SEQUENCE.any(2).any(0).nonzero()[0])
    for row in (13, 42, 62):
        sequence[:, top + row : top + row + 4] = False
    aligned = align(sequence.to(device)).cpu()
    for rows in (slice(0, 14), slice(118, 128)):
        torch.testing.assert_close(
            aligned[:, rows].sum((1, 2)), ALIGNED[:, rows].sum((1, 2)), rtol=0.02, atol=0
        )


def test_ends_without_a_body_are_trimmed(device):
    sequence = F.pad(SEQUENCE, (0, 0, 0, 0, 40, 2))
    sequence[:30, 20:30, 20:24] = True  # more frames of noise than of the subject
    assert torch.equal(align(sequence.to(device)).cpu(), ALIGNED)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda frame: torch.zeros_like(frame),
        lambda frame: torch.ones_like(frame),
        lambda frame: F.pad(frame[:, int(frame.any(0).nonzero()[0]) + 8 :], (0, 999))[
            :, : frame.shape[1]
        ],
        lambda frame: F.pad(frame[:-20], (0, 0, 20, 0)),
        lambda frame: F.pad(frame[:-45], (0, 0, 0, 45)),
    ],
    ids=["blank", "flash", "cut at the side", "cut at the bottom", "legs lost"],
)
def test_unusable_middle_frame_becomes_blank(device, corrupt):
    sequence, expected = SEQUENCE.clone(), ALIGNED.clone()
    sequence[7], expected[7] = corrupt(sequence[7]), 0
    assert torch.equal(align(sequence.to(device)).cpu(), expected)


@pytest.mark.parametrize("size", [(64, 44), (64, 64), (128, 88), (64, 24)])
def test_realigning_preserves_the_silhouettes(size):
    once = align(SEQUENCE, size=size)
    twice = align(once, size=size)
    assert (twice.amax((1, 2)) > 0).tolist() == [True] * len(SEQUENCE)
    # A row has at least two edges, and thresholding moves each by under half a pixel.
    assert (twice.mean(0) - once.mean(0)).abs().sum(1).mean() < 1


def test_input_is_not_modified():
    sequence = SEQUENCE.float()
    align(sequence)
    assert torch.equal(sequence, SEQUENCE.float())


@pytest.mark.parametrize(
    ("sequence", "message"),
    [
        (torch.zeros(5, 40, 40), "blank"),
        (torch.zeros(0, 40, 40), "no frames"),
        (F.pad(torch.ones(5, 2, 2), (20,) * 4), "no frame shows a whole body: 5 of 5 .* a speck"),
        (
            F.pad(torch.ones(5, 20, 9), (0, 20, 20, 20)),
            "5 of 5 frames touch the left or right edge",
        ),
        (torch.where(SEQUENCE, torch.nan, 0), "NaN"),
        (~SEQUENCE, "background is white"),
        (torch.rand(5, 40, 40, generator=seeded()), "photographs"),
        (SEQUENCE[0], "expected frames"),
        (SEQUENCE[..., None].expand(-1, -1, -1, 3), "found shape"),
        (SEQUENCE[0, ..., None].expand(-1, -1, 3), "colour axis"),
        ("some/folder", "read_sequence"),
    ],
)
def test_invalid_input_error_names_the_sequence_and_the_cause(sequence, message):
    with pytest.raises(UnusableWalkError, match=f"^alice: .*{message}"):
        align(sequence, name="alice")


@pytest.mark.parametrize("size", [(0, 0), (128,), 128, (10**5, 10**5), (64.5, 44)])
def test_invalid_size_is_rejected(size):
    with pytest.raises(GaitError, match="size must be"):
        align(SEQUENCE, size=size)


@pytest.mark.parametrize("size", [(128, 88), (64, 44), (65, 45), (32, 22), (64, 24)])
def test_aligned_output_is_not_resampled_even_as_uint8(size, device):
    sequence = clean_walk(frames=30, noise=1.2).to(device)
    sequence[9] = False
    once = align(sequence, size=size)
    assert torch.equal(align(once, size=size), once)
    stored = F.pad(once.mul(255).round().byte(), (0, 0, 0, 0, 2, 1))
    torch.testing.assert_close(align(stored, size=size), once, atol=0.51 / 255, rtol=0)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda sequence: sequence.roll(1, 2),
        torch.round,
        lambda sequence: F.pad(sequence[:, 4:], (0, 0, 4, 0)),
    ],
)
def test_nearly_aligned_frames_are_realigned(corrupt):
    sequence = corrupt(ALIGNED)
    assert torch.equal(align(sequence), align(F.pad(sequence, (1, 1))))
    assert not torch.equal(align(sequence), sequence)


@pytest.mark.parametrize("pattern", ["usf/00*/*", "casia-b-frames/*/*/*"])
@pytest.mark.slow
def test_alignment_by_other_tools_is_not_recognized(data, pattern):
    sequences = [read_sequence(path) for path in data.glob(pattern)]
    assert len(sequences) > 30
    assert not any(
        _is_aligned(sequence / sequence.max(), Spans.from_tensor(sequence))
        for sequence in sequences
    )
