import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from gaittorch import UnusableWalkError, align, evaluate
from gaittorch.io.frames import read_sample
from gaittorch.io.pickles import load_lazy_arrays

ARRAY = np.arange(3 * 8 * 9).reshape(3, 8, 9)


def read_pickled_array(path):
    with path.open("rb") as file:
        return load_lazy_arrays(file, path.name).read()


class FileCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.parametrize(
    "array",
    [ARRAY.astype("u1"), ARRAY % 2 == 0, ARRAY.astype(">f4"), ARRAY.T, ARRAY.swapaxes(0, 1)],
)
def test_pickled_array_equals_the_original(tmp_path, array, protocol):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(array, protocol))
    np.testing.assert_array_equal(read_pickled_array(tmp_path / "a.pkl"), array)


def test_numpy_1_pickle_is_read(tmp_path):
    old = pickle.dumps(ARRAY, 3).replace(b"numpy._core", b"numpy.core")
    (tmp_path / "a.pkl").write_bytes(old)
    np.testing.assert_array_equal(read_pickled_array(tmp_path / "a.pkl"), ARRAY)


def test_other_pickles_raise_and_execute_nothing(tmp_path):
    for content, message in [
        (pickle.dumps(FileCreator(tmp_path / "made")), "only NumPy arrays"),
        (pickle.dumps(np.array([[FileCreator(tmp_path / "made")]])), "only NumPy arrays"),
        (pickle.dumps({"frames": ARRAY}), "holds a dict"),
        (pickle.dumps([ARRAY[0], "label"]), "holds a list with a str"),
        (pickle.dumps([ARRAY, ARRAY]), "expected a list of frames"),
        (pickle.dumps(ARRAY.astype(object)), "not numbers"),
        (pickle.dumps(ARRAY[0, 0]), r"expected \(T, H, W\)"),
        (pickle.dumps(ARRAY)[:300], "cannot be read"),
        (b"", "cannot be read"),
    ]:
        (tmp_path / "a.pkl").write_bytes(content)
        with pytest.raises(UnusableWalkError, match=rf"a\.pkl: .*{message}"):
            read_sample(tmp_path / "a.pkl")
    assert not (tmp_path / "made").exists()


def test_opengait_dataset_scores_like_its_npy_copy(tmp_path, walkers):
    takes = {"nm-01": walkers.gallery[:6:2], "nm-05": walkers.probes[:3]}
    for take, sequences in takes.items():
        for subject, sequence in enumerate(sequences):
            frames = align(sequence, size=(64, 64)).mul(255).byte().numpy()
            for kind in ("pkl", "npy"):
                (tmp_path / f"{kind}/{subject}/{take}/090").mkdir(parents=True)
            (tmp_path / f"pkl/{subject}/{take}/090/090.pkl").write_bytes(pickle.dumps(frames))
            np.save(tmp_path / f"npy/{subject}/{take}/090/090.npy", frames)
    actual, expected = (evaluate(tmp_path / kind, method="gei") for kind in ("pkl", "npy"))
    assert (actual.protocol["gallery"], actual.overall.rank1) == ("nm-0[1-4]", 1)
    assert torch.equal(actual.scores, expected.scores)
