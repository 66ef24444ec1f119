"""Force small chunks, and observe that the code under test was split."""

from unittest import mock

import torch

from gaittorch.ops import backends


def set_chunk_bytes(monkeypatch, byte_count):
    """Patch the constants, since modules import `chunk_bytes` itself by name."""
    backends.get_chunk_bytes(torch.device("cpu"))  # its first call allocates a default chunk
    monkeypatch.setattr(backends, "CPU_CHUNK_BYTES", byte_count)
    monkeypatch.setattr(backends, "CUDA_CHUNK_BYTES", byte_count)


def spy_on(monkeypatch, owner, name):
    """Return a mock that records the calls of the function `owner.name`, and forwards them."""
    spy = mock.Mock(wraps=getattr(owner, name))
    monkeypatch.setattr(owner, name, spy)
    return spy
