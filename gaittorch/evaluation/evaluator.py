"""`evaluate`: split a data directory, extract its templates, and score them with each model."""

import os
import platform
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import PIL
import torch

import gaittorch
from gaittorch.defaults import METHOD
from gaittorch.errors import GaitError
from gaittorch.evaluation.closed_set import ClosedSetEvaluator, TemplateSource
from gaittorch.evaluation.dataset import (
    Dataset,
    EvaluationSetup,
    Globs,
    Source,
    TemplateCache,
    as_globs,
    check_request,
    index_source,
    open_evaluation_setup,
    open_template_cache,
)
from gaittorch.evaluation.distributed import SINGLE_PROCESS, Team
from gaittorch.evaluation.open_set import check_open_set, evaluate_open_set
from gaittorch.evaluation.results import Evaluation
from gaittorch.evaluation.splits import run_splits
from gaittorch.features.extraction import FeatureExtractor
from gaittorch.features.templates import Template
from gaittorch.io.index import SequenceInfo
from gaittorch.io.recordings import SegmenterChoice
from gaittorch.models.base import Recognizer
from gaittorch.models.iospm.model import IOSPM
from gaittorch.models.registry import Method, make_model
from gaittorch.utils.validation import check_integer

MAX_SPLITS = 10_000
MAX_SCORES = 10**8  # 800 MB, held twice
SHARED_BATCH_SIZE = 16  # aligned sequences that are held while each model encodes them


class EvaluationOptions(NamedTuple):
    """The arguments of `evaluate` that apply to every method."""

    gallery: Globs
    probes: Globs
    subjects: Globs
    partition: str | os.PathLike[str] | None
    layout: str | None
    protocol: str | None
    views: str | None
    open_set: bool
    splits: int | None
    seed: int | None
    progress: Callable[[int, int], None] | None
    team: Team
    workers: int
    segmenter: SegmenterChoice
    max_scores: int

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> EvaluationOptions:
        """Select the fields from `arguments`, with the defaults of `evaluate`."""
        values = {**(evaluate.__kwdefaults__ or {}), **arguments}
        return cls(*(values[name] for name in cls._fields))


class _ExtractorHolder(NamedTuple):
    """What `Dataset` needs of a model."""

    extractor: FeatureExtractor


def evaluate(
    data: str | os.PathLike[str],
    *,
    method: Method = METHOD,
    gallery: Globs = None,
    probes: Globs = None,
    subjects: Globs = None,
    partition: str | os.PathLike[str] | None = None,
    layout: str | None = None,
    protocol: str | None = None,
    views: str | None = None,
    open_set: bool = False,
    splits: int | None = None,
    seed: int | None = None,
    progress: Callable[[int, int], None] | None = None,
    team: Team = SINGLE_PROCESS,
    workers: int = 0,
    segmenter: SegmenterChoice = None,
    max_scores: int = MAX_SCORES,
    **settings: Any,
) -> Evaluation:
    """Measure a method's recognition rates on a directory of videos, silhouettes or GEIs.

    Args:
        data: The directory that contains the subjects' directories.
        method: "fusion", "bands", "vimgr", "iospm", "gei", a name that a package registers,
            "module:function", a file from `train`, or a model, which is not modified.
        gallery: Globs on a sequence's path without the subject's directory. The default is the
            layout's usual gallery, else the sequences named `gallery*`, else each subject's first.
        probes: Globs of the same kind. The default is all other sequences.
        subjects: Globs on subject names. The default is all subjects.
        partition: An OpenGait partition file. Its `TEST_SET` selects the subjects, and any
            `PROBE_SET` the probes.
        layout: A path pattern such as "{view}/{subject}/{condition}". By default it is detected.
        protocol: A published protocol, such as "casia-b", which sets the gallery, the probes, the
            views and the ranking rule. Unusable probes then count as misses.
        views: The gallery view that a probe is compared in: the one that the model detects
            ("detect", the default), its own ("given"), or each of the others ("cross").
        open_set: Whether to also enroll 20 random halves of the subjects, and measure the FPIR and
            FNIR of `identify` and the FMR and FNMR of `verify`, as the result's `open_set`.
        splits: For IOSPM, the number of random splits for its paper's verification protocol.
        seed: For `open_set`, `splits` and randomized methods. None is the model's seed, or 0.
        progress: Called after each sequence with the number done and the total.
        team: Processes that all make this call, divide the sequences, and get the same result.
        workers: The number of processes that read and align sequences, as in a `DataLoader`.
        segmenter: As in `read_video`. Each tracklet of a video is one sample.
        max_scores: With more scores than this, they are counted in a histogram and not kept.
        **settings: The method's parameters, such as `align`, `size`, `device` or `n_subspaces`.

    Returns:
        The rates overall, by condition and by view, with each probe's result. Unusable sequences
        are listed in `skipped`.

    Raises:
        GaitError: If the options conflict, the gallery has too few subjects, or no probe is mated.

    Examples:
        >>> import pathlib, tempfile
        >>> from gaittorch.synthetic.dataset import write_dataset
        >>> with tempfile.TemporaryDirectory() as data:
        ...     _ = write_dataset(pathlib.Path(data), people=2, views=(90,))
        ...     result = evaluate(data, method="gei", probes="normal*")
        >>> result.overall.probes, result.overall.rank1
        (2, 1.0)
    """
    options = EvaluationOptions.from_arguments(locals())
    return evaluate_models(data, [make_model(method, seed=seed, **settings)], options)[0]


