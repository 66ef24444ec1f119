"""Optimal transport between weighted points, and between images.

The entropic plan from masses a to masses b is `diag(u) K diag(v)`, with `K = exp(-cost / blur)`.
Sinkhorn iterations update the scalings u and v in turn until both marginals hold. A residual is
the L1 error of the target marginal, as a fraction of the total mass.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from gaittorch.errors import GaitError
from gaittorch.ops.solvers import (
    attach_implicit_gradient,
    converge,
    get_tolerance,
    solve_conjugate_gradients,
)

type KernelProduct = Callable[..., Tensor]

# Over-relaxation needs about a tenth of the iterations. With a scaling kept above this fraction of
# its unrelaxed update, every step still improves the dual, so it always converges.
OVER_RELAXATION = 1.8
MIN_UPDATE_RATIO = 0.75
STEPS_PER_CHECK = 10
MAX_STEPS = 20_000
MAX_EXPONENT = 75  # of cost / blur; beyond it the kernel underflows in float32
MAX_EXPONENT_64 = 600
ANNEALING_STEPS = 200
# On a grid, the kernel's floor caps the cost at 7 cells per axis. That bounds the scalings, so a
# limb may vanish or the body jump. The floor on the mass allows a blank frame.
KERNEL_FLOOR = 1e-10
KERNEL_FLOOR_64 = 1e-130  # 24 blurs per axis; its square is still a normal float64
MASS_FLOOR = 1e-6


def compute_point_flow(
    x: Tensor, a: Tensor, y: Tensor, b: Tensor, blur: float
) -> tuple[Tensor, Tensor]:
    """Return the mean displacement `(B, K, 2)` of the mass a at x to b at y, and the residuals.

    The cost is the Euclidean distance, and `blur=0` gives the exact earth mover's flows. Otherwise
    two biases are removed. That cost does not prefer a translation to other plans, so it is
    measured with the centroids aligned. And an entropic plan contracts the mass even where nothing
    moves, so the plan from x to itself is subtracted.
    """
    shift = b[:, None] @ y - a[:, None] @ x if blur > 0 else 0
    plan, residual = compute_transport_plan(a, b, _compute_point_distances(x + shift, y), blur)
    destinations = plan @ y / a[:, :, None]
    if blur == 0:
        return destinations - x, residual
    kernel = _compute_point_distances(x, x).div_(-blur).clamp_min_(-MAX_EXPONENT).exp_()
    kernel *= _solve_symmetric_scaling(_multiply_transposed, a, kernel)[:, None]
    return destinations - kernel @ x / kernel.sum(2, keepdim=True), residual


def compute_transport_plan(
    a: Tensor, b: Tensor, cost: Tensor, blur: float
) -> tuple[Tensor, Tensor]:
    """Return plans `(B, K, K')` and residuals `(B,)` for positive masses that sum to 1.

    `blur` is in the units of `cost`. 0 gives the exact earth mover's plan, and needs POT.
    """
    if blur == 0:
        return _compute_exact_plan(a, b, cost), a.new_zeros(len(a))
    underflows, max_residual = cost.amax((1, 2)) > MAX_EXPONENT * blur, get_tolerance(cost.dtype)
    if not underflows.any():
        return _scale_kernel(a, b, (cost / -blur).exp_(), max_residual)
    plan, residual = torch.empty_like(cost), a.new_empty(len(a))
    if not underflows.all():
        safe = ~underflows
        plan[safe], residual[safe] = compute_transport_plan(a[safe], b[safe], cost[safe], blur)
    a, b = (mass[underflows].double() / mass[underflows].double().sum(1, True) for mass in (a, b))
    kernel = _compute_annealed_plan(a, b, cost[underflows].double(), blur)
    solution = _scale_kernel(a, b, kernel, max_residual)
    plan[underflows], residual[underflows] = (x.to(cost.dtype) for x in solution)
    return plan, residual


def compute_grid_flow(source: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Transport between `(B, h, w)` images, with a squared cost and a blur of one cell.

    Returns the source's masses, which sum to 1, their debiased displacement `(B, h, w, 2)` in
    cells, x then y, and the residuals. The first two are differentiable.
    """
    a, b = _normalize_mass(source), _normalize_mass(target)
    y, x = (torch.arange(length, dtype=a.dtype, device=a.device) for length in a.shape[1:])
    y_kernel, x_kernel = (
        torch.exp(-0.5 * (t - t[:, None]) ** 2).clamp_min(KERNEL_FLOOR) for t in (y, x)
    )

    def blur(images: Tensor) -> Tensor:
        return torch.bmm(y_kernel.expand(len(images), -1, -1), images @ x_kernel)

    def compute_destinations(v: Tensor) -> Tensor:
        return torch.stack([blur(v * x), blur(v * y[:, None])], dim=3) / blur(v)[..., None]

    with torch.no_grad():
        self_u = _solve_symmetric_scaling(blur, a)
        u, v, residual = _run_sinkhorn(
            blur, blur, a, b, self_u, b / blur(self_u), max_residual=get_tolerance(a.dtype)
        )
    if a.requires_grad or b.requires_grad:
        v = _attach_scaling_gradient(blur, a, b, u, v)
        self_u = _attach_scaling_gradient(blur, a, a, self_u, self_u)
    return a, compute_destinations(v) - compute_destinations(self_u), residual


