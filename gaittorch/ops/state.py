"""A base class for modules whose buffers are created by `fit`."""

from typing import Any

from torch import Tensor, nn


class AutoBufferModule(nn.Module):
    """Register every assigned tensor as a buffer, and load buffers of any shape.

    An unfitted module can therefore load a fitted one's `state_dict`, whose memory it then shares.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            vars(self).pop(name, None)  # such as a None placeholder
            self.register_buffer(name, value)
        else:
            super().__setattr__(name, value)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        for key, tensor in state.items():
            name = key.removeprefix(prefix)
            if key.startswith(prefix) and "." not in name and name not in self._parameters:
                setattr(self, name, tensor)
        super()._load_from_state_dict(state, prefix, *args)
