import numpy as np
import pytest
import torch
from safetensors.torch import load, save

from benchmarks.baselines import vimgr as baseline
from gaittorch import GaitError
from gaittorch.nn import WRSL
from tests.helpers import seeded

LABELS = torch.arange(5).repeat(4) * 10
FEATURES = torch.randn(5, 6, 12, generator=seeded()).repeat(4, 1, 1)
FEATURES += torch.randn(20, 6, 12, generator=seeded(1))
PROBES = FEATURES[:5] + 2 * torch.randn(5, 6, 12, generator=seeded(2))


def test_soft_and_hard_votes_match_the_baseline(device):
    head = WRSL(40, 3, temperature=0.2).fit(FEATURES.to(device), LABELS)
    distances = baseline.compute_classifier_distances(
        FEATURES.double().numpy(),
        LABELS.numpy() // 10,
        PROBES[:, None].double().numpy(),
        head.members.cpu().numpy(),
    )
    weights = np.exp(-distances / distances.mean(2, keepdims=True) / 0.2)
    expected = (weights / weights.sum(2, keepdims=True)).mean(0)
    np.testing.assert_allclose(head(PROBES.to(device)).cpu(), expected, atol=1e-4)
    votes = baseline.count_votes(distances)
    np.testing.assert_array_equal((41 * head.decision_function(PROBES)).floor().cpu(), votes)
    head.temperature = 1e-6
    np.testing.assert_allclose(head(PROBES.to(device)).cpu(), votes / 40, atol=1e-4)


def test_labels_keep_their_type_through_a_state_dict(device):
    tensor_head = WRSL(20, 4).fit(FEATURES.to(device), LABELS)
    assert torch.equal(tensor_head.predict(FEATURES), LABELS.to(device))
    names = np.array([f"00{label}" for label in LABELS.tolist()])
    network = torch.nn.Sequential(WRSL(20, 4).fit(FEATURES.numpy(), list(names)))
    loaded = torch.nn.Sequential(tensor_head)
    loaded.load_state_dict(load(save(network.state_dict())))
    assert loaded[0].predict(FEATURES.numpy()) == names.tolist()
    loaded[0].load_state_dict(WRSL().state_dict())
    with pytest.raises(GaitError, match="call fit first"):
        loaded(FEATURES)


def test_probe_at_a_centroid_has_a_finite_gradient():
    gallery = FEATURES[:5].clone().requires_grad_()
    votes = WRSL(20, 4).fit(gallery, range(5))(gallery)
    torch.nn.functional.nll_loss(votes.log(), torch.arange(5)).backward()
    assert votes.diagonal().min() > 0.99
    assert gallery.grad.isfinite().all()


@pytest.mark.parametrize(
    ("features", "labels", "message"),
    [
        (FEATURES[:, :, :4], LABELS, "all classifiers identical.* 4 columns"),
        (
            FEATURES[:, :, :3].repeat(1, 1, 3),
            LABELS,
            "all classifiers identical.* 3 independent columns",
        ),
        (FEATURES.flatten(1), LABELS, "reshape flat embeddings"),
        (FEATURES / 0, LABELS, "NaN"),
        (FEATURES, LABELS[:7], "length 7, expected 20"),
        (FEATURES, [0] * 20, "at least 2 classes"),
        (FEATURES, [(0, 1), (1, 0)] * 10, "strings or numbers"),
    ],
)
def test_failed_fit_raises_and_keeps_the_previous_fit(features, labels, message):
    head = WRSL(10, 4).fit(FEATURES, LABELS)
    with pytest.raises(GaitError, match=message):
        head.fit(features, labels)
    assert head.score(FEATURES, LABELS) == 1


def test_probes_of_another_shape_raise():
    with pytest.raises(GaitError, match=r"\(12, 6\), expected the fitted \(6, 12\)"):
        WRSL(10, 4).fit(FEATURES, LABELS)(PROBES.mT)
