"""Identify probes in a gallery, or verify a claimed identity: load, encode, score, decide."""

import math
import os
import warnings
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, count, groupby
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from gaittorch.defaults import TOP
from gaittorch.errors import GaitError, GaitWarning, RejectionReason, UnusableWalkError
from gaittorch.features.extraction import Aligner
from gaittorch.features.sequence import GaitSequence, TimeRange
from gaittorch.features.templates import Template
from gaittorch.io.recordings import (
    LoaderOptions,
    SegmenterChoice,
    find_video,
    load_recording,
    split_recording,
)
from gaittorch.io.subject_count import group_tracklets, require_single_subject, summarize_rejections
from gaittorch.models.base import Recognizer
from gaittorch.models.registry import Method, ModelFile
from gaittorch.ops.backends import Device
from gaittorch.recognition.enrollment import find_subject
from gaittorch.recognition.results import Candidate, Identification, Verification, get_time_fields
from gaittorch.transforms.samples import Sample, as_tensor, format_size
from gaittorch.utils.files import check_outputs, check_writable, write_atomically
from gaittorch.utils.validation import check_integer
from gaittorch.walks.passes import Pass

BATCH = 256  # probes whose templates are held and scored together
TRACKLET_BATCH_SIZE = 8  # smaller, so that an hour of video needs the memory of a minute
UNKNOWN_CAPTION, LOW_QUALITY_CAPTION = "unknown", "unfit"  # in an annotated video

type Probe = Sample | Template | str | os.PathLike[str]
type Model = Recognizer | str | os.PathLike[str]


