"""IOSPM's encoder, matcher and recognizer."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import fields
from typing import Any, Self, cast

import torch
from torch import Tensor

from gaittorch import defaults
from gaittorch.errors import GaitError
from gaittorch.features.encoder import AlignedSequences, Encoder, Features
from gaittorch.features.extraction import Samples
from gaittorch.features.templates import WHITE, TemplateBatch
from gaittorch.gallery.gallery import Gallery
from gaittorch.gallery.matcher import Matcher
from gaittorch.gallery.store import LabeledTemplates
from gaittorch.models.base import Recognizer
from gaittorch.models.iospm.flow import FlowSettings
from gaittorch.models.iospm.matching import MotionFeatures
from gaittorch.models.iospm.score_fusion import (
    DEFAULT_WEIGHTS,
    NORMALIZATIONS,
    ScoreFusion,
    compute_subject_scores,
    mask_outlier_pairs,
)
from gaittorch.ops.backends import Device
from gaittorch.ops.linalg import use_full_precision
from gaittorch.ops.segments import make_chunks

MIN_CHUNK_PROBES = 32  # smaller matrix products are inefficient


class SilhouetteEncoder(Encoder):
    """Keeps all aligned frames, as uint8, since the shape distance compares them."""

    names = ("frames",)
    flips, ready_geis, in_workers = True, "refused", True

    def forward(self, walks: AlignedSequences) -> Features:
        return {"frames": walks.spans.split(walks.frames.clamp(0, 1).mul_(WHITE).round_().byte())}


class MotionMatcher(Matcher):
    """Scores a subject by the highest probability that the probe and a sequence are a genuine pair.

    Args:
        flow_settings, normalization: See `FlowSettings` and `ScoreFusion`.
        pretrained: The buffers of a `ScoreFusion`, as lists. If empty, the gallery trains it.
    """

    state_version = 2
    subject_indices: Tensor

    def __init__(
        self, flow_settings: FlowSettings, normalization: str, pretrained: dict[str, Any]
    ) -> None:
        super().__init__()
        self.flow_settings, self.pretrained = flow_settings, pretrained
        self.features, self.fusion = MotionFeatures(), ScoreFusion(normalization)

    def fit(self, templates: TemplateBatch, people: Tensor) -> None:
        self.features.fit(templates.split("frames"), self.flow_settings, templates.dtype)
        self.subject_indices = people

    def share(self, matchers: Sequence[Self]) -> None:
        """Fit one fusion for all views."""
        indices = [matcher.subject_indices for matcher in matchers]
        fusion = self.make_initial_fusion(indices[0].device)
        # Comparing the gallery with itself takes quadratic time, so it is done only if needed.
        has_genuine_pairs = any(len(x.unique()) < len(x) for x in indices)
        if not self.pretrained and (has_genuine_pairs or fusion.normalization == "global"):
            fusion.fit([matcher.make_training_pairs() for matcher in matchers], indices[0].device)
        for matcher in matchers:
            matcher.fusion.load_state_dict(fusion.state_dict())

    def make_initial_fusion(self, device: torch.device) -> ScoreFusion:
        """Return the pretrained fusion, or else the default one."""
        fusion = ScoreFusion(self.fusion.normalization).fit([], device)
        for name, values in self.pretrained.items():
            setattr(fusion, name, fusion.weights.new_tensor(values))
        return fusion

    def make_training_pairs(self) -> tuple[Tensor, Tensor]:
        """Return the distances between the gallery's sequences, and the mask of genuine pairs."""
        distances = self.features(self.features)
        distances.diagonal().fill_(torch.nan)
        is_genuine = self.subject_indices[:, None] == self.subject_indices
        return mask_outlier_pairs(distances, is_genuine), is_genuine

    def score(self, templates: TemplateBatch) -> Tensor:
        return self.compare(templates)[0]

    def compare(self, templates: TemplateBatch) -> tuple[Tensor, Tensor]:
        [distances], indices = _compute_probe_distances(templates, [self]), self.subject_indices
        log_odds = compute_subject_scores(self.fusion(distances), indices, int(indices.max()) + 1)
        return log_odds.sigmoid_(), distances


def _compute_probe_distances(
    probes: TemplateBatch, matchers: Sequence[MotionMatcher]
) -> list[Tensor]:
    """Return `(P, G, 9)` for each matcher, extracting one chunk of probes at a time."""
    sequences, like = probes.split("frames"), matchers[0].features.squared_norms
    count, device = len(sequences), probes.device
    results = [
        like.new_empty(count, len(m.subject_indices), len(DEFAULT_WEIGHTS)) for m in matchers
    ]
    sequence_bytes = 4 * sum(sequence.nbytes for sequence in sequences) // count
    for chunk in make_chunks(count, sequence_bytes, device, at_least=MIN_CHUNK_PROBES):
        features = MotionFeatures().fit(sequences[chunk], matchers[0].flow_settings, probes.dtype)
        for distances, matcher in zip(results, matchers, strict=True):
            distances[chunk] = matcher.features(features)
    return results


