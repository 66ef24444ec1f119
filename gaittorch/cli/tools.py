"""The `demo`, `inspect`, `benchmark` and `train` commands."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

import gaittorch
from gaittorch import defaults
from gaittorch.cli import options
from gaittorch.cli.console import (
    escape_control_characters,
    print_line,
    print_skipped,
    print_table,
    show_progress,
)
from gaittorch.cli.options import FIGURE_SUFFIXES, check_figure_path, make_option, save_figure
from gaittorch.errors import GaitError, UnusableWalkError
from gaittorch.utils.files import check_outputs

if TYPE_CHECKING:
    from gaittorch.ops.backends import Device
    from gaittorch.training.run import TrainingResult
    from gaittorch.training.trainer import ValidationResult

METRICS_LEGEND = """\
A probe is a sequence to identify. Rank-1 is how often the correct subject ranks first, and
rank-5 among the first five. EER is the equal error rate of verification: lower is better."""

DemoFrames = Annotated[
    Path | None, make_option("DIR", "Keep the silhouettes in this new directory.")
]
DemoVideos = Annotated[
    Path | None, make_option("DIR", "Keep the videos in this new directory, separate from --out.")
]
FigurePath = Annotated[
    Path, make_option("FILE", f"The figure to write: {', '.join(FIGURE_SUFFIXES)}.")
]
Repeats = Annotated[
    int, typer.Option(metavar="N", min=1, max=10_000, help="Timed runs after the warm-up run.")
]

TrainingData = Annotated[
    Path | None,
    typer.Argument(
        metavar="DATA",
        help="The data directory, with one directory per subject. Without it, synthetic subjects "
        "are rendered.",
    ),
]
WeightsPath = Annotated[Path, make_option("FILE", "The .safetensors file to write, for --method.")]
InitialWeights = Annotated[
    str | None, make_option("shipped|FILE", "Fine-tune these weights.", "random weights")
]
StepCount = Annotated[
    int | None,
    make_option(
        "N",
        f"Optimizer steps. With DATA, the default is {defaults.TRAINING_EPOCHS} epochs, or "
        f"{defaults.FINE_TUNING_EPOCHS} with --start, limited to between "
        f"{defaults.MIN_TRAINING_STEPS} and {defaults.TRAINING_STEPS} steps.",
        defaults.TRAINING_STEPS,
    ),
]
SubjectCount = Annotated[
    int | None, make_option("N", "Without DATA: subjects to render.", defaults.TRAINING_SUBJECTS)
]
HeldOutCount = Annotated[
    int | None,
    make_option("N", "Subjects used only for validation, or 0.", "a fifth, from 2 to 256"),
]
Width = Annotated[
    int | None,
    make_option(
        "N", "Channels of the first layer.", f"{defaults.TRAINING_WIDTH}, or as in --start"
    ),
]
BatchSize = Annotated[
    int | None,
    make_option(
        "N",
        "Subjects per step and process, with 4 sequences each.",
        defaults.TRAINING_BATCH_SUBJECTS,
    ),
]
LearningRate = Annotated[
    float | None,
    make_option(
        "R",
        "The peak learning rate.",
        f"{defaults.LEARNING_RATE}, or "
        f"{defaults.LEARNING_RATE * defaults.FINE_TUNING_LR_FACTOR:g} with --start",
    ),
]
MixedPrecision = Annotated[
    bool | None,
    typer.Option(help="Compute in bfloat16.  [default: on if the hardware supports it]"),
]


def demo(
    out: DemoFrames = None,
    videos: DemoVideos = None,
    device: options.Device = None,
    seed: options.Seed = 0,
) -> None:
    """Render synthetic subjects, compare the methods on them, and identify them in a video."""
    from gaittorch.ops.backends import resolve_device
    from gaittorch.synthetic.dataset import check_empty_directory

    resolved_device = resolve_device(device)
    for directory in filter(None, (out, videos)):
        check_empty_directory(directory)
    if out and videos and _are_nested(out.resolve(), videos.resolve()):
        raise GaitError("--out and --videos need separate directories, since each is read as DATA")
    with TemporaryDirectory() as name:
        _run_silhouette_demo(out or Path(name, "frames"), resolved_device, seed)
        if out is not None:
            print(f"\nThe frames are in {escape_control_characters(out)}")
        model_path = Path(name, "staff.gait")
        _run_video_demo(videos or Path(name, "videos"), model_path, resolved_device, seed)
        if videos is not None:
            print(f"\nThe videos are in {escape_control_characters(videos)}")


def _are_nested(path: Path, other: Path) -> bool:
    return path.is_relative_to(other) or other.is_relative_to(path)


def _run_silhouette_demo(directory: Path, device: Device, seed: int) -> None:
    from gaittorch.evaluation.comparison_report import make_rates_table
    from gaittorch.synthetic.dataset import write_dataset

    methods, worker_count = [defaults.METHOD, "vimgr", "gei"], options.resolve_worker_count(None)
    with show_progress("Rendering") as progress:
        write_dataset(directory, seed=seed, workers=worker_count, progress=progress)
    with show_progress("Evaluating") as progress:
        comparison = gaittorch.compare(
            directory, methods, seed=seed, progress=progress, device=device, workers=worker_count
        )
    subject_count = comparison.evaluations[defaults.METHOD].protocol["people"]
    print("The data is synthetic: these rates say nothing about real people.")
    print(f"\nFrom silhouettes, with {subject_count} subjects enrolled, by three methods")
    print_table(make_rates_table(comparison))
    print(f"\n{METRICS_LEGEND}")


def _run_video_demo(directory: Path, model_path: Path, device: Device, seed: int) -> None:
    from gaittorch.synthetic.video import write_demo_videos

    worker_count = options.resolve_worker_count(None)
    with show_progress("Rendering") as progress:
        videos = write_demo_videos(directory, seed=seed, workers=worker_count, progress=progress)
    with show_progress("Enrolling") as progress:
        model = gaittorch.enroll(
            videos.staff,
            model_path,
            seed=seed,
            device=device,
            progress=progress,
            workers=worker_count,
        ).model
    assert model is not None
    with show_progress("Identifying") as progress:
        results = gaittorch.identify(model, videos.corridor, progress=progress)
    print(f"\nFrom video, with {len(model.classes_)} subjects enrolled")
    print_line("Filmed", f"{videos.corridor.name}, with {' and then '.join(videos.probe_subjects)}")
    for result in results:
        name = result.error or result.match or "nobody who is enrolled"
        print_line("Seen", f"{result.place}: {name}" if result.place else name)


def inspect(
    walk: options.SequenceInfo,
    out: FigurePath,
    align: options.Align = True,
    size: options.Size = None,
    dense: options.Dense = False,
    device: options.Device = None,
    segmenter: options.Segmenter = None,
) -> None:
    """Check one sequence's quality and plot its features, or a video's masks and tracklets."""
    check_figure_path(out)
    check_outputs([out], [walk])
    from gaittorch.io.frames import read_sample
    from gaittorch.io.recordings import find_video
    from gaittorch.reports.sequence_inspection import inspect_sequence
    from gaittorch.walks.passes import split_walk

    sample = None if find_video(walk) else read_sample(walk)
    if sample is None or (align and sample.ndim == 3 and split_walk(sample)):
        _inspect_recording(walk, out, segmenter, options.parse_size(size), device)
        return
    figure, quality = inspect_sequence(
        sample, align, options.parse_size(size), dense, device, str(walk)
    )
    save_figure(figure, out)
    if quality.fault and not quality.usable_frames:
        raise UnusableWalkError(str(walk), quality.fault)
    print_line("Quality", str(quality))
    if quality.fault:
        print_line("Not fit", quality.fault)


def _inspect_recording(
    path: Path, out: Path, segmenter: str | None, size: tuple[int, int] | None, device: str | None
) -> None:
    from gaittorch.reports.video_inspection import ACCEPTED, inspect_recording

    with show_progress("Video") as progress:
        figure, verdicts = inspect_recording(path, segmenter, size, device, progress)
    save_figure(figure, out)
    for time_range, status, detail in verdicts:
        print_line(status, f"{time_range}: {detail}")
    if all(status != ACCEPTED for _, status, _ in verdicts):
        raise UnusableWalkError(str(path), f"no usable tracklet was found; {out} shows the masks")


def benchmark(
    repeats: Repeats = 21, device: options.Device = None, as_json: options.Json = False
) -> None:
    """Time the VI-MGR paper's job on this machine, and compare with the paper's Matlab time."""
    from gaittorch.evaluation.timed_job import TimedJob, describe_machine, time_job
    from gaittorch.ops.backends import resolve_device

    result = time_job(TimedJob(resolve_device(device)), repeats)
    if as_json:
        print(json.dumps(result, indent=2))
        return
    published = result["published"]
    print_line("Job", f"detect a view, train VI-MGR and identify: {result['job']}")
    print_line("Machine", describe_machine(result["machine"]))
    print_line("First", f"{result['first_seconds']:.3g} s")
    print_line("Warm", f"{result['seconds']:.3g} s, the median of {repeats}")
    print_line("Paper", f"{published['seconds']} s in {published['on']}")
    print_line("Ratio", f"{result['times_faster']:,.1f} times as fast")
    print("\nThe paper's time is from another machine and real GEIs. These GEIs are synthetic.")


def train(
    data: TrainingData = None,
    *,
    out: WeightsPath,
    start: InitialWeights = None,
    steps: StepCount = None,
    people: SubjectCount = None,
    held_out: HeldOutCount = None,
    width: Width = None,
    batch: BatchSize = None,
    learning_rate: LearningRate = None,
    mixed_precision: MixedPrecision = None,
    seed: options.Seed = 0,
    device: options.Device = None,
    subjects: options.Subjects = None,
    layout: options.Layout = None,
    align: options.Align = True,
    segmenter: options.Segmenter = None,
    workers: options.Workers = None,
    as_json: options.Json = False,
) -> None:
    """Train the network on synthetic subjects or your data. Rerun the command to resume it."""
    from gaittorch.evaluation.distributed import init_distributed

    with (
        init_distributed(device) as team,
        _show_stage_progress(enabled=team.is_main_process) as progress,
    ):
        result = gaittorch.train(
            out,
            data,
            start=start,
            steps=steps,
            people=people,
            held_out=held_out,
            width=width,
            batch=batch,
            learning_rate=learning_rate,
            mixed_precision=mixed_precision,
            seed=seed,
            device=device,
            subjects=subjects,
            layout=layout,
            align=align,
            segmenter=segmenter,
            workers=options.resolve_worker_count(workers),
            team=team,
            progress=progress,
            report=_print_validation if team.is_main_process else None,
        )
    if team.is_main_process and as_json:
        print(json.dumps(result.to_dict(), indent=2, allow_nan=False))
    elif team.is_main_process:
        _print_training_summary(result)


@contextmanager
def _show_stage_progress(*, enabled: bool) -> Iterator[Callable[[str, int, int], None]]:
    """Yield a `(stage, done, total)` callback that draws one progress bar per stage."""
    callbacks: dict[str, Callable[[int, int], None]] = {}

    def update_progress(stage: str, done: int, total: int) -> None:
        if stage not in callbacks:
            stack.close()
            callbacks[stage] = stack.enter_context(show_progress(stage, shown=enabled))
        callbacks[stage](done, total)

    with ExitStack() as stack:
        yield update_progress


def _print_validation(validation: ValidationResult) -> None:
    step, loss, rank1 = validation
    metrics = [] if loss is None else [f"loss {loss:.3f}"]
    metrics += [] if rank1 is None else [f"rank-1 {rank1:.1%}"]
    if metrics:
        print(f"step {step}: {', '.join(metrics)}", file=sys.stderr, flush=True)


def _print_training_summary(result: TrainingResult) -> None:
    settings, first, last = result.settings, result.history[0], result.history[-1]
    subjects = "synthetic subjects" if settings["data"] == "rendered" else "subjects"
    print_line("Data", f"{settings['walks']:,} sequences of {settings['people']:,} {subjects}")
    print_skipped(result.skipped)
    resumed = f", resumed after {result.resumed_at:,}" if result.resumed_at else ""
    batch_size = settings["batch"] * settings["processes"]
    print_line("Steps", f"{settings['steps']:,} of {batch_size} subjects{resumed}")
    if last.rank1 is not None:
        change = f"{first.rank1:.1%} before and {last.rank1:.1%} after"
        print_line("Rank-1", f"{change}, on {settings['held_out']:,} held-out subjects")
    print_line("Saved", str(result.out))
