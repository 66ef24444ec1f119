import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from gaittorch import GaitError, GaitWarning, UnusableWalkError, align, read_sequence
from gaittorch.datasets import GaitDataset, IdentitySampler, augmentation, collate
from tests.helpers import clean_walk, save_frames

SIZE = (32, 22)


def is_side_gallery(info):
    return info.view == "090" and info.condition == "gallery"


def test_lazy_and_preloaded_items_are_aligned_and_labeled(tree):
    options = {"subjects": ["person04", "person02"], "select": is_side_gallery, "size": SIZE}
    lazy, preloaded = GaitDataset(tree, **options), GaitDataset(str(tree), preload=True, **options)
    assert (lazy.classes, lazy.targets) == (["person02", "person04"], [0, 0, 1, 1])
    expected = align(read_sequence(tree / "person04/gallery2-view090"), size=SIZE)
    torch.testing.assert_close(lazy[3], (expected, 1))
    torch.testing.assert_close(preloaded[-1], (expected, 1), atol=1 / 500, rtol=0)


def test_opengait_pickles_and_geis_are_not_realigned(tmp_path):
    frames = (255 * align(clean_walk(frames=5), size=(64, 64))).round().byte().numpy()
    for subject in ("001", "002"):
        (directory := tmp_path / "walks" / subject / "nm-01/090").mkdir(parents=True)
        (directory / "090.pkl").write_bytes(pickle.dumps(frames))
        (directory := tmp_path / "geis" / subject).mkdir(parents=True)
        Image.fromarray(frames.mean(0).astype(np.uint8)).save(directory / "nm-01.png")
    dataset = GaitDataset(tmp_path / "walks", align=False)
    assert [(info.subject, info.view) for info in dataset.walks] == [("001", "090"), ("002", "090")]
    np.testing.assert_allclose(dataset[1][0], frames / 255, atol=1e-6)
    gei, _ = GaitDataset(tmp_path / "geis")[0]
    np.testing.assert_allclose(gei, frames.mean(0, keepdims=True) / 255, atol=1 / 250)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("should_align", [True, False])
def test_preloaded_items_equal_lazy_items(tmp_path, should_align, workers):
    for index in range(18):
        sequence = clean_walk(frames=3 + index % 5).numpy().astype(np.uint8) * (100 + index)
        sample = {
            4: 0 * sequence,
            7: sequence.mean(0),
            8: np.full_like(sequence[0], 255),
            11: sequence[:, 2:],
        }
        (directory := tmp_path / f"{index:02}").mkdir()
        np.save(directory / "walk.npy", sample.get(index, sequence))
    (tmp_path / "13/walk.npy").write_text("not an array")
    with pytest.warns(GaitWarning, match="3 of 18 walks"):
        preloaded = GaitDataset(
            tmp_path, align=should_align, size=SIZE, preload=True, workers=workers
        )
    assert [skip.path.parent.name for skip in preloaded.skipped] == ["04", "08", "13"]
    lazy = GaitDataset(tmp_path, align=should_align, size=SIZE, subjects=preloaded.classes)
    torch.testing.assert_close(list(preloaded), list(lazy), atol=1 / 500, rtol=0)


@pytest.mark.slow
def test_spawned_workers_yield_the_sampled_batches(tree):
    data = GaitDataset(tree, select=is_side_gallery, size=SIZE, preload=True)
    data.transform = augmentation(frames=9)
    sampler = IdentitySampler(data.targets, people=3, walks=2)
    loader = DataLoader(
        data,
        batch_sampler=sampler,
        collate_fn=collate,
        num_workers=1,
        multiprocessing_context="spawn",
    )
    expected = IdentitySampler(data.targets, people=3, walks=2)
    for (sequences, lengths, labels), items in zip(loader, expected, strict=True):
        assert sequences.shape == (6, 9, *SIZE)
        assert sequences.flatten(2).any(2).all()
        assert lengths.tolist() == [9] * 6
        assert labels.tolist() == [data.targets[item] for item in items]


def test_unusable_sequence_raises_if_lazy_and_is_skipped_if_preloaded(tmp_path):
    for subject in "abc":
        save_frames(tmp_path / subject / "walk", clean_walk(frames=3) & (subject != "a"))
    with pytest.raises(UnusableWalkError, match="walk: it is blank"):
        GaitDataset(tmp_path)[0]
    with pytest.warns(GaitWarning, match="1 of 3 walks are unusable"):
        data = GaitDataset(tmp_path, preload=True)
    assert (data.classes, data.skipped) == (["b", "c"], [(tmp_path / "a/walk", "it is blank")])
    with pytest.raises(GaitError, match="1 of 1 walks are unusable"):
        GaitDataset(tmp_path, subjects="a", preload=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subjects": ["person01", 2]}, "such as 2; the people are named like 'person01'"),
        ({"select": lambda sequence: False}, "none of its 40 walks"),
        ({"size": 64}, "size must"),
    ],
)
def test_invalid_arguments_raise(tree, options, message):
    with pytest.raises(GaitError, match=message):
        GaitDataset(tree, **options)
