import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from gaittorch.ops.filters import compute_cross_correlation
from gaittorch.ops.segments import Spans
from tests.helpers import seeded

VALUES = torch.rand(20, 3, 2, generator=seeded()) + 1
span_bounds = st.lists(st.tuples(st.integers(0, 10), st.integers(0, 10)), min_size=1, max_size=5)


def make_spans_and_slices(pairs, device):
    spans = Spans(*torch.tensor(pairs, device=device).T)
    return spans, [VALUES[start : start + size].to(device) for start, size in pairs]


@given(pairs=span_bounds)
def test_padding_and_splitting_match_slicing(device, pairs):
    spans, slices = make_spans_and_slices(pairs, device)
    padded = spans.pad(VALUES.to(device))
    assert padded.count_nonzero() == sum(rows.numel() for rows in slices)
    for actual in (
        spans.split(VALUES.to(device)),
        spans.to_padded_layout().split(padded.flatten(0, 1)),
    ):
        torch.testing.assert_close(actual, slices, atol=0, rtol=0)


@given(pairs=span_bounds)
def test_weighted_sums_match_slicing(device, pairs):
    spans, slices = make_spans_and_slices(pairs, device)
    weights = torch.rand(len(pairs), 4, len(spans.offsets), generator=seeded()).to(device)
    expected = [torch.tensordot(w[:, : len(x)], x, 1) for w, x in zip(weights, slices, strict=True)]
    actual = spans.sum_weighted(VALUES.to(device), weights * spans.mask[:, None])
    torch.testing.assert_close(actual, torch.stack(expected))


def test_trimming_keeps_inner_gaps_and_empties_unmarked_spans(device):
    spans = Spans.from_lengths([5, 2, 3], device)
    mask = torch.tensor([0, 1, 0, 1, 0, 0, 0, 1, 1, 1], dtype=torch.bool, device=device)
    trimmed_rows = spans.trim(spans.pad(mask)).split(torch.arange(10, device=device))
    assert [rows.tolist() for rows in trimmed_rows] == [[1, 2, 3], [], [7, 8, 9]]


@given(length=st.integers(1, 40))
def test_cross_correlation_matches_numpy(device, length):
    first, second = torch.randn(2, length, 3, dtype=torch.float64, generator=seeded())
    channels = zip(first.numpy().T, second.numpy().T, strict=True)
    expected = sum(np.correlate(b, a, "full") for a, b in channels)
    actual = compute_cross_correlation(first.to(device), second.to(device))
    np.testing.assert_allclose(actual.cpu(), expected[length - 1 :], atol=1e-12)
