"""Batched iterative solvers, and implicit differentiation of their solutions."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gaittorch.errors import GaitWarning
from gaittorch.ops.backends import get_steps_per_sync

type StepFunction = Callable[..., tuple[Sequence[Tensor], Tensor]]

# The host first synchronizes with a GPU after the rounds that nearly every problem needs, and then
# after each further quarter of the completed rounds. So at most that quarter is wasted.
FIRST_SYNC_ROUNDS = 3
SYNC_INTERVAL_DIVISOR = 4
CG_STEPS_PER_CHECK = 4
CG_MAX_STEPS = 2000


def get_tolerance(dtype: torch.dtype) -> float:
    """Return the square root of the machine epsilon: 3.5e-4 in float32, 1.5e-8 in float64."""
    return float(torch.finfo(dtype).eps ** 0.5)


def converge(
    step: StepFunction,
    state: Sequence[Tensor],
    constants: Sequence[Tensor],
    max_residual: float,
    max_rounds: int,
    *,
    usual: int = FIRST_SYNC_ROUNDS,
) -> tuple[list[Tensor], Tensor]:
    """Repeat `state, residual = step(*state, *constants)`, and return the last of both.

    Every tensor has one row per problem. A problem stops once its residual is at most
    `max_residual`, so its result depends neither on the other problems nor on `usual`, the number
    of rounds that a GPU runs before the first synchronization.
    """
    device, problem_count, completed = state[0].device, len(state[0]), 0
    outputs = [torch.empty_like(x) for x in state] + [state[0].new_empty(problem_count)]
    active = torch.arange(problem_count, device=device)
    with torch.no_grad():
        while len(active):
            round_count = max(1, completed // SYNC_INTERVAL_DIVISOR) if completed else usual
            round_count = get_steps_per_sync(device, min(round_count, max_rounds - completed))
            *state, residual = _run_rounds(step, state, constants, max_residual, round_count)
            completed += round_count
            can_continue = completed < max_rounds
            pending = (residual > max_residual).nonzero()[:, 0] if can_continue else active[:0]
            if len(pending) == 0 and len(active) == problem_count:
                return state, residual  # all stop together, so there is nothing to gather
            if len(pending) < len(active):
                for output, rows in zip(outputs, [*state, residual], strict=True):
                    output.index_copy_(0, active, rows)
                active = active[pending]
                if len(pending):
                    state = [x.index_select(0, pending) for x in state]
                    constants = [x.index_select(0, pending) for x in constants]
    return outputs[:-1], outputs[-1]


def _run_rounds(
    step: StepFunction,
    state: Sequence[Tensor],
    constants: Sequence[Tensor],
    max_residual: float,
    round_count: int,
) -> list[Tensor]:
    """Return `[*state, residual]` after `round_count` rounds, freezing converged problems."""
    state, residual = step(*state, *constants)
    current = [*state, residual]
    for _ in range(round_count - 1):
        # `step` may work in place.
        state, residual = step(*(x.clone() for x in current[:-1]), *constants)
        is_pending = current[-1] > max_residual
        current = [
            torch.where(is_pending.view(-1, *[1] * (new.ndim - 1)), new, old)
            for new, old in zip([*state, residual], current, strict=True)
        ]
    return current


def check_convergence(stage: str, residuals: Tensor, max_residual: float) -> None:
    """Issue a `GaitWarning` if any residual is NaN or above `max_residual`."""
    if failure_count := int((~(residuals <= max_residual)).sum()):
        message = (
            f"{stage} did not converge in {failure_count} of {len(residuals)} cases; the largest "
            f"residual is {float(residuals.max()):.1e}, expected at most {max_residual:.1e}"
        )
        warnings.warn(GaitWarning(message, kind=stage), stacklevel=2)


def solve_conjugate_gradients(
    multiply: Callable[..., Tensor],
    precondition: Callable[..., Tensor],
    rhs: Tensor,
    *operands: Tensor,
) -> tuple[Tensor, Tensor]:
    """Solve `multiply(x, *operands) = rhs` for each row; return x and the relative residuals.

    The systems are symmetric positive semi-definite, and `precondition(r, *operands)` applies a
    positive definite approximation of their inverse.
    """
    tiny = torch.finfo(rhs.dtype).tiny

    def compute_dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).flatten(1).sum(1).view(-1, *[1] * (rhs.ndim - 1))

    # As in the literature: r is the residual, z the preconditioned one, and p the search direction.
    def step(
        x: Tensor, r: Tensor, p: Tensor, rz: Tensor, initial_rz: Tensor, *operands: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        for _ in range(CG_STEPS_PER_CHECK):
            product = multiply(p, *operands)
            curvature = compute_dot(p, product)
            step_size = torch.where(curvature > tiny, rz / curvature, 0)
            x.addcmul_(p, step_size)
            z = precondition(r.addcmul_(product, step_size, value=-1), *operands)
            rz, previous_rz = compute_dot(r, z), rz
            p = z.addcmul_(p, rz / previous_rz.clamp_min(tiny))
        return [x, r, p, rz], (rz / initial_rz).sqrt().view(-1)

    direction = precondition(rhs, *operands)
    rz = compute_dot(rhs, direction)
    (solution, *_), residual = converge(
        step,
        [torch.zeros_like(rhs), rhs.clone(), direction, rz],
        [rz.clamp_min(tiny), *operands],
        get_tolerance(rhs.dtype),
        CG_MAX_STEPS // CG_STEPS_PER_CHECK,
    )
    return solution, residual


def attach_implicit_gradient(
    solution: Tensor, residual: Tensor, solve: Callable[[Tensor], Tensor]
) -> Tensor:
    """Make a solution computed without autograd differentiable, by the implicit function theorem.

    `residual` is the equation's differentiable residual at `solution`. Its Jacobian in the solution
    is minus a symmetric matrix, whose inverse `solve` applies. No iteration is stored.
    """
    return solution + _SolveInBackward.apply(residual, solve)


class _SolveInBackward(torch.autograd.Function):
    @staticmethod
    def forward(residual: Tensor, solve: Callable[[Tensor], Tensor]) -> Tensor:
        return torch.zeros_like(residual)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.solve = inputs[1]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        with torch.autocast(gradients[0].device.type, enabled=False):
            return ctx.solve(gradients[0]), None
