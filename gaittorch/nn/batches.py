"""Input handling common to the layers, and custom operators for data-dependent control flow."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gaittorch.errors import GaitError
from gaittorch.models.iospm.flow import normalize_intensity

type Lengths = Tensor | Sequence[int] | None
type OperatorFunction = Callable[[list[Tensor], list[float]], Tensor]


def register_operator(
    name: str, get_shape: Callable[[list[Tensor]], Sequence[int]], *, gradient_count: int = 1
) -> Callable[[OperatorFunction], OperatorFunction]:
    """Decorate `function(tensors, settings)`, so that it ignores autocast and compiles to one node.

    Under `torch.compile` it is the custom operator `gaittorch::<name>`, whose backward pass reruns
    the function and so saves only `tensors`. In eager mode, autograd traces it as usual.

    Args:
        name: The operator's name.
        get_shape: Returns the output shape. The dtype and device are those of the first tensor.
        gradient_count: The number of leading tensors that get a gradient.
    """

    def decorate(function: OperatorFunction) -> OperatorFunction:
        def run(tensors: list[Tensor], settings: list[float]) -> Tensor:
            with torch.autocast(tensors[0].device.type, enabled=False):
                return function(tensors, settings)

        @torch.library.custom_op(f"gaittorch::{name}", mutates_args=())
        def forward(tensors: list[Tensor], settings: list[float]) -> Tensor:
            return run([tensor.detach() for tensor in tensors], settings).contiguous()

        @torch.library.custom_op(f"gaittorch::{name}_backward", mutates_args=())
        def compute_vjp(grad: Tensor, tensors: list[Tensor], settings: list[float]) -> list[Tensor]:
            variables, constants = tensors[:gradient_count], tensors[gradient_count:]
            # Inside an operator, only torch.func can differentiate.
            with torch.autocast(grad.device.type, enabled=False):
                _, vjp, *_ = torch.func.vjp(
                    lambda *inputs: function([*inputs, *constants], settings), *variables
                )
                return [gradient.contiguous() for gradient in vjp(grad)]

        def setup_context(ctx: Any, inputs: tuple[list[Tensor], Any], output: Tensor) -> None:
            ctx.save_for_backward(*inputs[0])
            ctx.settings = inputs[1]

        def backward(ctx: Any, grad: Tensor) -> tuple[list[Tensor | None], None]:
            tensors = list(ctx.saved_tensors)
            gradients = compute_vjp(grad, tensors, ctx.settings)
            return gradients + [None] * len(tensors[gradient_count:]), None

        forward.register_fake(lambda tensors, _: tensors[0].new_empty(get_shape(tensors)))
        compute_vjp.register_fake(
            lambda _, tensors, __: [x.new_empty(x.shape) for x in tensors[:gradient_count]]
        )
        forward.register_autograd(backward, setup_context=setup_context)

        def call(tensors: list[Tensor], settings: list[float]) -> Tensor:
            return (forward if torch.compiler.is_compiling() else run)(tensors, settings)

        return call

    return decorate


def promote_to_float(values: Tensor) -> Tensor:
    """Promote to float32, or keep float64."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def cast_like_input(output: Tensor, inputs: Tensor) -> Tensor:
    """Cast `output` to the dtype of `inputs` if that is floating point, else to float32."""
    return output.to(inputs.dtype if inputs.is_floating_point() else torch.float32)


def prepare_batch(walks: Tensor, lengths: Lengths) -> Tensor:
    """Return `(B, T, H, W)` in float32 or float64, with the foreground at 1 and zeroed padding."""
    if walks.ndim != 4 or 0 in walks.shape:
        raise GaitError(
            f"walks must be a non-empty batch (B, T, H, W) with no channel axis, found shape "
            f"{tuple(walks.shape)}; pass a single sequence as sequence[None]"
        )
    walks = promote_to_float(walks)
    if lengths is not None:
        # OpenGait's lengths are (1, B).
        lengths = torch.as_tensor(lengths, device=getattr(lengths, "device", "cpu")).flatten()
        if lengths.is_floating_point() or lengths.dtype == torch.bool:
            raise GaitError(f"lengths must be integers, not {lengths.dtype}")
        # Unlike `len`, a shape stays symbolic in an exported graph.
        is_packed = walks.shape[0] != lengths.shape[0]
        if is_packed and len(walks) != 1:
            raise GaitError(f"lengths has size {len(lengths)}, expected batch size {len(walks)}")
        if is_packed or not torch.compiler.is_exporting():
            lengths = _check_lengths([lengths, walks.detach()], [])
        else:  # without a custom operator, the graph runs where gaittorch is not installed
            # An invalid length selects index -1. That is out of range for torch, which raises.
            # ONNX accepts it, and the mask below then has the effect of clamping the length.
            is_invalid = (lengths < 0) | (lengths > walks.shape[1])
            lengths = lengths + lengths.new_zeros(1).index_select(0, -is_invalid.long())
        if is_packed:
            walks = _unpack_frames(walks[0], lengths)
        time = torch.arange(walks.shape[1], device=walks.device)
        walks = torch.where((time < lengths.to(walks.device)[:, None])[..., None, None], walks, 0)
    return normalize_intensity(walks)


def find_filled_frames(frames: Tensor) -> Tensor:
    """Return the mask of non-blank `(..., H, W)`. NaN counts as filled, so that it propagates."""
    return ~(frames.detach().amax((-2, -1)) <= 0)


def find_valid_pairs(sequences: Tensor) -> Tensor:
    """Return the mask `(B, T - 1)` of consecutive frames of which neither is blank."""
    is_filled = find_filled_frames(sequences)
    return is_filled[:, :-1] & is_filled[:, 1:]


@register_operator("checked_lengths", lambda tensors: tensors[0].shape, gradient_count=0)
def _check_lengths(tensors: list[Tensor], _: list[float]) -> Tensor:
    """Return a copy of the lengths. As an operator, it can raise from inside a compiled graph."""
    lengths, sequences = tensors
    (batch_size, frame_count), values = sequences.shape[:2], lengths.tolist()
    is_consistent = len(values) == batch_size or sum(values) == frame_count
    if not (is_consistent and all(0 <= length <= frame_count for length in values)):
        raise GaitError(
            f"lengths must be from 0 to T in a padded batch, or sum to T in a packed batch; "
            f"found {values} with T={frame_count}"
        )
    return lengths.clone()


def _unpack_frames(frames: Tensor, lengths: Tensor) -> Tensor:
    max_length = int(lengths.max().clamp_min(2))
    torch._check(max_length >= 2)  # the motion layers test this; a compiler cannot infer it
    time = torch.arange(max_length, device=lengths.device)
    indices = (lengths.cumsum(0) - lengths)[:, None] + time
    return frames[indices.clamp_max(len(frames) - 1).to(frames.device)]
