"""Identification from files on disk, with typical defects."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageFilter, ImageOps

from gaittorch import GaitWarning, UnusableWalkError, align
from gaittorch.defaults import METHOD
from gaittorch.models.registry import make_model
from gaittorch.recognition import identify, verify
from tests.helpers import save_frames, seeded


@pytest.fixture(scope="module")
def model(walkers):
    return make_model(METHOD, seed=0, size=(64, 44)).fit(walkers.gallery, walkers.labels)


@pytest.fixture(scope="module")
def sequence(walkers):
    return walkers.probes[4]


@pytest.fixture
def rank_frames(model, tmp_path_factory):
    def rank(frames, **options):
        directory = save_frames(tmp_path_factory.mktemp("步态 [é] "), frames, **options)
        return identify(model, directory)[0].candidates

    return rank


def replace_frames(sequence, indices, frames):
    changed = sequence.clone()
    changed[indices] = frames
    return changed


def test_blank_ends_and_a_distant_speck_do_not_change_the_ranking(rank_frames, sequence):
    changed = F.pad(sequence, (0, 120, 0, 0, 7, 3))
    changed[:, 5:7, -6:-4] = True
    assert rank_frames(changed) == rank_frames(F.pad(sequence, (0, 120)))


def test_clipped_body_counts_as_a_blank_frame(rank_frames, sequence):
    indices = slice(20, 24)
    clipped = F.pad(sequence[indices, sequence.shape[1] // 2 :], (0, 0, 0, sequence.shape[1] // 2))
    candidates = rank_frames(replace_frames(sequence, indices, clipped))
    assert candidates == rank_frames(replace_frames(sequence, indices, False))
    assert candidates[0].subject == "p4"


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("{}.jpg", lambda image: image),
        ("{}.png", lambda image: image.filter(ImageFilter.GaussianBlur(1.5))),
        ("{}.png", lambda image: ImageOps.colorize(image, "black", "maroon")),
    ],
    ids=["ringing", "soft", "coloured"],
)
def test_lossy_masks_give_the_same_best_match(rank_frames, sequence, name, convert):
    assert rank_frames(sequence, name=name, convert=convert)[0].subject == "p4"


@pytest.mark.parametrize("size", [(64, 44), (64, 64), (128, 88)])
def test_aligned_frames_give_the_same_best_match(rank_frames, sequence, size):
    assert rank_frames(align(sequence, size=size).mul(255).byte())[0].subject == "p4"


@pytest.mark.parametrize("pace", [0.4, 2.4])
def test_another_frame_rate_gives_the_same_best_match(rank_frames, sequence, pace):
    assert rank_frames(sequence[torch.arange(0, len(sequence), 1 / pace).long()])[0].subject == "p4"


def test_less_than_a_cycle_is_ranked_with_a_warning(rank_frames, sequence):
    with pytest.warns(GaitWarning, match="no whole gait cycle"):
        assert len(rank_frames(sequence[:9])) == 5


@pytest.mark.parametrize("blanks", [0, 40])
def test_inverted_silhouettes_are_rejected(model, sequence, blanks, tmp_path):
    [result] = identify(model, save_frames(tmp_path, F.pad(~sequence, (0, 0, 0, 0, blanks, 0))))
    assert (result.candidates, "background is white" in result.error) == ([], True)


def test_photographs_on_black_are_rejected(model, sequence, tmp_path):
    colors = torch.randint(40, 160, (*sequence.shape, 3), generator=seeded(), dtype=torch.uint8)
    colors[:, ::20] = 255  # highlights
    for index, frame in enumerate(colors * sequence[..., None]):
        Image.fromarray(frame.numpy()).save(tmp_path / f"{index}.png")
    [result] = identify(model, tmp_path)
    assert (result.candidates, "photographs" in result.error) == ([], True)


@pytest.mark.parametrize(("level", "message"), [(0, "blank"), (np.nan, "NaN")])
def test_verify_error_names_the_file(model, sequence, tmp_path, level, message):
    np.save(tmp_path / "monday.npy", np.where(sequence, level, 0))
    with pytest.raises(UnusableWalkError, match=rf"monday\.npy: .*{message}"):
        verify(model, "p4", tmp_path / "monday.npy")