def evaluate_models(
    data: str | os.PathLike[str], models: Sequence[Recognizer], options: EvaluationOptions
) -> list[Evaluation]:
    """Evaluate each model. Models with equal alignment settings share one pass over the files."""
    _check_options(options, models)
    subjects = as_globs(options.subjects)
    source = index_source(
        data, subjects, options.partition, options.layout, options.team, options.segmenter
    )
    groups: dict[Hashable, list[Recognizer]] = {}
    for model in models:
        groups.setdefault(model.extractor.aligner, []).append(model)
    results: dict[Recognizer, Evaluation] = {}
    for group in groups.values():
        results |= _evaluate_group(group, source, options)
    for model in models:
        if model not in results:
            results |= _evaluate_group([model], source, options)
    return [results[model] for model in models]


def get_versions() -> dict[str, str]:
    """Return the version of each package that can change a result."""
    modules = (gaittorch, torch, np, PIL)
    packages = {module.__name__: str(module.__version__) for module in modules}
    return packages | {"python": platform.python_version()}


def _evaluate_group(
    models: list[Recognizer], source: Source, options: EvaluationOptions
) -> dict[Recognizer, Evaluation]:
    """Omit any model that rejects a sequence which the others use: it needs its own split."""
    with open_evaluation_setup(
        source,
        protocol=options.protocol,
        views=options.views,
        gallery=as_globs(options.gallery),
        probes=as_globs(options.probes),
        progress=options.progress,
        team=options.team,
        workers=options.workers,
    ) as setup:
        _check_setup(setup, options)
        evaluators = {
            model: ClosedSetEvaluator(
                model,
                setup,
                keep_scores=setup.score_count <= options.max_scores,
                keep_distances=options.splits is not None and isinstance(model, IOSPM),
            )
            for model in models
        }
        open_set_results = {}
        for round_index, (dataset, _) in enumerate(setup.rounds):
            with ExitStack() as stack:
                if len(models) > 1 or options.open_set or setup.views == "cross":
                    templates = _cache_templates(dataset, models, setup.team, stack)
                else:
                    templates = {models[0]: _stream_templates(dataset, models[0])}
                evaluators = {m: evaluators[m] for m in evaluators if m in templates}
                for model, evaluator in evaluators.items():
                    evaluator.score_round(round_index, templates[model])
                    if options.open_set:
                        open_set_results[model] = evaluate_open_set(
                            model, setup, templates[model], _get_seed(model, options)
                        )

    results = {}
    for model in list(evaluators):
        evaluator, seed = evaluators.pop(model), _get_seed(model, options)
        result = Evaluation(
            method=model.name,
            device=str(model.device),
            settings=model.settings | {"size": evaluator.size, "seed": seed},
            learnt=evaluator.learnt,
            versions=get_versions(),
            open_set=open_set_results.get(model),
            **evaluator.compute(),
        )
        if options.splits is not None and isinstance(model, IOSPM):
            columns = [result.classes.index(sequence.subject) for sequence in result.gallery]
            splits = run_splits(
                evaluator.distances,
                result.truth,
                torch.tensor(columns, device="cpu"),
                count=options.splits,
                normalisation=model.normalisation,
                seed=seed,
            )
            result = replace(result, splits=splits)
        results[model] = result
    return results


