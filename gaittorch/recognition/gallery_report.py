"""A page of the enrolled subjects, which marks low-quality templates and duplicates."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gaittorch.gallery.outliers import compute_median_distances, compute_shape_descriptors
from gaittorch.gallery.routing import group_rows_by_view
from gaittorch.gallery.store import LabeledTemplates
from gaittorch.models.registry import ModelFile
from gaittorch.ops.linalg import compute_distances
from gaittorch.recognition.model_info import ModelInfo, describe_model, info
from gaittorch.reports.html import Report, make_image_url
from gaittorch.transforms.quality import assess_gei_quality

GALLERY = Report("gallery", generator="gaittorch info")
MAX_THUMBNAILS, MAX_THUMBNAILS_PER_SUBJECT, MAX_PAIRS = 600, 12, 50
OUTLIER_RATIO = 2.0  # of a template's median distance to the others, over the median template's
MAX_WITHIN_RATIO = 0.8  # of the distance to the subject's nearest template, over the same median
UNLIKE_GALLERY = "it is unlike the other subjects' sequences, as from another angle or a bad mask"
UNLIKE_SUBJECT = "it is as far from this subject's other sequences as from other subjects'"


class _SequenceEntry(NamedTuple):
    number: int  # among the subject's sequences, from 1, in the order of enrolment
    view: Any
    fault: str | None
    thumbnail: str | None


class _SubjectEntry(NamedTuple):
    name: Any
    sequence_count: int
    notes: list[str]
    sequences: list[_SequenceEntry]  # those that have a thumbnail or a fault


def write_gallery_report(path: str | os.PathLike[str], folder: str | os.PathLike[str]) -> Path:
    """Write `report.html`, which shows a model file's GEIs and marks suspect ones.

    Args:
        path: The model file.
        folder: The output directory. Only its owner may read the page.

    Returns:
        The page's path.

    Raises:
        GaitError: If `path` is not a model file, or `folder` holds another kind of report.
    """
    return write_page(Path(path), info(path), Path(folder))


def write_page(path: Path, model_info: ModelInfo, output_directory: Path) -> Path:
    """Like `write_gallery_report`, given the file's `info`."""
    store, pairs = ModelFile(path).store, model_info.lookalikes

    def make_context(_: Path) -> dict[str, Any]:
        faults, rows_by_name = find_suspect_templates(store), _group_rows_by_name(store)
        notes = {name: ["is unlike the others"] for name in model_info.unusual}
        for pair in pairs:
            for name, duplicate in (pair, pair[::-1]):
                notes.setdefault(name, []).append(f"looks like {duplicate}")
        marked = {
            name for name, rows in rows_by_name.items() if name in notes or faults.keys() & rows
        }
        marked_first = dict(sorted(rows_by_name.items(), key=lambda item: item[0] not in marked))
        entries = list(_make_entries(store, marked_first, faults, notes))
        summary = f"suspect sequences: {len(faults)}; duplicate pairs: {len(pairs)}"
        return {
            "title": f"The gallery in {path.name}",
            "facts": describe_model(model_info) | {"Marked": summary},
            "pairs": [_render_pair(store, rows_by_name, pair) for pair in pairs[:MAX_PAIRS]],
            "more_pairs": pairs[MAX_PAIRS:],
            "marked": entries[: len(marked)],
            "others": entries[len(marked) :],
            "shown": sum(x.thumbnail is not None for entry in entries for x in entry.sequences),
            "total": len(store),
        }

    return GALLERY.write(output_directory, [path], make_context)


def find_suspect_templates(store: LabeledTemplates) -> dict[int, str]:
    """Return the most serious fault of each template that has one, by its index in `store`."""
    faults: dict[int, str] = {}
    for _, rows in group_rows_by_view(store.views.codes):
        faults.update(_find_outliers(store, rows))
    mean_geis = (part.sample_means(part.geis).clamp(0, 1) for part in store.templates.iter_chunks())
    qualities = (quality for geis in mean_geis for quality in assess_gei_quality(geis))
    return faults | {row: quality.fault for row, quality in enumerate(qualities) if quality.fault}


def _find_outliers(store: LabeledTemplates, rows: Tensor) -> Iterator[tuple[int, str]]:
    """Yield the index and the fault of each outlier among one view's `rows`."""
    descriptors = compute_shape_descriptors(store.templates.take(rows)).flatten(1).cpu()
    distances, subjects = compute_median_distances(descriptors), store.subjects.codes[rows]
    median, counts = distances.median(), subjects.unique(return_counts=True)[1]
    for indices in subjects.argsort(stable=True).split(counts.tolist()):
        if len(indices) > 1:
            within = compute_distances(descriptors[indices], descriptors[indices])
            is_far = within.fill_diagonal_(torch.inf).amin(1) > MAX_WITHIN_RATIO * median
            yield from ((row, UNLIKE_SUBJECT) for row in rows[indices[is_far]].tolist())
    yield from ((row, UNLIKE_GALLERY) for row in rows[distances > OUTLIER_RATIO * median].tolist())


def _group_rows_by_name(store: LabeledTemplates) -> dict[Any, list[int]]:
    rows: list[list[int]] = [[] for _ in store.subjects.names]
    for row, subject in enumerate(store.subjects.codes.tolist()):
        rows[subject].append(row)
    return dict(zip(store.subjects.names, rows, strict=True))


def _make_entries(
    store: LabeledTemplates,
    rows_by_name: dict[Any, list[int]],
    faults: dict[int, str],
    notes: dict[Any, list[str]],
) -> Iterator[_SubjectEntry]:
    remaining_count = MAX_THUMBNAILS
    for name, rows in rows_by_name.items():
        shown_count = min(remaining_count, MAX_THUMBNAILS_PER_SUBJECT)
        shown = sorted(rows, key=lambda row: row not in faults)[:shown_count]
        remaining_count -= len(shown)
        sequences = [
            _SequenceEntry(
                number,
                _get_view(store, row),
                faults.get(row),
                _render_thumbnail(store, row) if row in shown else None,
            )
            for number, row in enumerate(rows, 1)
            if row in shown or row in faults
        ]
        yield _SubjectEntry(name, len(rows), notes.get(name, []), sequences)


def _render_pair(
    store: LabeledTemplates, rows_by_name: dict[Any, list[int]], pair: tuple[Any, Any]
) -> list[tuple[Any, str]]:
    """Return each subject's first sequence, in a view that both have if there is one."""
    first_rows = [{_get_view(store, row): row for row in rows_by_name[x][::-1]} for x in pair]
    shared = [view for view in first_rows[0] if view in first_rows[1]]
    return [
        (name, _render_thumbnail(store, rows[shared[-1]] if shared else rows_by_name[name][0]))
        for name, rows in zip(pair, first_rows, strict=True)
    ]


def _get_view(store: LabeledTemplates, row: int) -> Any:
    return store.views.names[int(store.views.codes[row])]


def _render_thumbnail(store: LabeledTemplates, row: int) -> str:
    return make_image_url(store.templates.take(store.subjects.codes.new_tensor([row])).geis.mean(0))
