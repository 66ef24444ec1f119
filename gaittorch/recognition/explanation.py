"""Explain the results of `identify`: how each probe compares with its best candidates."""

import os
import warnings
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.backends.backend_pdf import PdfPages
from torch import Tensor

from gaittorch.errors import GaitError, GaitWarning
from gaittorch.features.templates import Template, TemplateBatch
from gaittorch.gallery.outliers import sample_evenly
from gaittorch.models.base import Recognizer
from gaittorch.models.embedding import EMBEDDING, CosineMatcher
from gaittorch.models.gabor_bands.model import BandMatcher
from gaittorch.ops.linalg import use_full_precision
from gaittorch.recognition.results import Identification
from gaittorch.reports.explanation import (
    CANDIDATES,
    CandidateThumbnail,
    Evidence,
    Explanation,
    PartScores,
    draw_explanations,
)
from gaittorch.reports.sequence_inspection import LAYOUTS, compute_band_spans
from gaittorch.utils.files import check_outputs, check_writable, write_atomically

MAX_COHORT_SUBJECTS = 100  # of the view, whose scores show what is typical
AGREEMENT_QUANTILE = 0.9  # a part matches if it is more similar than this fraction of the cohort
GEI_PART_COUNT = 8  # of a GEI
_COLOR_LEGEND = (
    f"Blue: more similar there than {AGREEMENT_QUANTILE:.0%} of the other subjects "
    "(the black mark). Orange: not."
)
_BAND_LEGEND = "Bars: each part's similarity, at its height on the body; longer is more similar."
_PART_LEGEND = (
    "Bars: 1 - cosine for each part of the embedding, first at the top; shorter is more similar."
)
_GEI_LEGEND = (
    "Bars: how the GEIs differ, which may not be what this method goes by; shorter is more similar."
)


class EvidenceBuilder:
    """Collects the evidence for a fitted model's results."""

    def __init__(self, model: Recognizer) -> None:
        self._model, self._gallery = model, model.get_fitted_gallery()
        self._get_enrolled_geis = lru_cache(2 * MAX_COHORT_SUBJECTS)(self._compute_enrolled_geis)

    def evidence(
        self, template: Template, ranked: Sequence[tuple[Any, float]], threshold: float | None
    ) -> Evidence:
        """`ranked` has the candidates' names and scores, from the first."""
        ((view, _, probe),) = self._model.route([template])
        view_subjects = self._gallery.get_view(view).classes.tolist()
        candidates = [self._model.classes_.index(name) for name, _ in ranked[:CANDIDATES]]
        subjects = list(
            dict.fromkeys([*candidates, *sample_evenly(view_subjects, MAX_COHORT_SUBJECTS)])
        )
        gei = probe.geis.mean(0).cpu()

        def get_nearest_gei(subject: int) -> Tensor:
            geis = self._get_enrolled_geis(view, subject)
            return geis[(geis - gei).square().sum((1, 2)).argmin()]

        matcher = self._gallery.get_view(view).matcher
        columns = torch.tensor(list(map(view_subjects.index, subjects)), device=self._model.device)
        with use_full_precision(self._model.device):
            if isinstance(matcher, BandMatcher):
                legend, part_scores = (
                    _BAND_LEGEND,
                    _score_bands(matcher, probe, columns, len(candidates)),
                )
            elif isinstance(matcher, CosineMatcher) and probe[EMBEDDING].shape[1] > 1:
                distances = _compute_part_distances(matcher, probe, columns)
                legend, part_scores = (
                    _PART_LEGEND,
                    [_make_part_scores("part distance", None, distances, len(candidates), False)],
                )
            else:
                squares = (torch.stack(list(map(get_nearest_gei, subjects))) - gei).square().mean(2)
                distances = F.adaptive_avg_pool1d(squares, GEI_PART_COUNT).sqrt()
                spans = _get_part_spans("GEI", GEI_PART_COUNT)
                legend, part_scores = (
                    _GEI_LEGEND,
                    [_make_part_scores("GEI difference", spans, distances, len(candidates), False)],
                )
        thumbnails = [
            CandidateThumbnail(
                name, score, get_nearest_gei(subject), len(self._get_enrolled_geis(view, subject))
            )
            for (name, score), subject in zip(ranked, candidates, strict=False)
        ]
        normalizer = self._model.get_normalizer()
        return Evidence(
            gei,
            probe.reflected is not None,
            thumbnails,
            part_scores,
            f"{legend} {_COLOR_LEGEND}",
            threshold,
            normalizer.genuine_scores.cpu(),
            normalizer.impostor_scores.cpu(),
        )

    def _compute_enrolled_geis(self, view: int, subject: int) -> Tensor:
        """Return the mean GEI of each of a subject's samples in the view, mirrored like probes."""
        store = self._gallery.store
        rows = ((store.subjects.codes == subject) & (self._gallery.view_codes == view)).nonzero()[
            :, 0
        ]
        ((_, _, samples),) = self._gallery.route(
            store.templates.take(rows), self._gallery.view_codes[rows]
        )
        return samples.sample_means(samples.geis).cpu()


