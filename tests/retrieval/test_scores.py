import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

from gaittorch import GaitError
from gaittorch.retrieval.scores import evaluate_embeddings, evaluate_scores
from tests.chunking import set_chunk_bytes

GENERATOR = np.random.default_rng(0)
GALLERY, PROBES = GENERATOR.integers(0, 12, 70), GENERATOR.integers(0, 14, 150)  # two are impostors
GALLERY_VIEWS, PROBE_VIEWS = GENERATOR.choice([0, 45, 90], 70), GENERATOR.choice([45, 90, 135], 150)
IS_MATED = PROBES[:, None] == GALLERY
SCORES = GENERATOR.normal(size=IS_MATED.shape) + 1.5 * IS_MATED
IS_ENROLLED = IS_MATED.any(1)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    set_chunk_bytes(monkeypatch, 1)


def compute_reference_eer(scores):
    fmr, hits, _ = sk.roc_curve(IS_MATED.ravel(), scores.ravel())
    return np.interp(1, fmr + hits, fmr)


@pytest.mark.parametrize("scores", [SCORES, SCORES.round().astype(int)], ids=["distinct", "tied"])
def test_map_roc_and_eer_match_scikit_learn(device, scores):
    result = evaluate_scores(torch.tensor(scores, device=device), PROBES, GALLERY)
    assert (result.probes, result.impostors) == (IS_ENROLLED.sum(), (~IS_ENROLLED).sum())
    precisions = map(
        sk.average_precision_score, IS_MATED[IS_ENROLLED], scores[IS_ENROLLED], strict=True
    )
    assert result.mean_ap == pytest.approx(np.mean(list(precisions)))
    assert result.eer == pytest.approx(compute_reference_eer(scores))
    area = sk.auc(result.fmr.cpu(), 1 - result.fnmr.cpu())
    assert area == pytest.approx(sk.roc_auc_score(IS_MATED.ravel(), scores.ravel()))


def test_cmc_ranks_subjects_by_best_sample():
    best = np.stack([SCORES[IS_ENROLLED][:, subject == GALLERY].max(1) for subject in range(12)], 1)
    expected = [sk.top_k_accuracy_score(PROBES[IS_ENROLLED], best, k=k) for k in range(1, 12)]
    result = evaluate_scores(SCORES, PROBES, GALLERY)
    np.testing.assert_allclose(result.cmc, [*expected, 1])
    assert (result.rank1, result.rank5) == pytest.approx((expected[0], expected[4]))


@pytest.mark.parametrize("score", [0, -np.inf])
def test_constant_scores_give_chance_metrics(score):
    result = evaluate_scores(np.full(IS_MATED.shape, score), PROBES, GALLERY)
    assert result.cmc.tolist() == [0] * 11 + [1]
    assert (result.eer, result.mean_ap) == pytest.approx((0.5, IS_MATED[IS_ENROLLED].mean()))


def test_subsampled_thresholds_approximate_the_eer(monkeypatch):
    monkeypatch.setattr("gaittorch.retrieval.metrics.MAX_THRESHOLDS", 200)
    result = evaluate_scores(SCORES, PROBES, GALLERY)
    assert len(result.fmr) <= 402
    assert result.eer == pytest.approx(compute_reference_eer(SCORES), abs=0.003)


def test_cross_view_table_matches_loop_over_view_pairs(device):
    table = evaluate_scores(
        torch.tensor(SCORES, device=device),
        PROBES,
        GALLERY,
        probe_views=PROBE_VIEWS,
        gallery_views=GALLERY_VIEWS,
    ).cross_view
    expected = np.empty((3, 3))
    for row, column in np.ndindex(3, 3):
        columns = table.gallery_views[column] == GALLERY_VIEWS
        rows = (table.probe_views[row] == PROBE_VIEWS) & np.isin(PROBES, GALLERY[columns])
        nearest = GALLERY[columns][SCORES[rows][:, columns].argmax(1)]
        expected[row, column] = sk.accuracy_score(PROBES[rows], nearest)
    np.testing.assert_allclose(table.rank1.cpu(), expected)
    expected[0, 1] = expected[1, 2] = np.nan  # the identical views
    report = json.loads(json.dumps(table.to_dict(), allow_nan=False))
    assert (report["probe_views"], report["gallery_views"]) == ([45, 90, 135], [0, 45, 90])
    assert report["probe_means"] == pytest.approx(np.nanmean(expected, 1))
    assert report["mean"] == pytest.approx(np.nanmean(expected))


@pytest.mark.parametrize(("metric", "offset"), [("euclidean", 1000), ("cosine", 0)])
def test_embedding_scores_match_scikit_learn_distances(device, metric, offset):
    generator = np.random.default_rng(1)
    centers = generator.normal(size=(14, 12)) + offset
    probes, gallery = (centers[x] + generator.normal(size=(len(x), 12)) for x in (PROBES, GALLERY))
    expected = evaluate_scores(-sk.pairwise_distances(probes, gallery, metric), PROBES, GALLERY)
    parts = (torch.tensor(x, device=device).float().view(-1, 3, 4) for x in (probes, gallery))
    with torch.device("meta"), torch.autocast(device.type, dtype=torch.bfloat16):
        result = evaluate_embeddings(*parts, PROBES, GALLERY, metric=metric)
    assert result.cmc.tolist() == expected.cmc.tolist()
    assert (result.mean_ap, result.eer) == pytest.approx((expected.mean_ap, expected.eer), abs=1e-3)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_peak_memory_is_below_the_score_matrix_size():
    script = """
import torch
from gaittorch.retrieval.scores import evaluate_embeddings
def get_peak(): return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
embeddings = torch.randn(2, 10_000, 8, generator=torch.Generator().manual_seed(0))
labels = torch.arange(10_000) % 100
before = get_peak()
result = evaluate_embeddings(*embeddings, labels, labels)
print(result.eer, get_peak() - before)
"""
    eer, kibibytes = map(float, subprocess.check_output([sys.executable, "-c", script]).split())
    assert eer == pytest.approx(0.5, abs=0.005)
    assert 0 < kibibytes < 200 * 1024  # the scores would take 381 MiB


@pytest.mark.parametrize(
    ("arguments", "views", "message"),
    [
        ((SCORES[0], PROBES, GALLERY), {}, "found shape"),
        ((SCORES.T, PROBES, GALLERY), {}, "probe_labels has 150 entries, expected 70"),
        ((np.where(IS_MATED, np.nan, SCORES), PROBES, GALLERY), {}, "NaN"),
        ((SCORES, PROBES.astype(str), GALLERY), {}, "no subject in common"),
        ((SCORES, PROBES, 0 * GALLERY), {}, "at least 2 subjects"),
        ((SCORES, PROBES, GALLERY), {"probe_views": PROBE_VIEWS}, "both probe_views and"),
    ],
)
def test_invalid_scores_raise(arguments, views, message):
    with pytest.raises(GaitError, match=message):
        evaluate_scores(*arguments, **views)


@pytest.mark.parametrize(
    ("gallery", "metric", "message"),
    [
        (np.ones((2, 4)), "cosine", "of one shape"),
        (np.full((2, 3), np.inf), "cosine", "infinite"),
        (np.ones((2, 3)), "manhattan", "metric must"),
    ],
)
def test_invalid_embeddings_raise(gallery, metric, message):
    with pytest.raises(GaitError, match=message):
        evaluate_embeddings(np.ones((2, 3)), gallery, "ab", "ab", metric=metric)
