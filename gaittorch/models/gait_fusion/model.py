"""The default method: Gabor texture, fused with a network that is trained on rendered subjects."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gaittorch.features.encoder import AlignedSequences, Features
from gaittorch.features.templates import TemplateBatch
from gaittorch.models.base import Recognizer
from gaittorch.models.gabor_bands.features import PoseEncoder
from gaittorch.models.gabor_bands.metric import (
    MIN_CHUNK_ROWS,
    StepImages,
    apply_zoom,
    estimate_zooms,
)
from gaittorch.models.gabor_bands.model import BandMatcher
from gaittorch.models.gabor_bands.nuisance import NUISANCE_TRANSFORMS, check_nuisance_names
from gaittorch.models.gait_fusion.network import PARTS, FeatureMapEncoder
from gaittorch.models.gait_fusion.weights import Weights, embed
from gaittorch.ops.backends import Device
from gaittorch.ops.segments import Groups, make_chunks
from gaittorch.utils.validation import check_range

# The network's weight in a score, in the gallery's own view and far from it. A probe's view is
# estimated from its log stride width: subjects differ by about NEAR_GAP, and 60 degrees by FAR_GAP.
NEAR_WEIGHT, FAR_WEIGHT = 0.06, 0.26
NEAR_GAP, FAR_GAP = 0.1, 0.4


class FusionEncoder(PoseEncoder):
    """Computes the poses for the texture and the feature maps for the network."""

    names = (*PoseEncoder.names, *FeatureMapEncoder.names)

    def forward(self, walks: AlignedSequences) -> Features:
        return {**super().forward(walks), **FeatureMapEncoder()(walks)}


class FusionMatcher(BandMatcher):
    """Interpolates between `BandMatcher`'s scores and the network's cosine similarity.

    Args:
        nuisance_names: The transforms to simulate.
        weights: The network's.
        network_weight: From 0 to 1. With None it grows with the change of view.
    """

    state_version = 2
    knows_strangers = True
    embeddings: Tensor  # (subjects, parts, D): each subject's normalised mean
    median_stride: Tensor

    def __init__(
        self, nuisance_names: Sequence[str], weights: Weights, network_weight: float | None
    ) -> None:
        super().__init__(nuisance_names)
        self.weights, self.digest, self.network_weight = weights, weights.digest, network_weight

    def fit(self, templates: TemplateBatch, people: Tensor) -> None:
        super().fit(templates, people)
        embeddings, strides = embed(templates, self.weights)
        self.embeddings = _average_by_subject(embeddings, people)
        self.median_stride = strides.median()

    def update(self, templates: TemplateBatch, people: Tensor) -> bool:
        if not super().update(templates, people):
            return False
        subjects, indices = people.unique(return_inverse=True)
        added_count = max(0, int(subjects[-1]) + 1 - len(self.embeddings))
        embeddings, _ = embed(templates, self.weights)
        self.embeddings = F.pad(self.embeddings, (0, 0, 0, 0, 0, added_count))
        self.embeddings[subjects] = _average_by_subject(embeddings, indices)
        return True

    def score(self, templates: TemplateBatch) -> Tensor:
        scores, (embeddings, strides) = super().score(templates), embed(templates, self.weights)
        weights, row_bytes = self._compute_network_weights(strides), 4 * len(self.embeddings)
        for rows in make_chunks(len(scores), row_bytes, scores.device, at_least=MIN_CHUNK_ROWS):
            cosines = embeddings[rows].flatten(1) / PARTS @ self.embeddings.flatten(1).T
            scores[rows].lerp_(cosines.clamp_(0, 1), weights[rows, None])
        return scores

    def score_bands(self, template: TemplateBatch, people: Tensor) -> dict[str, Tensor]:
        embeddings, _ = embed(template, self.weights)
        cosines = torch.linalg.vecdot(embeddings, self.embeddings[people])
        return super().score_bands(template, people) | {"network": cosines.T.clamp(0, 1)}

    def extract_probe_steps(self, probes: TemplateBatch) -> tuple[StepImages, StepImages | None]:
        shapes, poses = super().extract_probe_steps(probes)
        if "height" not in self.shape.changes:
            return shapes, poses
        zooms = estimate_zooms(self.shape, shapes, probes.count)

        def rescale(steps: StepImages) -> StepImages:
            return steps._replace(images=apply_zoom(steps.images, zooms[steps.sample_indices]))

        return rescale(shapes), poses and rescale(poses)

    def _compute_network_weights(self, strides: Tensor) -> Tensor:
        if self.network_weight is not None:
            return torch.full_like(strides, self.network_weight)
        fraction = ((strides - self.median_stride).abs() - NEAR_GAP) / (FAR_GAP - NEAR_GAP)
        return NEAR_WEIGHT + (FAR_WEIGHT - NEAR_WEIGHT) * fraction.clamp(0, 1)


def _average_by_subject(embeddings: Tensor, subjects: Tensor) -> Tensor:
    return F.normalize(Groups(subjects, int(subjects.max()) + 1).mean(embeddings), dim=2)


class GaitFusion(Recognizer):
    """The default method: `GaborBands`, fused at score level with a network.

    The network supplies invariance to view and clothing, and the texture metric learns from the
    gallery what distinguishes its subjects. `identify` and `verify` work with a single subject.

    Args:
        weights: A file that `train` wrote, or None for the shipped weights. A model file does not
            hold them, so they must be given again with it, like a custom method.
        network_share: The network's weight in a score, from 0 to 1. With None, it grows as a
            probe's view departs from the gallery's.
        ignore: See `GaborBands`. With "height" among them, a probe that alignment has made too
            large or too small is also rescaled.
        align, size, mirror, device: See `Recognizer`.

    Raises:
        GaitError: If an argument is out of range, or `weights` is not a file from `train`.

    Examples:
        >>> from gaittorch.synthetic.person import Person, render_walk
        >>> gallery = [render_walk(Person(number), seed=number) for number in range(2)]
        >>> model = GaitFusion().fit(gallery, ["ann", "bo"])
        >>> model.predict([render_walk(Person(1), seed=7)])
        ['bo']
    """

    built_in = "fusion"

    def __init__(
        self,
        *,
        weights: str | os.PathLike[str] | None = None,
        network_share: float | None = None,
        ignore: Sequence[str] = tuple(NUISANCE_TRANSFORMS),
        align: bool = True,
        size: tuple[int, int] | None = None,
        mirror: bool = True,
        device: Device = None,
    ) -> None:
        super().__init__(FusionEncoder(), align=align, size=size, mirror=mirror, device=device)
        self.weights, self.ignore = weights, check_nuisance_names(ignore)
        self.network_share = network_share
        if network_share is not None:
            self.network_share = check_range("network_share", network_share, 0, 1)
        self._loaded_weights = Weights.read(weights)

    @property
    def is_builtin(self) -> bool:
        return super().is_builtin and self.weights is None

    @property
    def name(self) -> str:
        return super().name if self.weights is None else Path(self.weights).name

    @property
    def settings(self) -> dict[str, Any]:
        """The parameters without `weights`, so that no model file makes another file be read."""
        return {name: value for name, value in super().settings.items() if name != "weights"}

    def make_matcher(self) -> FusionMatcher:
        return FusionMatcher(self.ignore, self._loaded_weights, self.network_share)
