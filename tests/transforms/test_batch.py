"""A sequence's result does not depend on the rest of its batch."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from gaittorch import GEI, IOSPM, GaborBands, GaitWarning, UnusableWalkError, align, align_each
from gaittorch.features.sequence import GaitSequence
from gaittorch.ops import backends
from gaittorch.transforms.batch import MAX_BATCHED_FRAMES, make_sequence_batches
from tests.helpers import clean_walk, seeded

SIZE = (32, 22)


def make_small_sequence(period=24, frames=48):
    return align(clean_walk(period, frames=frames, noise=1.0), size=SIZE)


@pytest.fixture(scope="module")
def mixed():
    """Sequences of one frame size and dtype that differ in every other way."""
    aligned = make_small_sequence()
    raw = make_small_sequence(30, 70).roll(2, 2).round()
    gapped = F.pad(raw, (0, 0, 0, 0, 3, 5))
    gapped[20:45] = 0
    speck = torch.zeros(9, *SIZE)
    speck[:, 5, 5] = 1
    return {
        "raw": raw,
        "blank": 0 * aligned,
        "ready": aligned,
        "white at 255": 255 * raw,
        "NaN": aligned.index_fill(0, torch.tensor([0, 47]), torch.nan),
        "gapped": gapped,
        "inverted": 1 - aligned,
        "one frame": raw[:1],
        "photograph": torch.rand(5, *SIZE, generator=seeded()),
        "three segments": make_small_sequence(20, 40).repeat(10, 1, 1),
        "still": raw[:1].repeat(200, 1, 1),
        "speck": speck,
    }


def capture_outcome(action):
    """Return the result or error of `action`, and its warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            result = action()
        except UnusableWalkError as error:
            result = error
    return result, [str(warning.message) for warning in caught]


@pytest.mark.parametrize("should_align", [True, False])
@pytest.mark.parametrize("method", [GaborBands, IOSPM])
@pytest.mark.parametrize("step", [1, -1])
def test_batched_templates_rejections_and_warnings_equal_unbatched(
    mixed, method, should_align, step, device, monkeypatch
):
    monkeypatch.setattr(backends, "CPU_CHUNK_BYTES", 2**27)
    extractor, named = (
        method(size=SIZE, align=should_align, device=device).extractor,
        [*mixed.items()][::step],
    )
    batched, warned = capture_outcome(
        lambda: list(extractor.extract_templates(GaitSequence(*x) for x in named))
    )
    unbatched = [
        capture_outcome(
            lambda name=name, sequence=sequence: extractor.extract_template(sequence, name)
        )
        for name, sequence in named
    ]

    assert warned == [message for _, messages in unbatched for message in messages] != []
    rejected = {actual.name for actual in batched if actual.rejection}
    assert rejected == {"blank", "NaN", "inverted", "photograph", *["speck"] * should_align}
    for actual, (expected, _) in zip(batched, unbatched, strict=True):
        assert actual.name == expected.name
        if actual.name in rejected:
            assert (actual.template, actual.rejection) == (None, expected.reason)
            continue
        torch.testing.assert_close(actual.template.tensors, expected.tensors)
        assert actual.template.quality == expected.quality


def test_align_each_equals_align_and_raises_in_order(mixed, device):
    larger = F.pad(mixed["raw"], (3, 3, 3, 3))
    sequences = [
        mixed["ready"],
        mixed["gapped"],
        larger,
        larger.bool(),
        larger.bool()[9:],
        mixed["raw"],
    ]
    sequences = [sequence.to(device) for sequence in [*sequences, mixed["blank"]]]
    actual = align_each(iter(sequences), size=SIZE)
    for sequence in sequences[:-1]:
        assert torch.equal(next(actual), align(sequence, size=SIZE))
    with pytest.raises(UnusableWalkError, match="walk 6: it is blank"):
        next(actual)


@pytest.mark.parametrize("as_geis", [False, True])
def test_generator_may_reuse_one_array(as_geis, device):
    samples = [make_small_sequence(period) for period in (16, 20, 24)]
    samples = [sample.mean(0) if as_geis else sample for sample in samples]

    def iter_reused_array():
        array = torch.empty_like(samples[0], device=device)
        return (array.copy_(sample) for sample in samples)

    model = GEI(size=SIZE, device=device).fit(iter_reused_array(), "abc")
    assert model.predict(samples) == model.predict(iter_reused_array()) == ["a", "b", "c"]


def test_batch_fits_its_chunk_and_reads_one_sequence_ahead():
    lengths = torch.randint(1, 300, (200,), generator=seeded()).tolist()
    read = []
    sequences = (read.append(size) or ("", torch.zeros(size, 8, 8)) for size in lengths)
    batched_lengths, counts = [], []
    for batch in make_sequence_batches(sequences, lambda _: backends.CPU_CHUNK_BYTES // 500):
        batched_lengths += batch.spans.sizes
        counts.append(len(batch.spans))
        assert len(batch.spans) * max(batch.spans.sizes) <= 500
        assert len(read) <= len(batched_lengths) + 1
    assert batched_lengths == lengths
    assert max(counts) > 2


def test_long_sequence_gets_its_own_batch_without_a_copy():
    short, long = torch.zeros(9, 8, 8), torch.zeros(MAX_BATCHED_FRAMES + 1, 8, 8)
    batches = list(
        make_sequence_batches(
            (("", sequence) for sequence in (short, short, long, short)), lambda _: 1
        )
    )
    assert [len(batch.spans) for batch in batches] == [2, 1, 1]
    assert batches[1].frames.data_ptr() == long.data_ptr()


class OperationCounter(TorchDispatchMode):
    """Counts the operations that do work, each of which is a launch on a GPU."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view
        return function(*args, **(kwargs or {}))


def test_operation_count_barely_grows_with_batch_size():
    sequence, extractor = (
        make_small_sequence().roll(2, 2),
        GaborBands(size=SIZE, device="cpu").extractor,
    )

    def count_operations(count):
        with OperationCounter() as counter:
            extractor.extract_batch([sequence] * count, "gallery")
        return counter.count

    assert count_operations(41) - count_operations(1) <= 40 * 2


def test_short_sequence_warning_names_the_sample():
    with pytest.warns(GaitWarning, match="gallery sample 1: no whole gait cycle") as caught:
        GEI(size=SIZE).fit(
            [make_small_sequence(), make_small_sequence()[:5], make_small_sequence()], "abc"
        )
    assert len(caught) == 1
