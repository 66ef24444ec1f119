import json
import math
import pickle
import re
from collections import Counter
from functools import cache

import pytest
import torch
import torch.nn.functional as F

from benchmarks.inputs import make_noisy_geis, make_view_references
from benchmarks.simulated_gpu import simulate_gpu
from gaittorch import UnusableWalkError, align, read_sequence
from gaittorch.io.frames import read_sample
from gaittorch.transforms import quality as quality_module
from gaittorch.transforms.alignment import align_batch
from gaittorch.transforms.batch import SequenceBatch
from gaittorch.transforms.cycles import estimate_gait_periods
from gaittorch.transforms.quality import Quality, assess_gei_quality, assess_sequence_quality
from tests.chunking import set_chunk_bytes, spy_on
from tests.helpers import clean_walk, seeded

SIZE = (64, 44)
SIDE, OBLIQUE, FRONT = (clean_walk(view=view, noise=0.5) for view in (90, 45, 0))
parametrize_views = pytest.mark.parametrize(
    "sequence", [SIDE, OBLIQUE, FRONT], ids=["side", "45", "front"]
)


def assess_batch(sequences, size=SIZE):
    """If `size` is None, the sequences are not aligned."""
    batch = SequenceBatch.from_sequences(
        [sequence.float() for sequence in sequences], [""] * len(sequences)
    )
    if size:
        batch = align_batch(batch, size)
    else:
        batch, max_values = batch.validate()
        batch = batch.trim_blank_frames(
            batch.frames / max_values[:, None, None], batch.frames.amax((1, 2)) > 0
        )
    return assess_sequence_quality(batch, estimate_gait_periods(batch.frames, batch.spans))


def assess(sequence, size=SIZE):
    return assess_batch([sequence], size)[0]


def to_masks(sequence):
    """Return masks of 96 rows, from the head to the feet."""
    return align(sequence, size=(96, 96)) > 0.5


def add_margin(sequence):
    return F.pad(sequence, (6, 6, 6, 6))


def crop_frames(sequence):
    return [
        frame[:, frame.any(0).nonzero()[0] : frame.any(0).nonzero()[-1] + 1] for frame in sequence
    ]


def stretch(sequence, size):
    resized = [
        F.interpolate(crop[None, None].float(), size) for crop in crop_frames(to_masks(sequence))
    ]
    return torch.cat(resized)[:, 0]


def add_robe(sequence, hem):
    """Add a rigid cone from the waist down to row `hem` of 96."""
    sequence, y, x = to_masks(sequence), torch.arange(96)[:, None], torch.arange(96) - 47.5
    sequence[:, 58:hem] = False
    return add_margin(sequence | ((y > 38) & (y < hem) & (x.abs() < 8 + 0.12 * (y - 38))))


def render_shape(kind, aspect, pulse):
    """Render a shape that crosses the frame, and whose width oscillates at a step's frequency."""
    time = torch.arange(40.0)[:, None, None]
    y = (torch.arange(90.0)[:, None] - 45) / 36
    x = (torch.arange(140.0) - 45 - time) / (36 * aspect * (1 + pulse * (time / 2).sin()))
    inside = {
        "box": x.abs() < 1,
        "ellipse": x**2 + y**2 < 1,
        "triangle": x.abs() < (y + 1) / 2,
        "noise": (x.abs() < 1) & (torch.rand(40, 90, 140, generator=seeded()) < 0.6),
    }[kind]
    return inside & (y.abs() < 1)


@cache
def make_body_geis():
    return torch.cat([make_noisy_geis(20, 1, (32, 22))[:, 0], make_view_references((32, 22))[0]])


def test_valid_sequence_is_measured_and_serializable(device):
    sequence = F.pad(clean_walk(24, frames=60, height=100), (0, 0, 0, 0, 3, 2))
    sequence[30] = False
    heights = sequence.any(2).sum(1)
    result = assess(sequence.to(device))
    assert result == Quality(65, 59, 2, int(heights[heights > 0].median()), True, True, True, None)
    assert pickle.loads(pickle.dumps(result)) == result
    assert Quality(**json.loads(json.dumps(result.to_dict()))) == result
    assert str(result).startswith("59 of 65 frames usable, 2 whole cycles, ")


@pytest.mark.parametrize("view", [0, 18, 54, 90, 162, 180, 270])
@pytest.mark.parametrize(
    "options",
    [{"bag": 0.07}, {"coat": 0.025}, {"period": 10, "frames": 30}, {"period": 50, "frames": 95}],
    ids=["bag", "coat", "10 per second", "50 per second"],
)
def test_walking_subject_passes_in_every_view(view, options):
    assert assess(clean_walk(view=view, noise=1, height=56, **options)).fault is None


