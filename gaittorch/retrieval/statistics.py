"""A paired permutation test of two methods' rates on the same probes, clustered by subject."""

import math
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from gaittorch.ops.segments import make_chunks
from gaittorch.retrieval.metrics import Interval

SIGNIFICANCE_LEVEL = 0.05
MAX_EXHAUSTIVE_SUBJECTS = 16  # with more subjects, 2**16 subsets are sampled


class PairedTestResult(NamedTuple):
    """A difference of two rates. `ci` and `p` are corrected for the number of tests."""

    difference: float
    ci: Interval
    p: float


def run_paired_test(
    hits_a: Tensor, hits_b: Tensor, subjects: Tensor, test_count: int = 1
) -> PairedTestResult:
    """Test the difference of two hit rates by swapping the methods for subsets of the subjects.

    Under the null hypothesis the methods are exchangeable within each subject, however that
    subject's probes are correlated. Swapping a subset lowers the difference exactly when the
    subset's own difference is positive. So the subsets' differences give the p-value, and their
    quantiles give the confidence interval.

    Args:
        hits_a, hits_b: `(P,)` bool, whether each method identified each probe.
        subjects: `(P,)`, each probe's subject index.
        test_count: The number of tests, for the Bonferroni correction.
    """
    differences = hits_a.cpu().double() - hits_b.cpu().double()
    _, indices, probe_counts = subjects.cpu().unique(return_inverse=True, return_counts=True)
    subject_totals = torch.stack([indices.bincount(differences), probe_counts.double()], dim=1)
    subset_sums, subset_sizes = _sum_subsets(subject_totals).T
    tail_count = min(int((subset_sums <= 0).sum()), int((subset_sums >= 0).sum()))
    tail_probability, subset_means = SIGNIFICANCE_LEVEL / test_count / 2, subset_sums / subset_sizes
    k = math.floor(tail_probability * len(subset_means)) + 1
    # The empty subset (NaN) ties with the observation, and so counts in both tails.
    low = float(subset_means.nan_to_num(-1).kthvalue(k).values)
    high = -float(subset_means.neg().nan_to_num(-1).kthvalue(k).values)
    # If the methods rarely disagree, the subsets vary too little to show the uncertainty.
    normal_low, normal_high = _compute_normal_interval(differences, tail_probability)
    interval = max(-1.0, min(low, normal_low)), min(1.0, max(high, normal_high))
    p_value = min(1.0, 2 * test_count * tail_count / len(subset_means))
    return PairedTestResult(float(differences.mean()), interval, p_value)


def get_min_subject_count(test_count: int) -> int:
    """Return the number of subjects below which no difference can be significant."""
    return math.ceil(math.log2(2 * test_count / SIGNIFICANCE_LEVEL))


def _sum_subsets(values: Tensor) -> Tensor:
    """Sum the rows of `(S, 2)` over all subsets, or the empty one and a fixed random sample."""
    sums = values.new_zeros(1, 2)
    if len(values) <= MAX_EXHAUSTIVE_SUBJECTS:
        for row in values:
            sums = torch.cat([sums, sums + row])
        return sums
    generator = torch.Generator().manual_seed(0)
    sums = values.new_zeros(2**MAX_EXHAUSTIVE_SUBJECTS, 2)
    for chunk in make_chunks(len(sums) - 1, 8 * len(values), values.device):
        masks = values.new_empty(chunk.stop - chunk.start, len(values))
        sums[chunk] = masks.random_(2, generator=generator) @ values
    return sums


def _compute_normal_interval(differences: Tensor, tail_probability: float) -> Interval:
    """Treat the probes as independent, after adding one that only each method identifies."""
    count = len(differences) + 2
    mean = float(differences.sum()) / count
    mean_square = (float(differences.abs().sum()) + 2) / count
    margin = NormalDist().inv_cdf(1 - tail_probability) * math.sqrt((mean_square - mean**2) / count)
    return mean - margin, mean + margin
