"""Evaluate a score matrix or embeddings, one chunk of probes at a time."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import asdict, dataclass, fields, replace
from functools import reduce
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gaittorch.errors import GaitError
from gaittorch.ops.backends import exact_dtype
from gaittorch.ops.linalg import compute_distances
from gaittorch.ops.segments import make_chunks
from gaittorch.retrieval.accumulator import CrossViewTable, MetricAccumulator, Rates, compute_cmc
from gaittorch.retrieval.metrics import ErrorCounts, select_thresholds
from gaittorch.retrieval.ranking import DEFAULT_RULE, MateScores, ProbeResults, Ranker, Rule
from gaittorch.transforms.samples import Sample
from gaittorch.utils.labels import EncodedLabels, encode_labels

type Labels = Iterable[Hashable]

MIN_CHUNK_ROWS = 64  # matrix products of fewer rows are inefficient


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Retrieval(Rates):
    """The `Rates` of probes against a gallery, with float64 curves.

    Attributes:
        rule: How ranks were counted.
        cmc: `cmc[k - 1]` is the rank-k rate, up to the number of gallery subjects or sequences.
        fmr, fnmr: The ROC of all pairs of a probe and a gallery sample, by rising threshold.
        threshold: The score at which FMR equals FNMR.
        cross_view: None unless views were given.
        labels: The probes' labels.
        outcomes, errors: The per-probe results and score counts behind the rates.
    """

    rule: Rule
    cmc: Tensor
    fmr: Tensor
    fnmr: Tensor
    threshold: float
    cross_view: CrossViewTable | None
    labels: list[Any]
    outcomes: ProbeResults
    errors: ErrorCounts

    @property
    def overall(self) -> Rates:
        """The rates without the curves, as in the result of `evaluate`."""
        return Rates(**{field.name: getattr(self, field.name) for field in fields(Rates)})

    def to_dict(self) -> dict[str, Any]:
        """Return the rule, the rates and any cross-view table, for `json.dumps`."""
        table = None if self.cross_view is None else self.cross_view.to_dict()
        return {"rule": asdict(self.rule), "overall": asdict(self.overall), "cross_view": table}

    def __repr__(self) -> str:
        names = "rank1", "rank5", "mean_ap", "mean_inp", "eer"
        rates = ", ".join(f"{name}={getattr(self, name):.4f}" for name in names)
        return (
            f"Retrieval(probes={self.probes}, impostors={self.impostors}, {rates}, {self.rule!r})"
        )


class _SampleLabels(NamedTuple):
    subjects: EncodedLabels
    views: EncodedLabels | None


def evaluate_scores(
    scores: Sample,
    probe_labels: Labels,
    gallery_labels: Labels,
    *,
    probe_views: Labels | None = None,
    gallery_views: Labels | None = None,
    rule: Rule = DEFAULT_RULE,
) -> Retrieval:
    """Compute recognition metrics from a score matrix, on its device.

    Args:
        scores: `(P, G)` similarities. Columns are gallery samples, or subjects as in a model's
            `decision_function`. A memory-mapped array is read one chunk at a time.
        probe_labels, gallery_labels: The subject of each row, and of each column.
        probe_views, gallery_views: The view of each row and column, for a cross-view table.
        rule: How ranks are counted. Ties always count against the probe.

    Returns:
        The rank-k rates, mAP, mINP and EER, with the CMC and ROC curves.

    Raises:
        GaitError: If `scores` contains NaN or does not match the labels, if the gallery has fewer
            than two subjects, or if no probe is mated.

    Examples:
        >>> scores = [[0.9, 0.2], [0.6, 0.4]]
        >>> evaluate_scores(scores, ["ann", "bob"], ["ann", "bob"]).cmc.tolist()
        [0.5, 1.0]
    """
    scores = scores if isinstance(scores, Tensor) else np.asarray(scores)
    if scores.ndim != 2:
        hint = "; for two subjects, use match(...).scores or hard_vote" * (scores.ndim == 1)
        raise GaitError(
            f"expected scores (probes, gallery), found shape {tuple(scores.shape)}{hint}"
        )

    def read_scores(rows: slice) -> Tensor:
        chunk = _to_float_tensor(scores[rows], "scores")
        if chunk.amax().isnan():
            raise GaitError("scores contains NaN; use -inf for a pair that was not compared")
        return chunk

    device = scores.device if isinstance(scores, Tensor) else torch.device("cpu")
    return _evaluate_chunks(
        read_scores,
        _encode_sample_labels("probe", len(scores), probe_labels, probe_views, device),
        _encode_sample_labels("gallery", scores.shape[1], gallery_labels, gallery_views, device),
        rule,
    )


def evaluate_embeddings(
    probes: Sample,
    gallery: Sample,
    probe_labels: Labels,
    gallery_labels: Labels,
    *,
    metric: Literal["euclidean", "cosine"] = "euclidean",
    part_axis: int | None = None,
    probe_views: Labels | None = None,
    gallery_views: Labels | None = None,
    rule: Rule = DEFAULT_RULE,
) -> Retrieval:
    """Compute recognition metrics from embeddings, without storing the whole score matrix.

    Args:
        probes, gallery: Embeddings `(P, ...)` and `(G, ...)`. The device of `probes` is used.
        probe_labels, gallery_labels: The subject of each embedding.
        metric: The score: the negative Euclidean distance, or the cosine similarity.
        part_axis: An axis of body parts, whose scores are averaged: -1 for OpenGait's
            `(n, channels, parts)`. With None, each embedding is flattened.
        probe_views, gallery_views, rule: As in `evaluate_scores`.

    Returns:
        The same metrics as `evaluate_scores`.

    Raises:
        GaitError: If the embeddings differ in shape or are not finite, or as in `evaluate_scores`.

    Examples:
        >>> gallery = torch.eye(3)
        >>> evaluate_embeddings(gallery + 0.1, gallery, "abc", "abc", metric="cosine").rank1
        1.0
    """
    if metric not in ("euclidean", "cosine"):
        raise GaitError(f"metric must be 'euclidean' or 'cosine', not {metric!r}")
    probes, gallery = _to_float_tensor(probes, "probes"), _to_float_tensor(gallery, "gallery")
    if probes.ndim < 2 or probes.shape[1:] != gallery.shape[1:]:
        raise GaitError(
            "expected probes (P, ...) and gallery (G, ...) with embeddings of one shape, found "
            f"{tuple(probes.shape)} and {tuple(gallery.shape)}"
        )
    if not (probes.isfinite().all() and gallery.isfinite().all()):
        raise GaitError("probes or gallery contains NaN or infinite values")
    device, dtype = probes.device, torch.promote_types(exact_dtype(probes), gallery.dtype)
    probes, gallery = (_split_parts(x, part_axis).to(device, dtype) for x in (probes, gallery))
    if metric == "cosine":
        probes, gallery = F.normalize(probes, dim=2), F.normalize(gallery, dim=2)
    else:
        center = gallery.mean(1, keepdim=True)
        probes, gallery = probes - center, gallery - center

    def score_part(probe_part: Tensor, gallery_part: Tensor) -> Tensor:
        if metric == "cosine":
            return probe_part @ gallery_part.T
        return compute_distances(probe_part, gallery_part).neg_()

    def compute_scores(rows: slice) -> Tensor:
        with torch.autocast(device.type, enabled=False):
            part_scores = map(score_part, probes[:, rows], gallery, strict=True)
            return reduce(Tensor.add_, part_scores).div_(len(gallery))

    return _evaluate_chunks(
        compute_scores,
        _encode_sample_labels("probe", probes.shape[1], probe_labels, probe_views, device),
        _encode_sample_labels("gallery", gallery.shape[1], gallery_labels, gallery_views, device),
        rule,
    )


def _evaluate_chunks(
    get_scores: Callable[[slice], Tensor], probes: _SampleLabels, gallery: _SampleLabels, rule: Rule
) -> Retrieval:
    """Make two passes over the scores: one for the ROC's thresholds, and one for the metrics."""
    _check_labels(probes, gallery)
    subjects = _reindex_labels(probes.subjects, gallery.subjects.names)
    gallery_subjects, views, view_rankers = gallery.subjects.codes, None, []
    ranker = Ranker(gallery_subjects, rule, gallery.views.codes if gallery.views else None)
    if probes.views and gallery.views:
        views = _reindex_labels(probes.views, gallery.views.names)
        for view in range(len(gallery.views.names)):
            columns = (gallery.views.codes == view).nonzero()[:, 0]
            view_ranker = Ranker(gallery_subjects[columns], replace(rule, own_view="kept"))
            view_rankers.append((columns, view_ranker))
    chunks = make_chunks(len(subjects), ranker.row_bytes, subjects.device, at_least=MIN_CHUNK_ROWS)

    def iterate_chunks() -> Iterator[tuple[slice, Tensor, MateScores]]:
        for rows in chunks:
            scores, chunk_views = get_scores(rows), None if views is None else views[rows]
            yield rows, scores, ranker.gather_mates(scores, subjects[rows], chunk_views)

    mate_counts = gallery_subjects.bincount(minlength=int(subjects.max()) + 1)[subjects]
    genuine_chunks = (mates.scores[mates.is_kept] for _, _, mates in iterate_chunks())
    thresholds = select_thresholds(genuine_chunks, int(mate_counts.sum()))
    if len(thresholds) == 0:
        raise GaitError("own_view='dropped' leaves no mated probe: none has a mate in another view")

    accumulator = MetricAccumulator(rule, thresholds, len(subjects))
    view_ranks = subjects.new_empty(len(subjects), len(view_rankers))
    for rows, scores, mates in iterate_chunks():
        results = ranker.compute_results(scores, mates, subjects[rows])
        accumulator.add_sample_scores(scores, mates, results)
        for view, (columns, view_ranker) in enumerate(view_rankers):
            view_scores = scores[:, columns]
            view_mates = view_ranker.gather_mates(view_scores, subjects[rows])
            view_ranks[rows, view] = view_ranker.compute_mate_ranks(view_scores, view_mates)

    errors = accumulator.sum_error_counts()
    fmr, fnmr = errors.compute_roc()
    max_rank = len(ranker.subjects if rule.ranked == "people" else gallery_subjects)
    return Retrieval(
        **vars(accumulator.compute()),
        rule=rule,
        cmc=compute_cmc(accumulator.results.rank, rule, max_rank),
        fmr=fmr,
        fnmr=fnmr,
        threshold=errors.compute_equal_error().threshold,
        cross_view=_make_cross_view_table(view_ranks, probes.views, gallery.views, rule),
        labels=[probes.subjects.names[code] for code in probes.subjects.codes.tolist()],
        outcomes=accumulator.results,
        errors=errors,
    )


