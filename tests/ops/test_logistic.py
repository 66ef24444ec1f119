import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from gaittorch.models.iospm.score_fusion import fit_logistic_regression
from tests.helpers import seeded

IS_POSITIVE = torch.arange(600) % 30 == 0
NOISE = torch.randn(600, 4, generator=seeded(), dtype=torch.float64)


@pytest.mark.parametrize("separation", [0.5, 9])
@pytest.mark.parametrize("ridge", [1e-4, 0.1])
def test_logistic_regression_matches_balanced_scikit_learn(device, ridge, separation):
    features = NOISE + separation * IS_POSITIVE[:, None]
    weights, bias = fit_logistic_regression(
        features.to(device), IS_POSITIVE.to(device), prior=torch.zeros(4), ridge=ridge
    )
    expected = LogisticRegression(
        alpha=600 * ridge, class_weight="balanced", solver="newton-cholesky", tol=1e-12
    )
    expected.fit(features.numpy(), IS_POSITIVE.numpy())
    np.testing.assert_allclose(weights.cpu(), expected.coef_[0], atol=1e-5)
    assert bias.item() == pytest.approx(expected.intercept_[0], abs=1e-4)


def test_strong_ridge_returns_prior():
    prior = torch.tensor([3.0, -1, 0, 2], dtype=torch.float64)
    torch.testing.assert_close(
        fit_logistic_regression(NOISE, IS_POSITIVE, prior=prior, ridge=1e8)[0], prior
    )
