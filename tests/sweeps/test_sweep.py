import csv
import json
import re
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from benchmarks.inputs import make_noisy_geis
from gaittorch import VIMGR, GaitError, multiscale_image
from gaittorch.models.vimgr import ensemble
from gaittorch.retrieval.metrics import compute_ranks, compute_wilson_interval
from gaittorch.sweeps import Sweep, run, sweep
from gaittorch.sweeps.plots import plot_sweep
from gaittorch.sweeps.result import make_sweep_tables
from tests.helpers import cast_of_walkers, seeded

GRID = {"scales": [(3, 16, 21), (0,)], "subspace_dim": [2, 5], "n_subspaces": [9, 1, 30, 9]}


@pytest.fixture(scope="module")
def noisy_dataset():
    """Noisy enough for classifiers to disagree. Subject 0 has two probes in the first condition."""
    geis = make_noisy_geis(20, 4, (32, 22))
    probes = geis[:, 2:].transpose(0, 1).flatten(0, 1)
    probes = (probes + 0.2 * torch.randn(probes.shape, generator=seeded())).clamp(0, 1)
    truth = torch.arange(40) % 20
    return SimpleNamespace(
        data=(geis[:, :2].flatten(0, 1), torch.arange(40) // 2, probes, truth),
        conditions=["=bag"] * 21 + ["coat"] * 19,
    )


@pytest.fixture(scope="module")
def result(noisy_dataset, device):
    return sweep(
        *noisy_dataset.data,
        probe_conditions=noisy_dataset.conditions,
        repeats=2,
        device=device,
        **GRID,
    )


def iter_points(result):
    axes = result.scales, result.subspace_dim, result.n_subspaces, result.seeds
    for index in product(*map(range, result.rank1.shape)):
        names = "scales", "subspace_dim", "n_subspaces", "seed"
        yield index, {name: axis[i] for name, axis, i in zip(names, axes, index, strict=True)}


def test_each_grid_point_matches_its_own_model(noisy_dataset, result, device):
    gallery, labels, probes, truth = noisy_dataset.data
    assert result.rank1.shape == (2, 2, 4, 2)
    assert len(result.rank1.unique()) > 8
    for index, settings in iter_points(result):
        model = VIMGR(device=device, **settings).fit(gallery, labels)
        rank = compute_ranks(model.decision_function(probes).cpu(), truth)
        for rates, rows in zip(
            [result.overall, *result.conditions.values()], [rank, rank[:21], rank[21:]], strict=True
        ):
            assert rates.probes == len(rows)
            assert rates.rank1[index] == pytest.approx((rows <= 1).double().mean())
            assert rates.rank5[index] == pytest.approx((rows <= 5).double().mean())


def test_repeat_scores_match_the_model_with_its_seed(noisy_dataset, device, monkeypatch):
    gallery, labels, probes, _ = noisy_dataset.data
    recorded_scores = []
    monkeypatch.setattr(
        run, "compute_ranks", lambda *args: recorded_scores.append(args[0]) or compute_ranks(*args)
    )
    result = sweep(
        *noisy_dataset.data, n_subspaces=[7, 40], subspace_dim=3, repeats=2, device=device
    )
    assert len(recorded_scores) == 2
    for scores, seed in zip(recorded_scores, result.seeds, strict=True):
        for actual, size in zip(scores.split(40), (7, 40), strict=True):
            model = VIMGR(n_subspaces=size, subspace_dim=3, seed=seed, device=device)
            expected = model.fit(gallery, labels).decision_function(probes)
            torch.testing.assert_close(actual, expected, atol=1e-3 / size, rtol=0)


@pytest.mark.parametrize("subject_count", [4, 7])
def test_views_mirroring_and_absent_subjects_match_the_model(subject_count, device):
    dataset = cast_of_walkers(subject_count, views=(45, 90))
    gallery_indices = [
        i
        for i, pair in enumerate(zip(dataset.labels, dataset.views, strict=True))
        if pair != ("p0", 90)
    ]
    model = VIMGR(size=(32, 22), device=device)
    gallery = [model.template(dataset.gallery[i]) for i in gallery_indices]
    labels, views = (
        [dataset.labels[i] for i in gallery_indices],
        [dataset.views[i] for i in gallery_indices],
    )
    probes = [model.template(w.flip(2) if i % 3 else w) for i, w in enumerate(dataset.probes)]
    result = sweep(
        iter(gallery),
        labels,
        iter([probes[0], *probes]),
        ["impostor", *dataset.truth],
        views=views,
        probe_conditions=range(-1, len(probes)),
        n_subspaces=5,
        subspace_dim=2,
        repeats=2,
        device=device,
    )
    assert (result.impostors, list(result.conditions)) == (1, list(range(len(probes))))
    for index, settings in iter_points(result):
        model = VIMGR(device=device, **settings).fit(gallery, labels, views)
        # A sweep keeps each probe in its detected view, as the paper does.
        detected = model.gallery_.router.detect_views(
            model.extractor.extract_batch(probes, "probe")
        )
        match = model.match(probes, [model.views_[view] for view in detected.tolist()])
        rank = compute_ranks(
            match.scores.cpu(), torch.tensor([int(name[1:]) for name in dataset.truth])
        )
        assert any(match.mirrored)
        assert rank[1] == subject_count  # p0 at 90 degrees
        actual = [[r.rank1[index], r.rank5[index]] for r in result.conditions.values()]
        assert actual == [[value <= 1, value <= 5] for value in rank.tolist()]


def test_averages_follow_equations_18_and_20(result):
    bag, coat = result.conditions.values()
    torch.testing.assert_close(result.weighted.rank5, (20 * bag.rank5 + 19 * coat.rank5) / 39)
    values, times = result.weighted.rank1[0, 0, 1].unique(return_counts=True)
    assert result.weighted.mean_rank1[0, 0, 1] == pytest.approx((values * times).sum() / 2)


def test_batch_sizes_do_not_change_the_rates(noisy_dataset, result, device, monkeypatch):
    monkeypatch.setattr(ensemble, "MAX_VOTE_ELEMENTS", 1)
    monkeypatch.setattr(ensemble, "STREAM_BATCH_SIZE", 4)
    steps = []
    chunked = sweep(
        *noisy_dataset.data, repeats=2, progress=lambda *s: steps.append(s), device=device, **GRID
    )
    assert torch.equal(chunked.rank1, result.rank1)
    torch.testing.assert_close(chunked.weighted.rank1, chunked.rank1)
    assert chunked.conditions == {}
    assert np.diff([done for done, _ in steps]).max() == 4
    assert steps == sorted(steps)
    assert steps[-1] == (2 * 2 * 2 * 30,) * 2


def test_each_pool_and_classifier_is_fitted_once(noisy_dataset, monkeypatch):
    pools, draw_counts = [], []
    axes, draw = ensemble.compute_eigenvector_pool, ensemble.draw_subspaces
    monkeypatch.setattr(
        ensemble, "compute_eigenvector_pool", lambda *a: pools.append(1) or axes(*a)
    )
    monkeypatch.setattr(
        ensemble, "draw_subspaces", lambda n, *a: draw_counts.append(n) or draw(n, *a)
    )
    monkeypatch.setattr(ensemble, "STREAM_BATCH_SIZE", 10)
    sweep(*noisy_dataset.data, repeats=3, **GRID)
    assert (len(pools), sum(draw_counts), max(draw_counts)) == (2, 2 * 2 * 3 * 30, 10)


def test_subspaces_differ_when_subspace_dim_reaches_the_pool_size(noisy_dataset):
    result = sweep(*noisy_dataset.data, scales=(16,), size=(128, 88), n_subspaces=1, repeats=6)
    assert len(result.rank1.unique()) > 1  # each repeat is one classifier


def test_seeds_differ_between_repeats_and_sweeps(noisy_dataset):
    few, many, other = (
        sweep(*noisy_dataset.data, n_subspaces=1, repeats=repeats, seed=seed).seeds
        for repeats, seed in ((2, 0), (5, 0), (5, 1))
    )
    assert few == many[:2]
    assert len({*many, *other}) == 10


@pytest.mark.parametrize(
    ("scales", "sets"),
    [
        ([3, 16], [(3, 16)]),
        ([0, [3, 16]], [(0,), (3, 16)]),
        (np.array([[1], [2]]), [(1,), (2,)]),
        (torch.tensor([3, 16]), [(3, 16)]),
    ],
)
def test_axes_accept_any_sequence(noisy_dataset, scales, sets):
    result = sweep(*noisy_dataset.data, scales=scales, n_subspaces=torch.arange(1, 3), repeats=1)
    assert (result.scales, result.subspace_dim, result.n_subspaces) == (sets, [16], [1, 2])


def test_csv_and_json_contain_the_rates(result, tmp_path):
    result.save(tmp_path / "r.csv")
    result.save(tmp_path / "r.json")
    rows = list(csv.DictReader((tmp_path / "r.csv").read_text().splitlines()))
    saved = json.loads((tmp_path / "r.json").read_text())
    assert saved["complete"]
    assert [row["condition"] for row in rows[:4]] == ["", "", "'=bag", "coat"]
    assert (rows[0]["scales"], rows[-1]["seed"]) == ("3 16 21", str(result.seeds[1]))
    groups = [result.overall, result.weighted, *result.conditions.values()]
    expected = torch.stack([rates.rank5 for rates in groups], -1).flatten().tolist()
    assert [float(row["rank5"]) for row in rows] == expected
    assert [row["rank5"] for row in saved["rows"]] == expected
    means = [row["rank1"] for row in saved["averages"] if row["group"] == "weighted"]
    assert means == pytest.approx(result.weighted.rank1.mean(3).flatten().tolist())


def test_finished_repeats_are_saved_despite_an_interrupt(noisy_dataset, tmp_path, monkeypatch):
    out, saved_row_counts = tmp_path / "r.json", []
    monkeypatch.setattr(
        run, "SAVE_INTERVAL_FACTOR", 1e12
    )  # so that only the first is written at once

    def progress(done, total):
        saved_row_counts.append(len(json.loads(out.read_text())["rows"]) if out.exists() else 0)
        if done == 4 * 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep(*noisy_dataset.data, n_subspaces=5, out=out, progress=progress)
    assert saved_row_counts == [0, 1, 1, 1]
    saved = json.loads(out.read_text())
    assert (saved["complete"], saved["averages"][0]["repeats"]) == (False, 3)
    complete_result = sweep(*noisy_dataset.data, n_subspaces=5, out=out)
    assert [row["rank1"] for row in saved["rows"]] == complete_result.rank1.flatten()[:3].tolist()
    assert json.loads(out.read_text())["complete"]
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_subspaces": []}, "at least one"),
        ({"n_subspaces": [0]}, "integer from 1"),
        ({"n_subspaces": range(1, 10**15)}, "integer from 1 to 1000000"),
        ({"n_subspaces": "5,10"}, "not the string"),
        ({"subspace_dim": [2.5]}, "integer"),
        ({"scales": [(3,), ()]}, "at least one"),
        ({"scales": [(3, -1)]}, "scales must be from 0"),
        ({"repeats": 0}, "repeats"),
        ({"seed": -1}, "seed"),
        ({"n_subspaces": range(1, 2000), "repeats": 1000}, "at most 1,000,000 points"),
        ({"dense": True}, "no setting dense"),
        ({"out": "r.xlsx"}, r"\.csv or \.json"),
        ({"out": "nowhere/r.csv"}, "no directory"),
    ],
)
def test_invalid_settings_raise_before_samples_are_read(options, message):
    with pytest.raises(GaitError, match=message):
        sweep(None, None, None, None, **options)


