"""VI-MGR's phase 2: multiscale gait images, classified by a random-subspace ensemble."""

from collections.abc import Sequence

from torch import Tensor

from gaittorch import defaults
from gaittorch.features.encoder import GeiEncoder
from gaittorch.features.templates import TemplateBatch
from gaittorch.gallery.matcher import Matcher
from gaittorch.models.base import Recognizer
from gaittorch.models.vimgr.ensemble import (
    SubspaceEnsemble,
    SubspacePool,
    check_ensemble_parameters,
)
from gaittorch.models.vimgr.multiscale import MultiscaleProjection, check_scales
from gaittorch.ops.backends import Device


class MultiscaleMatcher(Matcher):
    """Score each subject by the ensemble's votes on multiscale images."""

    state_version = 2
    defers_secondary_view = True  # so that `fit` and `predict` are exactly the paper's method
    decision_weight = 0.3  # unanimous votes would outweigh the reference metric

    def __init__(self, scales: Sequence[float], ensemble: SubspaceEnsemble) -> None:
        super().__init__()
        self.projection, self.ensemble = MultiscaleProjection(scales, ensemble.ridge), ensemble

    def fit(self, templates: TemplateBatch, people: Tensor) -> None:
        fit_multiscale(self.projection, self.ensemble, templates, people)

    def score(self, templates: TemplateBatch) -> Tensor:
        return self.ensemble(self.projection(templates.geis), templates.owner, templates.count)


def fit_multiscale(
    projection: MultiscaleProjection,
    pool: SubspacePool,
    templates: TemplateBatch,
    subject_indices: Tensor,
) -> None:
    """Fit `projection` to the GEI size, then `pool` to the projected GEIs of all cycles."""
    features = projection.fit(templates.size, templates.device)(templates.geis)
    subject_count = int(subject_indices.max()) + 1
    pool.fit(features, subject_indices[templates.owner], subject_count, templates.size[0])


class VIMGR(Recognizer):
    """View-invariant multiscale gait recognition.

    A subject's score is, to within `1 / L`, the fraction of the base classifiers that vote for
    that subject. Equal votes are ranked by distance.

    Args:
        n_subspaces: L, the number of base classifiers, from 1 to 1,000,000.
        subspace_dim: N, the number of 2D PCA eigenvectors that each classifier draws. If there
            are no more than N, each classifier draws half of them.
        scales: The blur's sigmas, in pixels at a height of 240; 0 is no blur.
        n_directions: The number of LDA directions per classifier. None means the number of
            subjects minus 1.
        ridge: Added to the within-class scatter's diagonal, as a fraction of that diagonal's mean.
        seed: Determines the subspaces, on every device.
        align, size, mirror, device: See `Recognizer`.

    Raises:
        GaitError: If an argument is out of range.

    Examples:
        >>> from gaittorch.synthetic.dataset import make_noisy_geis
        >>> geis = make_noisy_geis(3, 3, (64, 44))  # (subjects, samples, H, W)
        >>> model = VIMGR(n_subspaces=20).fit(geis[:, :2].flatten(0, 1), list("aabbcc"))
        >>> model.predict(geis[:, 2])
        ['a', 'b', 'c']
    """

    built_in = "vimgr"

    def __init__(
        self,
        *,
        n_subspaces: int = defaults.N_SUBSPACES,
        subspace_dim: int = defaults.SUBSPACE_DIM,
        scales: Sequence[float] = defaults.SCALES,
        n_directions: int | None = None,
        ridge: float = defaults.RIDGE,
        seed: int = 0,
        align: bool = True,
        size: tuple[int, int] | None = None,
        mirror: bool = True,
        device: Device = None,
    ) -> None:
        super().__init__(GeiEncoder(), align=align, size=size, mirror=mirror, device=device)
        self.n_subspaces, self.subspace_dim, self.n_directions, self.ridge, self.seed = (
            check_ensemble_parameters(n_subspaces, subspace_dim, n_directions, ridge, seed)
        )
        self.scales = check_scales(scales)

    def make_matcher(self) -> MultiscaleMatcher:
        ensemble = SubspaceEnsemble(
            self.n_subspaces, self.subspace_dim, self.n_directions, self.ridge, self.seed
        )
        return MultiscaleMatcher(self.scales, ensemble)
