"""The container of model files: safetensors with a JSON header, a format version and a CRC."""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from gaittorch.errors import GaitError
from gaittorch.utils.files import write_atomically

FORMAT = 2
_HEADER_KEY, _CHECKSUM_KEY = "gaittorch", "crc32"


def write_archive(
    path: str | os.PathLike[str], header: dict[str, Any], tensors: dict[str, Tensor]
) -> None:
    """Replace `path` atomically with a file that only its owner may read."""
    header_json = json.dumps({"format": FORMAT} | header, separators=(",", ":"))
    cpu_tensors = _unshare_tensors(tensors)
    with write_atomically(path, private=True) as temporary_path:
        try:
            save_file(
                cpu_tensors,
                temporary_path,
                {
                    _HEADER_KEY: header_json,
                    _CHECKSUM_KEY: _compute_checksum(header_json, cpu_tensors),
                },
            )
        except SafetensorError as error:
            raise GaitError(f"{path}: it cannot be written ({error})") from error


def read_archive(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Verify the checksum, and return the header and the tensors, which are memory-mapped."""
    if not Path(path).is_file():
        cause = "it is not a model file" if Path(path).exists() else "no such file"
        raise GaitError(f"{path}: {cause}")
    try:
        with _open_utf8_path(path) as source, safe_open(source, "pt") as file:
            metadata = file.metadata() or {}
            if _HEADER_KEY not in metadata:
                raise GaitError(f"{path}: it is a safetensors file, but not a gaittorch model")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, RuntimeError) as error:
        raise GaitError(
            f"{path}: it is truncated, damaged or not a gaittorch model ({error})"
        ) from error
    corruption_error = GaitError(f"{path}: it has been damaged or altered since it was saved")
    try:
        header = json.loads(metadata[_HEADER_KEY])
        is_newer = header["format"] > FORMAT
    except (ValueError, KeyError, TypeError) as error:
        raise corruption_error from error
    if is_newer:  # before the checksum, which a later format may define differently
        raise GaitError(
            f"{path}: it has format {header['format']}, and this release reads up to {FORMAT}; "
            "upgrade gaittorch"
        )
    if metadata != {
        _HEADER_KEY: metadata[_HEADER_KEY],
        _CHECKSUM_KEY: _compute_checksum(metadata[_HEADER_KEY], tensors),
    }:
        raise corruption_error
    return header, tensors


def is_archive(path: Path) -> bool:
    """Return whether a file is an archive, reading only its header."""
    try:
        with _open_utf8_path(path) as source, safe_open(source, "pt") as file:
            return _HEADER_KEY in (file.metadata() or {})
    except SafetensorError, RuntimeError:
        return False


@contextmanager
def _open_utf8_path(path: str | os.PathLike[str]) -> Iterator[str]:
    """Yield a UTF-8 path to the file, as safetensors requires. A POSIX path need not be UTF-8."""
    with Path(path).open("rb") as file:  # safetensors would report a locked file as missing
        is_utf8 = os.fsencode(path) == os.fspath(path).encode(errors="replace")
        yield os.fspath(path) if is_utf8 else f"/dev/fd/{file.fileno()}"


def _unshare_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous CPU tensors that share no storage, as safetensors requires."""
    cpu_tensors, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        cpu_tensors[name] = tensor.clone() if address in seen else tensor
        seen.add(address)
    return cpu_tensors


def _compute_checksum(header_json: str, tensors: dict[str, Tensor]) -> str:
    crc = zlib.crc32(header_json.encode())
    for name, tensor in sorted(tensors.items()):
        dtype_name = str(tensor.dtype).removeprefix("torch.")
        crc = zlib.crc32(f"{name} {dtype_name} {list(tensor.shape)}".encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.view(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