def compute_grid_divergence(
    source: Tensor, target: Tensor, blur: float, max_residual: float
) -> tuple[Tensor, Tensor]:
    """Return the Sinkhorn divergences `(B,)` between float64 `(B, h, w)` images, and residuals.

    The cost is half the squared distance, and it and `blur` are in cells. The divergence is that
    of the images with their centroids aligned, plus the cost of the shift. By the envelope theorem
    its gradient is the dual potentials, so the backward pass solves nothing.
    """
    a, b = _normalize_mass(source), _normalize_mass(target)
    y, x = (torch.arange(length, dtype=a.dtype, device=a.device) for length in a.shape[1:])
    shift = torch.stack([(b - a).sum(2) @ y, (b - a).sum(1) @ x], dim=1)

    def make_kernels(shift: Tensor) -> list[Tensor]:
        offsets = (t - t[:, None] - s[:, None, None] for t, s in zip((y, x), shift.T, strict=True))
        return [torch.exp(-0.5 * (d / blur) ** 2).clamp_min(KERNEL_FLOOR_64) for d in offsets]

    def multiply(images: Tensor, y_kernel: Tensor, x_kernel: Tensor) -> Tensor:
        return y_kernel @ images @ x_kernel.mT

    def multiply_transposed(images: Tensor, y_kernel: Tensor, x_kernel: Tensor) -> Tensor:
        return y_kernel.mT @ images @ x_kernel

    with torch.no_grad():
        self_kernels, kernels = make_kernels(torch.zeros_like(shift)), make_kernels(shift)
        self_u, self_v = (_solve_symmetric_scaling(multiply, m, *self_kernels) for m in (a, b))
        u, _, residual = _run_sinkhorn(
            multiply, multiply_transposed, a, b, self_u, self_v, *kernels, max_residual=max_residual
        )
        f, g = (u / self_u).log_(), (b / multiply_transposed(u, *kernels) / self_v).log_()
    return blur**2 * (a * f + b * g).sum((1, 2)) + shift.square().sum(1) / 2, residual


def pool_cells(images: Tensor, cell_size: int) -> Tensor:
    """Average `(B, H, W)` over square cells, padding partial cells with 0."""
    padding = (0, -images.shape[2] % cell_size, 0, -images.shape[1] % cell_size)
    return F.avg_pool2d(F.pad(images, padding) if any(padding) else images, cell_size)


