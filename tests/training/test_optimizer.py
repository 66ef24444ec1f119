import pytest
import torch

from gaittorch.training.optimizer import MuonWithAdamW
from tests.helpers import seeded

SCHEDULE = {"learning_rate": 1.0, "weight_decay": 0, "warmup_fraction": 0.2, "decay_fraction": 0.5}


def compute_updates(step_count, mixed_precision=True):
    """Yield each step's change of a convolution's weights and bias, for a constant gradient."""
    layer = torch.nn.Conv2d(2, 4, 3)
    optimizer = MuonWithAdamW(layer, step_count, mixed_precision=mixed_precision, **SCHEDULE)
    layer.weight.grad = torch.randn(layer.weight.shape, generator=seeded())
    layer.bias.grad = torch.ones(4)
    for _ in range(step_count):
        layer.weight.data.zero_(), layer.bias.data.zero_()
        optimizer.step()
        yield layer.weight.detach().clone(), layer.bias[0].item()


def test_learning_rate_warms_up_and_decays():
    rates = [-bias for _, bias in compute_updates(10)]
    assert rates == pytest.approx([0.5, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2], abs=1e-5)


def test_float32_muon_update_is_close_to_bfloat16_update():
    [(bfloat16_update, _)], [(float32_update, _)] = (
        compute_updates(1),
        compute_updates(1, mixed_precision=False),
    )
    assert 0 < (float32_update - bfloat16_update).norm() < 0.05 * bfloat16_update.norm()