def identify(
    model: Model,
    walks: Probe | Iterable[Probe],
    *,
    top: int = TOP,
    method: Method | None = None,
    device: Device = None,
    segmenter: SegmenterChoice = None,
    annotate: str | os.PathLike[str] | None = None,
    explain: str | os.PathLike[str] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> list[Identification]:
    """Rank the enrolled subjects for each probe, and name the best if it exceeds the threshold.

    Args:
        model: A model file, or a fitted model. A model without thresholds is calibrated first.
        walks: The probes: paths, sequences `(T, H, W)`, GEIs `(H, W)` or templates. A single one
            needs no list.
        top: The number of candidates to list.
        method, device: For a model file, as for `load`.
        segmenter: As for `read_video`.
        annotate: The path of a video to write, with outlines and names. It needs one input video.
        explain: The path of a figure to write, with each probe, its candidates and the evidence.
        progress: Called with the seconds of a video that are done, and its duration.

    Returns:
        One result per probe, or one per tracklet, by start time, for a video or for silhouettes
        with several tracklets. An unusable probe, or a recording without a usable tracklet, gets
        one result with an `error`.

    Raises:
        GaitError: If the model cannot be loaded, or an output path is invalid.

    Examples:
        >>> from gaittorch import GEI
        >>> from gaittorch.synthetic.person import Person, render_walk
        >>> gallery = [render_walk(Person(index)) for index in range(3)]
        >>> model = GEI(size=(32, 22)).fit(gallery, ["ann", "bob", "cy"])
        >>> [result] = identify(model, render_walk(Person(1), seed=1))
        >>> result.candidates[0].subject
        'bob'
    """
    top = check_integer("top", top, 1)
    is_single = isinstance(walks, str | os.PathLike | Tensor | np.ndarray | Template)
    probes = cast(Iterable[Probe], [walks] if is_single else walks)
    model_path = None if isinstance(model, Recognizer) else Path(model)
    annotator = explainer = None
    if annotate is not None:
        annotator = _VideoAnnotator(probes := list(probes), annotate, model_path)
    model = _load_model(model, method, device)
    if explain is not None:
        from gaittorch.recognition.explanation import Explainer  # it imports Matplotlib

        explainer = Explainer(model, probes := list(probes), Path(explain), model_path)

    options = LoaderOptions(
        segmenter=segmenter, video_progress=progress, keep_tracklets=annotator is not None
    )
    scored = []
    for batch in _make_batches(_encode_probes(model, probes, options)):
        for sequence, result in zip(batch, _identify_batch(model, batch, top), strict=True):
            if explainer and sequence.template:
                explainer.note(sequence.template, result)
            if annotator:
                annotator.add(sequence)
            sequence.template = sequence.tracklet = None  # only the metadata is kept
            scored.append((sequence, result))
    recordings = groupby(scored, lambda pair: pair[0].recording_index)
    results = [result for _, pairs in recordings for result in _filter_results(list(pairs))]

    if explainer:
        explainer.write(results)
    if annotator and not all(result.error for result in results):
        annotator.write(results, progress)
    return results


def verify(
    model: Model,
    name: Hashable,
    walk: Probe,
    *,
    method: Method | None = None,
    device: Device = None,
    segmenter: SegmenterChoice = None,
    progress: Callable[[int, int], None] | None = None,
) -> Verification:
    """Accept or reject the claim that a probe shows one enrolled subject.

    In a recording with several tracklets, the longest good one is scored for each time that the
    subject comes into view, and the lowest score counts. The choice ignores the scores, so a false
    claim is accepted no more often than for a single sequence.

    Args:
        model, method, device, segmenter, progress: As for `identify`.
        name: The claimed subject.
        walk: A path, a sequence `(T, H, W)`, a GEI `(H, W)` or a template.

    Returns:
        A result that is true if the claim is accepted. A probe that fails the quality check is
        rejected, with the reason in `error`.

    Raises:
        UnusableWalkError: If the probe cannot be read, or shows several subjects.
        GaitError: If `name` is not enrolled, or the gallery is too small for the threshold.
    """
    model = _load_model(model, method, device)
    subject = find_subject(name, model.classes_)
    options = LoaderOptions(segmenter=segmenter, video_progress=progress, compute_appearance=True)
    sequences = require_single_subject(list(_encode_probes(model, [walk], options)))
    results = [_verify_sequence(model, subject, x) for x in _select_tracklets(sequences)]
    return min(results, key=lambda result: result.score - result.threshold)


def _load_model(model: Model, method: Method | None, device: Device) -> Recognizer:
    if not isinstance(model, Recognizer):
        return ModelFile(model).load_model(method, device)
    model.get_fitted_gallery()
    return model


def _encode_probes(
    model: Recognizer, probes: Iterable[Probe], options: LoaderOptions
) -> Iterator[GaitSequence]:
    """Yield the sequences of all probes, each with its `template` or its `rejection`."""
    extractor = model.extractor
    recordings = map(partial(_load_probe, extractor.aligner, options), count(), probes)
    for sequence in extractor.extract_templates(chain.from_iterable(recordings)):
        if sequence.template and sequence.template.size != model.size_:
            size, expected = map(format_size, (sequence.template.size, model.size_))
            sequence.reject(
                f"it is {size} but the gallery is {expected}; enrol with a size to take any"
            )
        yield sequence


def _load_probe(
    aligner: Aligner, options: LoaderOptions, index: int, probe: Probe
) -> Iterable[GaitSequence]:
    if isinstance(probe, Template):
        return [GaitSequence(probe.name, template=probe, recording_index=index)]
    if isinstance(probe, str | os.PathLike):
        path = os.fspath(probe)
        if Path(path).exists():
            return load_recording(path, aligner, options, index)
        return [GaitSequence(path, rejection="no such file or folder", recording_index=index)]
    recording = GaitSequence(f"walk {index}", recording_index=index)
    try:
        recording.frames = as_tensor(probe, recording.name)
    except UnusableWalkError as error:
        recording.reject(error.reason)
    return split_recording(recording, aligner, options)


def _make_batches(sequences: Iterable[GaitSequence]) -> Iterator[list[GaitSequence]]:
    batch = []
    for sequence in sequences:
        batch.append(sequence)
        if len(batch) >= (TRACKLET_BATCH_SIZE if sequence.time_range else BATCH):
            yield batch
            batch = []
    yield batch


def _identify_batch(
    model: Recognizer, batch: Sequence[GaitSequence], top: int
) -> Iterator[Identification]:
    """Yield a result for each sequence, including the rejected ones."""
    templates = [sequence.template for sequence in batch if sequence.template]
    results = iter(_identify_templates(model, templates, top) if templates else ())
    for sequence in batch:
        if sequence.template:
            result = next(results)
        else:
            result = Identification(sequence.name, None, [], error=str(sequence.rejection))
        yield replace(result, walk=sequence.recording, **get_time_fields(sequence.time_range))


def _identify_templates(
    model: Recognizer, templates: list[Template], top: int
) -> Iterator[Identification]:
    model.get_normalizer()
    gallery = model.gallery_
    ranking, familiarities = gallery.search(model.extractor.extract_batch(templates, "probe"), top)
    columns = (column.tolist() for column in (*ranking, familiarities))
    for template, subjects, scores, view, familiarity in zip(templates, *columns, strict=True):
        candidates = [
            Candidate(model.classes_[subject], score)
            for subject, score in zip(subjects, scores, strict=True)
        ]
        threshold = gallery.get_threshold("identify", view)
        min_score = None if template.quality.fault else threshold.score
        is_match = min_score is not None and scores[0] > min_score
        yield Identification(
            walk=template.name,
            match=candidates[0].subject if is_match else None,
            candidates=candidates[: gallery.view_sizes[view]],
            view=gallery.view_names[view],
            threshold=min_score,
            needs=threshold.needs,
            familiarity=familiarity,
            quality=template.quality,
            error=template.quality.fault,
        )


def _filter_results(pairs: list[tuple[GaitSequence, Identification]]) -> list[Identification]:
    """Return one recording's results for subjects, or else one that explains the failure."""
    recording = pairs[0][0].recording
    results = [result for sequence, result in pairs if not sequence.is_dropped]
    if all(result.error for result in results):
        if len(results) == 1:
            return results
        reason = summarize_rejections([(result.place, str(result.error)) for _, result in pairs])
        return [Identification(recording, None, [], error=reason)]
    for sequence, _ in pairs:
        if sequence.rejection is RejectionReason.OVERLAP:
            message = f"{sequence.name}: people overlap one another, and get no answer"
            warnings.warn(GaitWarning(message, "people who overlap"), stacklevel=3)
    return sorted(results, key=lambda result: result.place or (math.inf,))


def _select_tracklets(sequences: list[GaitSequence]) -> list[GaitSequence]:
    """Return each group's longest good tracklet, or else the longest one, to report its fault."""
    if len(sequences) == 1:
        return sequences
    entries = [
        (sequence.template.quality, group_id, sequence)
        for group_id, sequence in zip(group_tracklets(sequences), sequences, strict=True)
        if sequence.template
    ]
    entries.sort(key=lambda entry: entry[0].usable_frames or 0)
    longest = {group_id: sequence for quality, group_id, sequence in entries if not quality.fault}
    return list(longest.values()) or [entries[-1][2]]


def _verify_sequence(model: Recognizer, subject: Any, sequence: GaitSequence) -> Verification:
    template, gallery = sequence.require_template(), model.gallery_
    model.get_normalizer()
    ranking, familiarity = gallery.search(
        model.extractor.extract_batch([template], "probe"), len(model.classes_), "verify"
    )
    view = int(ranking.views)
    threshold = gallery.get_threshold("verify", view)
    if threshold.score is None:
        raise GaitError(f"the gallery is too small to verify anyone: it needs {threshold.needs}")
    is_claimed = ranking.subjects == model.classes_.index(subject)
    score = 0.0 if template.quality.fault else float((ranking.scores * is_claimed).max())
    return Verification(
        walk=sequence.recording,
        subject=subject,
        accepted=score > threshold.score,
        score=score,
        threshold=threshold.score,
        view=gallery.view_names[view],
        familiarity=float(familiarity),
        quality=template.quality,
        error=template.quality.fault,
        place=sequence.time_range,
    )


class _VideoAnnotator:
    """Collects a video's tracklets, so that annotating it needs no second segmentation."""

    def __init__(
        self, probes: Sequence[Probe], out: str | os.PathLike[str], model_path: Path | None
    ) -> None:
        from gaittorch.video.annotation import check_video_suffix

        if len(probes) != 1 or not isinstance(path := probes[0], str | os.PathLike):
            raise GaitError("one video is annotated at a time; give the path of exactly one")
        if not (video := find_video(Path(path))):
            reason = "only a video or a folder of photographs can be annotated"
            raise GaitError(
                f"{path}: {reason if Path(path).exists() else 'no such file or folder'}"
            )
        check_outputs([out], [path, video, model_path])
        check_writable(out)
        self._video, self._out, self._suffix = video, out, check_video_suffix(Path(out).suffix)
        self._tracklets: dict[TimeRange, Pass] = {}

    def add(self, sequence: GaitSequence) -> None:
        if sequence.time_range and sequence.tracklet and not sequence.is_dropped:
            frames = cast(Tensor, _CompressedMasks(sequence.tracklet.frames))
            self._tracklets[sequence.time_range] = replace(sequence.tracklet, frames=frames)

    def write(
        self, results: Sequence[Identification], progress: Callable[[int, int], None] | None
    ) -> None:
        """Write the video with an outline and a caption for the tracklet of each result."""
        from gaittorch.video.annotation import annotate

        labeled = [(self._tracklets[x.place], _get_caption(x)) for x in results if x.place]
        with write_atomically(self._out, private=True) as temporary_path:
            annotate(self._video, temporary_path, labeled, suffix=self._suffix, progress=progress)


class _CompressedMasks:
    """Masks that are indexed one at a time. Compressed, hours of them fit in a few megabytes."""

    def __init__(self, frames: Tensor) -> None:
        self._size = frames.shape[1:]
        self._frames = [zlib.compress(frame.tobytes()) for frame in frames.cpu().numpy()]

    def __getitem__(self, index: int) -> Tensor:
        pixels = bytearray(zlib.decompress(self._frames[index]))
        return torch.frombuffer(pixels, dtype=torch.uint8).view(self._size)


def _get_caption(result: Identification) -> str:
    if result.error:
        return LOW_QUALITY_CAPTION
    return UNKNOWN_CAPTION if result.match is None else str(result.match)
