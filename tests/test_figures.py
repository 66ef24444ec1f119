import numpy as np
import pytest
import torch

from gaittorch import GaborBands, align, gait_period, inspect, plot_splits
from gaittorch.evaluation.splits import run_splits
from gaittorch.reports.metric_plots import plot_det
from gaittorch.retrieval.metrics import ErrorCounts
from tests.helpers import clean_walk, disc, seeded


def get_axes_by_title(figure):
    return {axes.get_title(): axes for axes in figure.axes}


def test_inspect_plots_gei_and_period(device):
    sequence = clean_walk(24, frames=48)
    axes_by_title = get_axes_by_title(inspect(sequence, device=device))
    np.testing.assert_allclose(
        axes_by_title["GEI"].images[0].get_array(), align(sequence).mean(0), atol=1e-5
    )
    assert any(f"period {gait_period(align(sequence)):.1f}" in title for title in axes_by_title)


@pytest.mark.parametrize(
    ("velocity", "title"), [((2, 0), "0 →"), ((0, 2), "2 ↓"), ((-2, -2), "5 ↖")]
)
def test_orientation_arrows_match_motion_direction(velocity, title):
    axes_by_title = get_axes_by_title(inspect(disc(velocity), align=False, dense=True))
    oriented = {
        name: axes.images[0].get_array().sum()
        for name, axes in axes_by_title.items()
        if name[:1].isdigit()
    }
    assert max(oriented, key=oriented.get) == title


def get_captions(figure):
    return [text.get_text() for axes in figure.axes for text in axes.texts]


def test_inspect_title_shows_quality():
    figure = inspect(clean_walk(24, frames=48), size=(32, 22))
    assert figure.get_suptitle().startswith("Fit\n48 of 48 frames usable, 2 whole cycles")
    assert get_captions(figure) == []


def test_inspect_labels_rejected_frames(device):
    sequence = torch.zeros(200, 60, 80, dtype=torch.bool)
    sequence[:150, 20:50, :10] = sequence[151, 9:12, 9:12] = True
    figure = inspect(sequence, device=device)
    assert "150 of 200 frames touch the left or right edge" in figure.get_suptitle()
    assert {"0 side edge", "151 speck", "199 blank"} <= set(get_captions(figure))
    assert len(get_captions(figure)) <= 60
    assert "GEI" not in get_axes_by_title(figure)


@pytest.mark.parametrize("frames", [1, 2, 5])
def test_inspect_plots_available_stages_of_short_sequence(frames):
    figure = inspect(clean_walk(frames=frames), size=(32, 22))
    assert figure.get_suptitle().startswith(f"Not fit: it has only {frames} frame")
    assert get_captions(figure) == [f"{index} usable" for index in range(frames)]
    assert ("GEI" in get_axes_by_title(figure)) == (frames > 1)


@pytest.mark.parametrize("should_align", [True, False])
@pytest.mark.parametrize(("value", "message"), [(0, "blank"), (1, "white"), (np.nan, "NaN")])
def test_inspect_plots_input_without_silhouettes(value, message, should_align):
    figure = inspect(torch.full((2, 20, 20), float(value)), align=should_align)
    assert message in figure.get_suptitle()
    assert len(get_captions(figure)) == 2


def test_inspect_plots_gabor_band_poses():
    sequence = clean_walk(24, frames=48)
    axes_by_title = get_axes_by_title(inspect(sequence, size=(32, 22), dense=True))
    poses = GaborBands(size=(32, 22), device="cpu").template(sequence).tensors["poses"].mean((0, 1))
    for index, pose in enumerate(poses, 1):
        np.testing.assert_allclose(
            axes_by_title[f"pose {index}"].images[0].get_array(), pose, atol=1e-5
        )
    assert len(axes_by_title["bands"].patches) == 7 + 3


def assert_equal_error_is_visible(axes, line):
    x, y = line.get_data()
    crossing = np.maximum(x, y).min()
    assert crossing < min(axes.get_xlim()[1], axes.get_ylim()[1])


@pytest.mark.parametrize("genuine_distance", [-3.0, 0.0])
def test_roc_axes_include_the_equal_error_rate(genuine_distance):
    subjects = torch.arange(24)
    distances = torch.randn(24, 24, 9, generator=seeded())
    distances[subjects, subjects] += genuine_distance
    splits = run_splits(distances, subjects, subjects, count=1, normalisation="probe", seed=0)
    assert (splits.eers["test"]["fused"][0] > 0.3) == (genuine_distance == 0)
    roc_axes = plot_splits(splits).subfigs[1].axes
    assert [len(axes.get_legend().texts) for axes in roc_axes] == [3, 3]
    for axes in roc_axes:
        assert (axes.get_xlim() == (0, 30)) == (genuine_distance < 0)
        for line in axes.lines[:3]:
            assert_equal_error_is_visible(axes, line)


@pytest.mark.parametrize("genuine_score", [2.0, -3.0])
def test_det_axes_include_the_equal_error_rate(genuine_score):
    scores = torch.randn(2, 200, generator=seeded())
    [axes] = plot_det(ErrorCounts.from_scores(scores[0] + genuine_score, scores[1])).axes
    assert_equal_error_is_visible(axes, axes.lines[0])
