"""The enrolled templates, which a model keeps so that it can be saved, edited and calibrated."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gaittorch.errors import GaitError
from gaittorch.features.extraction import FeatureExtractor, Samples
from gaittorch.features.templates import TemplateBatch
from gaittorch.utils.labels import EncodedLabels, encode_labels

CPU = torch.device("cpu")
UNKNOWN_RECORDING = -1


@dataclass(frozen=True, eq=False)
class LabeledTemplates:
    """Templates in the order that they were given, with labels on the CPU.

    Attributes:
        subjects: Each sample's subject.
        views: Each sample's view. Without views, the only view is None.
        recordings: `(samples,)` numbers that the tracklets of one recording share, if known.
    """

    templates: TemplateBatch
    subjects: EncodedLabels
    views: EncodedLabels
    recordings: Tensor | None = None

    @staticmethod
    def from_samples(
        extractor: FeatureExtractor,
        samples: Samples,
        labels: Iterable[Hashable],
        views: Iterable[Hashable] | None,
        role: str,
        *,
        allow_one: bool = False,
    ) -> LabeledTemplates:
        """Extract and label a caller's samples, which error messages call `role`."""
        subjects = encode_labels(labels, "labels", CPU)
        if len(subjects.names) < 2 and not (allow_one and subjects.names):
            raise GaitError(
                f"{role} samples must be of at least two subjects, not {len(subjects.names)}"
            )
        views = [None] * len(subjects.codes) if views is None else views
        encoded_views = encode_labels(views, "views", CPU)
        batch = extractor.extract_batch(samples, role, keep=True)
        for name, (_, codes) in (("labels", subjects), ("views", encoded_views)):
            if len(codes) != batch.count:
                raise GaitError(f"{batch.count} {role} samples came with {len(codes)} {name}")
        return LabeledTemplates(batch, subjects, encoded_views)

    def __len__(self) -> int:
        return len(self.subjects.codes)

    @cached_property
    def view_sizes(self) -> list[int]:
        """The number of subjects with each view label."""
        view_count = len(self.views.names)
        groups = (self.subjects.codes * view_count + self.views.codes).unique()
        return (groups % view_count).bincount().tolist()

    @cached_property
    def areas(self) -> Tensor:
        """Each sample's mean intensity, on the CPU: a sort key that ignores the labels."""
        areas = self.templates.in_parts(lambda p: p.sample_means(p.geis.mean(2).double().mean(1)))
        return areas.cpu()

    def get_recordings(self) -> Tensor:
        """Return `recordings`, with `UNKNOWN_RECORDING` where there are none."""
        unknown = torch.full_like(self.subjects.codes, UNKNOWN_RECORDING)
        return unknown if self.recordings is None else self.recordings

    def take(self, index: Tensor) -> LabeledTemplates:
        """Select samples. They share this store's memory until `compact` is called."""
        labels = self.subjects.take(index), self.views.take(index), self.get_recordings()[index]
        return LabeledTemplates(self.templates.take(index), *labels)

    def compact(self) -> LabeledTemplates:
        return replace(self, templates=self.templates.compact())

    def remove_subjects(self, labels: Iterable[Any]) -> LabeledTemplates:
        """Return a copy that holds nothing of these subjects."""
        removed = torch.tensor([self.subjects.names.index(label) for label in labels], device=CPU)
        return self.take((~torch.isin(self.subjects.codes, removed)).nonzero()[:, 0]).compact()

    def concatenate(self, other: LabeledTemplates) -> LabeledTemplates:
        """Return a copy with the samples of `other` appended."""
        first, second = self.get_recordings(), other.get_recordings()
        second = second.where(second == UNKNOWN_RECORDING, second + first.max() + 1)
        return LabeledTemplates(
            TemplateBatch.concatenate([self.templates, other.templates]),
            self.subjects.concatenate(other.subjects),
            self.views.concatenate(other.views),
            torch.cat([first, second]),
        )

    def place_on(self, device: torch.device, dtype: torch.dtype) -> LabeledTemplates:
        """Return a view whose templates are delivered on `device` and in `dtype`."""
        return replace(self, templates=replace(self.templates, device=device, dtype=dtype))
