"""2D PCA, whitening, discriminant directions and Euclidean distances."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from gaittorch.errors import GaitError
from gaittorch.ops.backends import check_float64, disable_tf32, is_eigh_slow
from gaittorch.ops.segments import make_chunks
from gaittorch.ops.solvers import converge, get_tolerance

SCATTER_BATCH_SIZE = 16  # a batch of products uses more cores than one long, thin product
MAX_EIGENVALUE_PERTURBATION = 1e-12
PURIFICATION_STEPS_PER_CHECK = 16
MAX_PURIFICATION_CHECKS = 16  # enough to separate eigenvalues that differ only in the last digit


@contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Disable gradients, autocast and TF32 matrix products in the calling thread."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False), disable_tf32(device):
        yield


def compute_principal_axes(images: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """2D PCA of `(n, rows, columns)`: the eigensystem of the sum of `(X - mean).T @ (X - mean)`.

    Returns descending eigenvalues, and eigenvectors as columns with arbitrary signs. Both are
    float64, because the spectrum of blurred images spans twelve orders of magnitude.
    """
    check_float64(images.device, "fitting principal axes")
    column_count = images.shape[2]
    scatter = images.new_zeros((column_count, column_count), dtype=torch.float64)
    for chunk in make_chunks(len(images), 32 * mean.numel(), images.device):
        centered = (images[chunk] - mean).double()
        centered = centered.reshape(math.gcd(len(centered), SCATTER_BATCH_SIZE), -1, column_count)
        scatter += (centered.mT @ centered).sum(0)
    eigenvalues, eigenvectors = torch.linalg.eigh(scatter)
    return eigenvalues.flip(0), eigenvectors.flip(1)


def compute_whitening(scatter: Tensor) -> Tensor:
    """Return triangular `W` with `W.T @ scatter @ W = I`, for positive definite `(..., r, r)`."""
    identity = torch.eye(scatter.shape[-1], dtype=scatter.dtype, device=scatter.device)
    return torch.linalg.solve_triangular(_compute_cholesky(scatter), identity, upper=False).mT


def invert_matrices(scatter: Tensor) -> Tensor:
    """Invert positive definite `(..., r, r)`."""
    return torch.cholesky_inverse(_compute_cholesky(scatter)).contiguous()


def _compute_cholesky(scatter: Tensor) -> Tensor:
    factor, status = torch.linalg.cholesky_ex(scatter)
    if failure_count := int(status.count_nonzero()):
        raise GaitError(
            f"{failure_count} of {status.numel()} scatter matrices are not positive definite in "
            f"{scatter.dtype}. The features may be too large or not finite; otherwise increase "
            "the regularization, or use float64 with .double()"
        )
    return factor


def compute_discriminants(between: Tensor, within: Tensor, count: int) -> Tensor:
    """Return `(B, r, count)` directions that whiten `within` and span the leading LDA subspace.

    That subspace holds the `count` leading solutions of `between @ w = eigenvalue * within @ w`.
    Distances are the same in any such basis.
    """
    whitening = compute_whitening(within)
    whitened = whitening.mT @ between @ whitening
    if is_eigh_slow(whitened):
        basis = compute_leading_subspace(whitened.double(), count)
    else:
        basis = _compute_eigenvectors(whitened)[..., -count:]
    return whitening @ basis.to(whitening.dtype)


def _compute_eigenvectors(matrices: Tensor) -> Tensor:
    """Try float32 on a CPU, where float64 makes a sweep of 30 subjects take 1.2 times as long.

    float32 can fail to converge on low-rank matrices, and cuSOLVER is known to.
    """
    if matrices.is_cpu:
        with suppress(torch.linalg.LinAlgError):  # type: ignore[attr-defined]
            return torch.linalg.eigh(matrices).eigenvectors
    return torch.linalg.eigh(matrices.double()).eigenvectors


def compute_leading_subspace(matrices: Tensor, count: int) -> Tensor:
    """Return an orthonormal basis of `count` leading eigenvectors of symmetric float64 `(B, r, r)`.

    Trace-correcting purification needs only matrix products. With the spectrum in [0, 1], `X @ X`
    lowers it and `2 X - X @ X` raises it. Choosing whichever moves the trace toward `count` sends
    the leading eigenvalues to 1 and the others to 0.
    """
    size, dtype, device = matrices.shape[-1], matrices.dtype, matrices.device
    norms = torch.linalg.matrix_norm(matrices, keepdim=True).clamp_min(1e-300)
    # Equal eigenvalues could not otherwise converge to different limits.
    perturbation = torch.linspace(0, MAX_EIGENVALUE_PERTURBATION, size, dtype=dtype, device=device)
    initial = matrices / (3 * norms) + torch.diag(0.5 + perturbation)

    def run_steps(x: Tensor) -> tuple[list[Tensor], Tensor]:
        for _ in range(PURIFICATION_STEPS_PER_CHECK):
            is_trace_low = x.diagonal(dim1=1, dim2=2).sum(1) < count
            residual = torch.baddbmm(x, x, x, alpha=-1)
            x = torch.where(is_trace_low[:, None, None], x + residual, x - residual)
        return [x], residual.diagonal(dim1=1, dim2=2).sum(1).abs()

    (projector,), _ = converge(
        run_steps, [initial], [], get_tolerance(dtype), MAX_PURIFICATION_CHECKS, usual=2
    )
    generator = torch.Generator().manual_seed(0)
    basis = torch.randn(size, count, generator=generator, dtype=dtype, device="cpu").to(device)
    for _ in range(2):  # the second pass removes the error of an ill-conditioned first one
        basis = projector @ basis
        basis = basis @ compute_whitening(basis.mT @ basis)
    return basis


def compute_squared_norms(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=-1).square()


def compute_squared_distances(left: Tensor, right: Tensor) -> Tensor:
    """Return `(..., m, n)` for `(..., m, D)` and `(..., n, D)`. Rounding may give negative values.

    This is one matrix product, without the padded copies that `torch.cdist` makes. Center the
    vectors first, since the rounding error is relative to their norms.
    """
    products = left @ right.mT
    output = None if products.requires_grad else products
    squared = torch.add(compute_squared_norms(right)[..., None, :], products, alpha=-2, out=output)
    return squared.add_(compute_squared_norms(left)[..., None])


def compute_safe_sqrt(squared: Tensor) -> Tensor:
    """Return the square root of the non-negative part, in place unless it requires a gradient."""
    if squared.requires_grad:
        return squared.clamp_min(torch.finfo(squared.dtype).tiny).sqrt()  # zero gradient at 0
    return squared.clamp_min_(0).sqrt_()


def compute_distances(left: Tensor, right: Tensor) -> Tensor:
    """Return the square root of `compute_squared_distances`."""
    return compute_safe_sqrt(compute_squared_distances(left, right))
