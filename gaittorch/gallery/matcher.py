"""The second half of a method's interface: how templates are compared."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Self

from torch import Tensor

from gaittorch.features.templates import TemplateBatch
from gaittorch.ops.state import AutoBufferModule
from gaittorch.views import MirrorDetector, MirrorRule


class Matcher(AutoBufferModule, ABC):
    """Learns the subjects of one view, and scores probes against them.

    A gallery fits a copy of it for each view. Parameters go in `__init__`. Any tensor that `fit`
    assigns to an attribute becomes part of the `state_dict`.

    Attributes:
        state_version: A number declares that the `state_dict` holds all that `fit` learns. A model
            file then stores it, and uses it while the number stays the same. With None, the
            matcher is refitted whenever its file is loaded.
        knows_strangers: Whether a gallery that is too small to calibrate is decided by a prior.
        decision_weight: The weight of its scores in the open-set decision, where that of the
            reference metric is 1.
        defers_secondary_view: Whether `fit` gets all samples of a gallery without views. Those
            from an unusual angle are then separated only when the gallery is calibrated.
    """

    state_version: ClassVar[int | None] = None
    decision_weight: ClassVar[float] = 0.5
    defers_secondary_view: ClassVar[bool] = False
    knows_strangers = False

    @abstractmethod
    def fit(self, templates: TemplateBatch, people: Tensor) -> object:
        """Learn the gallery. `people` is `(samples,)`: consecutive subject indices from 0."""

    @abstractmethod
    def score(self, templates: TemplateBatch) -> Tensor:
        """Return `(probes, subjects)` similarities in [0, 1]. No probe may affect another."""

    def compare(self, templates: TemplateBatch) -> tuple[Tensor, Tensor | None]:
        """Return `score`, and `(probes, samples, features)` distances if it fuses several."""
        return self.score(templates), None

    def stranger_chance(self, templates: TemplateBatch) -> Tensor | None:
        """Return `(probes, subjects)` false match probabilities, or None for the built-in prior.

        It is called only with `knows_strangers`, for a view that is too small to calibrate.
        """
        return None

    def update(self, templates: TemplateBatch, people: Tensor) -> bool:
        """Insert a few subjects without refitting, or return False if that is not possible.

        It is given all samples of each subject who is new or has a new sample. New subjects
        continue the numbering.
        """
        return False

    def settings(self) -> list[str]:
        """Return its and its submodules' plain attributes as text. Stored state must match them."""
        return [
            f"{prefix}.{name}={value!r}".lstrip(".")
            for prefix, module in self.named_modules()
            for name, value in sorted(vars(module).items())
            if isinstance(value, int | float | str | tuple | list)
            and not (name.startswith("_") or name == "training")
        ]

    def mirror_rule(self) -> MirrorRule:
        """Return a new rule that decides which probes are mirrored."""
        return MirrorDetector()

    def share(self, matchers: Sequence[Self]) -> None:
        """Fit whatever spans the views, given the fitted matcher of each."""
