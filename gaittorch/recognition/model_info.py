"""A description of a model file, as data and as text."""

import os
from dataclasses import dataclass
from typing import Any

import gaittorch
from gaittorch.gallery.decision import Calibration, Threshold
from gaittorch.gallery.store import LabeledTemplates
from gaittorch.io.archive import FORMAT
from gaittorch.models.base import Recognizer
from gaittorch.models.registry import ModelFile


@dataclass(frozen=True)
class ModelInfo:
    """The result of `info`.

    Attributes:
        format: The version of the file's format.
        release: The version of gaittorch that wrote it.
        is_current: False if loading it takes a refit, and using it a new calibration.
        is_custom: Whether the method is a user's own, which must be given to use the file.
        lookalikes: Pairs of labels that seem to denote one subject.
        unusual: Outlier subjects, whose sequences are all unlike the other subjects'.
        size: The height and width of its templates, in pixels.
        people: The number of sequences of each subject.
        views: The number of subjects in each view; empty for a gallery without views.
        holds_silhouettes: Whether it has the aligned frames, as IOSPM needs.
    """

    format: int
    release: str
    is_current: bool
    method: str
    is_custom: bool
    settings: dict[str, Any]
    calibration: Calibration
    lookalikes: list[tuple[Any, Any]]
    unusual: list[Any]
    size: tuple[int, int]
    people: dict[Any, int]
    views: dict[Any, int]
    holds_silhouettes: bool

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form."""
        return vars(self) | {
            "people": [{"subject": name, "walks": n} for name, n in self.people.items()],
            "views": [{"view": name, "people": n} for name, n in self.views.items()],
            "calibration": self.calibration.to_dict(),
        }


def info(path: str | os.PathLike[str]) -> ModelInfo:
    """Validate a model file, and describe it.

    Args:
        path: The model file. An outdated one is refitted in memory, to give current thresholds.

    Returns:
        Its method, settings, subjects, thresholds and format.

    Raises:
        GaitError: If the file is missing, damaged or from a newer release.
    """
    file = ModelFile(path)
    is_current = file.has_state
    if not file.is_custom:
        is_current = not file.is_outdated(file.make_unfitted_model(None, "cpu"))
    source = file if is_current or file.is_custom else file.load_model(None, None).get_normalizer()
    return ModelInfo(
        file.header["format"],
        file.header["release"],
        is_current,
        file.method,
        file.is_custom,
        file.settings,
        source.calibration,
        source.duplicate_subjects,
        source.outlier_subjects,
        **_count_contents(file.store),
    )


def get_model_info(model: Recognizer) -> ModelInfo:
    """Return what `info` would give for the file that `model` has just saved."""
    normalizer = model.get_normalizer()
    return ModelInfo(
        FORMAT,
        gaittorch.__version__,
        model.gallery_.matcher.state_version is not None,
        model.name,
        not model.is_builtin,
        model.settings,
        normalizer.calibration,
        normalizer.duplicate_subjects,
        normalizer.outlier_subjects,
        **_count_contents(model.gallery_.store),
    )


def _count_contents(store: LabeledTemplates) -> dict[str, Any]:
    sequence_counts, views = store.subjects.codes.bincount().tolist(), store.views.names
    return {
        "size": store.templates.size,
        "people": dict(zip(store.subjects.names, sequence_counts, strict=True)),
        "views": {v: n for v, n in zip(views, store.view_sizes, strict=True) if v is not None},
        "holds_silhouettes": "frames" in store.templates.tables,
    }


def describe_model(source: ModelInfo) -> dict[str, str]:
    """Return labelled lines of text, for the terminal and the report."""
    people = "1 subject" if len(source.people) == 1 else f"{len(source.people)} subjects"
    gallery = f"{sum(source.people.values())} sequences of {people}"
    lines = {
        "Model": f"{source.method} at {source.size[0]}x{source.size[1]}, {gallery}",
        "Views": ", ".join(f"{view} ({n} subjects)" for view, n in source.views.items()),
        "Identify": _describe_threshold(
            source.calibration.identify, "names", "of impostors' sequences"
        ),
        "Verify": _describe_threshold(source.calibration.verify, "accepts", "of false claims"),
    }
    return {label: text for label, text in lines.items() if text}


def _describe_threshold(threshold: Threshold, verb: str, population: str) -> str:
    if threshold.score is None:
        return f"no threshold; it needs {threshold.needs}"
    text = f"threshold {threshold.score:.4f}, which {verb} about {100 * threshold.rate:g}% "
    text += population
    if threshold.from_prior:
        text += "; from the prior, since the gallery is small"
    if threshold.from_impostors:
        text += f"; calibrated on {threshold.trials} trials of subjects who are not enrolled"
    if threshold.miss_rate is not None:
        text += f"; it misses {threshold.miss_rate:.0%} of the held-out recordings"
    return text
