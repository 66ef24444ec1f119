"""Simulate a GPU with CPU tensors, so that GPU code paths can be tested and counted without one.

The tensors report the GPU as their device, raise an error when mixed with host tensors or converted
to NumPy, and round matrix products where TF32 is enabled. Backward passes are not checked, and
autocast has no effect.
"""

import inspect
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE_PROPERTIES = SimpleNamespace(total_memory=80 * 2**30)
READ_METHODS = {"item", "tolist", "__bool__", "__int__", "__index__", "__float__", "__format__"}
CROSS_DEVICE_METHODS = {"copy_", "expand_as", "view_as", "__set__"}
CROSS_DEVICE_METHODS |= {"_has_compatible_shallow_copy_type"}
MATMUL_OPS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_"}
# These synchronize: the host needs their result's size or value, or checks their status.
SYNC_OPS = {"nonzero", "equal", "bincount", "masked_select", "_local_scalar_dense"}
SYNC_OPS |= {"_unique2", "unique_consecutive", "unique_dim"}
SYNC_OPS |= {"_linalg_eigh", "_linalg_svd", "_linalg_check_errors"}
NO_KERNEL_OPS = {"_unsafe_view", "_local_scalar_dense", "_linalg_check_errors", "resize_", "set_"}
NO_KERNEL_OPS |= {"empty", "empty_like", "empty_strided", "new_empty", "promote_types"}


def find_tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in find_tensors(item)]
    return [value] if torch.is_tensor(value) else []


@contextmanager
def simulate_gpu(device_type="cuda", record: Callable[[str, str], None] = lambda event, name: None):
    """Yield a simulated device of type "cuda", or "mps", which has no float64.

    `record` is called with an event and an operation name. The event is "operation" on the device,
    "read" for a synchronization, or "host operation".
    """
    return_values = {
        "is_available": True,
        "device_count": 1,
        "get_device_properties": DEVICE_PROPERTIES,
    }
    return_values |= {"device": nullcontext(), "is_bf16_supported": False}
    with ExitStack() as stack:
        _clear_device_caches()
        stack.callback(_clear_device_caches)
        for name, return_value in return_values.items() if device_type == "cuda" else ():
            stack.enter_context(mock.patch.object(torch.cuda, name, return_value=return_value))
        # Optimizers ask whether a CUDA graph is being captured.
        stream = SimpleNamespace(is_capturing=lambda: False)
        stack.enter_context(mock.patch("torch.accelerator.current_stream", return_value=stream))
        tracker = stack.enter_context(_DeviceTracker(torch.device(device_type, 0), record))
        stack.enter_context(_KernelRecorder(tracker))
        yield tracker.device


def _clear_device_caches():
    """A network that is cached for "cuda:0" is valid for only one device, real or simulated."""
    modules = [module for name, module in sys.modules.items() if name.startswith("gaittorch.")]
    for value in (value for module in modules for value in vars(module).values()):
        if hasattr(type(value), "cache_clear") and "device" in inspect.signature(value).parameters:
            value.cache_clear()