def test_mismatched_probe_labels_raise(noisy_dataset):
    *data, truth = noisy_dataset.data
    with pytest.raises(GaitError, match="probe_labels has length 39, expected 40"):
        sweep(*data, truth[1:])
    with pytest.raises(GaitError, match="probe_conditions has length 2"):
        sweep(*data, truth, probe_conditions="ab")
    with pytest.raises(GaitError, match=r"such as \['0'.* no subject in common .* \[0, "):
        sweep(*data, map(str, truth.tolist()))


def test_figure_shows_the_means(result, tmp_path):
    figure = plot_sweep(result)
    by_size, by_dim, by_condition = figure.axes
    means = 100 * result.weighted.mean_rank1
    np.testing.assert_allclose(
        by_size.lines[1].get_xydata().T, [[1, 9, 30], means[1, 1, [1, 0, 2]]]
    )
    np.testing.assert_allclose(by_dim.lines[0].get_ydata(), means[0, :, 2])
    heights = [bar.get_height() for bar in by_condition.patches[:2]]
    expected = [100 * rates.mean_rank1[0, 1, 2] for rates in result.conditions.values()]
    np.testing.assert_allclose(heights, expected)
    figure.savefig(tmp_path / "sweep.png", dpi=20)


def test_figure_shows_wilson_intervals(result):
    by_size, _, by_condition = plot_sweep(result).axes
    rate = float(result.weighted.mean_rank1[0, 1, 2])
    band = by_size.collections[0].get_paths()[0].vertices
    ends = np.unique(band[band[:, 0] == 30, 1])
    np.testing.assert_allclose(ends / 100, compute_wilson_interval(rate, 40))
    error_bar = by_condition.collections[0].get_segments()[1][:, 1]
    coat = float(result.conditions["coat"].mean_rank1[0, 1, 2])
    np.testing.assert_allclose(error_bar / 100, compute_wilson_interval(coat, 19))


