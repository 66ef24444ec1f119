"""Write and read a gallery. docs/model-files.md describes the format."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

import gaittorch
from gaittorch.errors import GaitError
from gaittorch.features.templates import WHITE, TemplateBatch
from gaittorch.gallery.decision import Calibration, ScoreNormalizer, Threshold
from gaittorch.gallery.gallery import Gallery
from gaittorch.gallery.matcher import Matcher
from gaittorch.gallery.store import CPU, LabeledTemplates
from gaittorch.io.archive import read_archive, write_archive
from gaittorch.ops.backends import allocate_tensor
from gaittorch.ops.segments import Ragged
from gaittorch.utils.labels import ClassList, EncodedLabels

# The version of the state that all methods share: views, mirror rules and the score normaliser.
# Raise it when that state or the reference metric changes, and stored galleries are refitted.
STATE_VERSION = 2
DTYPES = {"float32": torch.float32, "float64": torch.float64}
ROW_COUNTS_SUFFIX = "_rows"


def write_gallery(
    path: str | os.PathLike[str],
    gallery: Gallery,
    normalizer: ScoreNormalizer,
    method_header: dict[str, Any],
    method_tensors: dict[str, Tensor],
) -> None:
    """Replace `path`. The method's header and tensors are stored unchanged."""
    header, tensors = _serialize_store(gallery.store)
    header |= {
        "thresholds": normalizer.calibration.to_dict(),
        "lookalikes": encode_json_value(normalizer.duplicate_subjects, "labels"),
        "unusual": encode_json_value(normalizer.outlier_subjects, "labels"),
    }
    if gallery.matcher.state_version is not None:
        state_key = _get_state_key(gallery.matcher)
        header["fitted"] = {"by": state_key, "unlearnt": gallery.unfitted_sample_count}
        tensors |= {f"fitted.{name}": tensor for name, tensor in gallery.state_dict().items()}
    write_archive(path, method_header | header, method_tensors | tensors)


def _serialize_store(store: LabeledTemplates) -> tuple[dict[str, Any], dict[str, Tensor]]:
    store = store.compact()
    header = {
        "release": gaittorch.__version__,
        "dtype": str(store.templates.dtype).removeprefix("torch."),
        "classes": encode_json_value(store.subjects.names, "labels"),
        "views": encode_json_value(store.views.names, "views"),
    }
    recordings = store.get_recordings()
    # Consecutive numbers leave no trace of the recordings that were removed.
    ranks = torch.searchsorted(recordings[recordings >= 0].unique(), recordings)
    tensors = {
        "class_of": store.subjects.codes,
        "view_of": store.views.codes,
        "recording_of": ranks.where(recordings >= 0, recordings),
    }
    for name, table in store.templates.tables.items():
        tensors |= {name: table.values, name + ROW_COUNTS_SUFFIX: table.counts}
    return header, {f"gallery.{name}": tensor for name, tensor in tensors.items()}


