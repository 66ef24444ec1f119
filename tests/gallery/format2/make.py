"""How the files in this folder were made, from rendered walkers.

    python -m tests.gallery.format2.make NAME...

They stand for the files that users keep, so every later release has to load them. Once a release
has one, it is never made again.
"""

import json
import sys
from pathlib import Path

from gaittorch import EmbeddingRecognizer, align
from gaittorch.io.archive import read_archive, write_archive
from gaittorch.models.registry import make_model
from tests.gallery.helpers import state_summary
from tests.helpers import Entropy, cast_of_walkers

HERE = Path(__file__).parent
SIZE = (24, 16)
SETTINGS = {"vimgr": {"n_subspaces": 20, "mirror": False}, "iospm": {"dense": True}}


def make(name):
    path = HERE / f"{name}.safetensors"
    if path.exists():
        sys.exit(f"{path} exists, and has to stay as it is")
    cast = cast_of_walkers(people=6, views=(50, 90))
    method = EmbeddingRecognizer(Entropy()) if name == "custom" else name
    model = make_model(method, size=SIZE, device="cpu", **SETTINGS.get(name, {}))
    # Frames and poses take room, so those methods get few walks.
    few = {"iospm": slice(2, 12, 4), "bands": slice(2, 20, 4), "fusion": slice(2, 20, 4)}
    chosen = few.get(name, slice(None))
    samples = cast.gallery[chosen]
    if name == "iospm":
        model.fit_fusion(cast.gallery[12:], cast.labels[12:], cast.views[12:])
    else:
        samples[-1] = align(samples[-1], size=SIZE).mean(0).mul(255).round().byte()
    model.fit(samples, cast.labels[chosen], cast.views[chosen]).save(path)
    if name in ("bands", "fusion"):  # its fitted state takes megabytes, so a summary stands for it
        header, tensors = read_archive(path)
        summary = {"by": header.pop("fitted")["by"], "state": state_summary(model)}
        path.with_suffix(".json").write_text(json.dumps(summary, indent=1) + "\n")
        write_archive(path, header, {k: v for k, v in tensors.items() if k.startswith("gallery.")})


if __name__ == "__main__":
    for name in sys.argv[1:]:
        make(name)