def test_single_grid_point_is_plotted_as_bars(noisy_dataset):
    result = sweep(*noisy_dataset.data, scales=GRID["scales"], n_subspaces=3, repeats=1)
    assert isinstance(result, Sweep)
    figure = plot_sweep(result)
    assert [len(panel.patches) for panel in figure.axes] == [2]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["3, 16, 21", "0"]


def test_result_reports_the_subspace_dim_that_was_used(noisy_dataset, tmp_path):
    result = sweep(
        *noisy_dataset.data, scales=[(16,), (0,)], subspace_dim=[2, 20, 30], n_subspaces=5
    )
    expected = [
        [
            VIMGR(scales=scales, subspace_dim=dim, n_subspaces=1)
            .fit(*noisy_dataset.data[:2])
            .get_buffer("gallery_.views.0.matcher.ensemble.members")
            .shape[1]
            for dim in result.subspace_dim
        ]
        for scales in result.scales
    ]
    reduced_dim = expected[0][1]
    assert expected == [[2, reduced_dim, reduced_dim], [2, 20, 11]]
    assert reduced_dim < 11
    assert result.effective_subspace_dim.tolist() == result.min_subspace_dim.tolist() == expected
    result.save(tmp_path / "rates.csv")
    csv_rows = list(csv.DictReader((tmp_path / "rates.csv").read_text().splitlines()))
    for rows in (csv_rows[:: len(result.seeds)], result.to_dict()["averages"]):
        assert [int(row["subspace_dim"]) for row in rows] == expected[0] + expected[1]
        assert [int(row["requested_subspace_dim"]) for row in rows] == [2, 20, 30] * 2
    [table] = make_sweep_tables(result)
    assert [row[1] for row in table.sections[0][:2]] == ["2", f"{reduced_dim} (requested 20)"]
    lines = plot_sweep(result).axes[0].lines
    assert [line.get_xdata().tolist() for line in lines] == [[2, reduced_dim], [2, 11, 20]]


