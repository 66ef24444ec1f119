from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from gaittorch.training.scenes import SceneGenerator
from gaittorch.training.segmenter import evaluate_segmenter, train_segmenter
from gaittorch.video.network import WEIGHTS, load_mask_network, to_grayscale
from tests.helpers import seeded

train_small = partial(train_segmenter, subject_count=2, background_count=2, device="cpu")


def test_frame_differs_from_background_inside_mask():
    frames, backgrounds, masks = SceneGenerator(seeded(), 8, 8).sample_batch(48, seeded(1))
    difference = (frames - backgrounds).abs().mean(1, keepdim=True)
    assert difference[masks > 0.5].mean() > 4 * difference[masks < 0.5].mean()
    assert 0.1 < (masks.amax((1, 2, 3)) == 0).float().mean() < 0.4


def test_training_is_deterministic_and_matches_shipped_shapes():
    state, losses = torch.get_rng_state(), []
    first = train_small(6, loss_callback=lambda _, loss: losses.append(loss)).state_dict()
    second = train_small(6).state_dict()
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert losses[-1] < losses[0]
    assert torch.equal(state, torch.get_rng_state())
    assert {k: v.shape for k, v in first.items()} == {
        k: v.shape for k, v in load_file(WEIGHTS).items()
    }


def test_worker_count_does_not_change_weights():
    torch.testing.assert_close(
        train_small(1, worker_count=1).state_dict(), train_small(1).state_dict()
    )


@pytest.mark.slow
def test_workers_are_not_forked_after_cuda_initialization(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr("os.fork", lambda: pytest.fail("a worker was forked"), raising=False)
    weights = train_small(1, worker_count=1).state_dict()
    monkeypatch.undo()
    torch.testing.assert_close(weights, train_small(1).state_dict())


def test_shipped_network_outperforms_thresholding():
    def threshold_difference(frames, backgrounds):
        return to_grayscale(frames - backgrounds).abs() - 0.1

    iou = evaluate_segmenter(load_mask_network(torch.device("cpu")), batch_count=4)
    assert iou > max(0.8, evaluate_segmenter(threshold_difference, batch_count=4) + 0.25)
