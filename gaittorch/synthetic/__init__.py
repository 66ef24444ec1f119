"""Render synthetic subjects as silhouettes and video, for the demo, tests and training."""

from gaittorch.synthetic.dataset import write_dataset
from gaittorch.synthetic.person import Person, render_walk
from gaittorch.synthetic.video import Walker, render_video

__all__ = ["Person", "Walker", "render_video", "render_walk", "write_dataset"]
