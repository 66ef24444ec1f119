"""A method and its gallery, behind scikit-learn's classifier interface."""

import copy
import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from gaittorch.defaults import FMR, FPIR
from gaittorch.errors import GaitError
from gaittorch.features.encoder import Encoder
from gaittorch.features.extraction import Aligner, FeatureExtractor, Samples
from gaittorch.features.templates import Template
from gaittorch.gallery.calibration import calibrate_gallery
from gaittorch.gallery.decision import Calibration, ScoreNormalizer
from gaittorch.gallery.gallery import Gallery, Match
from gaittorch.gallery.matcher import Matcher
from gaittorch.gallery.routing import ViewSubset
from gaittorch.gallery.serialization import encode_json_value, write_gallery
from gaittorch.gallery.store import CPU, LabeledTemplates
from gaittorch.models.fingerprint import compute_fingerprint, has_same_weights, summarize_weights
from gaittorch.models.gait_fusion.reference import ReferenceMetric
from gaittorch.ops.backends import Device, resolve_device
from gaittorch.transforms.samples import Sample, check_size
from gaittorch.utils.files import lock_file
from gaittorch.utils.labels import encode_labels, to_label_list
from gaittorch.utils.validation import check_range

MIN_RATE, MAX_RATE = 1e-6, 0.5


