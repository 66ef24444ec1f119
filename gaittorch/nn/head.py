"""The random-subspace ensemble as a classification head for any network's embeddings."""

import json
from collections.abc import Hashable, Iterable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from gaittorch import defaults
from gaittorch.errors import GaitError
from gaittorch.models.base import Estimator, to_decision_scores
from gaittorch.models.embedding import SubspaceMatcher
from gaittorch.models.vimgr.ensemble import check_ensemble_parameters
from gaittorch.models.vimgr.subspace import Classifiers, mark_unused_eigenvectors, project_features
from gaittorch.models.vimgr.voting import count_votes, iter_centroid_distances
from gaittorch.nn.batches import cast_like_input, promote_to_float, register_operator
from gaittorch.ops.backends import check_float64, disable_tf32
from gaittorch.ops.linalg import use_full_precision
from gaittorch.transforms.samples import Sample
from gaittorch.utils.labels import ClassList, encode_labels
from gaittorch.utils.validation import check_range

TEMPERATURE = 0.05
# The buffers of `SubspaceEnsemble`. The last three are the fields of `Classifiers`.
BUFFER_NAMES = ("mean", "axes", "centroids", "members", "widths", "directions")


class WRSL(nn.Module, Estimator):
    """Weighted random subspace learning on features `(n, rows, columns)`, such as part embeddings.

    Each base classifier draws principal axes of the columns, and runs an LDA on the rows. The
    module has no parameters: `fit` solves for its buffers, and gradients flow to the features.

    Args:
        n_subspaces: L, the number of base classifiers.
        subspace_dim: N, the number of axes that each draws. It must be below the features' rank.
        temperature: Of the soft vote, as a fraction of a classifier's mean distance to the classes.
        n_directions, ridge, seed: See `VIMGR`.

    Attributes:
        classes_: The sorted labels, which are the columns of the scores.

    Examples:
        >>> features = torch.randn(3, 8, 16)
        >>> head = WRSL(n_subspaces=10, subspace_dim=4).fit(features, ["a", "b", "c"])
        >>> head.predict(features + 0.01)
        ['a', 'b', 'c']
        >>> head(features).shape
        torch.Size([3, 3])
    """

    classes_: list[Any]
    mean: Tensor

    def __init__(
        self,
        n_subspaces: int = defaults.N_SUBSPACES,
        subspace_dim: int = defaults.SUBSPACE_DIM,
        *,
        temperature: float = TEMPERATURE,
        n_directions: int | None = None,
        ridge: float = defaults.RIDGE,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.n_subspaces, self.subspace_dim, self.n_directions, self.ridge, self.seed = (
            check_ensemble_parameters(n_subspaces, subspace_dim, n_directions, ridge, seed)
        )
        self.temperature = check_range("temperature", temperature, 1e-6, 1e6)
        self._has_tensor_labels = False
        for name in BUFFER_NAMES:
            self.register_buffer(name, torch.empty(0))

    def fit(self, features: Sample, labels: Iterable[Hashable]) -> Self:
        """Replace the gallery. The head moves to the features' device, and to float64 if they are.

        Args:
            features: `(n, rows, columns)`.
            labels: n strings or numbers, of at least two classes.

        Raises:
            GaitError: If the input is invalid, or has no more than `subspace_dim` independent
                columns. The previous fit is then kept.
        """
        features = _check_finite(_to_features(features))
        names, class_indices = encode_labels(labels, "labels", features.device)
        if len(class_indices) != len(features):
            raise GaitError(f"labels has length {len(class_indices)}, expected {len(features)}")
        if len(names) < 2:
            raise GaitError(f"labels must have at least 2 classes, not {len(names)}")
        classes = ClassList(name.item() if isinstance(name, np.generic) else name for name in names)
        for name in classes:
            if not isinstance(name, str | int | float):  # the state dict stores them as JSON
                raise GaitError(f"labels must be strings or numbers, not {name!r}")
        self._check_subspace_dim(features.shape[2], "columns")
        with use_full_precision(features.device):
            ensemble = self.as_matcher().ensemble
            ensemble.fit(features, class_indices, len(classes), features.shape[1])
        self._check_subspace_dim(ensemble.axes.shape[1], "independent columns")
        for name in BUFFER_NAMES:
            self.register_buffer(name, ensemble.get_buffer(name).contiguous())
        self.classes_, self._has_tensor_labels = classes, isinstance(labels, Tensor)
        return self

    def forward(self, features: Tensor) -> Tensor:
        """Return the soft vote `(B, C)`: the classifiers' mean softmax of negated distances.

        Rows sum to 1, so the logarithm suits `nll_loss`. As `temperature` approaches 0, the result
        approaches the fraction of the votes.
        """
        operands = self._get_operands(features)
        vote = _compute_unchunked_vote if torch.compiler.is_exporting() else _compute_soft_vote
        return cast_like_input(vote(operands, [self.temperature]), features)

    def hard_vote(self, features: Sample) -> Tensor:
        """Return float64 scores `(B, C)` as `VIMGR` does: by votes, and ties by distance."""
        probes, mean, axes, centroids, *classifiers = self._get_operands(features)
        check_float64(probes.device, "the hard vote")
        with use_full_precision(probes.device):
            projected = project_features(_check_finite(probes), mean, axes)
            indices = torch.arange(len(probes), device=probes.device)
            counts = count_votes(
                projected, indices, len(probes), centroids, Classifiers(*classifiers)
            )
            return counts.compute_scores()[0]

    def decision_function(self, features: Sample) -> Tensor:
        """Return `hard_vote`, or for two classes the second score minus the first, `(B,)`."""
        return to_decision_scores(self.hard_vote(features))

    def predict(self, features: Sample) -> Tensor | list[Any]:
        """Return the labels that win `hard_vote`: a tensor if `fit` received one, else a list."""
        class_indices = self.hard_vote(features).argmax(1)
        if self._has_tensor_labels:
            return torch.tensor(self.classes_, device=class_indices.device)[class_indices]
        return [self.classes_[index] for index in class_indices.tolist()]

    def as_matcher(self) -> SubspaceMatcher:
        """Return an unfitted matcher with these parameters, for an `EmbeddingRecognizer`."""
        parameters = self.get_params()
        del parameters["temperature"]
        return SubspaceMatcher(**parameters)

    def with_params(self, params: dict[str, Any]) -> Self:
        return super().with_params(params).to(self.mean.device, self.mean.dtype)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.get_params().items())

    def get_extra_state(self) -> Tensor:
        # Encoded as bytes, since safetensors and most checkpoint tools accept only tensors.
        text = json.dumps([getattr(self, "classes_", None), self._has_tensor_labels])
        return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        classes, self._has_tensor_labels = json.loads(bytes(state.tolist()))
        vars(self).pop("classes_", None)
        if classes is not None:
            self.classes_ = ClassList(classes)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        device, head_dtype = self.mean.device, self.mean.dtype
        for name in BUFFER_NAMES:
            if (saved := state.get(prefix + name)) is not None:
                is_float = saved.is_floating_point()
                dtype = torch.promote_types(saved.dtype, head_dtype) if is_float else None
                self.register_buffer(name, torch.empty_like(saved, dtype=dtype, device=device))
        super()._load_from_state_dict(state, prefix, *args)

    def _check_subspace_dim(self, limit: int, description: str) -> None:
        if self.n_subspaces > 1 and self.subspace_dim >= limit:
            raise GaitError(
                f"subspace_dim={self.subspace_dim} makes all classifiers identical: features has "
                f"only {limit} {description}; lower subspace_dim, or swap rows and columns"
            )

    def _get_operands(self, features: Sample) -> list[Tensor]:
        """Return the features and then `BUFFER_NAMES`, in one float dtype on the head's device."""
        if self.mean.numel() == 0:
            raise GaitError("this WRSL is not fitted; call fit first")
        probes = _to_features(features)
        if probes.shape[1:] != self.mean.shape:
            raise GaitError(
                f"features has (rows, columns) {tuple(probes.shape[1:])}, expected the fitted "
                f"{tuple(self.mean.shape)}"
            )
        dtype = torch.promote_types(probes.dtype, self.mean.dtype)
        tensors = [probes.to(self.mean.device), *(getattr(self, name) for name in BUFFER_NAMES)]
        return [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in tensors]


