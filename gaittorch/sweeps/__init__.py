"""VI-MGR's identification rates over a grid of scales, N and L, and the selection of scales."""

from gaittorch.sweeps.directory import sweep_folder
from gaittorch.sweeps.result import Sweep
from gaittorch.sweeps.run import sweep

__all__ = ["Sweep", "sweep", "sweep_folder"]