class Estimator(ABC):
    """Supports `clone`, `GridSearchCV` and `cross_val_score` without depending on scikit-learn.

    A subclass must keep each argument of its constructor as an attribute of the same name.
    """

    @abstractmethod
    def predict(self, probes: Any, /) -> Iterable[Any]:
        """Return the best match for each probe."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments. None is an estimator, so `deep` has no effect."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **params: Any) -> Self:
        """Change some of the constructor's arguments, and discard any fit.

        Raises:
            GaitError: If an argument is unknown or invalid. Nothing is changed then.
        """
        current = self.get_params()
        if unknown := sorted(params.keys() - current.keys()):
            raise GaitError(
                f"{type(self).__name__} has no setting {unknown[0]}, only {', '.join(current)}"
            )
        if params:
            self.__dict__ = vars(self.with_params(current | params))
        return self

    def score(self, probes: Any, labels: Iterable[Hashable]) -> float:
        """Return the rank-1 rate: the fraction of `probes` that `predict` gives their label."""
        expected = to_label_list(labels, "labels")
        predicted = to_label_list(self.predict(probes), "labels")
        if len(expected) != len(predicted):
            raise GaitError(f"{len(predicted)} probe samples came with {len(expected)} labels")
        return sum(a == b for a, b in zip(expected, predicted, strict=True)) / len(expected)

    def with_params(self, params: dict[str, Any]) -> Self:
        """Return an unfitted estimator with these arguments."""
        return type(self)(**params)

    def __sklearn_clone__(self) -> Self:
        # The default rejects a constructor that validates and converts its arguments.
        return self.with_params(self.get_params())

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_")

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, InputTags, Tags, TargetTags

        return Tags(
            estimator_type="classifier",
            target_tags=TargetTags(required=True),
            classifier_tags=ClassifierTags(),
            input_tags=InputTags(two_d_array=False, three_d_array=True),
        )


def to_decision_scores(scores: Tensor) -> Tensor:
    """Return `(P, C)` scores as they are, or for two classes their `(P,)` difference."""
    return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores


class Recognizer(nn.Module, Estimator):
    """Joins an encoder and a matcher, and adds views, mirroring, thresholds and model files.

    A sample is a silhouette sequence `(T, H, W)`, a GEI `(H, W)` or a result of `template`.

    Args:
        encoder: Extracts the features of a sequence.
        matcher: Compares them. It stays unfitted, since each view gets a copy. A subclass may
            omit it and override `make_matcher`.
        align: Whether to align sequences. GEIs are never aligned.
        size: The height and width in pixels that all samples are resized to. With None, sequences
            are aligned to 128x88 (probes to the gallery's size) and other samples keep their size.
        mirror: Whether a probe that walks in the opposite direction is mirrored.
        device: None means CUDA if it is available, else the CPU.

    Attributes:
        gallery_: The enrolled subjects, after `fit`.
        target_rates: The FPIR and the FMR that the model is calibrated for.
    """

    built_in: ClassVar[str | None] = None  # the name of one of gaittorch's own methods
    gallery_: Gallery
    _placement: Tensor  # empty; it follows `.to()`, so it has the device and dtype before `fit`

    def __init__(
        self,
        encoder: Encoder,
        matcher: Matcher | None = None,
        *,
        align: bool = True,
        size: tuple[int, int] | None = None,
        mirror: bool = True,
        device: Device = None,
    ) -> None:
        super().__init__()
        for value, base in ((encoder, Encoder), (matcher, Matcher)):
            if not (isinstance(value, base) or (value is None and base is Matcher)):
                raise GaitError(f"expected a gaittorch.{base.__name__}, not {type(value).__name__}")
        self.align = align
        self.size = None if size is None else check_size(size)
        self.mirror = mirror
        placement = torch.empty(0, dtype=torch.float32, device=resolve_device(device))
        self.register_buffer("_placement", placement, persistent=False)
        self.encoder, self.matcher = encoder.to(self.device), matcher
        self.target_rates = FPIR, FMR

    def fit(
        self,
        gallery: Samples,
        labels: Iterable[Hashable],
        views: Iterable[Hashable] | None = None,
    ) -> Self:
        """Enrol a gallery, replacing any earlier one. If it fails, the earlier one stays.

        Args:
            gallery: The samples. A generator's sequences are held in memory a chunk at a time.
            labels: Each sample's subject.
            views: Each sample's camera view. Subjects are then compared within a view.

        Returns:
            The model itself.

        Raises:
            UnusableWalkError: If a sample holds no silhouettes.
            GaitError: If the lengths differ, or there are too few subjects.
        """
        extractor, allow_one = self.make_extractor(None), self.make_matcher().knows_strangers
        return self.fit_store(
            LabeledTemplates.from_samples(
                extractor, gallery, labels, views, "gallery", allow_one=allow_one
            )
        )

    def match(self, probes: Samples, views: Iterable[Hashable] | None = None) -> Match:
        """Detect each probe's view, mirror it if necessary, and score it in that view.

        Args:
            probes: P samples.
            views: The gallery view to compare each probe in, in place of the detected one.

        Returns:
            The `(P, C)` scores, views and mirror flags. A subject outside a probe's view scores 0.

        Raises:
            GaitError: If the model is not fitted, or a probe or a view is invalid.
        """
        subsets = self.route(probes, views)
        return self.gallery_.match(subsets)

    def decision_function(self, probes: Samples) -> Tensor:
        """Return `(P, C)` similarities, whose columns are `classes_`.

        For two subjects it returns `(P,)`, as scikit-learn does: the second score minus the first.
        """
        return to_decision_scores(self.match(probes).scores)

    def predict(self, probes: Samples) -> list[Any]:
        """Return the label of the best match for each probe."""
        columns = self.match(probes).scores.argmax(1)
        return [self.classes_[column] for column in columns.tolist()]

    def template(self, sample: Sample, *, name: str = "the sample") -> Template:
        """Align and encode a sample once, for repeated use. Error messages call it `name`."""
        return self.extractor.extract_template(sample, name)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `gaittorch.load` and the commands, which only its owner may read.

        A model without thresholds is calibrated first, which takes a few refits.
        """
        with lock_file(path):
            self.write(path)

    @property
    def device(self) -> torch.device:
        return self._placement.device

    @property
    def dtype(self) -> torch.dtype:
        return self._placement.dtype

    @property
    def classes_(self) -> list[Any]:
        """The sorted labels, which are the columns of the scores."""
        return self.gallery_.store.subjects.names

    @property
    def views_(self) -> list[Any]:
        """The gallery's sorted views; `[None]` if none was given."""
        return self.gallery_.store.views.names

    @property
    def size_(self) -> tuple[int, int]:
        """The height and width of the gallery's GEIs."""
        return self.gallery_.store.templates.size

    @property
    def calibration_(self) -> Calibration | None:
        """The thresholds of `identify` and `verify`; None until they are needed."""
        normalizer = self.gallery_.normalizer
        return None if normalizer is None else normalizer.calibration

    @property
    def is_builtin(self) -> bool:
        """Whether it is a built-in method. A subclass of one is not."""
        return vars(type(self)).get("built_in") is not None

    @property
    def name(self) -> str:
        """The method's name in reports and files."""
        return str(self.built_in) if self.is_builtin else type(self).__name__

    @property
    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, without the device and any module."""
        return {
            name: value
            for name, value in self.get_params().items()
            if name not in ("device", "matcher") and not isinstance(value, nn.Module)
        }

    @property
    def fitted_parameters(self) -> dict[str, Any]:
        """The fitted parameters that a report shows."""
        return {}

    @property
    def extractor(self) -> FeatureExtractor:
        """The extractor of templates of the gallery's size. It can be sent to another process."""
        return self.make_extractor(getattr(self, "size_", None))

    def __repr__(self) -> str:
        modules = [type(x).__name__ for x in self.get_params().values() if isinstance(x, nn.Module)]
        settings = [f"{name}={value!r}" for name, value in self.settings.items()]
        return f"{type(self).__name__}({', '.join(modules + settings)})"

    def make_matcher(self) -> Matcher:
        """Return an unfitted matcher with the model's parameters."""
        if self.matcher is None:
            raise GaitError(f"this {type(self).__name__} needs a matcher")
        return copy.deepcopy(self.matcher).to(self.device)

    def make_extractor(self, gallery_size: tuple[int, int] | None) -> FeatureExtractor:
        aligner = Aligner(self.align, self.size, self.device, self.dtype, gallery_size)
        return FeatureExtractor(aligner, self.encoder, self.mirror)

    def make_gallery(self, store: LabeledTemplates) -> Gallery:
        """Return an unfitted gallery of `store`."""
        store = store.place_on(self.device, self.dtype)
        return Gallery(store, self.make_matcher(), self.mirror, ReferenceMetric)

    def get_training_state(self) -> dict[str, Any]:
        """Return as JSON what was learned from outside the gallery, and so outlasts a new `fit`."""
        return {}

    def restore_training(self, state: dict[str, Any]) -> None:
        """Load a result of `training_state`."""

    def clone_unfitted(self, **settings: Any) -> Self:
        """Return a model without a gallery, but with this one's training state and rates."""
        model = self.with_params(self.get_params()).set_params(**settings)
        model.restore_training(self.get_training_state())
        model.target_rates = self.target_rates
        return model

    def with_params(self, params: dict[str, Any]) -> Self:
        model = super().with_params(params)
        return model if self.dtype == model.dtype else model.to(self.dtype)

    def fit_store(self, store: LabeledTemplates) -> Self:
        """Like `fit` for labelled templates, which may be of one subject."""
        return self.set_gallery(self.make_gallery(store).fit())

    def set_gallery(self, gallery: Gallery) -> Self:
        """Set a fitted gallery of this model's encoder and matcher."""
        self.gallery_, self._enrolled_weights = gallery, summarize_weights(self.encoder)
        return self

    def get_fitted_gallery(self) -> Gallery:
        """Return the gallery, or raise `GaitError` if there is none or it is outdated."""
        if not hasattr(self, "gallery_"):
            raise GaitError(f"this {type(self).__name__} has no gallery yet; call fit first")
        if not has_same_weights(self.encoder, self._enrolled_weights):
            raise GaitError("the encoder's weights have changed since it enrolled; call fit again")
        return self.gallery_

    def route(self, probes: Samples, views: Iterable[Hashable] | None = None) -> list[ViewSubset]:
        """Return each view's probes, mirrored where necessary: the first half of `match`."""
        gallery = self.get_fitted_gallery()
        batch = self.extractor.extract_batch(probes, "probe")
        return gallery.route(
            batch, None if views is None else self._index_views(views, batch.count)
        )

    def set_target_rates(self, fpir: float | None, fmr: float | None) -> None:
        """Set `target_rates`. None leaves a rate unchanged."""
        old_fpir, old_fmr = self.target_rates
        self.target_rates = (
            check_range("fpir", old_fpir if fpir is None else fpir, MIN_RATE, MAX_RATE),
            check_range("fmr", old_fmr if fmr is None else fmr, MIN_RATE, MAX_RATE),
        )

    def get_normalizer(self) -> ScoreNormalizer:
        """Return the gallery's calibration for `target_rates`. The first call takes some refits."""
        gallery = self.get_fitted_gallery()
        normalizer = gallery.normalizer
        if normalizer is None or tuple(x.rate for x in normalizer.calibration) != self.target_rates:
            normalizer = gallery.normalizer = calibrate_gallery(gallery, *self.target_rates)
        return normalizer

    def write(self, path: str | os.PathLike[str]) -> None:
        """Like `save`, for a caller that already holds the file's lock."""
        gallery = self.get_fitted_gallery()
        header = {
            "method": self.name,
            "custom": not self.is_builtin,
            "settings": {name: encode_json_value(x, name) for name, x in self.settings.items()},
            "training": self.get_training_state(),
        }
        fingerprint = {} if self.is_builtin else compute_fingerprint(self.extractor)
        tensors = {f"encoder.{name}": tensor for name, tensor in fingerprint.items()}
        write_gallery(path, gallery, self.get_normalizer(), header, tensors)

    def _index_views(self, views: Iterable[Hashable], probe_count: int) -> Tensor:
        names, codes = encode_labels(views, "views", CPU)
        if len(codes) != probe_count:
            raise GaitError(f"{probe_count} probe samples came with {len(codes)} views")
        if unknown := [name for name in names if name not in self.views_]:
            raise GaitError(f"the gallery has no view {unknown[0]!r}, only {self.views_}")
        return codes.new_tensor([self.views_.index(name) for name in names])[codes]


def calibrate(
    model: Recognizer, *, fpir: float | None = None, fmr: float | None = None
) -> Calibration:
    """Calibrate `identify` and `verify`, and store the thresholds as `model.calibration_`.

    The method is refitted up to eight times, each time without some subjects, whose sequences are
    then impostor trials.

    Args:
        model: A fitted model. It keeps the rates.
        fpir: The fraction of impostors' sequences that `identify` may name; initially 0.05.
        fmr: The fraction of false claims that `verify` may accept; initially 0.01.

    Returns:
        The two thresholds. One has no `score` if the gallery is too small for its rate.

    Raises:
        GaitError: If the model is not fitted, or a rate is outside [1e-6, 0.5].
    """
    gallery = model.get_fitted_gallery()
    model.set_target_rates(fpir, fmr)
    gallery.normalizer = None
    return model.get_normalizer().calibration
