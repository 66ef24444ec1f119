"""A PyTorch dataset of gait sequences, with collation, sampling and augmentation."""

from gaittorch.datasets.batching import Batch, IdentitySampler, collate
from gaittorch.datasets.folder import GaitDataset
from gaittorch.datasets.transforms import RandomClip, augmentation

__all__ = ["Batch", "GaitDataset", "IdentitySampler", "RandomClip", "augmentation", "collate"]
