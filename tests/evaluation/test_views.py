"""The view modes of `evaluate`, their tables, and partition files."""

import json
import shutil
import weakref

import numpy as np
import pytest
import torch
from sklearn.metrics import confusion_matrix

from gaittorch import GEI, GaitError, GaitWarning, evaluate, read_sequence, write_report
from gaittorch.models.registry import METHODS, make_model

SMALL_SIZE = {"size": (32, 22)}
FAST_SETTINGS = {"iospm": {"dense": True}, "vimgr": {"n_subspaces": 20}}


@pytest.fixture
def tree_copy(small_tree, tmp_path):
    return shutil.copytree(
        small_tree, tmp_path / "data", ignore=shutil.ignore_patterns("*2-v*", "coat*")
    )


@pytest.fixture
def mislabeled_tree(tree_copy):
    """One side view is labeled as oblique, and another with a view that the gallery lacks."""
    (tree_copy / "person01/bag-view090.npy").rename(tree_copy / "person01/bag2-view045.npy")
    (tree_copy / "person02/bag-view090.npy").rename(tree_copy / "person02/bag-view100.npy")
    return tree_copy


def test_view_confusion_matches_scikit_learn(mislabeled_tree):
    result = evaluate(mislabeled_tree, method="gei", **SMALL_SIZE)
    for condition, table in result.view_matching.items():
        pairs = [(p.view, p.gallery_view) for p in result.probes if p.condition == condition]
        expected = confusion_matrix(*zip(*pairs, strict=True), labels=table.probe_views)
        assert table.counts.tolist() == expected[:, :2].tolist()
    bag = result.to_dict()["view_matching"]["bag"]
    assert (bag["probe_views"], bag["gallery_views"]) == (["045", "090", "100"], ["045", "090"])
    assert (bag["rates"], bag["accuracy"]) == ({"045": 4 / 5, "090": 1}, 6 / 7)
    assert (result.view_accuracy, result.cross_view) == (14 / 15, {})
    oblique = [p.rank == 1 for p in result.probes if (p.condition, p.view) == ("bag", "045")]
    cell = result.condition_views["bag"]["045"]
    assert (cell.probes, cell.rank1) == (5, np.mean(oblique))


@pytest.mark.parametrize("method", ["gei", "vimgr"])
def test_given_view_equals_single_view_gallery(mislabeled_tree, method):
    result = evaluate(
        mislabeled_tree, method=method, views="given", probes="[bn]*-view0*", **SMALL_SIZE
    )
    assert all(probe.gallery_view == probe.view for probe in result.probes)
    assert (result.view_accuracy, result.view_matching) == (None, {})
    single_view = evaluate(
        mislabeled_tree, method=method, gallery="g*045", probes="[bn]*045", **SMALL_SIZE
    )
    rows = [probe.view == "045" for probe in result.probes]
    torch.testing.assert_close(result.scores[rows], single_view.scores)


@pytest.mark.parametrize("method", METHODS)
def test_cross_view_fits_each_gallery_view_separately(small_tree, method, device):
    settings = SMALL_SIZE | FAST_SETTINGS.get(method, {}) | {"device": device}
    result = evaluate(small_tree, method=method, views="cross", probes="normal*", **settings)
    paths = sorted(small_tree.glob("*/gallery*090.npy"))
    model = make_model(method, seed=0, **settings)
    model.fit(map(read_sequence, paths), [path.parent.name for path in paths])
    expected = model.decision_function(
        map(read_sequence, sorted(small_tree.glob("*/normal*045.npy")))
    )
    assert [(p.view, p.gallery_view) for p in result.probes] == [("045", "090"), ("090", "045")] * 4
    torch.testing.assert_close(result.scores[::2], expected.cpu(), atol=1e-4, rtol=0)


def test_cross_view_table_equals_evaluation_per_view_pair(tree_copy):
    (tree_copy / "person04/gallery1-view090.npy").unlink()
    result = evaluate(tree_copy, method="gei", views="cross", **SMALL_SIZE)
    assert (result.overall.probes, result.overall.impostors) == (14, 2)
    for column, view in enumerate(("045", "090")):
        single_view = evaluate(
            tree_copy, method="gei", gallery=f"g*{view}", probes="[bn]*", **SMALL_SIZE
        )
        for condition, table in result.cross_view.items():
            expected = [rates.rank1 for rates in single_view.condition_views[condition].values()]
            assert table.rank1[:, column].tolist() == expected
    table = json.loads(json.dumps(result.to_dict(), allow_nan=False))["cross_view"]["bag"]
    (_, upper_rate), (lower_rate, _) = table["rank1"]
    assert table["mean"] == (upper_rate + lower_rate) / 2
    assert result.conditions["bag"].rank1 == pytest.approx((3 * upper_rate + 4 * lower_rate) / 7)