def _run_sinkhorn(
    multiply: KernelProduct,
    multiply_transposed: KernelProduct,
    a: Tensor,
    b: Tensor,
    u: Tensor,
    v: Tensor,
    *operands: Tensor,
    max_residual: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the converged u and v, and the residuals. `multiply(v, *operands)` is `K @ v`."""

    def relax(old: Tensor, new: Tensor) -> Tensor:
        return torch.maximum(old.lerp(new, OVER_RELAXATION), new.mul_(MIN_UPDATE_RATIO))

    def step(
        u: Tensor, v: Tensor, a: Tensor, b: Tensor, *operands: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        for _ in range(STEPS_PER_CHECK):
            u = relax(u, a / multiply(v, *operands))
            v = relax(v, b / multiply_transposed(u, *operands))
        # The residual is that of the returned plan, whose source marginal is exact.
        marginal = v * multiply_transposed(a / multiply(v, *operands), *operands)
        return [u, v], (marginal - b).abs().flatten(1).sum(1)

    max_rounds = MAX_STEPS // STEPS_PER_CHECK
    (_, v), residual = converge(step, [u, v], [a, b, *operands], max_residual, max_rounds)
    return a / multiply(v, *operands), v, residual


def _solve_symmetric_scaling(multiply: KernelProduct, a: Tensor, *operands: Tensor) -> Tensor:
    """Return u = v of the plan from a to itself. Geometric averaging finds it in a few steps."""

    def step(u: Tensor, a: Tensor, *operands: Tensor) -> tuple[list[Tensor], Tensor]:
        for _ in range(STEPS_PER_CHECK):
            u = (u * a / multiply(u, *operands)).sqrt_()
        return [u], (u * multiply(u, *operands) - a).abs().flatten(1).sum(1)

    max_rounds = MAX_STEPS // STEPS_PER_CHECK
    (u,), _ = converge(
        step, [a.sqrt()], [a, *operands], get_tolerance(a.dtype), max_rounds, usual=1
    )
    return u


def _multiply_transposed(u: Tensor, kernel: Tensor) -> Tensor:
    return (u[:, None] @ kernel)[:, 0]


def _multiply(v: Tensor, kernel: Tensor) -> Tensor:
    return _multiply_transposed(v, kernel.mT)


def _scale_kernel(
    a: Tensor, b: Tensor, kernel: Tensor, max_residual: float
) -> tuple[Tensor, Tensor]:
    """Scale `kernel` in place to the marginals a and b; return it and the residuals."""
    v = torch.ones_like(b)
    u = a / _multiply(v, kernel)
    u, v, residual = _run_sinkhorn(
        _multiply, _multiply_transposed, a, b, u, v, kernel, max_residual=max_residual
    )
    return kernel.mul_(u[:, :, None]).mul_(v[:, None]), residual


def _compute_annealed_plan(a: Tensor, b: Tensor, cost: Tensor, blur: float) -> Tensor:
    """Return an approximate float64 plan from geomloss's log-domain solver.

    That runs a fixed schedule and does not converge. Used as a kernel, its plan has the same
    solution as the original kernel, with scalings that do not overflow.
    """
    from geomloss.ot import solve_batch

    result = solve_batch(cost, a=a, b=b, reg=blur, max_iter=ANNEALING_STEPS)
    exponent = (result.potential_a[:, :, None] + result.potential_b[:, None] - cost) / blur
    return exponent.log_softmax(2).clamp_min_(-MAX_EXPONENT_64).exp_()


def _compute_exact_plan(a: Tensor, b: Tensor, cost: Tensor) -> Tensor:
    try:
        import ot
    except ImportError:
        raise GaitError("blur=0 is the exact EMD, which needs POT: pip install pot") from None
    problems = zip(*(x.double().cpu() for x in (a, b, cost)), strict=True)
    plans = [
        ot.emd((p / p.sum()).numpy(), (q / q.sum()).numpy(), c.numpy()) for p, q, c in problems
    ]
    return torch.stack([torch.from_numpy(plan) for plan in plans]).to(cost)


def _compute_point_distances(x: Tensor, y: Tensor) -> Tensor:
    dx, dy = (x[:, :, None, axis] - y[:, None, :, axis].contiguous() for axis in (0, 1))
    return dx.square_().addcmul_(dy, dy).sqrt_()


def _normalize_mass(images: Tensor) -> Tensor:
    total = images.sum((1, 2), keepdim=True)
    mass = images / torch.where(total > 0, total, 1) + MASS_FLOOR / images[0].numel()
    return mass / mass.sum((1, 2), keepdim=True)


def _attach_scaling_gradient(
    blur: KernelProduct, a: Tensor, b: Tensor, u: Tensor, v: Tensor
) -> Tensor:
    """Return v, differentiable in a and b. The unknowns are the logarithms of u and v."""
    scalings = torch.stack([u, v], dim=1)

    def multiply_plan(values: Tensor, scalings: Tensor) -> Tensor:
        return scalings * blur((scalings * values).flip(1).flatten(0, 1)).view_as(values)

    marginals = multiply_plan(torch.ones_like(scalings), scalings)

    def multiply_hessian(values: Tensor, scalings: Tensor, marginals: Tensor) -> Tensor:
        return multiply_plan(values, scalings).addcmul_(marginals, values)

    def precondition(values: Tensor, _: Tensor, marginals: Tensor) -> Tensor:
        return values / marginals

    def solve(gradient: Tensor) -> Tensor:
        # Scaling u up and v down changes nothing, so the Hessian is singular in that direction.
        # Remove the component that rounding leaves there.
        rhs = gradient - marginals * gradient.sum((2, 3), keepdim=True)
        operands = scalings, marginals
        return solve_conjugate_gradients(multiply_hessian, precondition, rhs, *operands)[0]

    residual = torch.stack([a, b], dim=1) - marginals
    return v * attach_implicit_gradient(torch.zeros_like(scalings), residual, solve)[:, 1].exp()