def test_result_reports_the_range_of_subspace_dims_among_views():
    geis = 0.8 * torch.rand(2, 8, 32, 22, generator=seeded())
    geis[1, ..., :7] = geis[1, ..., 15:] = 0  # 8 columns vary, so there are 8 eigenvectors
    geis, labels, views = geis.flatten(0, 1), list("aabbccdd") * 2, [0] * 8 + [90] * 8
    options = {"scales": [0], "subspace_dim": 10, "n_subspaces": 2, "mirror": False}
    result = sweep(geis, labels, geis, labels, views=views, **options)
    row = next(result.rows())
    assert (row["min_subspace_dim"], row["subspace_dim"]) == (4, 10)
    assert next(make_sweep_tables(result)).sections[0][0][1] == "4-10"


def test_documented_usf_command_uses_the_paper_sigmas():
    page = Path(__file__).parents[2].joinpath("docs/protocols.md").read_text(encoding="utf-8")
    [scales] = re.findall(r"^gaittorch sweep usf .*--scales (\S+)", page, re.MULTILINE)
    gei = make_noisy_geis(1, 1, (128, 88))[0, 0]
    blurred = multiscale_image(gei, scales=[float(scale) for scale in scales.split(",")])
    expected = [gaussian_filter(gei, sigma, mode="constant", truncate=6) for sigma in (3, 16, 21)]
    np.testing.assert_allclose(blurred, np.hstack(expected), atol=1e-3)
