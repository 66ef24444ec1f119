import numpy as np
import pytest
import torch

from gaittorch import align
from gaittorch.models.iospm.orientation import (
    compute_autocorrelation,
    compute_oriented_images,
    estimate_autocorrelation_periods,
)
from gaittorch.ops.segments import Spans
from tests.helpers import clean_walk, seeded


def test_autocorrelation_is_cosine_over_non_blank_pairs(device):
    sequence = torch.rand(15, 32, 22, generator=seeded()) ** 4
    sequence[[3, 9]] = 0
    expected = []
    for lag in range(1, 12):
        pairs = [
            (a, b) for a, b in zip(sequence, sequence[lag:], strict=False) if a.any() and b.any()
        ]
        early, late = (np.ravel(side) for side in zip(*pairs, strict=True))
        expected.append(early @ late / np.linalg.norm(early) / np.linalg.norm(late))
    sequence = sequence.to(device)
    [actual] = compute_autocorrelation(sequence, Spans.from_tensor(sequence))
    np.testing.assert_allclose(actual[1:12].cpu(), expected, rtol=1e-5)


def test_period_is_full_cycle(device):
    periods = [10, 23, 64, 26, 31]
    sequences = [align(clean_walk(period, frames=3 * period, noise=1.0)) for period in periods]
    spans = Spans.from_lengths([len(sequence) for sequence in sequences], device)
    assert (
        estimate_autocorrelation_periods(torch.cat(sequences).to(device), spans).tolist() == periods
    )


def test_aperiodic_sequence_has_its_length_as_period_up_to_limit(device):
    static = align(clean_walk(frames=1)).expand(240, -1, -1).to(device)
    periods = estimate_autocorrelation_periods(static, Spans.from_lengths([40, 200], device))
    assert periods.tolist() == pytest.approx([40, 158.4], abs=0.1)


def test_oriented_images_match_equation_12(device):
    flow = torch.randn(9, 2, 5, 4, generator=seeded())
    is_valid, cycles = torch.arange(9) != 2, [[0, 1, 2, 3, 4], [4, 5, 6]]
    flow[2] = 0
    complex_flow = flow[:, 0].numpy() + 1j * flow[:, 1].numpy()
    bins = np.real(complex_flow[..., None] * np.exp(-1j * np.pi / 4 * np.arange(8))).argmax(-1)
    expected = [
        [(abs(complex_flow) * (bins == k))[frames].sum(0) / count for k in range(8)]
        for frames, count in zip(cycles, (4, 3), strict=True)
    ]
    spans = Spans(*torch.tensor([[0, 4], [5, 3]], device=device))
    actual = compute_oriented_images(flow.to(device), is_valid.to(device), spans)
    np.testing.assert_allclose(actual.cpu(), expected, atol=1e-6)
