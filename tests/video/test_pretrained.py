"""These tests use the real models, which the first run downloads."""

import pytest
import torch

from gaittorch.errors import GaitError
from gaittorch.synthetic.person import Person
from gaittorch.synthetic.video import Walker, render_frames
from gaittorch.video import PretrainedSegmenter
from tests.video.helpers import compute_iou


@pytest.fixture(autouse=True)
def transformers():
    """Imported here, so that collection does not pay for it when slow tests are deselected."""
    return pytest.importorskip("transformers")


@pytest.mark.slow
def test_default_models_segment_a_subject_under_a_panning_camera(device):
    walker = Walker(Person(), height=0.75)
    frames, expected = map(
        torch.stack, zip(*render_frames([walker], size=(160, 160), seed=4, pan=3), strict=True)
    )
    indices = [0, len(frames) // 2]
    empty_mask, mask = PretrainedSegmenter()(frames[indices].to(device)).cpu()
    assert not empty_mask.any()
    assert compute_iou(mask, expected[indices[1]]) > 0.75


@pytest.mark.slow
def test_directory_without_a_model_raises_a_one_line_error(tmp_path):
    with pytest.raises(GaitError, match=r"^the pretrained models cannot be loaded.*\Z"):
        PretrainedSegmenter(tmp_path)


@pytest.mark.slow
def test_detector_with_a_fixed_input_size_accepts_960x540_frames(tmp_path, transformers):
    torch.manual_seed(0)
    backbone = transformers.RTDetrResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_indices=[2, 3, 4]
    )
    config = transformers.RTDetrConfig(
        backbone_config=backbone,
        encoder_in_channels=[8] * 3,
        decoder_layers=1,
        num_queries=2,
        id2label={0: "person"},
        label2id={"person": 0},
    )
    transformers.RTDetrForObjectDetection(config).save_pretrained(tmp_path)
    transformers.RTDetrImageProcessor().save_pretrained(tmp_path)
    masks = PretrainedSegmenter(tmp_path)(torch.zeros(1, 3, 540, 960, dtype=torch.uint8))
    assert (masks.shape, masks.dtype) == ((1, 540, 960), torch.bool)
