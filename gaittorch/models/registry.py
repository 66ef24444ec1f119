"""Construct a model from a method's name, or from a model file."""

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any

from gaittorch.errors import GaitError
from gaittorch.gallery.serialization import GalleryFile, decode_json_value
from gaittorch.models.base import Recognizer
from gaittorch.models.fingerprint import describe_mismatch
from gaittorch.models.gabor_bands.model import GaborBands
from gaittorch.models.gait_fusion.model import GaitFusion
from gaittorch.models.gait_fusion.weights import SUFFIX
from gaittorch.models.gei import GEI
from gaittorch.models.iospm.model import IOSPM
from gaittorch.models.vimgr.model import VIMGR
from gaittorch.ops.backends import Device, resolve_device

type Method = str | Recognizer
"""A model, or a name: a built-in one, an entry point, `module:function` or a weights file."""

METHODS: dict[str, type[Recognizer]] = {
    str(cls.built_in): cls for cls in (GaitFusion, GaborBands, VIMGR, IOSPM, GEI)
}
ENTRY_POINTS = "gaittorch.methods"


def make_model(method: Method, *, seed: int | None = None, **settings: Any) -> Recognizer:
    """Return an unfitted model, with `settings` overriding its own. A given model is unchanged.

    `seed` goes only to methods that take one. A `seed` or a `device` of None is ignored.
    """
    if settings.get("device") is None:
        settings.pop("device", None)
    model = _resolve_method(method, settings.get("device")) if isinstance(method, str) else method
    if not isinstance(model, Recognizer):
        raise GaitError(
            f"a method is a name or a gaittorch model, not a {type(model).__name__}; "
            "put a network in gaittorch.EmbeddingRecognizer"
        )
    accepted = model.get_params()
    if unknown := sorted(settings.keys() - accepted):
        owners = [
            name for name, cls in METHODS.items() if unknown[0] in inspect.signature(cls).parameters
        ]
        remedy = f"; choose the method {owners[0]} for that" if owners else ""
        raise GaitError(f"the method {model.name} has no setting {', '.join(unknown)}{remedy}")
    if seed is not None and "seed" in accepted:
        settings["seed"] = seed
    return model.clone_unfitted(**settings)


def _resolve_method(name: str, device: Any) -> object:
    if name in METHODS:
        cls: Callable[..., Recognizer] = METHODS[name]
        return cls(device=device)
    if name.endswith(SUFFIX):
        return GaitFusion(weights=name, device=device)
    plugins = entry_points(group=ENTRY_POINTS)
    if name not in plugins.names and ":" not in name:
        known = ", ".join([*METHODS, *sorted(plugins.names - METHODS.keys())])
        raise GaitError(
            f"there is no method '{name}'; choose from {known}, or name your own as module:function"
        )
    # The working directory comes last, so that no file in it shadows an installed module.
    sys.path.append(directory := os.getcwd())  # noqa: PTH109
    try:
        try:
            make = plugins[name].load() if name in plugins.names else pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise GaitError(f"the method '{name}' cannot be imported ({error})") from error
        return make() if callable(make) and not isinstance(make, Recognizer) else make
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(directory)]


def load(
    path: str | os.PathLike[str], *, method: Method | None = None, device: Device = None
) -> Recognizer:
    """Read a model that `save` or `enroll` wrote, on any device.

    If the file's fitted state is outdated, the model is refitted from its templates, and
    calibrated again when its thresholds are first needed.

    Args:
        path: The model file. Nothing in it is run, and the model does not depend on it afterwards.
        method: The method that enrolled, if that was not a built-in one.
        device: None means the device of `method`, or else CUDA if it is available.

    Returns:
        The fitted model.

    Raises:
        GaitError: If the file is missing, damaged or newer, or `method` is not the enrolling one.
    """
    return ModelFile(path, copy=True).load_model(method, device)


class ModelFile(GalleryFile):
    """A gallery's file, with the method that it was enrolled with.

    Attributes:
        is_custom: Whether that method is a user's, which must be given again.
    """

    def __init__(self, path: str | os.PathLike[str], *, copy: bool = False) -> None:
        super().__init__(path, copy=copy)
        with self.translate_errors():
            self.method: str = self.header["method"]
            self.is_custom: bool = self.header.get("custom", False)
            self.settings = {
                name: decode_json_value(x) for name, x in self.header["settings"].items()
            }

    def make_unfitted_model(self, method: Method | None, device: Device) -> Recognizer:
        """Return the model as it was before its gallery was enrolled."""
        device = device and resolve_device(device)
        given = None if method is None else make_model(method, device=device)
        if given is None and self.is_custom:
            raise GaitError(
                f"{self.path} was enrolled with {self.method}, which is not a "
                "built-in method, and a file runs no code; give that again as the method"
            )
        if given is not None and (
            given.is_builtin == self.is_custom or (given.is_builtin and given.name != self.method)
        ):
            raise GaitError(f"{self.path} has method={self.method}, not {given.name}")
        with self.translate_errors():
            if given is None and self.method not in METHODS:
                raise GaitError(f"there is no method '{self.method}'")
            model = make_model(given or self.method, device=device, **self.settings)
            if model.dtype != self.dtype:
                model.to(self.dtype)
            model.restore_training(self.header["training"])
            model.set_target_rates(self.calibration.identify.rate, self.calibration.verify.rate)
        extractor = model.make_extractor(self.store.templates.size)
        if self.is_custom and (
            mismatch := describe_mismatch(extractor, self.get_tensors("encoder."))
        ):
            raise GaitError(
                f"{self.path} was enrolled with another encoder than this {model.name}: "
                f"{mismatch}. Give the one that enrolled, or enrol afresh"
            )
        return model

    def restore_model(self, model: Recognizer) -> Recognizer:
        """Give the result of `unfitted` its gallery."""
        return model.set_gallery(self.restore_gallery(model.make_gallery(self.store)))

    def load_model(self, method: Method | None, device: Device) -> Recognizer:
        return self.restore_model(self.make_unfitted_model(method, device))

    def is_outdated(self, model: Recognizer) -> bool:
        """Return whether saving the file again would spare each later use a refit."""
        matcher = model.make_matcher()
        return matcher.state_version is not None and not self.has_state_for(matcher)
