import base64
import csv
import io
import os
import re
import shutil
import stat
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import norm
from sklearn.metrics import det_curve

from gaittorch import GEI, GaitError, evaluate, read_sequence
from gaittorch.evaluation import report
from gaittorch.evaluation.report import write_report
from gaittorch.reports.metric_plots import plot_cmc, plot_det, plot_histograms
from gaittorch.retrieval.accumulator import compute_cmc
from gaittorch.retrieval.metrics import ErrorCounts
from gaittorch.retrieval.ranking import Rule
from tests.helpers import seeded

MARKUP, FORMULA = '<img src=x onerror="a">{{7*7}} $x^$ 李', "=1+1"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.texts = set(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text.strip())


@pytest.fixture(scope="module")
def result(tree, tmp_path_factory):
    """Names that need escaping, and exactly one error: a sequence with the wrong label."""
    data = tmp_path_factory.mktemp("names") / "data"
    shutil.copytree(tree, data, ignore=shutil.ignore_patterns("bag*", "coat*", "normal*"))
    (data / "person01/gallery2-view090").rename(data / f"person02/{MARKUP}-view090")
    for sequence in data.glob("*/gallery2*"):
        shutil.rmtree(sequence)
    for sequence in data.glob("*/gallery1*"):
        shutil.copytree(sequence, sequence.with_name(sequence.name.replace("gallery1", "again")))
    (data / "person01").rename(data / MARKUP)
    (data / "person02").rename(data / FORMULA)
    (data / "person03/<b>empty").mkdir()
    return evaluate(data, method="gei", size=(64, 44))


@pytest.fixture(scope="module")
def report_directory(result, tmp_path_factory):
    previous_umask = os.umask(0)
    try:
        return write_report(result, tmp_path_factory.mktemp("out") / "report").parent
    finally:
        os.umask(previous_umask)


def test_page_is_self_contained_and_escapes_names(report_directory):
    page = Page(report_directory / "report.html")
    assert page.tags.isdisjoint({"script", "link", "a"})
    assert len(page.sources) == 3 + 3
    assert all(source.startswith("data:image/png;base64,") for source in page.sources)
    assert {MARKUP, FORMULA, "view 045", "Views detected correctly, in percent"} <= set(page.texts)
    assert any("<b>empty: the folder holds no" in text for text in page.texts)


def test_error_example_shows_probe_mate_and_impostor(report_directory, result):
    data = result.gallery[0].path.parents[1]
    names = f"{FORMULA}/{MARKUP}", f"{FORMULA}/gallery1", f"{MARKUP}/gallery1"
    for source, sequence in zip(
        Page(report_directory / "report.html").sources[3:], names, strict=True
    ):
        pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))))
        template = GEI(size=(64, 44), device="cpu").template(
            read_sequence(data / f"{sequence}-view090")
        )
        np.testing.assert_allclose(pixels, 255 * template.geis.mean(0), atol=0.51)


def test_csv_files_have_every_score_and_no_formula(report_directory, result):
    def escape_formula(name):
        return name.replace(FORMULA, f"'{FORMULA}")

    header, *rows = csv.reader((report_directory / "scores.csv").read_text("utf-8").splitlines())
    assert header == ["probe_subject_id", "bio_ref_subject_id", "score"]
    pairs = [
        [escape_formula(p.subject), escape_formula(name)]
        for p in result.probes
        for name in result.classes
    ]
    assert [row[:2] for row in rows] == pairs
    assert [float(row[2]) for row in rows] == result.scores.flatten().tolist()
    probes = csv.DictReader((report_directory / "probes.csv").read_text("utf-8").splitlines())
    assert [(p["path"], int(p["rank"])) for p in probes] == [
        (p.path, p.rank) for p in result.probes
    ]


def test_report_files_are_private(report_directory):
    modes = {
        path.name: stat.S_IMODE(path.stat().st_mode)
        for path in (report_directory, *report_directory.iterdir())
    }
    assert modes == {"report": 0o700} | dict.fromkeys(report.FILE_NAMES, 0o600)


def test_report_replaces_only_its_own_files_atomically(
    report_directory, result, tmp_path, monkeypatch
):
    target = shutil.copytree(report_directory, tmp_path / "again")
    for name in ("notes.txt", "splits.png"):
        (target / name).write_text("old")
    before = {path: path.read_bytes() for path in target.iterdir()}
    monkeypatch.setattr(report, "plot_det", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        write_report(result, target)
    assert {path: path.read_bytes() for path in target.iterdir()} == before

    monkeypatch.undo()
    probes = [replace(probe, path=str(tmp_path / "deleted")) for probe in result.probes]
    assert "No sequence to show" in Page(write_report(replace(result, probes=probes), target)).texts
    preserved = {path.name for path in target.iterdir() if path.read_bytes() == b"old"}
    assert preserved == {"notes.txt", "splits.png"}
    with pytest.raises(GaitError, match=r"splits\.png is not from a report"):
        report.make_evaluation_report(has_splits=True).check(target, [])

    (target / "scores.csv").write_text("my own sums")
    with pytest.raises(GaitError, match=r"scores\.csv .* has been changed since"):
        write_report(result, target)

    (target / "report.html").write_text("my own page")
    with pytest.raises(GaitError, match=r"report\.html is not from a report"):
        write_report(result, target)


@pytest.mark.parametrize("has_digests", [True, False])
def test_stale_report_files_are_deleted(report_directory, result, tmp_path, has_digests):
    target = shutil.copytree(report_directory, tmp_path / "again")
    if not has_digests:
        page = (target / "report.html").read_bytes()
        (target / "report.html").write_bytes(re.sub(rb'<meta name="files".*>', b"", page))
    page = write_report(replace(result, scores=None), target)
    assert {path.name for path in target.iterdir()} == {*report.FILE_NAMES} - {"scores.csv"}
    assert "there is no scores.csv" in page.read_text("utf-8")


def test_plotted_curves_match_the_scores():
    cmc = (
        plot_cmc(compute_cmc(torch.tensor([1, 3, 1, 30]), Rule(), 40)).axes[0].lines[0].get_ydata()
    )
    assert cmc.tolist() == [50, 50] + [75] * 18
    genuine, impostor = torch.randn(2, 200, generator=seeded()).double()
    genuine = genuine + 2
    fmr, fnmr, _ = det_curve(np.arange(400) < 200, torch.cat([genuine, impostor]))
    errors = ErrorCounts.from_all_scores(
        torch.cat([genuine, impostor]), genuine, torch.linspace(-9, 9, 5000).double()
    )
    points = norm.cdf(plot_det(errors).axes[0].lines[0].get_xydata())
    area = np.trapezoid(points[:, 1], points[:, 0])
    assert area == pytest.approx(np.trapezoid(fnmr, fmr), abs=0.004)
    _, bars = plot_histograms(errors).axes[0].patches
    percents, edges, _ = bars.get_data()
    assert percents.sum() == pytest.approx(100)
    assert percents @ (edges[1:] + edges[:-1]) / 200 == pytest.approx(
        float(genuine.mean()), abs=0.02
    )
