"""The baseline: nearest-neighbor matching of gait energy images (GEIs)."""

import torch
from torch import Tensor

from gaittorch.features.encoder import GeiEncoder
from gaittorch.features.templates import TemplateBatch
from gaittorch.gallery.matcher import Matcher
from gaittorch.models.base import Recognizer
from gaittorch.ops.backends import Device
from gaittorch.ops.linalg import compute_distances
from gaittorch.ops.segments import reduce_by_subject


class NearestGeiMatcher(Matcher):
    """Scores `1 / (1 + d)`, where d is the RMS difference from a subject's nearest mean GEI."""

    state_version = 2
    references: Tensor  # (samples, H * W)
    subject_indices: Tensor

    def fit(self, templates: TemplateBatch, people: Tensor) -> None:
        self.references, self.subject_indices = _flatten_mean_geis(templates), people

    def score(self, templates: TemplateBatch) -> Tensor:
        probes, references = _flatten_mean_geis(templates), self.references.double()
        indices, count = self.subject_indices, int(self.subject_indices.max()) + 1
        distances = reduce_by_subject(
            lambda rows: compute_distances(rows, references), probes, indices, count, "amin"
        )
        return distances.div_(probes.shape[1] ** 0.5).add_(1).reciprocal_()


def _flatten_mean_geis(templates: TemplateBatch) -> Tensor:
    # In float32, rounding errors would dominate the smallest distances, which matter most.
    return templates.sample_means(templates.geis).flatten(1).to(torch.float64, copy=True)


class GEI(Recognizer):
    """Nearest-neighbor matching of each sequence's mean GEI.

    A subject's score is `1 / (1 + d)`, where d is the root-mean-square difference between the
    probe and the subject's nearest gallery sample.

    Args:
        align, size, mirror, device: See `Recognizer`.

    Examples:
        >>> from gaittorch.synthetic.person import Person, render_walk
        >>> sequences = [render_walk(Person(index)) for index in range(3)]
        >>> GEI().fit(sequences, ["a", "b", "c"]).predict(sequences[1:])
        ['b', 'c']
    """

    built_in = "gei"

    def __init__(
        self,
        *,
        align: bool = True,
        size: tuple[int, int] | None = None,
        mirror: bool = True,
        device: Device = None,
    ) -> None:
        super().__init__(GeiEncoder(), align=align, size=size, mirror=mirror, device=device)

    def make_matcher(self) -> NearestGeiMatcher:
        return NearestGeiMatcher()