def _make_cross_view_table(
    view_ranks: Tensor,
    probe_views: EncodedLabels | None,
    gallery_views: EncodedLabels | None,
    rule: Rule,
) -> CrossViewTable | None:
    """Tabulate `view_ranks` `(P, V)`: each probe's rank within each gallery view."""
    if probe_views is None or gallery_views is None:
        return None
    probe_count, view_count = view_ranks.shape
    rows = EncodedLabels(probe_views.names, probe_views.codes.repeat_interleave(view_count))
    column_codes = torch.arange(view_count, device=view_ranks.device).repeat(probe_count)
    columns = EncodedLabels(gallery_views.names, column_codes)
    return CrossViewTable.of(view_ranks.flatten(), rows, columns, rule)


def _to_float_tensor(values: Sample, name: str) -> Tensor:
    if not isinstance(values, Tensor):
        values = torch.from_numpy(np.array(values))
    if values.numel() == 0:
        raise GaitError(f"{name} is empty: its shape is {tuple(values.shape)}")
    min_dtype = torch.float32 if values.is_floating_point() else torch.float64
    return values.detach().to(torch.promote_types(values.dtype, min_dtype))


def _split_parts(embeddings: Tensor, part_axis: int | None) -> Tensor:
    """Reshape `(n, ...)` to `(parts, n, D)`."""
    if part_axis is None:
        return embeddings.flatten(1)[None]
    if embeddings.ndim < 3 or not 0 < abs(part_axis) < embeddings.ndim:
        raise GaitError(
            f"part_axis={part_axis} is invalid for embeddings of shape {tuple(embeddings.shape)}: "
            "it must be an axis other than those of the samples and the channels"
        )
    return embeddings.movedim(part_axis, 0).flatten(2).contiguous()