def _score_bands(
    matcher: BandMatcher, probe: TemplateBatch, columns: Tensor, candidates: int
) -> list[PartScores]:
    return [
        _make_part_scores(
            name, _get_part_spans(name, len(similarities)), similarities.T, candidates, True
        )
        for name, similarities in matcher.score_bands(probe, columns).items()
    ]


def _get_part_spans(feature_name: str, count: int) -> list[tuple[float, float]]:
    """Return each part's vertical extent. A feature without a layout has equal parts."""
    if feature_name in LAYOUTS:
        return compute_band_spans(LAYOUTS[feature_name])
    return [(index / count, (index + 1) / count) for index in range(count)]


def _compute_part_distances(
    matcher: CosineMatcher, probe: TemplateBatch, columns: Tensor
) -> Tensor:
    """Return `(subjects, parts)` cosine distances to each subject's best sample."""
    probe_parts = matcher.transform(probe[EMBEDDING]).double()
    results = []
    for column in columns:
        references = matcher.references[matcher.people == column].view(-1, *probe_parts.shape[1:])
        cosines = F.cosine_similarity(references, probe_parts, dim=2)
        results.append(1 - cosines[cosines.mean(1).argmax()])
    return torch.stack(results)


def _make_part_scores(
    label: str,
    spans: list[tuple[float, float]] | None,
    values: Tensor,
    candidates: int,
    is_similarity: bool,
) -> PartScores:
    """`values` has a row for each subject, and the first `candidates` rows are the candidates."""
    values, quantile = (
        values.cpu().double(),
        AGREEMENT_QUANTILE if is_similarity else 1 - AGREEMENT_QUANTILE,
    )
    rest = (torch.cat([values[:row], values[row + 1 :]]) for row in range(candidates))
    # A single subject has no cohort but itself.
    thresholds = [(others if len(others) else values).quantile(quantile, dim=0) for others in rest]
    return PartScores(label, spans, values[:candidates], torch.stack(thresholds), is_similarity)


MAX_ROWS = 30  # in one image; a PDF has a page for each result


class Explainer:
    """Collects each result's evidence as it arrives, so that no template has to be kept."""

    def __init__(
        self, model: Recognizer, samples: Sequence[object], out: Path, file: Path | None
    ) -> None:
        if not samples:
            raise GaitError("there is no probe to explain")
        if out.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
            raise GaitError(f"{out}: its name must end like an image's, as in .png or .pdf")
        check_writable(out)
        check_outputs([out], [file, *(x for x in samples if isinstance(x, str | os.PathLike))])
        self._out, self._builder = out, EvidenceBuilder(model)
        # The result is kept with its evidence, so that no other can get its id.
        self._evidence_by_id: dict[int, tuple[Identification, Evidence]] = {}

    def note(self, template: Template, result: Identification) -> None:
        evidence = self._builder.evidence(template, result.candidates, result.threshold)
        self._evidence_by_id[id(result)] = result, evidence

    def write(self, results: Sequence[Identification]) -> None:
        explanations = list(map(self._make_explanation, results))
        is_paged = self._out.suffix.lower() == ".pdf"
        with write_atomically(self._out, private=True) as temporary_path:
            if is_paged:
                with PdfPages(temporary_path) as pages:
                    for explanation in explanations:
                        pages.savefig(draw_explanations([explanation]))
            else:
                figure = draw_explanations(explanations[:MAX_ROWS])
                figure.savefig(temporary_path, format=self._out.suffix[1:])
        if len(results) > MAX_ROWS and not is_paged:
            shown = f"shows the first {MAX_ROWS} of {len(results)} answers"
            warnings.warn(f"{self._out} {shown}; a .pdf shows all", GaitWarning, stacklevel=3)

    def _make_explanation(self, result: Identification) -> Explanation:
        _, evidence = self._evidence_by_id.get(id(result), (None, None))
        facts = [f"Quality: {result.quality}"] if str(result.quality or "") else []
        facts += [] if result.view is None else [f"Compared in view {result.view}"]
        facts += [] if result.familiarity is None else [f"Familiarity {result.familiarity:.2f}"]
        return Explanation(
            result.walk if result.place is None else f"{result.walk}, {result.place}",
            "no match" if result.match is None else str(result.match),
            [f"{_describe_decision(result)}.", " ".join(f"{fact}." for fact in facts)],
            evidence,
        )


def _describe_decision(result: Identification) -> str:
    if result.error:
        return f"Nobody is named from this sequence: {result.error}"
    if result.threshold is None:
        return f"The gallery is too small to name anyone: it needs {result.needs}"
    verb = "does not exceed" if result.match is None else "exceeds"
    score = result.candidates[0].score
    return f"The best score, {score:.4f}, {verb} the threshold of {result.threshold:.4f}"