@parametrize_views
@pytest.mark.parametrize("size", [(24, 16), (32, 22), (64, 24), (64, 64), (128, 88)])
def test_aligned_sequence_passes_with_and_without_realignment(sequence, size):
    prealigned = align(sequence, size=size)
    for new_size in (size, SIZE, None):
        result = assess(prealigned, new_size)
        assert result.fault is None
        assert result.height == pytest.approx(size[0], abs=1 + size[0] / 32)


@parametrize_views
def test_tight_crops_and_robes_pass(sequence):
    crops = crop_frames(to_masks(sequence))
    width = max(crop.shape[1] for crop in crops)
    tight = torch.stack([F.pad(crop, (0, width - crop.shape[1])) for crop in crops])
    result = [
        assess(tight),
        assess(tight, None),
        assess(add_robe(sequence, 82)),
        assess(add_robe(sequence, 91)),
    ]
    assert [quality.fault for quality in result] == [None] * 4


def test_arm_swing_shows_walking_under_a_floor_length_robe():
    sequence = add_robe(SIDE, 96)
    assert assess(sequence).fault is None
    assert assess(sequence[:1].repeat(50, 1, 1)).walking is False


@parametrize_views
@pytest.mark.parametrize(
    ("corrupt", "field", "message"),
    [
        (
            lambda sequence: sequence.rot90(1, (1, 2)),
            "upright",
            r"on its side.* pixels wide and \d+ tall",
        ),
        (lambda sequence: sequence.flip(1), "upright", "upside down"),
        (lambda sequence: add_margin(to_masks(sequence)[:, 50:]), "whole", "upper body is missing"),
        (lambda sequence: add_margin(to_masks(sequence)[:, :50]), "whole", "legs are missing"),
        (lambda sequence: stretch(sequence, (64, 64)), "whole", "stretched.* 100% of the frames"),
        (lambda sequence: stretch(sequence, (128, 64)), "whole", "stretched"),
        (lambda sequence: add_margin(stretch(sequence, (64, 64))), "whole", "stretched|no body"),
        (lambda sequence: sequence[9:10].repeat(50, 1, 1), "walking", "50 frames.* standing still"),
    ],
    ids=["lying", "upside down", "legs", "trunk", "square", "2:1", "square, framed", "still"],
)
def test_invalid_body_fails_with_its_reason(sequence, corrupt, field, message):
    result = assess(corrupt(sequence))
    assert getattr(result, field) is False
    assert re.search(message, result.fault)


@pytest.mark.parametrize("view", [0, 45, 90])
def test_edge_noise_is_not_mistaken_for_steps(view):
    assert assess(clean_walk(period=1e9, view=view, noise=1)).walking is False


