import csv
import json
import re
import shutil
import stat

import numpy as np
import pytest
import torch

import gaittorch
from gaittorch import GEI, EmbeddingRecognizer, GaitError, compare, compare_results, evaluate
from gaittorch.reports.metric_plots import overlay_cmcs
from gaittorch.retrieval import Rule
from tests.evaluation.test_report import FORMULA, MARKUP, Page
from tests.helpers import Entropy, seeded

SIZE = (32, 22)
SMALL_SPLIT = {"gallery": "gallery1*", "probes": "coat*", "size": SIZE}
LATEX = r"[a_b] 5% & #1 {$\^~}"


def make_entropy_model():
    return EmbeddingRecognizer(Entropy())


def assert_same_result(actual, expected):
    torch.testing.assert_close(actual.scores, expected.scores, atol=1e-5, rtol=0)
    assert actual.to_dict() == expected.to_dict()


@pytest.mark.parametrize(
    ("views", "other_method"), [("detect", "bands"), ("cross", f"{__name__}:make_entropy_model")]
)
def test_compare_reads_once_and_equals_evaluate(small_tree, views, other_method):
    settings = {other_method: {}, "vimgr": {"n_subspaces": 5}}
    calls, options = [], {"views": views, "seed": 3, **SMALL_SPLIT}
    actual = compare(
        small_tree, list(settings), n_subspaces=5, progress=lambda *c: calls.append(c), **options
    )
    assert calls == [(done, 16) for done in range(1, 17)]
    assert list(actual.results) == list(settings)
    for name, result in actual.results.items():
        assert_same_result(result, evaluate(small_tree, method=name, **settings[name], **options))
    for pair in actual.pairs:
        a, b = (actual.results[name].overall for name in (pair.a, pair.b))
        assert pair.difference == pytest.approx(a.rank1 - b.rank1)
        assert (pair.probes, pair.people) == (a.probes, 4)


def test_methods_with_different_inputs_equal_evaluate(tree, tmp_path):
    for sequence in [*tree.glob("*/gallery1*090"), *tree.glob("*/coat*090")]:
        (copied_path := tmp_path / sequence.relative_to(tree)).mkdir(parents=True)
        for frame in sorted(sequence.iterdir())[:40]:
            shutil.copy(frame, copied_path)
    (tmp_path / "person01/empty-view090").mkdir()
    gei = GEI(size=SIZE).template(gaittorch.read_sequence(copied_path)).geis[0]
    np.save(copied_path.with_name("still-view090.npy"), gei.numpy())
    models = [GEI(size=SIZE), gaittorch.IOSPM(size=SIZE, dense=True), GEI(size=(48, 33))]
    actual = compare(tmp_path, models)
    assert list(actual.results) == ["gei", "iospm", "gei (2)"]
    for model, result in zip(models, actual.results.values(), strict=True):
        assert_same_result(result, evaluate(tmp_path, method=model))
    assert [pair.probes for pair in actual.pairs] == [4, 5, 4]
    assert len(actual.skipped) == 2


@pytest.mark.parametrize(
    ("methods", "options", "message"),
    [
        (["gei"], {}, "two or more methods"),
        ("gei", {}, "two or more methods"),
        (["gei", "bands", "gei"], {}, "gei is given twice"),
        (["gei", "bands"], {"ridge": 1}, "none of gei, bands has the setting ridge"),
        (["gei", "bands"], {"splits": 2}, "which iospm has"),
        (["gei", Entropy()], {}, "EmbeddingRecognizer"),
    ],
)
def test_invalid_comparison_raises_before_reading(tree, methods, options, message):
    with pytest.raises(GaitError, match=message):
        compare(tree, methods, progress=lambda *_: pytest.fail("read a file"), **options)


def evaluate_noisy_embeddings(noise, labels=tuple(range(12)) * 4, **options):
    centers = torch.randn(12, 8, generator=seeded())
    probes = centers[list(labels)] + noise * torch.randn(len(labels), 8, generator=seeded(1))
    return gaittorch.evaluate_embeddings(probes, centers, labels, range(12), **options)


