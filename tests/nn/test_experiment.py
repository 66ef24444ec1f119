import re

import pytest

from benchmarks import network


@pytest.mark.slow
def test_network_experiment_recognizes_unseen_subjects(tree, capsys, tmp_path):
    for sequence in tree.glob("*/*-view090"):
        (tmp_path / sequence.parent.name).mkdir(exist_ok=True)
        (tmp_path / sequence.parent.name / sequence.name).symlink_to(sequence)
    network.main([str(tmp_path), "--seeds", "2", "--steps", "10"])
    rates = [float(rate) for rate in re.findall(r"([\d.]+) ±", capsys.readouterr().out)]
    assert len(rates) == 6
    assert min(rates) > 70  # chance is 50
