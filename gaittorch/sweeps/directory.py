"""Sweeps and scale selection on a data directory."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gaittorch.defaults import SCALES, SUBSPACE_DIM
from gaittorch.evaluation.dataset import Globs, open_dataset
from gaittorch.evaluation.distributed import SINGLE_PROCESS, Team
from gaittorch.evaluation.protocol import filter_subjects, get_default_gallery, select_sequences
from gaittorch.io.index import SkippedFile
from gaittorch.io.loader import make_no_usable_error, open_directory
from gaittorch.io.recordings import LoaderOptions, SegmenterChoice
from gaittorch.models.vimgr.model import VIMGR
from gaittorch.sweeps.result import Sweep, is_result_file
from gaittorch.sweeps.run import N_SUBSPACES, REPEATS, Plan, ScaleSets, Sizes, make_grid
from gaittorch.sweeps.scales import ScaleProposal, propose_scales
from gaittorch.utils.files import check_outputs


def sweep_folder(
    data: str | os.PathLike[str],
    *,
    gallery: Globs = None,
    probes: Globs = None,
    subjects: Globs = None,
    partition: str | os.PathLike[str] | None = None,
    layout: str | None = None,
    n_subspaces: Sizes = N_SUBSPACES,
    subspace_dim: Sizes = SUBSPACE_DIM,
    scales: ScaleSets = SCALES,
    repeats: int = REPEATS,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    reading: Callable[[int, int], None] | None = None,
    progress: Callable[[int, int], None] | None = None,
    team: Team = SINGLE_PROCESS,
    workers: int = 0,
    segmenter: SegmenterChoice = None,
    **settings: Any,
) -> Sweep:
    """Run `sweep` on a directory, with the gallery and probes that `evaluate` would use.

    Args:
        data, gallery, probes, subjects, partition, layout, workers, segmenter: As for `evaluate`.
        n_subspaces, subspace_dim, scales, repeats, seed, out, progress, team: As for `sweep`.
        reading: Called after each recording is read, with the number done and the total.
        **settings: VI-MGR's other parameters, such as `size` or `device`.

    Returns:
        The recognition rates for each point of the grid.

    Raises:
        GaitError: If the grid is invalid, or the directory gives no usable gallery and probes.
    """
    check_outputs([out], [data, partition], is_earlier_output=is_result_file)
    plan = Plan(make_grid(scales, subspace_dim, n_subspaces, repeats, seed), settings, out, team)
    with open_dataset(
        data,
        gallery=gallery,
        probes=probes,
        subjects=subjects,
        partition=partition,
        layout=layout,
        progress=reading,
        team=team,
        workers=workers,
        segmenter=segmenter,
    ) as dataset:
        templates = dataset.read_gallery(plan)
        infos = dataset.gallery
        plan.enrol(templates, [info.subject for info in infos], [info.view for info in infos])
        templates = [template for _, template in dataset.read_probes(plan)]
    return plan.run(
        templates,
        [info.subject for info in dataset.probes],
        [info.condition for info in dataset.probes],
        progress,
        protocol=dataset.protocol,
        skipped=dataset.skipped,
    )


def propose_scales_for_directory(
    data: Path,
    *,
    gallery: Sequence[str],
    subjects: Sequence[str],
    layout: str | None,
    progress: Callable[[int, int], None],
    workers: int = 0,
    segmenter: SegmenterChoice = None,
    **settings: Any,
) -> tuple[ScaleProposal, list[SkippedFile]]:
    """Run `propose_scales` on a directory's default gallery, or on all of it if it has none."""
    model = VIMGR(**settings)
    options = LoaderOptions(segmenter=segmenter, workers=workers, progress=progress)
    reader = open_directory(data, layout, options)
    infos = filter_subjects(reader.infos, subjects)
    globs = gallery or get_default_gallery(reader.layout, infos) or ["*"]
    reader = reader.select(select_sequences(infos, globs, "gallery"))
    skipped: list[SkippedFile] = []
    if not (templates := dict(reader.read_templates(model.extractor, skipped))):
        raise make_no_usable_error(skipped)
    proposal = propose_scales(
        templates.values(),
        [info.subject for info in templates],
        views=[info.view for info in templates],
        conditions=[info.condition for info in templates],
        **settings,
    )
    return proposal, reader.strays + skipped
