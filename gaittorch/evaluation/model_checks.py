"""Check a custom method against the contract that galleries, thresholds and model files need."""

import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from gaittorch.errors import GaitError, GaitWarning
from gaittorch.features.templates import Template
from gaittorch.gallery.store import LabeledTemplates
from gaittorch.models.base import Recognizer
from gaittorch.models.registry import Method, load, make_model
from gaittorch.synthetic.person import Person, render_walk

SUBJECT_COUNT = 4
RELATIVE_TOLERANCE = 0.01  # of the range of the scores, or of a feature's norm


def check_method(method: Method) -> None:
    """Check that a method is deterministic, independent of batching and order, and can be saved.

    It enrolls a few synthetic subjects, and does not measure accuracy.

    Args:
        method: As in `evaluate`. A model is not modified.

    Raises:
        GaitError: If the method breaks the contract. The message lists every violation.

    Examples:
        >>> check_method("gei")
    """
    model = make_model(method)
    with warnings.catch_warnings(action="ignore", category=GaitWarning):
        violations = list(_find_violations(model))
    if violations:
        raise GaitError(f"{model.name} breaks the contract: {'; '.join(violations)}")


def _find_violations(model: Recognizer) -> Iterator[str]:
    gallery, labels, probes = _render_sequences()
    gallery_templates = [model.template(sequence) for sequence in gallery]
    probe_templates = [model.template(sequence) for sequence in probes]
    expected = model.fit(gallery_templates, labels).match(probe_templates).scores
    tolerance = RELATIVE_TOLERANCE * (expected.max() - expected.min())

    def is_expected(scores: Tensor) -> bool:
        return bool((scores - expected).abs().max() <= tolerance)

    if (expected.amax(1) == expected.amin(1)).all():
        yield "it gives every subject the same score"
        return
    if not is_expected(model.match(map(model.template, probes)).scores):
        yield "the same sequence gets different scores each time, so something in it is random"
        return
    if not is_expected(torch.cat([model.match([probe]).scores for probe in probe_templates])):
        yield "the matcher's scores of a probe depend on the other probes"
    elif not is_expected(model.match(probes).scores):
        yield (
            "a sequence's features depend on the other sequences in its batch; "
            "leave the padding out, using the lengths"
        )
    reversed_model = model.clone_unfitted().fit(gallery_templates[::-1], labels[::-1])
    if not is_expected(reversed_model.match(probe_templates).scores):
        yield "its scores depend on the gallery's order"
    if model.mirror and model.encoder.flips and not _is_flip_equivariant(model, probes[0]):
        yield "the encoder says that it flips, but a mirrored sequence's features are not flipped"
    if not _is_update_correct(model, gallery_templates, labels):
        yield "after `update`, the matcher does not identify the new subject's own sequence"
    with TemporaryDirectory() as directory:
        model.save(path := Path(directory, "model"))
        try:
            is_restored = is_expected(load(path, method=model).match(probe_templates).scores)
        except AttributeError:
            is_restored = False
    if not is_restored:
        yield "its file gives other scores: a matcher with a state_version has to keep only tensors"


def _is_flip_equivariant(model: Recognizer, sequence: Tensor) -> bool:
    original, mirrored = (model.template(x).tensors for x in (sequence, sequence.flip(2)))
    return all(
        original[name].shape == mirrored[name].shape
        and torch.dist(original[name].flip(-1).float(), mirrored[name].float())
        <= RELATIVE_TOLERANCE * original[name].float().norm()
        for name in model.encoder.names
    )


def _is_update_correct(model: Recognizer, templates: list[Template], labels: list[int]) -> bool:
    store = LabeledTemplates.from_samples(model.extractor, templates, labels, None, "gallery")
    is_added = store.subjects.codes == 1
    updated = model.clone_unfitted().fit_store(store.take((~is_added).nonzero()[:, 0]))
    if not updated.gallery_.add(store.take(is_added.nonzero()[:, 0])):
        return True  # the matcher has no incremental update
    return updated.predict([templates[labels.index(1)]]) == [1]


@cache
def _render_sequences() -> tuple[list[Tensor], list[int], list[Tensor]]:
    """Return a gallery, its labels and probes. Their lengths differ, so batches are padded."""
    sequences = [
        render_walk(Person(subject, day), seed=3 * subject + day, frames=72, height=56, noise=0.3)
        for subject in range(SUBJECT_COUNT)
        for day in range(3)
    ]
    sequences = [frames[: len(frames) - 3 * index] for index, frames in enumerate(sequences)]
    gallery = [frames for index, frames in enumerate(sequences) if index % 3]
    return gallery, [index // 2 for index in range(len(gallery))], sequences[::3]
