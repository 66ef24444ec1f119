import torch
from PIL import Image

from tests.helpers import clean_walk, save_frames


def test_inspect_plots_a_low_quality_sequence_and_prints_the_reason(cli, tmp_path):
    directory = save_frames(tmp_path / "walk", clean_walk(frames=3))
    result = cli("inspect", directory, "--size", "32x22", "--out", tmp_path / "walk.png")
    assert (result.status, result.err) == (0, "")
    assert result.out.startswith("Quality:  3 of 3 frames usable, 0 whole cycles")
    assert result.out.endswith("Not fit:  it has only 3 frames, and a walk needs at least 10\n")
    assert Image.open(tmp_path / "walk.png").size == (1100, 1840)


def test_inspect_plots_a_rejected_sequence_and_fails_with_one_line(cli, tmp_path):
    frames = torch.zeros(4, 60, 80, dtype=torch.bool)
    frames[:3, 20:50, :10] = True
    directory = save_frames(tmp_path / "walk", frames)
    result = cli("inspect", directory, "--out", tmp_path / "walk.png")
    counts = "3 of 4 frames touch the left or right edge, 1 is blank"
    assert (result.status, result.out) == (1, "")
    assert result.err == f"error: {directory}: no frame shows a whole body: {counts}\n"
    assert Image.open(tmp_path / "walk.png").size == (1100, 700)
