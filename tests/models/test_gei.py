import numpy as np
import torch
from sklearn.metrics import pairwise_distances
from sklearn.neighbors import KNeighborsClassifier

from gaittorch import GEI
from tests.helpers import seeded


def test_gei_matches_scikit_learn_nearest_neighbor(device):
    geis = torch.rand(70, 16, 12, generator=seeded()) * 0.6
    labels, flat = np.arange(30) % 6, geis.flatten(1).double().numpy()
    model = GEI(mirror=False, device=device).fit(geis[:30], labels)
    expected = KNeighborsClassifier(1).fit(flat[:30], labels).predict(flat[30:])
    assert model.predict(geis[30:]) == expected.tolist()
    nearest = pairwise_distances(flat[30:], flat[:30]).reshape(40, 5, 6).min(1) / np.sqrt(16 * 12)
    np.testing.assert_allclose(model.decision_function(geis[30:]).cpu(), 1 / (1 + nearest))