class IOSPM(Recognizer):
    """Images of oriented smooth pseudo motion, fused with shape. It takes sequences, not GEIs.

    A subject's score is the probability, at equal priors, that the probe and the subject's best
    gallery sequence are a genuine pair. Lengths in pixels are for a height of 128, and scale with
    the sequences' height.

    Args:
        dense: Transport mass on a grid instead of clusters, which is faster.
        n_clusters: The number of clusters per frame.
        blur: The transport's entropic regularization, in pixels. 0 is the exact EMD, through POT.
        steps: The spacing of the control points: x and y in pixels, t in frames.
        smoothness: Lambda S, the weight of differences between adjacent control points.
        background: Lambda B, the weight of motion outside the silhouette.
        normalisation: "probe" z-normalizes each probe's distances across the gallery. "global"
            uses one mean and standard deviation, from the fusion's training pairs.
        align, size, mirror, device: See `Recognizer`.

    Raises:
        GaitError: If an argument is out of range.

    Examples:
        >>> from gaittorch.synthetic.person import Person, render_walk
        >>> sequences = [render_walk(Person(index)) for index in range(3)]
        >>> model = IOSPM(dense=True, size=(32, 22)).fit(sequences, ["a", "b", "c"])
        >>> model.predict(sequences[1:])
        ['b', 'c']
    """

    built_in = "iospm"

    def __init__(
        self,
        *,
        dense: bool = False,
        n_clusters: int = defaults.N_CLUSTERS,
        blur: float = defaults.BLUR,
        steps: Sequence[int] = defaults.STEPS,
        smoothness: float = defaults.SMOOTHNESS,
        background: float = defaults.BACKGROUND,
        normalisation: str = "probe",
        align: bool = True,
        size: tuple[int, int] | None = None,
        mirror: bool = True,
        device: Device = None,
    ) -> None:
        super().__init__(SilhouetteEncoder(), align=align, size=size, mirror=mirror, device=device)
        self.dense = dense
        self.n_clusters = n_clusters
        self.blur = blur
        self.steps = steps
        self.smoothness = smoothness
        self.background = background
        self._make_flow_settings()  # validates them
        if normalisation not in NORMALIZATIONS:
            choices = " or ".join(NORMALIZATIONS)
            raise GaitError(f"normalisation must be {choices}, not {normalisation!r}")
        self.normalisation = normalisation
        self._pretrained: dict[str, Any] = {}

    @property
    def weights_(self) -> Tensor:
        """Equation 17's weights `(9,)` on the z-normalized distances, shape first."""
        return self._get_fusion().weights

    @property
    def weights_source_(self) -> str:
        """The origin of `weights_`.

        It is "training" after `fit_fusion`; else "gallery" if a subject has two similar sequences
        in one view; else "default".
        """
        if self._pretrained:
            return "training"
        return "gallery" if self._get_fusion().is_trained else "default"

    @property
    def fitted_parameters(self) -> dict[str, Any]:
        weights = {"weights": self.weights_.tolist(), "bias": float(self._get_fusion().bias)}
        return weights | {"weights_source": self.weights_source_}

    def fit_fusion(
        self, walks: Samples, labels: Iterable[Hashable], views: Iterable[Hashable] | None = None
    ) -> Self:
        """Train the fusion weights on all pairs of training sequences, which are not enrolled.

        It may be called before or after `fit`, which then keeps the weights.

        Args:
            walks: Sequences `(T, H, W)`, or their templates.
            labels: The subject of each sequence.
            views: The camera view of each sequence. Pairs are formed within a view.

        Returns:
            The model.

        Raises:
            GaitError: If no view has both a genuine pair and an impostor pair.
        """
        store = LabeledTemplates.from_samples(
            self.make_extractor(None), walks, labels, views, "training"
        )
        untrained = MotionMatcher(self._make_flow_settings(), self.normalisation, {})
        fusion = _get_matchers(Gallery(store, untrained, self.mirror).fit())[0].fusion
        if not fusion.is_trained:
            raise GaitError(
                "walks must have genuine and impostor pairs: two similar sequences of one subject "
                "and one of another subject, in the same view"
            )
        state = fusion.state_dict()
        self.restore_training({key: x.tolist() for key, x in state.items() if key != "is_trained"})
        return self

    def distances(self, probes: Samples) -> Tensor:
        """Compute the raw distances from the probes to all gallery sequences.

        Args:
            probes: P sequences `(T, H, W)`, or their templates.

        Returns:
            `(P, G, 9)`, with the gallery in the order given to `fit`: the shape distance (equation
            14), and then the eight motion distances (equation 16).

        Raises:
            GaitError: If the model is not fitted, or a probe is invalid.
        """
        routed, gallery = self.route(probes), self.gallery_
        views, matchers = range(len(gallery.views)), _get_matchers(gallery)
        with use_full_precision(self.device):
            blocks = [_compute_probe_distances(samples, matchers) for _, _, samples in routed]
        rows = torch.cat([rows for _, rows, _ in routed]).argsort().to(self.device)
        columns = torch.cat([gallery.get_view(view).samples for view in views]).argsort()
        return torch.cat([torch.cat(row, dim=1) for row in blocks])[rows[:, None], columns]

    def make_matcher(self) -> MotionMatcher:
        return MotionMatcher(self._make_flow_settings(), self.normalisation, self._pretrained)

    def get_training_state(self) -> dict[str, Any]:
        return self._pretrained

    def restore_training(self, state: dict[str, Any]) -> None:
        self._pretrained = state
        if hasattr(self, "gallery_"):
            gallery = self.gallery_
            matcher = gallery.matcher = self.make_matcher()
            gallery.normalizer = None
            with use_full_precision(self.device):
                matcher.share(_get_matchers(gallery))

    def _get_fusion(self) -> ScoreFusion:
        if hasattr(self, "gallery_"):
            return _get_matchers(self.gallery_)[0].fusion
        return self.make_matcher().make_initial_fusion(self.device)

    def _make_flow_settings(self) -> FlowSettings:
        return FlowSettings(**{f.name: getattr(self, f.name) for f in fields(FlowSettings)})


def _get_matchers(gallery: Gallery) -> list[MotionMatcher]:
    return cast(list[MotionMatcher], gallery.matchers)
