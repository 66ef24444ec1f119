"""Check that an encoder is the one that enrolled a gallery, by its weights and its output."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from gaittorch.errors import GaitError
from gaittorch.features.encoder import AlignedSequences
from gaittorch.features.extraction import FeatureExtractor
from gaittorch.ops.segments import Spans

FRAME_COUNT, PERIOD = 32, 16.0  # of the test pattern
WEIGHT_TOLERANCE = 1e-9  # of a tensor's norm; float64 sums in another order differ by less
FEATURE_TOLERANCE = 5e-3  # of their norm; TF32 convolutions on CUDA differ from the CPU's by less
WEIGHTS_KEY, FEATURE_PREFIX = "weights", "of."


def summarize_weights(encoder: nn.Module) -> list[list[float]]:
    """Return the sum and the norm of each tensor of `encoder`."""
    tensors = [x.detach().float() for x in encoder.state_dict().values() if isinstance(x, Tensor)]
    dtype = torch.float64
    rows = [
        torch.stack([x.sum(dtype=dtype), torch.linalg.vector_norm(x, dtype=dtype)]) for x in tensors
    ]
    return torch.stack(rows).nan_to_num().tolist() if rows else []


def has_same_weights(encoder: nn.Module, expected: list[list[float]]) -> bool:
    actual = summarize_weights(encoder)
    return len(actual) == len(expected) and all(
        math.dist(a, b) <= WEIGHT_TOLERANCE * a[1] for a, b in zip(actual, expected, strict=True)
    )


def compute_fingerprint(extractor: FeatureExtractor) -> dict[str, Tensor]:
    """Return the encoder's weight summary, and its features of a test pattern."""
    features = _encode_test_pattern(extractor)
    if not _are_close(features, _encode_test_pattern(extractor)):
        raise GaitError(
            "the encoder returns different features each time for one sequence, so no probe could "
            "be compared with the enrolled ones; remove any randomness from it"
        )
    weights = torch.tensor(summarize_weights(extractor.encoder), dtype=torch.float64, device="cpu")
    return {FEATURE_PREFIX + name: rows for name, rows in features.items()} | {WEIGHTS_KEY: weights}


def describe_mismatch(extractor: FeatureExtractor, fingerprint: dict[str, Tensor]) -> str | None:
    """Return how the encoder differs from the one with `fingerprint`; None if it does not."""
    if not has_same_weights(extractor.encoder, fingerprint[WEIGHTS_KEY].tolist()):
        return "its weights differ"
    expected = {
        k.removeprefix(FEATURE_PREFIX): x for k, x in fingerprint.items() if k != WEIGHTS_KEY
    }
    is_same = _are_close(_encode_test_pattern(extractor), expected)
    return None if is_same else "it encodes a sequence differently"


def _encode_test_pattern(extractor: FeatureExtractor) -> dict[str, Tensor]:
    aligner = extractor.aligner
    assert aligner.gallery_size is not None
    frames = _make_test_pattern(*aligner.gallery_size).to(aligner.device, aligner.dtype)
    periods = frames.new_full((1,), PERIOD, dtype=torch.float64)
    sequences = AlignedSequences(frames, Spans.from_tensor(frames), periods)
    features = replace(extractor, mirror=False).compute_features(sequences)
    return {name: rows.cpu().float() for name, (rows,) in features.items()}


def _make_test_pattern(height: int, width: int) -> Tensor:
    """Return a soft, swaying column without symmetries. Stored files depend on it."""
    y = torch.linspace(0, 1, height, device="cpu")[:, None]
    x = torch.linspace(-1, 1, width, device="cpu")
    phase = torch.arange(FRAME_COUNT, device="cpu")[:, None, None] * (math.tau / PERIOD)
    center = 0.1 * (7 * y).sin() + 0.45 * y.square() * phase.sin()
    half_width = 0.25 + 0.1 * (5 * y + 0.3 * phase).sin()
    return (0.5 + 6 * (half_width - (x - center).abs())).clamp(0, 1)


def _are_close(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> bool:
    return actual.keys() == expected.keys() and all(
        rows.shape == expected[name].shape
        and bool(torch.dist(rows, expected[name]) <= FEATURE_TOLERANCE * rows.norm())
        for name, rows in actual.items()
    )
