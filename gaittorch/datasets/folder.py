"""A PyTorch dataset over a directory in any layout."""

import os
import warnings
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor
from torchvision.datasets import VisionDataset

from gaittorch.errors import GaitError, GaitWarning
from gaittorch.features.extraction import Aligner
from gaittorch.features.templates import WHITE
from gaittorch.io.index import SequenceInfo, SkippedFile
from gaittorch.io.loader import DatasetReader, open_directory
from gaittorch.io.recordings import LoaderOptions, SegmenterChoice, load_recording
from gaittorch.io.subject_count import require_single_subject
from gaittorch.transforms.samples import check_size
from gaittorch.utils.formats import is_recording_file
from gaittorch.utils.labels import encode_labels

_CPU = torch.device("cpu")


class GaitDataset(VisionDataset):  # type: ignore[misc]
    """The gait sequences below a directory.

    An item is `(frames, label)`: float32 `(T, H, W)` in [0, 1], and the subject's index in
    `classes`. A precomputed GEI is a sequence of one frame. Each tracklet of a video is an item.

    Args:
        root: The directory, in any layout that `evaluate` supports.
        layout: A pattern such as `{view}/{subject}/{condition}`. None detects the layout.
        subjects: The names of the subjects to keep. None keeps all.
        select: Takes an entry of `walks`, and returns whether to keep it.
        align, size: As in the models. By default, sequences are aligned to 128x88.
        transform: Applied to the frames at each access.
        preload: Whether to read and align everything now, store it in 8 bits, and skip unusable
            sequences. Otherwise a sequence is read at each access, an unusable one raises
            `UnusableWalkError` then, and one with several tracklets gives the longest. Video
            files are always preloaded.
        workers: The number of processes that preload.
        segmenter: As for `read_video`.

    Attributes:
        walks: Each item's `path`, `subject`, `name`, `condition` and `view`, and a tracklet's time
            range as `place`.
        classes: The subjects' names, sorted.
        targets: Each item's label.
        skipped: The files that were left out, with the reasons.

    Raises:
        GaitError: If no sequence is selected, or none that is preloaded is usable.

    Examples:
        >>> from tempfile import TemporaryDirectory
        >>> import numpy as np
        >>> from gaittorch.synthetic.person import Person, render_walk
        >>> with TemporaryDirectory() as root:
        ...     Path(root, "ann").mkdir()
        ...     np.save(Path(root, "ann", "walk1.npy"), render_walk(Person(), frames=30))
        ...     frames, label = GaitDataset(root, size=(64, 44))[0]
        >>> frames.shape, label
        (torch.Size([30, 64, 44]), 0)
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        layout: str | None = None,
        subjects: Collection[str] | None = None,
        select: Callable[[SequenceInfo], bool] | None = None,
        align: bool = True,
        size: tuple[int, int] | None = None,
        transform: Callable[[Tensor], Tensor] | None = None,
        preload: bool = False,
        workers: int = 0,
        segmenter: SegmenterChoice = None,
    ) -> None:
        super().__init__(Path(root).expanduser(), transform=transform)
        self._aligner = Aligner(align, None if size is None else check_size(size), _CPU)
        options = LoaderOptions(segmenter=segmenter, workers=workers)
        reader = open_directory(self.root, layout, options)
        self._options, self.skipped = reader.options, list(reader.strays)
        self.walks = list(filter(select or bool, _select_subjects(reader.infos, subjects)))
        if not self.walks:
            raise GaitError(f"{root}: none of its {len(reader.infos)} walks was selected")
        self._preload(
            reader.select([x for x in self.walks if preload or is_recording_file(x.path)])
        )
        self.classes, codes = encode_labels([info.subject for info in self.walks], "labels", _CPU)
        self.targets: list[int] = codes.tolist()

    def __len__(self) -> int:
        return len(self.walks)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        info = self.walks[index]
        if info in self._locations:
            end, shape = self._locations[info]
            frames = self._pixels[end - shape.numel() : end].view(shape) / WHITE
        else:
            frames = self._read_longest(info.path)
        return self.transform(frames) if self.transform else frames, self.targets[index]

    def _read_longest(self, path: Path) -> Tensor:
        raw = load_recording(path, self._aligner, self._options)
        sequences = require_single_subject(list(self._aligner.extract_silhouettes(raw)))
        return max(sequences, key=lambda x: 0 if x.frames is None else len(x.frames)).pop_frames()

    def _preload(self, reader: DatasetReader) -> None:
        skipped: list[SkippedFile] = []
        loaded = dict(reader.read_silhouettes(self._aligner, skipped))
        items: dict[SequenceInfo, list[SequenceInfo]] = {info: [] for info in reader.infos}
        for info in loaded:
            items[info.whole].append(info)
        usable = [item for info in self.walks for item in items.get(info, [info])]
        if skipped:
            (path, reason), total = skipped[0], len(usable) + len(skipped)
            message = f"{len(skipped)} of {total} walks are unusable, such as {path}: {reason}"
            if not usable:
                raise GaitError(message)
            warnings.warn(f"{message}; they are left out", GaitWarning, stacklevel=3)
        self.walks, self.skipped = usable, self.skipped + skipped
        shapes = [frames.shape for frames in loaded.values()]
        ends = accumulate(shape.numel() for shape in shapes)
        self._locations = dict(zip(loaded, zip(ends, shapes, strict=True), strict=True))
        # Each tensor shared with a worker takes a file descriptor, so all frames go into one.
        empty = torch.empty(0, dtype=torch.uint8, device=_CPU)
        self._pixels = torch.cat([empty, *(frames.flatten() for frames in loaded.values())])


def _select_subjects(
    infos: Sequence[SequenceInfo], subjects: Collection[str] | None
) -> Sequence[SequenceInfo]:
    if subjects is None:
        return infos
    names = {subjects} if isinstance(subjects, str) else set(subjects)
    if missing := names - {info.subject for info in infos}:
        raise GaitError(
            f"{len(missing)} of the subjects have no walk, such as {min(missing, key=str)!r}; "
            f"the people are named like {infos[0].subject!r}"
        )
    return [info for info in infos if info.subject in names]
