"""A segmenter for moving cameras: a pretrained detector's boxes prompt a SAM 2 mask model."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor

from gaittorch.errors import GaitError

DEFAULT_DETECTOR = "facebook/detr-resnet-50"
DEFAULT_MASK_MODEL = "facebook/sam2.1-hiera-tiny"
DETECTOR_SIDE = 480  # pixels on the frame's shorter side
MIN_CONFIDENCE = 0.8


class PretrainedSegmenter:
    """A `Segmenter` that needs no fixed camera. It requires the `video` extra.

    The models are downloaded from Hugging Face on first use.

    Args:
        detector: The name or the directory of an object detector that has the label "person".
        outliner: The name or the directory of a SAM 2 mask model.

    Raises:
        GaitError: If the extra is not installed, or a model cannot be loaded.
    """

    def __init__(
        self,
        detector: str | os.PathLike[str] = DEFAULT_DETECTOR,
        outliner: str | os.PathLike[str] = DEFAULT_MASK_MODEL,
    ) -> None:
        with _handle_loading_errors():
            from transformers import (
                AutoImageProcessor,
                AutoModelForObjectDetection,
                Sam2Model,
                Sam2Processor,
            )

            self.detector_processor = AutoImageProcessor.from_pretrained(detector)
            self.detector = AutoModelForObjectDetection.from_pretrained(
                detector, use_safetensors=True
            )
            self.mask_processor = Sam2Processor.from_pretrained(outliner)
            self.outliner = Sam2Model.from_pretrained(outliner, use_safetensors=True)

    @torch.no_grad()
    def __call__(self, frames: Tensor) -> Tensor:
        masks = torch.zeros_like(frames[:, 0], dtype=torch.bool)
        for frame, mask, boxes in zip(frames, masks, self._detect_people(frames), strict=True):
            if boxes:
                mask |= self._predict_mask(frame, boxes)
        return masks

    def _detect_people(self, frames: Tensor) -> list[list[list[float]]]:
        """Return each frame's person boxes as left, top, right and bottom."""
        size = dict(self.detector_processor.size)
        if size.get("shortest_edge"):  # a detector with a fixed input size, like RT-DETR, keeps it
            size = {"shortest_edge": DETECTOR_SIDE, "longest_edge": 3 * DETECTOR_SIDE}
        inputs = self.detector_processor(list(frames), size=size, return_tensors="pt")
        outputs = self.detector.to(frames.device)(**inputs.to(frames.device))
        sizes = [frames.shape[2:]] * len(frames)
        detections = self.detector_processor.post_process_object_detection(
            outputs, MIN_CONFIDENCE, sizes
        )
        person_id = self.detector.config.label2id["person"]
        return [objects["boxes"][objects["labels"] == person_id].tolist() for objects in detections]

    def _predict_mask(self, frame: Tensor, boxes: list[list[float]]) -> Tensor:
        inputs = self.mask_processor(frame, input_boxes=[boxes], return_tensors="pt")
        outputs = self.outliner.to(frame.device)(**inputs.to(frame.device), multimask_output=False)
        logits = F.interpolate(outputs.pred_masks[0], frame.shape[1:], mode="bilinear")
        return logits.amax((0, 1)) > 0


@cache
def load_default_segmenter() -> PretrainedSegmenter:
    """Return the default `PretrainedSegmenter`, which is loaded once per process."""
    return PretrainedSegmenter()


@contextmanager
def _handle_loading_errors() -> Iterator[None]:
    """Convert loading failures to `GaitError`, and silence logs about unused checkpoint keys."""
    logger = logging.getLogger("transformers")
    try:
        import_module("transformers")  # sets that logger's level
        with ExitStack() as stack:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
            yield
    except ImportError as error:
        remedy = "in gaittorch's directory, run pip install '.[video]'"
        raise GaitError(f"the pretrained segmenter needs the video extra; {remedy}") from error
    except OSError as error:
        cause = str(error).splitlines()[0]
        raise GaitError(f"the pretrained models cannot be loaded ({cause})") from error
