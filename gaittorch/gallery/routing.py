"""Assign each probe to a view of the gallery, and mirror it to that view's walking direction."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from gaittorch.features.templates import TemplateBatch
from gaittorch.views import MirrorRule, ViewDetector


class ViewSubset(NamedTuple):
    """The samples of a batch that are in one view."""

    view: int
    rows: Tensor  # their indices in the batch, on the CPU
    samples: TemplateBatch  # mirrored where necessary


class Router(nn.Module):
    """Phase 1 of VI-MGR, which every method shares.

    Args:
        view_count: The gallery's views.
        make_rule: Returns each view's mirror rule; None if nothing is mirrored.
    """

    def __init__(self, view_count: int, make_rule: Callable[[], MirrorRule] | None) -> None:
        super().__init__()
        self.detector = ViewDetector() if view_count > 1 else None
        self.rules = nn.ModuleList([make_rule() for _ in range(view_count)] if make_rule else [])

    def fit(self, gallery: TemplateBatch, views: Tensor) -> list[ViewSubset]:
        """Fit the view detector and the mirror rules, and return each view's samples."""
        if self.detector is not None:
            self.detector.fit(gallery, views.to(gallery.device))
        return self._split(gallery, views, lambda rule, samples: rule.fit(samples))

    def add(self, samples: TemplateBatch, views: Tensor) -> list[ViewSubset]:
        """Like `fit` for further samples of known views, which leave the detector unchanged."""
        return self._split(samples, views, lambda rule, samples: rule.add(samples))

    def detect_views(self, probes: TemplateBatch, allowed: list[int] | None = None) -> Tensor:
        """Return `(P,)` view indices on the CPU, chosen from `allowed` if that is given."""
        if self.detector is None:
            return torch.zeros(probes.count, dtype=torch.long, device="cpu")
        return self.detector(probes, allowed).cpu()

    def forward(self, probes: TemplateBatch, views: Tensor | None = None) -> list[ViewSubset]:
        """Return the probes of each view that has any. Without `views`, they are detected."""
        views = self.detect_views(probes) if views is None else views
        return self._split(probes, views, lambda rule, samples: rule(samples))

    def _split(
        self,
        batch: TemplateBatch,
        views: Tensor,
        apply_rule: Callable[[MirrorRule, TemplateBatch], Tensor | None],
    ) -> list[ViewSubset]:
        subsets = []
        for view, rows in group_rows_by_view(views):
            samples = batch.take(rows)
            mask = apply_rule(cast(MirrorRule, self.rules[view]), samples) if self.rules else None
            subsets.append(ViewSubset(view, rows, samples.mirror(mask)))
        return subsets


def group_rows_by_view(views: Tensor) -> Iterator[tuple[int, Tensor]]:
    for view in views.unique().tolist():
        yield view, (views == view).nonzero()[:, 0]
