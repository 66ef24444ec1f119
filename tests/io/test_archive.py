import os
import sys

import pytest
import torch

from gaittorch.io.archive import is_archive, read_archive, write_archive


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere every name is Unicode")
def test_paths_and_names_need_not_be_utf8(tmp_path):
    name = os.fsdecode("Zoë".encode("latin-1"))
    path = tmp_path / name / f"{name}.gait"
    path.parent.mkdir()
    write_archive(path, {"classes": [name]}, {"gei": torch.arange(3)})
    header, tensors = read_archive(path)
    assert (header["classes"], tensors["gei"].tolist()) == ([name], [0, 1, 2])
    assert is_archive(path)
    path.write_text("notes")
    assert not is_archive(path)