@pytest.mark.parametrize("views", ["given", "cross"])
def test_uncompared_subjects_do_not_lower_the_eer(tree_copy, views):
    for path in ("person04/gallery1-view090", "person03/gallery1-view090"):
        (tree_copy / f"{path}.npy").unlink()
    probe_glob = "[bn]*090" if views == "given" else "[bn]*045"
    options = {"method": "gei", "probes": probe_glob, **SMALL_SIZE}
    result = evaluate(tree_copy, views=views, gallery="g*", **options)
    single_view = evaluate(tree_copy, gallery="g*090", **options)
    assert result.errors.impostor[-1] == single_view.errors.impostor[-1] == 8 * 2 - 4
    if views == "cross":
        assert result.overall.eer == pytest.approx(single_view.overall.eer)
    else:  # half of the probes are of subjects who are enrolled only in another view
        assert result.overall.eer >= 0.5


def test_eer_is_none_without_impostor_pairs(tree_copy, tmp_path):
    globs = ["person01/*045.npy", "person02/*090.npy"]
    for path in set(tree_copy.glob("*/*")).difference(*map(tree_copy.glob, globs)):
        path.unlink()
    result = evaluate(tree_copy, method="gei", views="given", subjects="person0[12]", **SMALL_SIZE)
    assert (result.overall.rank1, result.overall.eer) == (1, None)
    assert write_report(result, tmp_path / "report").is_file()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"views": "all"}, "one of detect, given, cross"),
        ({"views": "given", "layout": "{subject}/{walk}"}, "needs every walk's view"),
        ({"views": "cross", "layout": "{subject}/{walk}"}, "needs every walk's view"),
        ({"views": "given"}, "lacks the view of .*bag-view100"),
        ({"views": "cross", "gallery": ["g*", "*100"]}, "view 100 of the gallery has one person"),
        ({"views": "cross", "gallery": "g*090", "probes": "n*090"}, "enrolled in another view"),
        ({"views": "cross", "method": "iospm", "splits": 2}, "splits needs one gallery"),
    ],
)
def test_invalid_view_mode_raises_before_reading(mislabeled_tree, options, message):
    with pytest.raises(GaitError, match=message):
        evaluate(mislabeled_tree, progress=lambda *_: pytest.fail("read a file"), **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_partition_selects_test_set(tree_copy, tmp_path, encoding):
    names = {"TRAIN_SET": ["person01"], "TEST_SET": ["person02", "person04", "person09"]}
    (tmp_path / "split.json").write_text(json.dumps(names), encoding)
    with pytest.warns(GaitWarning, match="1 of its 3 test people have no walk, such as person09"):
        result = evaluate(
            tree_copy, method="gei", partition=tmp_path / "split.json", probes="b*045", **SMALL_SIZE
        )
    assert result.classes == [probe.subject for probe in result.probes] == ["person02", "person04"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("TEST_SET: [1]", "not JSON"),
        ('["person01"]', "expected names in quotes"),
        ('{"TEST_SET": [1, 2]}', "expected names in quotes"),
        ('{"TEST_SET": "person01"}', "expected names in quotes"),
        ('{"TEST_SET": ["person*"]}', "the people are named like person01"),
    ],
)
def test_invalid_partition_raises(tree, tmp_path, text, message):
    (tmp_path / "split.json").write_text(text)
    with pytest.raises(GaitError, match=f"split.json: .*{message}"):
        evaluate(tree, partition=tmp_path / "split.json")


@pytest.mark.parametrize("views", ["detect", "cross"])
def test_max_scores_histogram_matches_kept_scores(tree_copy, views, monkeypatch):
    settings = SMALL_SIZE | {"method": "gei", "views": views}
    kept = evaluate(tree_copy, **settings)
    monkeypatch.setattr("gaittorch.evaluation.dataset.MAX_BYTES_IN_MEMORY", 1)
    counted = evaluate(tree_copy, max_scores=kept.scores.numel() - 1, **settings)
    assert (counted.scores, counted.probes) == (None, kept.probes)
    assert counted.to_dict()["cross_view"] == kept.to_dict()["cross_view"]
    for name, rates in kept.conditions.items():
        assert counted.conditions[name].rank1_ci == rates.rank1_ci
        assert counted.conditions[name].eer == pytest.approx(rates.eer, abs=0.005)
    assert counted.errors.impostor[-1] + counted.errors.genuine[-1] == kept.scores.numel()


def test_cross_view_holds_one_model_and_reads_each_file_once(tree_copy, monkeypatch):
    references, live_counts, fit = [], [], GEI.fit

    def fit_tracked(model, *arguments):
        live_counts.append(sum(reference() is not None for reference in references))
        references.append(weakref.ref(model))
        return fit(model, *arguments)

    monkeypatch.setattr(GEI, "fit", fit_tracked)
    progress_calls = []
    evaluate(
        tree_copy,
        method="gei",
        views="cross",
        progress=lambda *n: progress_calls.append(n),
        **SMALL_SIZE,
    )
    assert (live_counts, len(progress_calls)) == ([0, 0], len(list(tree_copy.glob("*/*"))))


def test_splits_raise_above_max_scores(tree):
    with pytest.raises(GaitError, match="keeps all 96 scores, but max_scores is 95"):
        evaluate(tree, method="iospm", splits=2, max_scores=95)