def test_comparison_report_escapes_method_names(tmp_path):
    actual = compare_results(
        {
            MARKUP: evaluate_noisy_embeddings(0.1),
            FORMULA: evaluate_noisy_embeddings(3),
            LATEX: evaluate_noisy_embeddings(0.8),
        }
    )
    assert actual.pairs[0].p < 0.01 < actual.pairs[0].ci[0]
    assert json.loads(json.dumps(actual.to_dict()))["results"][MARKUP]["overall"]["rank1"] == 1
    directory = gaittorch.write_report(actual, tmp_path / "report").parent
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in directory.iterdir()}
    names = "report.html", "rates.csv", "rates.tex", "cmc.pdf", "det.pdf"
    assert modes == dict.fromkeys(names, 0o600)

    page = Page(directory / "report.html")
    assert {MARKUP, FORMULA, LATEX} <= set(page.texts)
    assert [source[:10] for source in page.sources] == ["data:image"] * 2
    assert any(f"{MARKUP} beats {FORMULA}" in text for text in page.texts)
    rows = list(csv.DictReader((directory / "rates.csv").read_text("utf-8").splitlines()))
    assert [row["method"] for row in rows] == [MARKUP, f"'{FORMULA}", LATEX]
    for row, result in zip(rows, actual.results.values(), strict=True):
        assert (float(row["rank1"]), float(row["eer_high"])) == (result.rank1, result.eer_ci[1])
    escaped = r"{[}a\_b{]} 5\% \& \#1 \{\$\textbackslash{}\textasciicircum{}\textasciitilde{}\}"
    rate = f"{100 * actual.results[LATEX].rank1:.1f}"
    assert f"\n{escaped} & {rate} & " in (directory / "rates.tex").read_text("utf-8")
    pdf = (directory / "det.pdf").read_bytes()
    assert float(re.search(rb"MediaBox \[ 0 0 (\S+)", pdf)[1]) == pytest.approx(3.3 * 72)
    assert b"/Type3" not in pdf

    assert "scores" in Page(gaittorch.write_report(evaluate_noisy_embeddings(1), directory)).texts
    (directory / "rates.tex").write_text("my own table")
    with pytest.raises(GaitError, match=r"rates\.tex .* has been changed since"):
        gaittorch.write_report(actual, directory)


def test_mismatched_probes_or_rules_raise():
    with pytest.raises(GaitError, match="same probes in one order"):
        compare_results(
            {
                "a": evaluate_noisy_embeddings(1),
                "b": evaluate_noisy_embeddings(1, [*range(11, -1, -1)] * 4),
            }
        )
    with pytest.raises(GaitError, match="different rules"):
        compare_results(
            {
                "a": evaluate_noisy_embeddings(1),
                "b": evaluate_noisy_embeddings(1, rule=Rule(absent="miss")),
            }
        )
    with pytest.raises(GaitError, match="non-empty dict"):
        compare_results([evaluate_noisy_embeddings(1), evaluate_noisy_embeddings(2)])


def test_overlaid_curves_have_distinct_styles_and_visible_legend():
    names = ["_bands", "a rather long name, " * 4, "李"]
    cmcs = {name: evaluate_noisy_embeddings(noise).cmc for noise, name in enumerate(names, 1)}
    figure = overlay_cmcs(cmcs)
    figure.draw_without_rendering()
    lines, (legend,) = figure.axes[0].lines, figure.legends
    for line, cmc in zip(lines, cmcs.values(), strict=True):
        np.testing.assert_allclose(line.get_ydata(), 100 * cmc)
    assert len({line.get_linestyle() for line in lines}) == len(legend.get_texts()) == 3
    assert all(figure.bbox.contains(*corner) for corner in legend.get_window_extent().corners())


def test_low_quality_sequence_is_scored_and_listed(tree, tmp_path):
    for sequence in [*tree.glob("*/gallery1*090"), *tree.glob("*/coat*090")]:
        shutil.copytree(sequence, tmp_path / sequence.relative_to(tree))
    short_sequence = next(tmp_path.glob("person02/coat*"))
    for frame in sorted(short_sequence.iterdir())[6:]:
        frame.unlink()
    with pytest.warns(gaittorch.GaitWarning, match="no whole gait cycle"):
        result = evaluate(tmp_path, method="gei", size=SIZE).to_dict()
    assert [sequence["path"] for sequence in result["poor"]] == [str(short_sequence)]
    assert (result["overall"]["probes"], result["skipped"]) == (4, [])
    assert str(short_sequence) in {probe["path"] for probe in result["probes"]}
