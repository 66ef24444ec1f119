"""Create a model file from a data directory, and add subjects to it or remove them."""

import os
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gaittorch.defaults import METHOD
from gaittorch.errors import GaitError, GaitWarning
from gaittorch.evaluation.dataset import Globs, as_globs
from gaittorch.evaluation.protocol import filter_subjects, select_sequences
from gaittorch.features.extraction import FeatureExtractor
from gaittorch.features.templates import Template, TemplateBatch
from gaittorch.gallery.calibration import calibrate_gallery
from gaittorch.gallery.incremental import add_templates
from gaittorch.gallery.store import CPU, LabeledTemplates
from gaittorch.io.archive import is_archive
from gaittorch.io.index import SequenceInfo, SkippedFile
from gaittorch.io.loader import DatasetReader, make_no_usable_error, open_directory
from gaittorch.io.recordings import LoaderOptions, SegmenterChoice
from gaittorch.models.base import Recognizer
from gaittorch.models.registry import Method, ModelFile, make_model
from gaittorch.ops.backends import Device
from gaittorch.utils.files import check_outputs, lock_file
from gaittorch.utils.labels import EncodedLabels, encode_labels

DUPLICATE_TOLERANCE = 1e-4  # one sequence's GEIs differ by less than this between devices


@dataclass(frozen=True)
class EnrollmentResult:
    """The result of `enroll`.

    Attributes:
        model: The model, as it was saved. None after a removal without the file's custom method.
        added: The newly enrolled recordings. A video is listed once for each of its tracklets.
        repeated: The recordings left out because their subject already had the same sequence.
        skipped: Those that are unusable or fail the quality check, with the reasons.
        removed: The subjects that were removed.
        lookalikes: Pairs of enrolled names that appear to be the same subject.
        refitted: False if a few sequences were added to a large gallery without refitting.
    """

    model: Recognizer | None
    added: list[Path]
    repeated: list[Path]
    skipped: list[SkippedFile]
    removed: list[Any]
    lookalikes: list[tuple[Any, Any]]
    refitted: bool


class _NewTemplates(NamedTuple):
    store: LabeledTemplates | None  # None if all are already enrolled
    added: list[Path]
    repeated: list[Path]
    skipped: list[SkippedFile]


def enroll(
    data: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    method: Method | None = None,
    gallery: Globs = None,
    subjects: Globs = None,
    layout: str | None = None,
    add: bool = False,
    remove: str | Iterable[Hashable] = (),
    overwrite: bool = False,
    fpir: float | None = None,
    fmr: float | None = None,
    impostors: str | os.PathLike[str] | None = None,
    device: Device = None,
    progress: Callable[[int, int], None] | None = None,
    workers: int = 0,
    segmenter: SegmenterChoice = None,
    **settings: Any,
) -> EnrollmentResult:
    """Enroll a directory's sequences in a model file, or edit such a file.

    An edit refits and recalibrates, so it gives the same model as a new enrollment. The exception
    is a small addition to a gallery of 1,000 or more subjects. A failure leaves the file unchanged,
    and concurrent calls on one file run one at a time. Each tracklet of a video is enrolled, but a
    video that shows several subjects is skipped.

    Args:
        data: The directory just above the subjects. With None, the existing file is edited.
        out: The model file.
        method: As for `evaluate`. An existing file keeps its method, and needs this argument only
            for a custom one. A removal alone never needs it.
        gallery, subjects, layout: As for `evaluate`, but the default is every sequence.
        add: Whether to add the sequences to those already in the file.
        remove: The name or names of subjects to remove, before any are added.
        overwrite: Whether a new enrollment may replace an existing file.
        fpir, fmr: Target error rates; see `calibrate`. With None, an existing file keeps its own.
        impostors: A data directory of subjects who are not enrolled, to calibrate on. None of
            their templates is stored, so a later edit needs it again.
        device: None means CUDA if it is available, and otherwise the CPU.
        progress: Called after each recording, with the number done and the total.
        workers, segmenter: As for `evaluate`.
        **settings: The method's parameters, such as `seed`, `align` or `size`.

    Returns:
        The saved model, and what was added, skipped and removed.

    Raises:
        GaitError: If the arguments conflict with each other or with the file, no sequence is
            usable, or no subject would remain.
    """
    if out is None:
        raise GaitError("out must be the path of a model file, not None")
    names = [remove] if isinstance(remove, str) else list(remove)
    is_edit = add or data is None
    _check_arguments(data is not None, add, names, overwrite, any((gallery, subjects, layout)))
    check_outputs([out], [data, impostors], is_earlier_output=is_archive)
    with lock_file(out):
        if not is_edit and Path(out).exists() and not overwrite:
            raise GaitError(f"{out} exists; set add to extend it, or overwrite to replace it")
        # A memory-mapped file can be replaced safely, except on Windows.
        file = ModelFile(out, copy=os.name == "nt") if is_edit else None
        kept, removed = _remove_subjects(file.store if file else None, names)
        if removed and kept is None and data is None:
            raise GaitError(f"nobody would be left in {out}; delete the file instead")
        has_other_edits = settings or any(
            x is not None for x in (data, method, fpir, fmr, impostors)
        )
        if file and file.is_custom and kept and removed and not has_other_edits:
            file.write_subset(kept)  # the right to erasure must not depend on the encoder
            return EnrollmentResult(None, [], [], [], removed, [], refitted=False)
        if file is None:
            model = make_model(METHOD if method is None else method, device=device, **settings)
        else:
            model = _load_unfitted_model(file, method, settings, device)
        model.set_target_rates(fpir, fmr)
        options = LoaderOptions(segmenter=segmenter, workers=workers, progress=progress)
        impostor_reader = None if impostors is None else open_directory(impostors, layout, options)

        new = _NewTemplates(None, [], [], [])
        if data is not None:
            reader = open_directory(data, layout, options)
            infos = filter_subjects(reader.infos, as_globs(subjects))
            infos = select_sequences(infos, as_globs(gallery), "gallery") if gallery else infos
            extractor = model.make_extractor(file.store.templates.size if file else None)
            new = _load_new_templates(reader.select(infos), extractor, kept)

        refitted = True
        if file and add and not removed and file.has_state_for(model.make_matcher()):
            previous = file.restore_model(model).gallery_
            model.set_gallery(add_templates(previous, new.store) if new.store else previous)
            refitted = model.gallery_ is not previous
        else:
            store = kept.concatenate(new.store) if kept and new.store else kept or new.store
            assert store is not None
            model.fit_store(store)
        if impostor_reader is not None:
            _calibrate_on_impostors(model, impostor_reader, new.skipped)
        model.write(out)
    was_external = file is not None and any(x.from_impostors for x in file.calibration)
    if was_external and not any(x.from_impostors for x in model.get_normalizer().calibration):
        message = f"{out} is now calibrated on its gallery; give impostors again to use them"
        warnings.warn(GaitWarning(message), stacklevel=2)
    lookalikes = model.get_normalizer().duplicate_subjects
    return EnrollmentResult(
        model, new.added, new.repeated, new.skipped, removed, lookalikes, refitted
    )


