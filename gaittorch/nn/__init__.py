"""The pretrained network, the methods' stages as layers, the ensemble head and a transport loss.

The layers' `forward(walks, lengths=None)` takes a padded batch `(B, T, H, W)` with optional lengths
`(B,)`, or a batch packed as in OpenGait, `(1, sum(lengths), H, W)`. Masks are bool, integer or
float, with the foreground at 1 or 255. Any other shape, or invalid lengths, raise `GaitError`.
"""

from gaittorch.nn.head import WRSL
from gaittorch.nn.layers import GaitEnergy, GaitNet, MultiscaleBlur
from gaittorch.nn.motion import OrientedMotion, PseudoMotion, TransportLoss
from gaittorch.nn.subspace import LDA2D, PCA2D

__all__ = [
    "LDA2D",
    "PCA2D",
    "WRSL",
    "GaitEnergy",
    "GaitNet",
    "MultiscaleBlur",
    "OrientedMotion",
    "PseudoMotion",
    "TransportLoss",
]
