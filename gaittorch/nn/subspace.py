"""VI-MGR's 2D PCA and 2D LDA as layers that are fitted in closed form."""

from collections.abc import Hashable, Iterable
from typing import Self

import torch
from torch import Tensor

from gaittorch import defaults
from gaittorch.errors import GaitError
from gaittorch.models.vimgr.ensemble import MAX_RIDGE, MIN_RIDGE
from gaittorch.models.vimgr.subspace import (
    add_ridge,
    compute_between_scatters,
    compute_lda_directions,
    compute_within_scatters,
    project_features,
)
from gaittorch.nn.batches import cast_like_input, promote_to_float
from gaittorch.ops.backends import disable_tf32
from gaittorch.ops.linalg import compute_principal_axes, use_full_precision
from gaittorch.ops.segments import Groups
from gaittorch.ops.state import AutoBufferModule
from gaittorch.utils.labels import encode_labels
from gaittorch.utils.validation import check_integer, check_range


class _Projection2D(AutoBufferModule):
    """A linear map of one axis of centered matrices."""

    mean: Tensor  # (H, W)
    components: Tensor  # (length of the axis, n_components)

    def __init__(self, n_components: int) -> None:
        super().__init__()
        self.n_components = check_integer("n_components", n_components, 1)

    def extra_repr(self) -> str:
        return f"n_components={self.n_components}"

    def _check_fit_input(self, name: str, inputs: Tensor, axis: int) -> Tensor:
        """Return `inputs` in at least float32, if `axis` has room for `n_components`."""
        if inputs.ndim != 3 or 0 in inputs.shape:
            raise GaitError(f"{name} has shape {tuple(inputs.shape)}, expected non-empty (N, H, W)")
        check_integer("n_components", self.n_components, 1, inputs.shape[axis])
        if not inputs.isfinite().all():
            raise GaitError(f"{name} contains NaN or infinite values")
        return promote_to_float(inputs.detach())

    def _project(self, name: str, inputs: Tensor, axis: int) -> Tensor:
        """Replace `axis`, -2 or -1, with the components."""
        if not hasattr(self, "components"):
            raise GaitError(f"this {type(self).__name__} is not fitted; call fit first")
        if inputs.shape[-2:] != self.mean.shape:
            raise GaitError(
                f"{name} has shape {tuple(inputs.shape)}, expected the fitted "
                f"(..., {self.mean.shape[0]}, {self.mean.shape[1]})"
            )
        with torch.autocast(inputs.device.type, enabled=False), disable_tf32(inputs.device):
            centered = (promote_to_float(inputs) - self.mean).movedim(axis, -1)
            return cast_like_input(
                (centered @ self.components.to(centered)).movedim(-1, axis), inputs
            )


class PCA2D(_Projection2D):
    """Two-dimensional PCA: project each image row on the principal axes (equations 9 and 10).

    `fit` sets the buffers, on its input's device. Gradients flow to the input of `forward`.

    Args:
        n_components: The number of principal axes to keep, at most W.

    Attributes:
        mean: The mean image `(H, W)`.
        components: Orthonormal axes `(W, n_components)`, by descending variance. Their signs are
            arbitrary.

    Examples:
        >>> images = torch.rand(20, 32, 22)
        >>> PCA2D(5).fit(images)(images).shape
        torch.Size([20, 32, 5])
    """

    def fit(self, images: Tensor) -> Self:
        """Fit on `(N, H, W)` images. Raises `GaitError` if they are invalid."""
        images = self._check_fit_input("images", images, axis=2)
        with use_full_precision(images.device):
            mean = images.mean(0)
            _, axes = compute_principal_axes(images, mean)
        self.mean, self.components = mean, axes[:, : self.n_components].to(mean).contiguous()
        return self

    def forward(self, images: Tensor) -> Tensor:
        """Map `(..., H, W)` to `(..., H, n_components)`."""
        return self._project("images", images, axis=-1)


class LDA2D(_Projection2D):
    """Two-dimensional LDA: project each column on the discriminant directions (equations 11-15).

    `fit` sets the buffers, on its input's device. Gradients flow to the input of `forward`.

    Args:
        n_components: The number of directions to keep, at most H.
        ridge: Added to the within-class scatter's diagonal, as a fraction of that diagonal's mean.

    Attributes:
        mean: The mean feature matrix `(H, W)`.
        components: `(H, n_components)`, a basis of the leading discriminant subspace that whitens
            the within-class scatter. Its rotation depends on the device; distances do not.

    Examples:
        >>> features, labels = torch.rand(20, 32, 5), torch.arange(20) % 4
        >>> LDA2D(3).fit(features, labels)(features).shape
        torch.Size([20, 3, 5])
    """

    def __init__(self, n_components: int, *, ridge: float = defaults.RIDGE) -> None:
        super().__init__(n_components)
        self.ridge = check_range("ridge", ridge, MIN_RIDGE, MAX_RIDGE)

    def fit(self, features: Tensor, labels: Iterable[Hashable]) -> Self:
        """Fit on `(N, H, W)` features and N labels. Raises `GaitError` if they are invalid."""
        features = self._check_fit_input("features", features, axis=1)
        (count, height, width), device = features.shape, features.device
        names, class_indices = encode_labels(labels, "labels", device)
        if len(class_indices) != count:
            raise GaitError(f"labels has length {len(class_indices)}, expected {count}")
        if len(names) < 2:
            raise GaitError(f"labels must have at least 2 classes, not {len(names)}")
        # This is one base classifier of the ensemble, whose eigenvectors are the W columns.
        with use_full_precision(device):
            classes = Groups(class_indices, len(names))
            mean, class_means = features.mean(0), classes.mean(features)
            priors = classes.sizes.to(features.dtype) / count
            axes = torch.eye(width, dtype=features.dtype, device=device)
            centroids = project_features(class_means, mean, axes)
            within = compute_within_scatters(features, classes, class_means, axes)
            within = add_ridge(within, centroids, priors, self.ridge / height)
            between = compute_between_scatters(centroids, priors)
            subspace = torch.arange(width, device=device)[None]
            directions = compute_lda_directions(within, between, subspace, self.n_components)
        self.mean, self.components = mean, directions[0]
        return self

    def forward(self, features: Tensor) -> Tensor:
        """Map `(..., H, W)` to `(..., n_components, W)`."""
        return self._project("features", features, axis=-2)