def test_static_figure_with_pulsing_width_fails():
    figure = to_masks(SIDE)[9][None, None].float()
    widths = [2 * round(48 + 14 * math.sin(time / 2)) for time in range(50)]
    sequence = [F.pad(F.interpolate(figure, (96, w)), (70 - w // 2,) * 2) for w in widths]
    assert "width pulses by" in assess(add_margin(torch.cat(sequence)[:, 0])).fault


@pytest.mark.parametrize("kind", ["box", "ellipse", "triangle", "noise"])
@pytest.mark.parametrize("aspect", [0.2, 0.35, 0.8])
@pytest.mark.parametrize("pulse", [0, 0.3])
def test_geometric_shapes_and_noise_fail(kind, aspect, pulse):
    for size in (SIZE, None):
        assert "plain shape or noise" in assess(render_shape(kind, aspect, pulse), size).fault


@pytest.mark.parametrize(
    ("frames", "fault"),
    [
        (1, "it has only 1 frame, and a walk needs at least 10"),
        (2, "it has only 2 frames, and a walk needs at least 10"),
        (12, "it has only 12 frames, which is less than one gait cycle"),
        (15, "it has only 15 frames, which is less than one gait cycle"),
        (26, None),
    ],
)
def test_sequence_needs_about_one_cycle(frames, fault):
    result = assess(SIDE[:frames])
    assert (result.fault, result.cycles) == (fault, int(fault is None))


def test_small_body_fails_at_any_template_size():
    assert "only 16 pixels tall" in assess(clean_walk(height=16), (128, 88)).fault


def test_tiny_template_skips_the_shape_checks():
    result = assess(SIDE, (12, 8))
    assert (result.upright, result.whole, result.walking, result.fault) == (None,) * 4


def test_unusable_frames_are_counted_by_status():
    sequence = torch.zeros(60, 120, 60, dtype=torch.bool)
    sequence[:41, 60:, :20] = sequence[41:43, 50:53, 30:33] = True
    counts = "41 of 60 frames touch the left or right edge, 17 are blank, 2 hold only a speck"
    with pytest.raises(UnusableWalkError, match=f"no frame shows a whole body: {counts}$"):
        align(sequence)
    assert assess(sequence) == Quality(60, 0, 0, fault=f"no frame shows a whole body: {counts}")

    sequence = F.pad(clean_walk(frames=9), (0, 0, 40, 0))
    sequence[6:8], sequence[8] = (
        sequence[6:8].roll(20, 1) & (torch.arange(148) > 40)[:, None],
        False,
    )
    assert assess(sequence).fault.endswith("(2 of 9 frames touch the bottom edge, 1 is blank)")


@pytest.mark.parametrize("size", [SIZE, None])
def test_batched_quality_equals_individual_quality(size, device):
    prealigned = align(SIDE, size=SIZE).to(device)
    sequences = [
        prealigned,
        0 * prealigned,
        prealigned.flip(1),
        prealigned[:1],
        prealigned.roll(2, 2).round()[:37],
    ]
    sequences += [
        torch.nan * prealigned,
        prealigned[:1].repeat(70, 1, 1),
        1 - prealigned,
        prealigned.repeat(5, 1, 1),
    ]
    batched = assess_batch(sequences, size)
    assert batched == [assess(sequence, size) for sequence in sequences]
    assert [n for n, quality in enumerate(batched) if quality.fault is None] == [0, 4, 8]


def test_gpu_read_count_does_not_depend_on_batch_size():
    def count_reads(count):
        events = Counter()
        with simulate_gpu(record=lambda event, _: events.update([event])) as gpu:
            batch = align_batch(
                SequenceBatch.from_sequences([SIDE.byte().to(gpu)] * count, [""] * count), SIZE
            )
            periods = estimate_gait_periods(batch.frames, batch.spans)
            geis = align(SIDE, size=SIZE).mean(0).to(gpu).expand(count, -1, -1)
            events.clear()
            result = assess_sequence_quality(batch, periods) + assess_gei_quality(geis)
        assert [quality.fault for quality in result] == [None] * 2 * count
        return events["read"]

    assert count_reads(1) == count_reads(4) <= 4


@pytest.mark.parametrize("size", [(24, 16), (32, 22), (128, 88), (200, 200)])
def test_body_geis_pass_and_non_human_shapes_fail(size, device):
    def resize(geis):
        return F.interpolate(geis[:, None], size, mode="bilinear", antialias=True)[:, 0]

    bodies = make_body_geis()
    result = assess_gei_quality(resize(bodies).to(device))
    assert {(q.fault, q.upright, q.walking, q.frames) for q in result} == {(None, True, None, None)}
    assert all(0.9 * size[0] <= quality.height <= size[0] for quality in result)

    shapes = [
        render_shape(kind, aspect, 0)[0, :, :90]
        for kind in ("box", "ellipse")
        for aspect in (0.3, 1)
    ]
    noise = torch.rand(5, *size, generator=seeded())
    non_human = torch.cat([resize(torch.stack(shapes).float()), noise, torch.zeros(1, *size)])
    assert all(
        quality.whole is False and quality.fault
        for quality in assess_gei_quality(non_human.to(device))
    )
    lying = F.pad(bodies.rot90(1, (1, 2)), (0, 0, 13, 13))
    assert all("on its side" in quality.fault for quality in assess_gei_quality(lying.to(device)))


def test_discs_and_random_blobs_rarely_pass_as_geis():
    y, x = torch.meshgrid(torch.linspace(-1, 1, 64), torch.linspace(-1, 1, 44), indexing="ij")
    widths, heights = torch.rand(2, 100, 1, 1, generator=seeded())
    discs = (x / (0.3 + 0.6 * widths)) ** 2 + (y / (0.6 + 0.4 * heights)) ** 2 < 1
    coarse = torch.rand(100, 1, 8, 6, generator=seeded())
    blobs = F.interpolate(coarse, (64, 44), mode="bilinear")[:, 0]
    for non_human in (discs.float(), blobs):  # quantization or chance makes a few concave
        assert sum(quality.fault is None for quality in assess_gei_quality(non_human)) <= 3


def test_geis_keep_their_order_across_chunks(monkeypatch):
    geis = make_noisy_geis(7, 1, (32, 22))[:, 0]
    geis[[2, 6]] = 1
    set_chunk_bytes(monkeypatch, 1)
    classify_geis = spy_on(monkeypatch, quality_module, "_classify_geis")
    assert [n for n, quality in enumerate(assess_gei_quality(geis)) if quality.fault] == [2, 6]
    assert classify_geis.call_count == len(geis)
    assert assess_gei_quality(geis[:0]) == []


@pytest.mark.parametrize(
    "pattern",
    ["casia-a/[sy]*/*_3", "casia-c/00[1-3]/f?00", "usf/00*/[AF]", "casia-b-frames/*/nm-01/*"],
)
@pytest.mark.slow
def test_real_sequences_pass(data, pattern):
    result = [assess(read_sequence(path)).fault for path in data.glob(pattern)]
    assert len(result) > 5
    assert not any(result)


@pytest.mark.slow
def test_real_geis_pass(data):
    geis = torch.stack([read_sample(path) for path in data.glob("casia-b-gei/*/*.png")])
    assert [quality.fault for quality in assess_gei_quality(geis / 255)] == [None] * 50
