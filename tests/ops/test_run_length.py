import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kornia.contrib import connected_components_union_find
from scipy import ndimage

from benchmarks.baselines.silhouettes import make_area_weights
from benchmarks.simulated_gpu import simulate_gpu
from gaittorch.ops.run_length import compute_median_columns, draw_runs, find_runs, label_runs
from tests.helpers import seeded

masks = st.builds(
    lambda seed, density, shape: torch.rand(shape, generator=seeded(seed)) < density,
    st.integers(0, 10**6),
    st.sampled_from([0, 0.1, 0.3, 0.42, 0.5, 0.7, 1]),
    st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 40)),
)


def label_image(mask):
    runs = find_runs(mask.byte(), 0)
    run_labels, _ = label_runs(runs, *mask.shape[1:])
    labels = np.zeros(mask.shape, dtype=int)
    for frame, row, start, stop, label in torch.stack([*runs, run_labels + 1], dim=1).tolist():
        labels[frame, row, start:stop] = label
    return labels


@given(mask=masks)
def test_labels_match_scipy(device, mask):
    structure = np.pad(np.ones((1, 3, 3)), ((1, 1), (0, 0), (0, 0)))
    np.testing.assert_array_equal(label_image(mask.to(device)), ndimage.label(mask, structure)[0])


def test_components_match_kornia(device):
    mask = (torch.rand(4, 90, 120, generator=seeded()) < 0.42).to(device)
    labels = label_image(mask).ravel()
    expected = connected_components_union_find(mask[:, None]).cpu().numpy().ravel()
    assert len(set(zip(labels, expected, strict=True))) == len(set(labels)) == len(set(expected))


def test_serpentine_is_one_component(device):
    mask = torch.zeros(1, 50, 201, dtype=torch.bool)
    mask[0, :, ::2] = mask[0, 0, 1::4] = mask[0, -1, 3::4] = True
    assert label_image(mask.to(device)).max() == 1


def test_simulated_gpu_gives_the_same_labels():
    mask = torch.rand(2, 40, 300, generator=seeded()) < 0.42
    with simulate_gpu() as gpu:
        labels = label_image(mask.to(gpu))
    np.testing.assert_array_equal(labels, label_image(mask))


@pytest.mark.parametrize(
    ("columns", "median"),
    [([0, 2, 2, 0], 2), ([0, 3, 1, 0], 1 + 2 / 3), ([1, 0, 0, 0, 0, 1], 3), ([0, 0, 0, 3], 3.5)],
)
def test_median_column_matches_closed_form(device, columns, median):
    mask = (torch.arange(3)[:, None] < torch.tensor(columns))[None].byte().to(device)
    assert compute_median_columns(find_runs(mask, 0), 1, len(columns)).item() == pytest.approx(
        median
    )


@given(mask=masks, scale=st.floats(0.2, 4), y=st.floats(-5, 5), x=st.floats(-5, 5))
def test_draw_runs_matches_area_resampling(device, mask, scale, y, x):
    frames, height, width = mask.shape
    placement = torch.tensor([[y, x, scale]] * frames, dtype=torch.float64, device=device)
    drawn = draw_runs(
        find_runs(mask.byte().to(device), 0), placement[:, :2], placement[:, 2], (20, 15)
    )
    expected = (
        make_area_weights(height, y, scale, 20)
        @ mask.numpy()
        @ make_area_weights(width, x, scale, 15).T
    )
    np.testing.assert_allclose(drawn.cpu(), expected, atol=0.02)
    assert 0 <= drawn.min() <= drawn.max() <= 1