class GalleryFile:
    """A validated model file of any format. Nothing that it names is imported or run.

    Args:
        path: The file.
        copy: Whether to copy the tensors. Memory-mapped ones cost nothing, but would change if
            another program wrote into the file, so they suit only a gallery that is used at once.

    Attributes:
        calibration, duplicate_subjects, outlier_subjects: As they were when it was saved.
    """

    def __init__(self, path: str | os.PathLike[str], *, copy: bool = False) -> None:
        self.path = path
        self.header, self._tensors = read_archive(path)
        with self.translate_errors():
            if self.header["format"] == 1:
                _migrate_format_1(self.header, self._tensors)
            if copy:
                self._tensors = {
                    name: allocate_tensor(tensor.shape, tensor).copy_(tensor)
                    for name, tensor in self._tensors.items()
                }
            self.dtype = DTYPES[self.header["dtype"]]
            self.store = self._read_store()
            thresholds = self.header["thresholds"]
            self.calibration = Calibration(
                *(Threshold(**thresholds[task]) for task in Calibration._fields)
            )
            self.duplicate_subjects = decode_json_value(self.header.get("lookalikes", []))
            self.outlier_subjects = decode_json_value(self.header.get("unusual", []))

    @property
    def has_state(self) -> bool:
        """Whether it holds fitted state that this release can use, given the right matcher."""
        return "fitted" in self.header and self.header["fitted"]["by"][0] == STATE_VERSION

    def has_state_for(self, matcher: Matcher) -> bool:
        """Return whether it holds what `matcher` would learn, so that loading needs no refit."""
        return bool(self.header.get("fitted", {}).get("by") == _get_state_key(matcher))

    def restore_gallery(self, gallery: Gallery) -> Gallery:
        """Load the fitted state into a gallery of `store`, or fit it if that state is outdated."""
        if not self.has_state_for(gallery.matcher):
            return gallery.fit()
        gallery.normalizer = normalizer = ScoreNormalizer(self.calibration)
        normalizer.duplicate_subjects = self.duplicate_subjects
        normalizer.outlier_subjects = self.outlier_subjects
        with self.translate_errors():
            gallery.unfitted_sample_count = self.header["fitted"]["unlearnt"]
            return gallery.load_state(self.get_tensors("fitted."))

    def write_subset(self, store: LabeledTemplates) -> None:
        """Replace the file by one that holds only `store`, and is refitted when it is loaded."""
        header, tensors = _serialize_store(store)
        derived_keys = "format", "fitted", "lookalikes", "unusual"
        kept = {key: value for key, value in self.header.items() if key not in derived_keys}
        tensors |= {f"encoder.{name}": x for name, x in self.get_tensors("encoder.").items()}
        write_archive(self.path, kept | header, tensors)

    def get_tensors(self, prefix: str) -> dict[str, Tensor]:
        """Return the tensors whose names start with `prefix`, without that prefix."""
        items = self._tensors.items()
        return {name.removeprefix(prefix): x for name, x in items if name.startswith(prefix)}

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Raise `GaitError` for any error in a block that trusts the file's contents."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise GaitError(
                f"cannot load {self.path}: the checksum is valid, but this release cannot use its "
                f"contents ({error}); it was written by gaittorch {self.header.get('release')}"
            ) from error

    def _read_store(self) -> LabeledTemplates:
        tensors = self.get_tensors("gallery.")
        tables = {
            name: Ragged(values, tensors[name + ROW_COUNTS_SUFFIX])
            for name, values in tensors.items()
            if name + ROW_COUNTS_SUFFIX in tensors
        }
        subjects, views = (
            EncodedLabels(ClassList(decode_json_value(self.header[key])), tensors[codes])
            for key, codes in (("classes", "class_of"), ("views", "view_of"))
        )
        templates = TemplateBatch(tables, CPU, self.dtype)
        return LabeledTemplates(templates, subjects, views, tensors.get("recording_of"))


def _get_state_key(matcher: Matcher) -> list[Any]:
    """Return what must be equal for stored state to be used."""
    return [STATE_VERSION, type(matcher).__name__, matcher.state_version, matcher.settings()]


def _migrate_format_1(header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Convert both in place. The header keeps its format number."""
    # Its fitted state depended on the source code that wrote it.
    header.pop("fitted", None)
    for name in [name for name in tensors if name.startswith("fitted.")]:
        del tensors[name]

    # It gave a precomputed GEI a row of blank poses.
    if (poses := tensors.get("gallery.poses")) is not None:
        row_counts, is_filled = tensors["gallery.poses_rows"], poses.flatten(1).amax(1) > 0
        tensors["gallery.poses"] = poses[is_filled]
        tensors["gallery.poses_rows"] = row_counts * is_filled[row_counts.cumsum(0) - row_counts]

    # It stored every GEI in floats.
    chunks = tensors["gallery.geis"].split(1024)
    if all(torch.equal(_quantize(chunk).to(chunk).div_(WHITE), chunk) for chunk in chunks):
        tensors["gallery.geis8"] = torch.cat([_quantize(chunk) for chunk in chunks])
        tensors["gallery.geis8_rows"] = tensors.pop("gallery.geis_rows")
        del tensors["gallery.geis"]


def _quantize(intensities: Tensor) -> Tensor:
    return intensities.mul(WHITE).round_().clamp_(0, WHITE).byte()


def encode_json_value(value: Any, name: str) -> Any:
    """Return `value` for JSON, with a tuple as `{"tuple": [...]}`. Errors call it `name`."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list):
        return [encode_json_value(item, name) for item in value]
    if type(value) is tuple:
        return {"tuple": encode_json_value(list(value), name)}
    raise GaitError(
        f"{name} can be saved only as text, numbers, None or tuples of those, "
        f"but {value!r} is a {type(value).__name__}"
    )


def decode_json_value(encoded: Any) -> Any:
    """Invert `encode_json_value`."""
    if isinstance(encoded, list):
        return [decode_json_value(item) for item in encoded]
    return tuple(decode_json_value(encoded["tuple"])) if isinstance(encoded, dict) else encoded
