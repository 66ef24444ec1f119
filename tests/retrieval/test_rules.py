from itertools import product

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_curve

from gaittorch import GaitError
from gaittorch.retrieval import Rule, evaluate_embeddings, evaluate_scores
from tests.retrieval import reference

GENERATOR = np.random.default_rng(2)
GALLERY, PROBES = GENERATOR.integers(0, 15, 45), GENERATOR.integers(0, 18, 90)
VIEWS = {"probe_views": GENERATOR.integers(0, 4, 90), "gallery_views": GENERATOR.integers(1, 4, 45)}
IS_MATED, IS_SAME_VIEW = (
    PROBES[:, None] == GALLERY,
    VIEWS["probe_views"][:, None] == VIEWS["gallery_views"],
)
SCORES = GENERATOR.normal(size=IS_MATED.shape) + IS_MATED
TIED = np.where(SCORES < 0, -np.inf, SCORES.round())
RULES = list(product(("people", "sequences"), ("impostor", "miss"), ("kept", "dropped")))


@pytest.mark.parametrize("scores", [SCORES, TIED], ids=["distinct", "tied"])
@pytest.mark.parametrize(("ranked", "absent", "own_view"), RULES)
def test_rule_matches_reference_implementation(device, scores, ranked, absent, own_view):
    rule = Rule(ranked, absent, own_view)
    result = evaluate_scores(
        torch.tensor(scores, device=device), PROBES, GALLERY, rule=rule, **VIEWS
    )
    options = {"by_subject": ranked == "people", "misses": absent == "miss"}
    dropped = IS_SAME_VIEW & (own_view == "dropped")
    cmc, mean_ap, mean_inp = reference.compute_metrics(
        scores, PROBES, GALLERY, same_view=dropped, **options
    )
    np.testing.assert_allclose(result.cmc.cpu(), cmc[: len(result.cmc)])
    rates = result.rank1, result.rank5, result.rank10, result.rank20, result.mean_inp
    assert rates == pytest.approx((cmc[0], cmc[4], cmc[9], cmc[19], mean_inp))
    if scores is SCORES:  # with ties, precision is scikit-learn's; see test_scores.py
        assert result.mean_ap == pytest.approx(mean_ap)
    compared = ~(IS_MATED & dropped)
    fmr, hits, _ = roc_curve(IS_MATED[compared], scores[compared].clip(-9))
    assert result.eer == pytest.approx(np.interp(1, fmr + hits, fmr))

    table = reference.compute_cross_view(scores, PROBES, GALLERY, *VIEWS.values(), **options)
    np.testing.assert_allclose(result.cross_view.rank1.cpu(), table[..., 0])
    different = np.arange(4)[:, None] != np.arange(1, 4)
    assert result.cross_view.mean_rank5 == pytest.approx(table[..., 4][different].mean())


def test_metrics_of_hand_computed_example():
    """Ann's sequences come third and fifth, behind two of Bob's. Cy is not in the gallery."""
    arguments = [[5, 4, 3, 2, 1]] * 2, ["ann", "cy"], ["bob", "bob", "ann", "di", "ann"]
    result = evaluate_scores(*arguments, rule=Rule("sequences", "miss"))
    assert result.cmc.tolist() == [0, 0, 0.5, 0.5, 0.5]
    assert (result.mean_ap, result.mean_inp) == pytest.approx(((1 / 3 + 2 / 5) / 2, 2 / 5))
    assert evaluate_scores(*arguments).cmc.tolist() == [0, 1, 1]
    assert "ranked='sequences', absent='miss'" in repr(result)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_part_axis_averages_part_distances(device, metric):
    generator = np.random.default_rng(3)
    centers, spread = generator.normal(size=(18, 6, 4)), np.array([0.2, 0.5, 1, 4])
    probes, gallery = (
        centers[x] + spread * generator.normal(size=(len(x), 6, 4)) for x in (PROBES, GALLERY)
    )
    distances = np.mean([cdist(probes[..., k], gallery[..., k], metric) for k in range(4)], 0)
    expected = evaluate_scores(-distances, PROBES, GALLERY)
    tensors = [torch.tensor(x, device=device) for x in (probes, gallery)]
    for embeddings, axis in ((tensors, -1), ([x.mT for x in tensors], 1)):
        result = evaluate_embeddings(*embeddings, PROBES, GALLERY, metric=metric, part_axis=axis)
        assert result.cmc.tolist() == expected.cmc.tolist()
        assert (result.mean_ap, result.eer) == pytest.approx((expected.mean_ap, expected.eer))
    assert evaluate_embeddings(*tensors, PROBES, GALLERY, metric=metric).rank1 < result.rank1


def test_invalid_rule_or_part_axis_raises():
    with pytest.raises(GaitError, match="ranked must be people or sequences, not 'walks'"):
        Rule("walks")
    options = {"rule": Rule(own_view="dropped")}
    with pytest.raises(GaitError, match="needs probe_views"):
        evaluate_scores(SCORES, PROBES, GALLERY, **options)
    with pytest.raises(GaitError, match="in another view"):
        evaluate_scores(np.eye(2), "ab", "ab", probe_views="xx", gallery_views="xx", **options)
    for shape, axis in (((2, 3), -1), ((2, 3, 4), 0), ((2, 3, 4), -3), ((2, 3, 4), 3)):
        with pytest.raises(GaitError, match=f"part_axis={axis} is invalid"):
            evaluate_embeddings(np.ones(shape), np.ones(shape), "ab", "ab", part_axis=axis)