def _to_features(features: Sample) -> Tensor:
    tensor = features if isinstance(features, Tensor) else torch.from_numpy(np.array(features))
    if tensor.ndim != 3 or 0 in tensor.shape:
        raise GaitError(
            f"features has shape {tuple(tensor.shape)}, expected non-empty (n, rows, columns); "
            "reshape flat embeddings, for example with .unflatten(1, (8, -1))"
        )
    return promote_to_float(tensor)


def _check_finite(features: Tensor) -> Tensor:
    """Return the detached features. An argmin or a factorization would hide a NaN."""
    if not features.isfinite().all():
        raise GaitError("features contains NaN or infinite values")
    return features.detach()


def _get_vote_shape(operands: list[Tensor]) -> list[int]:
    features, _, _, centroids, *_ = operands
    return [features.shape[0], centroids.shape[0]]


@register_operator("soft_vote", _get_vote_shape)
def _compute_soft_vote(operands: list[Tensor], settings: list[float]) -> Tensor:
    (features, mean, axes, centroids, *fields), (temperature,) = operands, settings
    classifiers, votes = Classifiers(*fields), features.new_zeros(())
    with disable_tf32(features.device):
        projected = project_features(features, mean, axes)
        for _, _, distances in iter_centroid_distances([projected], centroids, classifiers):
            votes = votes + _sum_soft_votes(distances, temperature)
    return votes / len(classifiers.widths)


def _compute_unchunked_vote(operands: list[Tensor], settings: list[float]) -> Tensor:
    """Compute the soft vote without chunks, whose count would fix an exported batch size."""
    (features, mean, axes, centroids, *fields), (temperature,) = operands, settings
    classifiers = Classifiers(*fields)
    is_used = ~mark_unused_eigenvectors(classifiers)

    def embed(projected: Tensor) -> Tensor:
        gathered = projected[:, classifiers.eigenvectors] * is_used[..., None]
        return (gathered.transpose(0, 1) @ classifiers.directions[:, None]).flatten(2)

    probes, targets = embed(((features - mean) @ axes).mT), embed(centroids)
    norms = probes.square().sum(2)[:, :, None] + targets.square().sum(2)[:, None]
    distances = (norms - 2 * probes @ targets.mT).clamp_min(torch.finfo(norms.dtype).tiny).sqrt()
    return _sum_soft_votes(distances, temperature) / len(classifiers.widths)


def _sum_soft_votes(distances: Tensor, temperature: float) -> Tensor:
    means = distances.mean(2, keepdim=True).clamp_min(torch.finfo(distances.dtype).eps)
    return (distances / means / -temperature).softmax(2).sum(0)