def _calibrate_on_impostors(
    model: Recognizer, reader: DatasetReader, skipped: list[SkippedFile]
) -> None:
    gallery = model.gallery_
    if gallery.matcher.state_version is None:
        raise GaitError(
            f"impostors needs a matcher with a state_version: {type(gallery.matcher).__name__} is "
            "calibrated again on its gallery whenever its file is loaded"
        )
    enrolled = set(map(_normalize_name, model.classes_))
    if shared := [x.subject for x in reader.infos if _normalize_name(x.subject) in enrolled]:
        raise GaitError(f"impostors has the subject '{shared[0]}', who is enrolled; remove them")
    infos, templates = _extract_usable_templates(reader, model.extractor, skipped)
    subjects = encode_labels([info.subject for info in infos], "labels", CPU)
    impostors = LabeledTemplates(
        templates, subjects, encode_labels([None] * len(infos), "views", CPU)
    )
    gallery.normalizer = calibrate_gallery(gallery, *model.target_rates, impostors)


def _extract_usable_templates(
    reader: DatasetReader, extractor: FeatureExtractor, skipped: list[SkippedFile]
) -> tuple[list[SequenceInfo], TemplateBatch]:
    infos: list[SequenceInfo] = []

    def iter_templates() -> Iterator[Template]:
        for info, template in read_usable_templates(reader, extractor, skipped):
            infos.append(info)
            yield template

    return infos, extractor.extract_batch(iter_templates(), "gallery")


def read_usable_templates(
    reader: DatasetReader, extractor: FeatureExtractor, skipped: list[SkippedFile]
) -> Iterator[tuple[SequenceInfo, Template]]:
    """Yield the labels and template of each sequence that passes the quality check.

    Args:
        reader: The recordings, from `open_directory`. In a label, `subject` is the subject's name
            and `path` the recording, which is the same for all tracklets of a video.
        extractor: A model's feature extractor.
        skipped: Receives all other sequences, with the reasons.

    Raises:
        GaitError: At the end, if no sequence was yielded.
    """
    is_empty = True
    for info, template in reader.read_templates(extractor, skipped):
        if template.quality.fault is None:
            is_empty = False
            yield info, template
        else:
            skipped.append(info.to_skipped(template.quality.fault))
    if is_empty:
        raise make_no_usable_error(skipped)


def find_subject(name: Hashable, classes: Sequence[Any]) -> Any:
    """Return the enrolled label that equals `name`, or else that has the same normalized text."""
    if name in classes:
        return classes[classes.index(name)]
    labels, text = {_normalize_name(label): label for label in classes}, _normalize_name(name)
    if text not in labels:
        suggestions = get_close_matches(text, labels, n=1)
        hint = f"; did you mean '{suggestions[0]}'?" if suggestions else ""
        raise GaitError(f"nobody named '{name}' is enrolled{hint}")
    return labels[text]


def _normalize_name(label: object) -> str:
    """Some file systems store accents decomposed, whereas keyboards compose them."""
    return unicodedata.normalize("NFC", str(label))


