"""Gait recognition from video or silhouettes, on PyTorch."""

import ast
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

__version__ = "0.3.0"

# The public API. Type checkers read these imports, and `__getattr__` runs each on first use, so
# that the command line's help does not wait for torch.
if TYPE_CHECKING:
    from gaittorch import datasets as datasets
    from gaittorch import functional as functional
    from gaittorch import nn as nn
    from gaittorch import retrieval as retrieval
    from gaittorch import synthetic as synthetic
    from gaittorch import video as video
    from gaittorch import views as views
    from gaittorch.errors import GaitError as GaitError
    from gaittorch.errors import GaitWarning as GaitWarning
    from gaittorch.errors import UnusableWalkError as UnusableWalkError
    from gaittorch.evaluation.comparison import compare as compare
    from gaittorch.evaluation.comparison import compare_results as compare_results
    from gaittorch.evaluation.evaluator import evaluate as evaluate
    from gaittorch.evaluation.model_checks import check_method as check_method
    from gaittorch.evaluation.prepare import prepare as prepare
    from gaittorch.evaluation.report import write_report as write_report
    from gaittorch.evaluation.splits import plot_splits as plot_splits
    from gaittorch.features.encoder import Encoder as Encoder
    from gaittorch.gallery.matcher import Matcher as Matcher
    from gaittorch.io.frames import read_sequence as read_sequence
    from gaittorch.models.base import Recognizer as Recognizer
    from gaittorch.models.base import calibrate as calibrate
    from gaittorch.models.embedding import CosineMatcher as CosineMatcher
    from gaittorch.models.embedding import EmbeddingRecognizer as EmbeddingRecognizer
    from gaittorch.models.embedding import SubspaceMatcher as SubspaceMatcher
    from gaittorch.models.embedding import WhiteningMatcher as WhiteningMatcher
    from gaittorch.models.gabor_bands.model import GaborBands as GaborBands
    from gaittorch.models.gait_fusion.model import GaitFusion as GaitFusion
    from gaittorch.models.gei import GEI as GEI
    from gaittorch.models.iospm.flow import pseudo_motion as pseudo_motion
    from gaittorch.models.iospm.model import IOSPM as IOSPM
    from gaittorch.models.registry import load as load
    from gaittorch.models.vimgr.model import VIMGR as VIMGR
    from gaittorch.models.vimgr.multiscale import multiscale_image as multiscale_image
    from gaittorch.recognition import enroll as enroll
    from gaittorch.recognition import identify as identify
    from gaittorch.recognition import info as info
    from gaittorch.recognition import verify as verify
    from gaittorch.recognition.gallery_report import write_gallery_report as write_gallery_report
    from gaittorch.reports.sequence_inspection import inspect as inspect
    from gaittorch.reports.video_inspection import inspect_video as inspect_video
    from gaittorch.retrieval.scores import evaluate_embeddings as evaluate_embeddings
    from gaittorch.retrieval.scores import evaluate_scores as evaluate_scores
    from gaittorch.sweeps import sweep as sweep
    from gaittorch.sweeps import sweep_folder as sweep_folder
    from gaittorch.sweeps.plots import plot_scales as plot_scales
    from gaittorch.sweeps.plots import plot_sweep as plot_sweep
    from gaittorch.sweeps.scales import propose_scales as propose_scales
    from gaittorch.training.run import train as train
    from gaittorch.transforms.alignment import align as align
    from gaittorch.transforms.alignment import align_each as align_each
    from gaittorch.transforms.cycles import cycle_geis as cycle_geis
    from gaittorch.transforms.cycles import gait_period as gait_period
    from gaittorch.transforms.quality import Quality as Quality
    from gaittorch.video.reading import read_video as read_video

_SOURCE_MODULES = {
    alias.name: node.module
    for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
    if isinstance(node, ast.ImportFrom)
    for alias in node.names
    if alias.asname
}
__all__ = sorted(name for name, module in _SOURCE_MODULES.items() if module != __name__)

if not TYPE_CHECKING:  # otherwise a type checker would accept any misspelled attribute

    def __getattr__(name: str) -> object:
        if name not in _SOURCE_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if _SOURCE_MODULES[name] == __name__:
            return import_module(f"{__name__}.{name}")
        return getattr(import_module(_SOURCE_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*_SOURCE_MODULES, "__version__"]
