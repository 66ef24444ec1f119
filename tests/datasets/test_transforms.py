import pytest
import torch

from gaittorch import GaitError, align
from gaittorch.datasets import RandomClip, augmentation
from tests.helpers import clean_walk

INDEXED_FRAMES = torch.arange(1.0, 6)[:, None, None].expand(5, 8, 8)
DISABLED = {"flip": 0, "rotate": 0, "perspective": 0, "erase": 0}


@pytest.fixture(autouse=True)
def seeded_torch():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def test_clips_are_consecutive_and_start_anywhere():
    clips = {tuple(RandomClip(3)(INDEXED_FRAMES)[:, 0, 0].tolist()) for _ in range(50)}
    assert clips == {(1, 2, 3), (2, 3, 4), (3, 4, 5)}


def test_short_sequence_loops_after_a_blank_frame():
    assert RandomClip(8)(INDEXED_FRAMES)[:, 0, 0].tolist() == [1, 2, 3, 4, 5, 0, 1, 2]


@pytest.mark.parametrize("change", DISABLED)
def test_each_augmentation_is_small_and_equal_in_every_frame(device, change):
    sequence = align(clean_walk(frames=1).to(device)).repeat(7, 1, 1)
    assert torch.equal(augmentation(**DISABLED)(sequence), sequence)
    augmented = augmentation(**DISABLED | {change: 1})(sequence)
    assert torch.equal(augmented, augmented[:1].expand_as(sequence))
    assert not torch.equal(augmented, sequence)
    assert 0.4 < augmented.sum() / sequence.sum() < 1.01


def test_probability_above_one_raises():
    with pytest.raises(GaitError, match="rotate, a probability, must"):
        augmentation(rotate=10)