def _check_arguments(
    has_data: bool, add: bool, remove: Sequence[Hashable], overwrite: bool, has_selection: bool
) -> None:
    if not has_data and (add or overwrite or has_selection):
        raise GaitError("add, overwrite, gallery, subjects and layout need data, and none is given")
    if add and overwrite:
        raise GaitError("add keeps a model's subjects and overwrite drops them; choose one")
    if has_data and remove and not add:
        raise GaitError("remove edits an existing model; omit data, or set add too")


def _load_unfitted_model(
    file: ModelFile, method: Method | None, settings: dict[str, Any], device: Device
) -> Recognizer:
    """Return the file's model without its gallery. `method` and `settings` must agree with it."""
    model = file.make_unfitted_model(method, device)
    stored, requested = (
        {"method": x.name} | x.settings for x in (model, make_model(model, **settings))
    )
    if changed := [name for name in requested if requested[name] != stored[name]]:
        raise GaitError(
            f"{file.path} has {changed[0]}={stored[changed[0]]}, which an edit keeps; "
            f"to use {requested[changed[0]]}, enroll again with overwrite"
        )
    return model


def _remove_subjects(
    store: LabeledTemplates | None, names: Iterable[Hashable]
) -> tuple[LabeledTemplates | None, list[Any]]:
    """Return the remaining templates, or None if there are none, and the removed labels."""
    enrolled = store.subjects.names if store else []
    removed = list(dict.fromkeys(find_subject(name, enrolled) for name in names))
    if store and removed:
        store = store.remove_subjects(removed) if len(removed) < len(enrolled) else None
    return store, removed


def _load_new_templates(
    reader: DatasetReader, extractor: FeatureExtractor, enrolled: LabeledTemplates | None
) -> _NewTemplates:
    """Read the recordings, label them as the gallery does, and drop those already in it."""
    _check_views(reader.infos, enrolled)
    skipped: list[SkippedFile] = []
    infos, templates = _extract_usable_templates(reader, extractor, skipped)
    subjects = _encode_names(
        [x.subject for x in infos], enrolled.subjects.names if enrolled else []
    )
    views = _encode_names([x.view for x in infos], enrolled.views.names if enrolled else [])
    recordings = encode_labels([info.path for info in infos], "paths", CPU).codes
    store = LabeledTemplates(templates, subjects, views, recordings)
    duplicates = _find_duplicates(store, enrolled)
    new_indices = [index for index in range(len(infos)) if index not in duplicates]
    return _NewTemplates(
        store.take(torch.tensor(new_indices, device=CPU)).compact() if new_indices else None,
        [infos[index].path for index in new_indices],
        [infos[index].path for index in sorted(duplicates)],
        reader.strays + skipped,
    )


def _check_views(infos: Sequence[SequenceInfo], enrolled: LabeledTemplates | None) -> None:
    """Sequences without a view would form a separate view, which most probes never search."""
    has_views = (enrolled.views.names[0] if enrolled else infos[0].view) is not None
    if mismatched := [info.path for info in infos if (info.view is not None) != has_views]:
        state = "no view, but the others have one" if has_views else "a view, but the others none"
        raise GaitError(f"{mismatched[0]} has {state}; name the view of every sequence, or of none")


def _encode_names(names: Sequence[Any], existing_labels: Sequence[Any]) -> EncodedLabels:
    labels = {_normalize_name(label): label for label in existing_labels}
    return encode_labels([labels.setdefault(_normalize_name(x), x) for x in names], "labels", CPU)


def _find_duplicates(new: LabeledTemplates, enrolled: LabeledTemplates | None) -> set[int]:
    """Return the indices in `new` of samples that their subject already has in that view."""
    stores = [new]
    if enrolled is not None:
        new_names = set(new.subjects.names)
        if codes := [
            code for code, name in enumerate(enrolled.subjects.names) if name in new_names
        ]:
            is_relevant = torch.isin(enrolled.subjects.codes, torch.tensor(codes, device=CPU))
            stores.insert(0, enrolled.take(is_relevant.nonzero()[:, 0]))
    seen: dict[tuple[Any, Any], list[tuple[LabeledTemplates, int, float]]] = defaultdict(list)
    duplicates = set()
    for store in stores:
        columns = (x.tolist() for x in (store.subjects.codes, store.views.codes, store.areas))
        for index, (subject, view, area) in enumerate(zip(*columns, strict=True)):
            others = seen[store.subjects.names[subject], store.views.names[view]]
            # The areas are on the CPU, and rule out nearly every pair.
            candidates = (x[:2] for x in others if abs(x[2] - area) < DUPLICATE_TOLERANCE)
            if store is new and any(
                _is_duplicate(_get_geis(*x), _get_geis(new, index)) for x in candidates
            ):
                duplicates.add(index)
            else:
                others.append((store, index, area))
    return duplicates


def _get_geis(store: LabeledTemplates, index: int) -> Tensor:
    return store.templates.take(torch.tensor([index], device=CPU)).geis


def _is_duplicate(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(torch.dist(a, b.to(a), torch.inf) < DUPLICATE_TOLERANCE)