def _encode_sample_labels(
    role: str, sample_count: int, labels: Labels, views: Labels | None, device: torch.device
) -> _SampleLabels:
    def encode_column(values: Labels, name: str) -> EncodedLabels:
        encoded = encode_labels(values, name, device)
        if len(encoded.codes) != sample_count:
            raise GaitError(
                f"{name} has {len(encoded.codes)} entries, expected {sample_count}: one for each "
                f"{role} sample"
            )
        return encoded

    subjects = encode_column(labels, f"{role}_labels")
    return _SampleLabels(subjects, None if views is None else encode_column(views, f"{role}_views"))


def _check_labels(probes: _SampleLabels, gallery: _SampleLabels) -> None:
    probe_names, gallery_names = probes.subjects.names, gallery.subjects.names
    if len(gallery_names) < 2:
        raise GaitError(f"gallery_labels must have at least 2 subjects, not {len(gallery_names)}")
    if (probes.views is None) != (gallery.views is None):
        raise GaitError("pass both probe_views and gallery_views, or neither")
    if set(gallery_names).isdisjoint(probe_names):
        raise GaitError(
            f"probe_labels, such as {probe_names[:1]}, have no subject in common with "
            f"gallery_labels, such as {gallery_names[:1]}"
        )


def _reindex_labels(labels: EncodedLabels, names: list[Any]) -> Tensor:
    """Return each label's index in `names`. Other labels get new indices from `len(names)`."""
    index_by_name = {name: index for index, name in enumerate(names)}
    indices = [index_by_name.setdefault(name, len(index_by_name)) for name in labels.names]
    return labels.codes.new_tensor(indices)[labels.codes]
