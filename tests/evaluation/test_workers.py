import shutil

import pytest
import torch

from gaittorch import GaitError, enroll, evaluate, prepare, sweep_folder

SMALL = {"size": (32, 22)}


@pytest.mark.parametrize("method", ["bands", pytest.param("iospm", marks=pytest.mark.slow)])
def test_workers_do_not_change_scores_or_skipped_files(tree, tmp_path, method, device):
    copy = shutil.copytree(tree, tmp_path / "copy")
    (copy / "person03/broken.npy").write_text("not an array")
    settings = (
        SMALL
        | {"method": method, "device": device}
        | ({"dense": True} if method == "iospm" else {})
    )
    serial, parallel = (evaluate(copy, workers=workers, **settings) for workers in (0, 2))
    assert parallel.probes == serial.probes
    assert parallel.skipped == serial.skipped != []
    torch.testing.assert_close(parallel.scores, serial.scores, atol=1e-3, rtol=0)


def test_workers_do_not_change_prepare_enroll_or_sweep(tree, tmp_path):
    def run(workers):
        out = tmp_path / str(workers)
        prepare(tree, out, workers=workers, **SMALL)
        files = {path.relative_to(out): path.read_bytes() for path in out.rglob("*.npz")}
        added = enroll(tree, tmp_path / f"{workers}.gait", method="gei", workers=workers).added
        sweep_result = sweep_folder(tree, n_subspaces=5, repeats=1, workers=workers, **SMALL)
        return files, added, sweep_result.rank1.tolist()

    assert run(2) == run(0)


def test_negative_worker_count_raises(tree):
    with pytest.raises(GaitError, match="workers must be"):
        evaluate(tree, workers=-1)
