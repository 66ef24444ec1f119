"""The matcher and recognizer of GaborBands, which combine two feature types: shape and poses."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gaittorch.features.templates import TemplateBatch
from gaittorch.gallery.matcher import Matcher
from gaittorch.models.base import Recognizer
from gaittorch.models.gabor_bands.features import (
    STEPS_PER_CYCLE,
    BandLayout,
    PoseEncoder,
    WalkingDirectionDetector,
    compute_gei_thumbnails,
)
from gaittorch.models.gabor_bands.metric import BandMetric, StepImages
from gaittorch.models.gabor_bands.nuisance import NUISANCE_TRANSFORMS, check_nuisance_names
from gaittorch.ops.backends import Device

SHAPE = BandLayout(rows=16, columns=5, band_rows=4, band_stride=2)
POSES = BandLayout(rows=8, columns=3, band_rows=4, band_stride=2)
POSE_WEIGHT = 0.5  # in the score


class BandMatcher(Matcher):
    """Compares the shape and poses of steps. `changes` are the nuisance transforms to simulate."""

    state_version = 2
    decision_weight = 1.5

    def __init__(self, changes: Sequence[str]) -> None:
        super().__init__()
        self.shape, self.poses = BandMetric(SHAPE, changes), BandMetric(POSES, changes)

    def mirror_rule(self) -> WalkingDirectionDetector:
        return WalkingDirectionDetector()

    def fit(self, templates: TemplateBatch, people: Tensor) -> None:
        (shapes, poses), subject_count = _extract_steps(templates), int(people.max()) + 1
        is_mirrored = None if templates.reflected is None else templates.reflected.to(people.device)
        self.shape.fit(shapes, people, subject_count, is_mirrored)
        # Scores are comparable only if all subjects have the same feature types.
        if poses is not None and _has_all_subjects(poses, people):
            self.poses.fit(poses, people, subject_count, is_mirrored)

    def update(self, templates: TemplateBatch, people: Tensor) -> bool:
        shapes, poses = _extract_steps(templates)
        if self.poses.is_fitted:
            if poses is None or not _has_all_subjects(poses, people):
                return False
            self.poses.update(poses, people)
        self.shape.update(shapes, people)
        return True

    def score(self, templates: TemplateBatch) -> Tensor:
        shapes, poses = self.extract_probe_steps(templates)
        scores = self.shape(shapes)
        if self.poses.is_fitted and poses is not None:
            rows = poses.sample_indices.unique_consecutive()
            scores[rows] = scores[rows].lerp(self.poses(poses), POSE_WEIGHT)
        return scores

    def score_bands(self, template: TemplateBatch, people: Tensor) -> dict[str, Tensor]:
        """Return one probe's similarities `(bands, people)`, for each feature type in its score."""
        shapes, poses = self.extract_probe_steps(template)
        similarities = {"shape": self.shape.score_bands(shapes, people)[:, 0]}
        if self.poses.is_fitted and poses is not None:
            similarities["poses"] = self.poses.score_bands(poses, people)[:, 0]
        return similarities

    def extract_probe_steps(self, probes: TemplateBatch) -> tuple[StepImages, StepImages | None]:
        """Return the shapes and poses to compare with the gallery. A subclass may adjust them."""
        return _extract_steps(probes)


def _has_all_subjects(steps: StepImages, subject_indices: Tensor) -> bool:
    return len(subject_indices[steps.sample_indices].unique()) == len(subject_indices.unique())


def _extract_steps(samples: TemplateBatch) -> tuple[StepImages, StepImages | None]:
    """Return the shapes of all steps, and the poses of those that come from sequences."""
    is_gei = samples.rows_of("poses") == 0
    if is_gei.all():
        return StepImages(compute_gei_thumbnails(samples)[:, None], samples.owner), None
    poses = samples["poses"]
    shapes = poses.mean(2, keepdim=True)
    if is_gei.any():
        # A precomputed GEI is repeated for each step, so that it has the weight of one cycle.
        geis = compute_gei_thumbnails(samples.take(is_gei.nonzero()[:, 0]))[:, None, None]
        order = is_gei.repeat_interleave(samples.cycles).argsort(stable=True).argsort()
        shapes = torch.cat([shapes, geis.expand(-1, *shapes.shape[1:])])[order.to(shapes.device)]
    pose_indices = samples.owner_of("poses").repeat_interleave(STEPS_PER_CYCLE)
    return (
        StepImages(shapes.flatten(0, 1), samples.owner.repeat_interleave(STEPS_PER_CYCLE)),
        StepImages(poses.flatten(0, 1), pose_indices),
    )


class GaborBands(Recognizer):
    """Gabor texture of the shape and poses, whitened against simulated nuisance transforms.

    It is fitted on the gallery alone, and is deterministic. A subject's score is the mean of
    `exp(2 (cosine - 1))` over horizontal bands of the body. Precomputed GEIs have no poses, and are
    compared by shape alone.

    Args:
        ignore: The transforms to simulate, of "shift", "width", "height", "slope", "thickness",
            "coat", "backpack", "handbag" and "view". The variation between one subject's steps is
            always whitened.
        align, size, mirror, device: See `Recognizer`.

    Raises:
        GaitError: If `ignore` has an unknown name.

    Examples:
        >>> from gaittorch.synthetic.person import Person, render_walk
        >>> sequences = [render_walk(Person(index)) for index in range(3)]
        >>> GaborBands().fit(sequences, ["a", "b", "c"]).predict(sequences[1:])
        ['b', 'c']
    """

    built_in = "bands"

    def __init__(
        self,
        *,
        ignore: Sequence[str] = tuple(NUISANCE_TRANSFORMS),
        align: bool = True,
        size: tuple[int, int] | None = None,
        mirror: bool = True,
        device: Device = None,
    ) -> None:
        super().__init__(PoseEncoder(), align=align, size=size, mirror=mirror, device=device)
        self.ignore = check_nuisance_names(ignore)

    def make_matcher(self) -> BandMatcher:
        return BandMatcher(self.ignore)
