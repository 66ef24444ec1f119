"""Video decoding, person segmentation, tracking and annotation."""

from gaittorch.video.annotation import annotate
from gaittorch.video.pretrained import PretrainedSegmenter
from gaittorch.video.reading import Segmenter, read_masks, read_video

__all__ = ["PretrainedSegmenter", "Segmenter", "annotate", "read_masks", "read_video"]
