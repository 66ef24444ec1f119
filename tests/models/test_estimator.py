import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import (
    GridSearchCV,
    StratifiedKFold,
    cross_val_predict,
    cross_val_score,
)
from sklearn.utils.validation import check_is_fitted

from gaittorch import GEI, IOSPM, VIMGR, EmbeddingRecognizer, GaborBands, GaitError
from gaittorch.nn import WRSL
from tests.gallery.helpers import people
from tests.helpers import Entropy, seeded

LABELS = list("abcd") * 4
FEATURES = torch.randn(4, 3, 8, generator=seeded()).repeat(4, 1, 1)
FEATURES += torch.randn(16, 3, 8, generator=seeded(1))


@pytest.mark.parametrize(
    "model",
    [
        GEI(size=[32, 22]),
        VIMGR(scales=[2, 9], seed=3),
        IOSPM(dense=True),
        WRSL(7, 2),
        GaborBands(),
        EmbeddingRecognizer(Entropy()),
    ],
    ids=lambda model: type(model).__name__,
)
def test_clone_is_classifier_with_same_settings(model):
    twin = clone(model)
    assert twin is not model
    assert twin.get_params() == model.get_params()
    assert is_classifier(twin)
    with pytest.raises(NotFittedError):
        check_is_fitted(twin)


def test_clone_and_new_settings_keep_float64():
    model = VIMGR().double()
    assert clone(model).dtype == model.set_params(seed=1).dtype == torch.float64
    assert clone(WRSL().double()).mean.dtype == torch.float64


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("model", [GEI(device="cpu"), WRSL(5, 2)], ids=["model", "head"])
def test_decisions_are_predicted_across_folds_and_two_subjects_have_auc(model, count):
    geis, labels = people(count, 4)
    geis, expected, areas = (
        geis.numpy() + np.float32(0.3) * geis.numpy()[::-1],
        [None] * len(labels),
        [],
    )
    for train, test in StratifiedKFold(2).split(geis, labels):
        fitted = clone(model).fit(geis[train], np.array(labels)[train])
        check_is_fitted(fitted)
        scores = (
            fitted.match(geis[test]).scores
            if isinstance(model, GEI)
            else fitted.hard_vote(geis[test])
        )
        for row, own in zip(test, scores.tolist(), strict=True):
            expected[row] = own[1] - own[0] if count == 2 else own
        if count == 2:
            areas.append(roc_auc_score(np.array(labels)[test], [expected[row] for row in test]))
    found = cross_val_predict(model, geis, labels, cv=2, method="decision_function")
    np.testing.assert_allclose(found, expected)
    if count == 2:
        assert list(cross_val_score(model, geis, labels, cv=2, scoring="roc_auc")) == areas
        assert min(areas) > 0.5


def test_cross_validation_is_loop_over_stratified_folds():
    expected = []
    for train, test in StratifiedKFold(2).split(FEATURES, LABELS):
        found = WRSL(5, 1).fit(FEATURES[train], [LABELS[i] for i in train]).predict(FEATURES[test])
        expected.append(sum(name == LABELS[i] for name, i in zip(found, test, strict=True)) / 8)
    assert 0.25 < min(expected) < 1
    for scoring in (None, "accuracy"):
        assert (
            list(cross_val_score(WRSL(5, 1), FEATURES, LABELS, cv=2, scoring=scoring)) == expected
        )


def test_grid_search_takes_sequences_of_different_sizes(walkers):
    grid = {"n_subspaces": [1, 40], "subspace_dim": [1], "n_directions": [1]}
    search = GridSearchCV(VIMGR(size=(32, 22)), grid, cv=2, error_score="raise")
    search.fit(walkers.gallery, walkers.labels)
    assert search.best_estimator_.n_subspaces == 40
    assert search.predict(walkers.probes) == walkers.truth


def test_new_settings_are_checked_and_end_fit():
    head = WRSL(5, 2).fit(FEATURES, LABELS)
    for settings, cause in (({"ridge": -1}, "ridge must"), ({"size": 2}, "no setting size")):
        with pytest.raises(GaitError, match=cause):
            head.set_params(**settings)
    check_is_fitted(head)
    assert head.set_params(subspace_dim=3).subspace_dim == 3
    with pytest.raises(NotFittedError):
        check_is_fitted(head)


def test_nobody_else_imports_scikit_learn():
    script = """
import sys, torch, gaittorch.nn
features = torch.eye(4)[:, None]
head = gaittorch.nn.WRSL().set_params(subspace_dim=2).fit(features, range(4))
print(head.score(features, range(4)), "sklearn" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"1.0", b"False"]