def _stream_templates(dataset: Dataset, model: Recognizer) -> TemplateSource:
    """Load the gallery and stream the probes. Each template can be read once, and is then freed."""
    gallery = dict(dataset.stream_gallery(model))
    extractor = model.make_extractor(gallery[dataset.gallery[0]].size)
    return TemplateSource(gallery.pop, _read_probes(dataset, _ExtractorHolder(extractor)))


def _cache_templates(
    dataset: Dataset, models: list[Recognizer], team: Team, stack: ExitStack
) -> dict[Recognizer, TemplateSource]:
    """Read each sequence once, and cache each model's template, which is far smaller than frames.

    Of several models, any that rejects an aligned sequence is omitted.
    """
    is_shared, size = len(models) > 1, None
    rejecting_models: set[int] = set()
    sides: list[list[TemplateCache]] = []
    for read in (dataset.stream_gallery, partial(_read_probes, dataset)):
        extractors = [model.make_extractor(size) for model in models]
        caches = [stack.enter_context(open_template_cache()) for _ in models]
        stream = read(
            _ExtractorHolder(
                extractors[0].make_alignment_extractor() if is_shared else extractors[0]
            )
        )
        for batch in map(dict, batched(stream, SHARED_BATCH_SIZE, strict=False)):
            size = size or next(iter(batch.values())).size
            for index in set(range(len(models))) - rejecting_models:
                templates = (
                    extractors[index].encode_templates(batch.values())
                    if is_shared
                    else batch.values()
                )
                for sequence, template in zip(batch, templates, strict=True):
                    if isinstance(template, Template):
                        caches[index].put(sequence, template)
                    else:
                        rejecting_models.add(index)
        sides.append(caches)
    rejecting_models.update(*team.gather(set(rejecting_models)))
    return {
        model: TemplateSource(gallery.__getitem__, probes)
        for index, (model, gallery, probes) in enumerate(zip(models, *sides, strict=True))
        if index not in rejecting_models
    }


def _read_probes(
    dataset: Dataset, holder: _ExtractorHolder
) -> Iterator[tuple[SequenceInfo, Template]]:
    """Yield this process's probes, then set `dataset.probes` to the usable ones of all."""
    usable_probes = []
    for probe, template in dataset.read_probe_shard(holder):
        usable_probes.append(probe)
        yield probe, template
    dataset.gather_probes((probe, None) for probe in usable_probes)


def _get_seed(model: Recognizer, options: EvaluationOptions) -> int:
    return model.settings.get("seed", 0) if options.seed is None else options.seed


def _check_options(options: EvaluationOptions, models: Sequence[Recognizer]) -> None:
    has_globs = bool(as_globs(options.gallery) or as_globs(options.probes))
    check_request(options.protocol, options.views, has_globs)
    if options.open_set not in (True, False):
        raise GaitError(f"open_set must be True or False, not {options.open_set!r}")
    if options.splits is not None:
        check_integer("splits", options.splits, 1, MAX_SPLITS)
        if not any(isinstance(model, IOSPM) for model in models):
            names = " or ".join(model.name for model in models)
            raise GaitError(f"splits trains the score fusion, which iospm has and {names} has not")


def _check_setup(setup: EvaluationSetup, options: EvaluationOptions) -> None:
    if options.open_set:
        check_open_set(setup)
    if options.splits is None:
        return
    if setup.protocol is not None:
        raise GaitError(f"splits cannot be combined with protocol={setup.protocol!r}")
    if setup.views == "cross":
        raise GaitError("splits needs one gallery, but views='cross' has one for each view")
    if setup.score_count > options.max_scores:
        raise GaitError(
            f"splits keeps all {setup.score_count:,} scores, but max_scores is "
            f"{options.max_scores:,}; select fewer subjects or probes"
        )
