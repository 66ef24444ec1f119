"""Recognition with any network: its encoder, and matchers of embeddings `(n, parts, D)`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gaittorch import defaults
from gaittorch.errors import GaitError
from gaittorch.features.encoder import AlignedSequences, Encoder, Features
from gaittorch.features.templates import TemplateBatch
from gaittorch.gallery.matcher import Matcher
from gaittorch.models.base import Recognizer
from gaittorch.models.vimgr.ensemble import SubspaceEnsemble, make_ensemble
from gaittorch.ops.backends import Device
from gaittorch.ops.segments import Groups, make_chunks, reduce_by_subject
from gaittorch.utils.validation import check_range

EMBEDDING = "embedding"  # the template table's name
ACTIVATION_MEMORY_FACTOR = 16  # a network's assumed working memory, in multiples of its input
SHRINKAGE = 1.0
MIN_COLUMNS_PER_DIMENSION = 4  # of a reshaped flat embedding, so that the subspaces can differ


class NetworkEncoder(Encoder):
    """Calls `network(walks, lengths)` in evaluation mode, and keeps the result `(B, parts, D)`."""

    names = (EMBEDDING,)

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, walks: AlignedSequences) -> Features:
        frames, name = walks.frames, type(self.network).__name__
        sequence_bytes = ACTIVATION_MEMORY_FACTOR * max(walks.spans.sizes) * frames[0].nbytes
        dtype = next((x for x in self.network.parameters() if x.is_floating_point()), frames).dtype
        outputs = []
        with _use_eval_mode(self.network):
            for chunk in make_chunks(len(walks.spans), sequence_bytes, frames.device):
                batch = walks.take(range(chunk.start, chunk.stop))
                output = self.network(batch.padded().clamp_(0, 1).to(dtype), batch.lengths.clone())
                outputs.append(_check_output(output, len(batch.spans), name).to(frames.dtype))
        if len(shapes := {tuple(output.shape[1:]) for output in outputs}) > 1:
            raise GaitError(f"{name} must return embeddings of one shape, found {sorted(shapes)}")
        embeddings = torch.cat(outputs)
        if not embeddings.isfinite().all():
            raise GaitError(f"{name} must return finite values, found NaN or infinity")
        return {EMBEDDING: embeddings}


def _check_output(output: object, batch_size: int, name: str) -> Tensor:
    if isinstance(output, Tensor) and output.ndim in (2, 3) and len(output) == batch_size:
        return output if output.ndim == 3 else output[:, None]
    actual = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
    raise GaitError(
        f"{name} must return (B, D) or (B, parts, D), but for B={batch_size} it returned {actual}"
    )


@contextmanager
def _use_eval_mode(network: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


class CosineMatcher(Matcher):
    """Scores `(1 + cosine) / 2` to a subject's nearest sample, averaging the cosine over parts."""

    state_version = 1
    references: Tensor  # (samples, parts * D)
    people: Tensor  # (samples,): subject indices

    def fit(self, templates: TemplateBatch, people: Tensor) -> None:
        self.references, self.people = self._normalize_embeddings(templates), people

    def update(self, templates: TemplateBatch, people: Tensor) -> bool:
        keep_mask, added = ~torch.isin(self.people, people), self._normalize_embeddings(templates)
        self.references = torch.cat([self.references[keep_mask], added])
        self.people = torch.cat([self.people[keep_mask], people])
        return True

    def score(self, templates: TemplateBatch) -> Tensor:
        probes, subject_count = self._normalize_embeddings(templates), int(self.people.max()) + 1
        cosines = reduce_by_subject(
            lambda rows: rows @ self.references.T, probes, self.people, subject_count, "amax"
        )
        return cosines.add_(1).div_(2).clamp_(0, 1)

    def transform(self, embeddings: Tensor) -> Tensor:
        """Map `(n, parts, D)` to the space in which cosines are taken; here, the identity."""
        return embeddings

    def _normalize_embeddings(self, templates: TemplateBatch) -> Tensor:
        # Many embeddings are nearly parallel, where a float32 cosine has few significant digits.
        parts = F.normalize(self.transform(templates[EMBEDDING]).double(), dim=2)
        return parts.flatten(1) / math.sqrt(parts.shape[1])


