"""The checkpoint of an unfinished training run."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from gaittorch.errors import GaitError
from gaittorch.io.archive import is_archive, read_archive, write_archive
from gaittorch.utils.files import lock_file

RECIPE_VERSION = 1  # increment it when the training step changes, to reject older checkpoints
LEGACY_METADATA_KEY = "gaittorch.training"  # the only metadata in release 0.1.0


@dataclass(frozen=True)
class Checkpoint:
    """Training state. It has no random state, since the seed and the step index determine that.

    Attributes:
        settings: Everything that the weights depend on, including a checksum of the data.
        record: The number of completed steps, the running loss and the validation history.
    """

    settings: dict[str, Any]
    record: dict[str, Any]
    network_state: dict[str, Tensor]
    optimizer_state: dict[str, Tensor]

    def save(self, path: Path) -> None:
        """Replace `path` atomically, with a checksum and owner-only permissions."""
        tensors = {f"network/{name}": x for name, x in self.network_state.items()}
        tensors |= {f"optimiser/{name}": x for name, x in self.optimizer_state.items()}
        header = {"recipe": RECIPE_VERSION, "settings": self.settings, "record": self.record}
        with lock_file(path):
            write_archive(path, header, tensors)

    @staticmethod
    def load(path: Path) -> Checkpoint:
        """Raise `GaitError` if the file is corrupted, or has another format or recipe version."""
        states: dict[str, dict[str, Tensor]] = {"network": {}, "optimiser": {}}
        try:
            header, tensors = read_archive(path) if is_archive(path) else _read_legacy_file(path)
            version, settings, record = header["recipe"], header["settings"], header["record"]
            for key, tensor in tensors.items():
                prefix, name = key.split("/")
                states[prefix][name] = tensor.clone()
        except GaitError as error:
            raise GaitError(f"{error}; delete it to restart training") from error
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise GaitError(
                f"{path} is not a training checkpoint, or is corrupted; move it to restart training"
            ) from error
        if version != RECIPE_VERSION:
            raise GaitError(
                f"{path} has training recipe {version}, expected {RECIPE_VERSION}; finish the run "
                f"with gaittorch {settings['version']}, or delete the file to restart training"
            )
        return Checkpoint(settings, record, states["network"], states["optimiser"])

    def check_settings(self, settings: Mapping[str, Any], path: Path) -> None:
        """Raise `GaitError` if a value in `settings`, which may be incomplete, has changed."""
        for name, value in settings.items():
            if name != "version" and (saved_value := self.settings.get(name)) != value:
                raise GaitError(
                    f"{path} holds an unfinished run with {name}: {saved_value}, not {value}; "
                    "repeat that run to finish it, or delete the file to restart training"
                )


def _read_legacy_file(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the header and the tensors of a checkpoint of release 0.1.0, which has no checksum."""
    with safe_open(path, "pt") as file:
        settings, record = json.loads(file.metadata()[LEGACY_METADATA_KEY])
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    return {"recipe": 1, "settings": settings, "record": record}, tensors
