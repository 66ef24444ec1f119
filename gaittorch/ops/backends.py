"""Device selection, and every code path that differs between CUDA and the CPU.

A CPU special case stays only if a whole job takes a tenth longer without it. The figures beside
them are CPU times of one thread on an AMD Zen 3, with torch 2.16.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gaittorch.errors import GaitError

# On a CPU a chunk should fit in the cache. On a GPU its work should outweigh its kernel launches.
CPU_CHUNK_BYTES = 32 * 2**20
CUDA_CHUNK_BYTES = 2 * 2**30
CUDA_MEMORY_DIVISOR = 8  # a chunk takes at most the GPU's memory divided by this
READ_AHEAD_DIVISOR = 4  # buffered input takes at most a chunk divided by this
MAX_BATCHED_EIGH_ROWS = 32  # above this, eigh on CUDA processes one matrix at a time
MAX_GRID_SAMPLES = 2**15  # images in one `grid_sample`; cuDNN rejects twice as many
MATRIX_PRODUCTS = {"matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "tensordot", "linear"}

type Device = str | torch.device | None


def resolve_device(device: Device) -> torch.device:
    """Return `device` if it exists. None means CUDA if it is available, and otherwise the CPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if str(device) != "cpu":
        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        available = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
        if str(device) not in available:
            raise GaitError(f"there is no device '{device}'; available: {', '.join(available)}")
    return torch.device(device)


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    is_native = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return is_native and torch.backends.mkldnn.is_available()


def check_float64(device: torch.device, operation: str) -> None:
    if device.type == "mps":
        raise GaitError(
            f"{operation} needs float64, which device 'mps' lacks; move its input with .cpu()"
        )


