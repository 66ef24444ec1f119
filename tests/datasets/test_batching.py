from collections import Counter

import pytest
import torch

from gaittorch import GaitError
from gaittorch.datasets import IdentitySampler, collate

LABELS = list("abcabcabcabcabdaae")  # from one to seven sequences per subject


def test_collate_pads_with_zeros():
    walks, lengths, labels = collate([(torch.ones(2, 8, 9), 5), (torch.ones(4, 8, 9), 3)])
    assert walks.mean((2, 3)).tolist() == [[1, 1, 0, 0], [1, 1, 1, 1]]
    assert (lengths.tolist(), labels.tolist()) == ([2, 4], [5, 3])
    with pytest.raises(GaitError, match="8x9 and 9x9 cannot share a batch"):
        collate([(torch.ones(2, 8, 9), 0), (torch.ones(2, 9, 9), 0)])


def test_sampler_draws_p_subjects_with_k_distinct_sequences():
    counts = Counter()
    for batch in IdentitySampler(LABELS, people=3, walks=4, batches=500):
        assert sorted(Counter(LABELS[item] for item in batch).values()) == [4, 4, 4]
        for subject, distinct in Counter(LABELS[item] for item in set(batch)).items():
            assert distinct == min(4, LABELS.count(subject))
        counts.update(batch)
    expected_counts = [500 * 3 / 5 * 4 / LABELS.count(label) for label in LABELS]
    assert [counts[item] for item in range(len(LABELS))] == pytest.approx(expected_counts, rel=0.2)


def test_epochs_differ_and_repeat_with_the_seed():
    sampler, same_seed, other = (IdentitySampler(LABELS, 2, 2, seed=seed) for seed in (0, 0, 1))
    first = list(sampler)
    assert len(first) == len(sampler) == 5
    assert list(other) != first == list(same_seed) != list(sampler)
    with pytest.raises(GaitError, match="people must be an integer from 1 to 5"):
        IdentitySampler(LABELS, 6, 2)
