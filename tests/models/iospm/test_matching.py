import numpy as np
import pytest
import torch

from benchmarks.baselines.iospm import compute_shape_distance
from gaittorch import align
from gaittorch.models.iospm import matching
from gaittorch.models.iospm.flow import FlowSettings
from gaittorch.models.iospm.matching import MotionFeatures
from tests.chunking import set_chunk_bytes, spy_on
from tests.helpers import clean_walk


@pytest.mark.parametrize("tiny_chunks", [False, True])
def test_distances_match_reference_loops(device, tiny_chunks, monkeypatch):
    flow_spy = spy_on(monkeypatch, matching, "compute_raw_flow")
    if tiny_chunks:
        set_chunk_bytes(monkeypatch, 1)
        monkeypatch.setattr(matching, "MIN_CHUNK_CYCLES", 2)
        monkeypatch.setattr(matching, "MIN_CHUNK_FRAMES", 60)
    sequences = [
        (align(clean_walk(period, frames=frames, noise=1.0), size=(32, 22)) * 255).byte()
        for period, frames in ((10, 41), (14, 43), (12, 5), (11, 24), (12, 1))
    ]
    sequences[0][7:10] = sequences[3][11] = 0
    features = MotionFeatures().fit(
        [sequence.to(device) for sequence in sequences], FlowSettings(dense=True), torch.float32
    )
    actual, features = features(features).cpu(), features.cpu()
    assert flow_spy.call_count == (len(sequences) if tiny_chunks else 1)
    assert torch.bincount(features.sequence_indices).tolist() == [4, 3, 1, 2, 1]

    frames, images = features.frames.numpy() / 255, features.images.double().numpy()
    cycle_masks = [(features.sequence_indices == index).numpy() for index in range(len(sequences))]
    for p, g in np.ndindex(len(sequences), len(sequences)):
        cycles = [cycle[cycle >= 0] for cycle in features.cycles.numpy()[cycle_masks[p]]]
        shape = compute_shape_distance(frames, cycles, sequences[g].flatten(1).numpy() / 255)
        motion = (
            np.square(images[:, cycle_masks[p], None] - images[:, None, cycle_masks[g]])
            .sum(3)
            .min((1, 2))
        )
        assert actual[p, g, 0] ** 2 == pytest.approx(shape**2, abs=1e-3)
        atol = 1e-5 * np.square(images).sum(2).max()
        np.testing.assert_allclose(actual[p, g, 1:] ** 2, motion, atol=atol)


def test_weakly_smoothed_motion_is_invariant_to_frame_rate():
    sequences = [(align(clean_walk(period, frames=2 * period)) * 255).byte() for period in (24, 36)]
    features = MotionFeatures().fit(
        sequences, FlowSettings(dense=True, smoothness=0.01), torch.float32
    )
    fast, slow = features.images.sum((0, 2))[[0, -1]].tolist()
    assert slow == pytest.approx(fast, rel=0.15)