class _DeviceTracker(TorchFunctionMode):
    """Tracks which storages are on the device, and enforces the device's rules on each call."""

    def __init__(self, device, record):
        super().__init__()
        self.device, self.record = device, record
        self.storages = weakref.WeakSet()
        self.active_call = None  # the name of the device call in progress

    def is_on_device(self, tensor):
        return tensor.untyped_storage() in self.storages

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        if name == "__get__" and self.is_on_device(args[0]):
            overrides = {"device": self.device, "is_cpu": False, f"is_{self.device.type}": True}
            if func.__self__.__name__ == "grad":
                return self._run_call(True, name, func, args, kwargs)
            if func.__self__.__name__ in overrides:
                return overrides[func.__self__.__name__]
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move_tensor(name, args[0], args[1:], kwargs)
        kwargs.pop("pin_memory", None)
        tensors = find_tensors([*args, *kwargs.values()])
        on_device = any(map(self.is_on_device, tensors))
        if kwargs.get("device") is not None:
            if name == "as_tensor" and tensors:
                return self._move_tensor("to", args[0], (), kwargs)
            on_device = torch.device(kwargs["device"]).type == self.device.type
            if on_device:
                kwargs["device"] = "cpu"
        elif name in CROSS_DEVICE_METHODS:
            if name == "copy_" and on_device and not self.is_on_device(args[0]):
                self.record("read", name)
            on_device = self.is_on_device(args[0])
        elif on_device:
            self._check_devices(name, args, tensors)
        if on_device and "generator" in kwargs:
            raise RuntimeError(f"{name}: a generator on the CPU cannot sample for {self.device}")
        if on_device and name in READ_METHODS:
            self.record("read", name)
        return self._run_call(on_device, name, func, args, kwargs)

    def _check_devices(self, name, args, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        if name in ("__getitem__", "__setitem__"):
            indices = [index for index in find_tensors(args[1]) if index.ndim]
            if not indices:
                return  # a slice can be assigned from any device
            # Host indices may index a device tensor, but not the reverse.
            tensors = find_tensors([args[0], *args[2:]])
        if name != "new_tensor" and any(x.ndim and not self.is_on_device(x) for x in tensors):
            raise RuntimeError(f"{name}: found at least two devices, {self.device} and cpu")

    def _move_tensor(self, name, tensor, args, kwargs):
        on_device = {"cpu": False, "cuda": True}.get(name, self.is_on_device(tensor))
        dtype = tensor.dtype
        for value in [*args, *kwargs.values()]:
            if torch.is_tensor(value):
                on_device, dtype = self.is_on_device(value), value.dtype
            elif isinstance(value, torch.dtype):
                dtype = value
            elif isinstance(value, str | torch.device):
                on_device = torch.device(value).type == self.device.type
        is_transfer = on_device != self.is_on_device(tensor)
        if is_transfer and not on_device:
            self.record("read", name)
        copy = is_transfer or kwargs.get("copy", False)
        return self._run_call(on_device, name, torch.Tensor.to, (tensor, dtype), {"copy": copy})

    def _run_call(self, on_device, name, func, args, kwargs):
        self.active_call = name if on_device else None
        try:
            result = func(*args, **kwargs)
        finally:
            self.active_call = None
        for tensor in find_tensors(result) if on_device else ():
            if self.device.type == "mps" and tensor.dtype == torch.float64:
                raise TypeError(f"{name}: the MPS framework doesn't support float64")
            self.storages.add(tensor.untyped_storage())
        return result


class _KernelRecorder(TorchDispatchMode):
    """Records the ATen operations that each call dispatches."""

    def __init__(self, tracker):
        super().__init__()
        self.tracker = tracker

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, call = func.overloadpacket.__name__, self.tracker.active_call
        if name == "lift_fresh" or not (func.is_view or name in NO_KERNEL_OPS):
            self.tracker.record("operation" if call else "host operation", name)
        if call and call not in READ_METHODS and _is_synchronizing(func, name, args, kwargs or {}):
            self.tracker.record("read", name)
        if call and name in MATMUL_OPS and torch.backends.cuda.matmul.fp32_precision == "tf32":
            args = (*args[:-2], *map(_round_to_tf32, args[-2:]))
        return func(*args, **kwargs or {})


def _is_synchronizing(func, name, args, kwargs):
    if func == torch.ops.aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    if name.startswith(("index", "_index")) and isinstance(args[1], list | tuple):
        is_fill = name != "index" and args[2].numel() == 1
        return not is_fill and any(index.dtype == torch.bool for index in find_tensors(args[1]))
    return name in SYNC_OPS


def _round_to_tf32(factor):
    """Keep 10 of float32's 23 bits."""
    if factor.dtype != torch.float32:
        return factor
    return ((factor.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)