class WhiteningMatcher(CosineMatcher):
    """The cosine after centering on the gallery's mean and whitening the within-subject scatter.

    If no subject has two samples, the between-subject scatter is whitened instead.

    Args:
        shrinkage: The ridge added to the scatter, as a fraction of its mean nonzero eigenvalue.

    Raises:
        GaitError: If `shrinkage` is outside 1e-6 to 1e6.
    """

    mean: Tensor  # (parts, D)
    axes: Tensor  # (parts, k, D)
    damping: Tensor  # (parts, 1, k): the fraction of each axis that is subtracted

    def __init__(self, shrinkage: float = SHRINKAGE) -> None:
        super().__init__()
        self.shrinkage = check_range("shrinkage", shrinkage, 1e-6, 1e6)

    def fit(self, templates: TemplateBatch, people: Tensor) -> None:
        embeddings, subject_count = templates[EMBEDDING], int(people.max()) + 1
        centroids = Groups(people, subject_count).mean(embeddings)
        self.mean = centroids.mean(0)
        within_rank = len(people) - subject_count
        residuals = (embeddings - (centroids[people] if within_rank else self.mean)).transpose(0, 1)
        _, singular_values, axes = torch.linalg.svd(residuals.double(), full_matrices=False)
        variances = singular_values.square()[:, None]
        rank = min(embeddings.shape[2], within_rank or max(1, subject_count - 1))
        ridge = (self.shrinkage * variances.sum(2, keepdim=True) / rank).clamp_min(1e-30)
        self.axes = axes.to(embeddings.dtype).contiguous()
        self.damping = (1 - (1 + variances / ridge).rsqrt()).to(embeddings.dtype)
        super().fit(templates, people)

    def transform(self, embeddings: Tensor) -> Tensor:
        centered = (embeddings - self.mean).transpose(0, 1)
        return (centered - (centered @ self.axes.mT * self.damping) @ self.axes).transpose(0, 1)


class SubspaceMatcher(Matcher):
    """VI-MGR's random-subspace ensemble (WRSL) on embeddings.

    Each base classifier samples principal axes of D, and runs an LDA over the parts. An embedding
    without parts is reshaped into rows, which take their role.

    Args:
        n_subspaces, subspace_dim, n_directions, ridge, seed: See `VIMGR`.

    Raises:
        GaitError: If an argument is out of range.
    """

    state_version = 1

    def __init__(
        self,
        n_subspaces: int = defaults.N_SUBSPACES,
        subspace_dim: int = defaults.SUBSPACE_DIM,
        *,
        n_directions: int | None = None,
        ridge: float = defaults.RIDGE,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.ensemble: SubspaceEnsemble = make_ensemble(
            n_subspaces, subspace_dim, n_directions, ridge, seed
        )

    def fit(self, templates: TemplateBatch, people: Tensor) -> None:
        features = self._reshape_embeddings(templates)
        self.ensemble.fit(features, people, int(people.max()) + 1, features.shape[1])

    def score(self, templates: TemplateBatch) -> Tensor:
        sample_indices = torch.arange(templates.count, device=templates.device)
        return self.ensemble(self._reshape_embeddings(templates), sample_indices, templates.count)

    def _reshape_embeddings(self, templates: TemplateBatch) -> Tensor:
        embeddings = templates[EMBEDDING]
        sample_count, part_count, width = embeddings.shape
        if part_count > 1:
            return embeddings
        min_columns = MIN_COLUMNS_PER_DIMENSION * self.ensemble.subspace_dim
        max_rows = max(1, min(math.isqrt(width), width // min_columns))
        row_count = max(rows for rows in range(1, max_rows + 1) if width % rows == 0)
        return embeddings.reshape(sample_count, row_count, -1)


class EmbeddingRecognizer(Recognizer):
    """Recognizes subjects by the embeddings of a network, which it never trains.

    Args:
        network: Its `forward(walks, lengths)` takes aligned sequences `(B, T, H, W)` in [0, 1],
            padded with blank frames, and their lengths `(B,)`. It returns `(B, D)` or
            `(B, parts, D)`. A precomputed GEI is a sequence of one frame. The network is moved to
            the device, and not copied.
        matcher: A `Matcher`, or a `WRSL` head whose parameters to use. None is `CosineMatcher`.
        align, size, mirror, device: See `Recognizer`.

    Raises:
        GaitError: If `network` is not a `torch.nn.Module`.

    Examples:
        >>> from gaittorch.nn import GaitEnergy
        >>> from gaittorch.synthetic.person import Person, render_walk
        >>> sequences = [render_walk(Person(index)) for index in range(3)]
        >>> EmbeddingRecognizer(GaitEnergy()).fit(sequences, ["a", "b", "c"]).predict(sequences[1:])
        ['b', 'c']
    """

    def __init__(
        self,
        network: nn.Module,
        matcher: Any = None,
        *,
        align: bool = True,
        size: tuple[int, int] | None = None,
        mirror: bool = True,
        device: Device = None,
    ) -> None:
        if not isinstance(network, nn.Module):
            raise GaitError(f"network must be a torch.nn.Module, not {network!r}")
        matcher = matcher.as_matcher() if hasattr(matcher, "as_matcher") else matcher
        encoder = NetworkEncoder(network)
        super().__init__(encoder, matcher, align=align, size=size, mirror=mirror, device=device)

    @property
    def network(self) -> nn.Module:
        return cast(NetworkEncoder, self.encoder).network

    @property
    def name(self) -> str:
        return type(self.network).__name__

    def make_matcher(self) -> Matcher:
        return CosineMatcher() if self.matcher is None else super().make_matcher()
