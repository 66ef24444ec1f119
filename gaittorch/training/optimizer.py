"""The optimizer and learning-rate schedule that both networks are trained with."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.overrides import TorchFunctionMode


class MuonWithAdamW:
    """Muon for weight matrices, as it converges faster in short runs, and AdamW for the rest.

    The learning rate rises linearly, stays constant, and decays linearly to zero at `step_count`.

    Args:
        warmup_fraction, decay_fraction: The fractions of the steps in which it rises and decays.
        mixed_precision: Whether Muon orthogonalizes in bfloat16.
        adamw_prefixes: Name prefixes of matrices that also use AdamW.
    """

    def __init__(
        self,
        network: nn.Module,
        step_count: int,
        *,
        learning_rate: float,
        weight_decay: float,
        warmup_fraction: float,
        decay_fraction: float,
        mixed_precision: bool,
        adamw_prefixes: tuple[str, ...] = (),
    ) -> None:
        self._precision_context = nullcontext if mixed_precision else _DisableBfloat16
        self._muon_weights: list[Tensor] = []
        adamw_weights: list[Tensor] = []
        for name, weight in network.named_parameters():
            uses_muon = weight.ndim > 1 and not name.startswith(adamw_prefixes)
            (self._muon_weights if uses_muon else adamw_weights).append(weight)
        # Muon accepts only 2-D parameters, so it updates flattened views.
        self._matrices = [weight.detach().view(len(weight), -1) for weight in self._muon_weights]
        self._optimizers: dict[str, torch.optim.Optimizer] = {
            "muon": torch.optim.Muon(
                self._matrices, learning_rate, weight_decay, adjust_lr_fn="match_rms_adamw"
            ),
            "adamw": torch.optim.AdamW(adamw_weights, learning_rate, weight_decay=0),
        }
        self._compute_lr_factor = lambda step: min(
            1, (step + 1) / step_count / warmup_fraction, (1 - step / step_count) / decay_fraction
        )
        self._start_schedules(0)

    def step(self) -> None:
        """Update the weights from their gradients, and advance the schedule."""
        for matrix, weight in zip(self._matrices, self._muon_weights, strict=True):
            matrix.grad = None if weight.grad is None else weight.grad.flatten(1)
        for scheduler in self._schedulers:
            with self._precision_context():
                scheduler.optimizer.step()
            scheduler.step()

    def state_dict(self) -> dict[str, Tensor]:
        """Return the moments as a flat mapping, which safetensors can store."""
        return {
            f"{kind}.{index}.{name}": value
            for kind, optimizer in self._optimizers.items()
            for index, moments in optimizer.state_dict()["state"].items()
            for name, value in moments.items()
        }

    def load_state_dict(self, state: Mapping[str, Tensor], completed_steps: int) -> None:
        moments: dict[str, dict[int, dict[str, Tensor]]] = {kind: {} for kind in self._optimizers}
        for key, value in state.items():
            kind, index, name = key.split(".")
            moments[kind].setdefault(int(index), {})[name] = value
        for kind, optimizer in self._optimizers.items():
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments[kind]})
        self._start_schedules(completed_steps)

    def _start_schedules(self, completed_steps: int) -> None:
        self._schedulers = [
            LambdaLR(optimizer, self._compute_lr_factor, last_epoch=completed_steps - 1)
            for optimizer in self._optimizers.values()
        ]


class _DisableBfloat16(TorchFunctionMode):
    """Turns a conversion to bfloat16 into a copy.

    torch's Muon has no precision parameter, and on a CPU without bfloat16 instructions it would
    take longer than the rest of the training step.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is Tensor.to and kwargs and kwargs.get("dtype") == torch.bfloat16:
            return args[0].clone()
        return func(*args, **kwargs or {})