def disable_tf32(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context in which `MATRIX_PRODUCTS` keep float32 precision even if TF32 is allowed.

    They then run in float64. torch's flag is not changed, because other threads share it.
    Convolutions are unaffected: they follow cuDNN's own flag, which allows TF32 by default.
    """
    return _Float64Products() if _is_tf32_allowed(device) else nullcontext()


def _is_tf32_allowed(device: torch.device) -> bool:
    return device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"


class _Float64Products(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = func.__name__, dict(kwargs or {})
        operands = [*args, *kwargs.values()] if name.strip("_") in MATRIX_PRODUCTS else []
        if {value.dtype for value in operands if isinstance(value, Tensor)} != {torch.float32}:
            return func(*args, **kwargs)
        is_in_place = name.endswith("_") and not name.startswith("_")
        target = args[0] if is_in_place else kwargs.pop("out", None)
        kwargs = {key: _to_float64(value) for key, value in kwargs.items()}
        product = func(*map(_to_float64, args), **kwargs)
        return product.float() if target is None else target.copy_(product)


def _to_float64(value: Any) -> Any:
    return value.double() if isinstance(value, Tensor) else value


def get_chunk_bytes(device: torch.device) -> int:
    """Return the working memory of one chunk.

    Chunks determine the order of sums, so this depends on total memory and never on free memory.
    """
    if device.type == "cuda":
        total_bytes = torch.cuda.get_device_properties(device).total_memory
        return min(CUDA_CHUNK_BYTES, total_bytes // CUDA_MEMORY_DIVISOR)
    _raise_mmap_threshold()
    return CPU_CHUNK_BYTES


@cache
def _raise_mmap_threshold() -> None:
    """Free a chunk-sized block, after which glibc reuses such blocks instead of unmapping them.

    Without this, fitting and querying `GaitFusion` on 16 raw sequences takes 1.3 times as long.
    """
    np.empty(CPU_CHUNK_BYTES - 2**16, dtype=np.uint8)


def get_steps_per_sync(device: torch.device, on_cuda: int) -> int:
    """Return a loop's iterations between convergence checks, each of which synchronizes a GPU."""
    return on_cuda if device.type == "cuda" else 1


def get_read_ahead_bytes(device: torch.device) -> int:
    """Return how much input to buffer, so that the host inspects it in one synchronization."""
    return 0 if device.type == "cpu" else get_chunk_bytes(device) // READ_AHEAD_DIVISOR


def is_launch_bound(work_bytes: int, device: torch.device) -> bool:
    """Whether the work is so small that one padded batch beats several exact ones."""
    return device.type == "cuda" and work_bytes <= get_chunk_bytes(device)


def is_eigh_slow(matrices: Tensor) -> bool:
    return matrices.is_cuda and matrices.shape[-1] > MAX_BATCHED_EIGH_ROWS


def transfer(rows: Tensor | Sequence[Tensor], device: torch.device) -> Tensor:
    """Return a tensor, or the stack of tensors of one shape and dtype, on `device`."""
    first = rows[0]
    if not (first.is_cpu and device.type == "cuda"):
        if not isinstance(rows, Tensor):
            rows = torch.stack(list(rows), out=allocate_tensor((len(rows), *first.shape), first))
        return rows.to(device)
    # Each chunk is staged in pinned memory while the previous one is being copied.
    output = first.new_empty((len(rows), *first.shape), device=device)
    step = max(1, CPU_CHUNK_BYTES // max(1, first.nbytes))
    for start in range(0, len(rows), step):
        source, target = rows[start : start + step], output[start : start + step]
        staged = torch.empty(target.shape, dtype=first.dtype, device="cpu", pin_memory=True)
        if isinstance(source, Tensor):
            staged.copy_(source)
        else:
            torch.stack(list(source), out=staged)
        target.copy_(staged, non_blocking=True)
    return output


def copy_to_host(tensors: Sequence[Tensor]) -> list[NDArray[Any]]:
    """Convert tensors that differ only in length to arrays, with at most one synchronization."""
    if tensors[0].is_cpu:
        return [tensor.detach().numpy() for tensor in tensors]
    concatenated = torch.cat(list(tensors)).detach().cpu()
    return [tensor.numpy() for tensor in concatenated.split([*map(len, tensors)])]


def add_rows(total: Tensor, index: Tensor, rows: Tensor) -> None:
    """Do `total.index_add_(0, index, rows)`. On CUDA a matrix product makes it deterministic."""
    if len(total) == 1:
        total += rows if len(rows) == 1 else rows.sum(0)
    elif total.is_cuda:
        one_hot = index == torch.arange(len(total), device=index.device)[:, None]
        total += torch.tensordot(one_hot.to(rows.dtype), rows, 1)
    else:
        total.index_add_(0, index, rows)


def allocate_tensor(shape: Sequence[int], like: Tensor) -> Tensor:
    """Return `like.new_empty(shape)`, on a CPU through NumPy, whose huge pages fault less often.

    Without this, `gaittorch benchmark` takes 1.1 times as long.
    """
    if not like.is_cpu or 0 in shape:
        return like.new_empty(shape)
    memory = torch.from_numpy(np.empty(math.prod(shape) * like.itemsize, dtype=np.uint8))
    return memory.view(like.dtype).view(shape)


def compute_xlogx(values: Tensor) -> Tensor:
    """Return `x log x`, which is 0 at 0.

    `torch.xlogy` is not vectorized on a CPU: with it, `propose_scales` takes 1.3 times as long.
    """
    if values.is_cpu:
        return values.clamp_min(torch.finfo(values.dtype).tiny).log_().mul_(values)
    return torch.xlogy(values, values)


def sort_values(values: Tensor) -> Tensor:
    """Sort along the last axis.

    With torch's CPU sort, `evaluate_embeddings` of 2,000 x 2,000 pairs takes 6 times as long.
    """
    values = values.detach().contiguous()
    if values.is_cpu and values.dtype != torch.bfloat16:
        return torch.from_numpy(np.sort(values.numpy()))
    return values.sort().values


def find_nonzero(mask: Tensor) -> Tensor:
    """Return the indices at which a bool vector is true.

    With torch's CPU `nonzero`, `align` takes 1.2 times as long.
    """
    if mask.is_cpu:
        return torch.from_numpy(np.flatnonzero(mask.numpy()))
    return mask.nonzero()[:, 0]


def exact_dtype(like: Tensor) -> torch.dtype:
    """Return float64 if `like` is float64 or TF32 is allowed on its device, and else float32.

    Differentiable solvers use it, since `disable_tf32` does not reach their backward pass.
    """
    is_float64 = like.dtype == torch.float64 or _is_tf32_allowed(like.device)
    return torch.float64 if is_float64 else torch.float32
