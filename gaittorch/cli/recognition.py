"""The commands `enroll`, `identify`, `verify` and `info`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gaittorch import defaults
from gaittorch.cli import options
from gaittorch.cli.console import (
    escape_control_characters,
    print_error,
    print_line,
    print_skipped,
    show_progress,
)
from gaittorch.cli.options import FIGURE_SUFFIXES, add_model_options, check_figure_path, make_option
from gaittorch.defaults import METHOD
from gaittorch.utils.files import check_outputs

if TYPE_CHECKING:
    from gaittorch.models.base import Recognizer
    from gaittorch.recognition import Identification, ModelInfo

ERROR, REJECTED = 1, 3  # exit statuses; 2 is a wrong command line
MIN_FAMILIARITY = 0.9  # a familiarity below this is printed
MAX_NAMES = 10  # on one line

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="A model file.")]
Name = Annotated[str, typer.Argument(metavar="NAME", help="The claimed identity.")]
Walks = Annotated[
    list[str],
    typer.Argument(metavar="WALK...", help="Each a video, a directory of frames, or one file."),
]
Annotate = Annotated[
    Path | None,
    make_option("FILE", "Write the video with outlines and names: .mp4, .mov, .mkv, .webm."),
]
Explain = Annotated[
    Path | None,
    make_option("FILE", f"Plot the evidence for each result: {', '.join(FIGURE_SUFFIXES)}."),
]
Report = Annotated[
    Path | None, make_option("DIR", "Write a page of the enrolled GEIs here, for the owner only.")
]
Top = Annotated[int, typer.Option(metavar="N", min=1, help="Candidates to list.")]
Data = Annotated[
    Path | None,
    typer.Argument(
        metavar="DATA",
        help="The directory that contains the subjects. Without it, MODEL is edited.",
    ),
]
Out = Annotated[Path, make_option("MODEL", "The model file.")]
Method = Annotated[str | None, make_option("NAME", options.METHOD_HELP, METHOD)]
OwnMethod = Annotated[
    str | None,
    make_option("NAME", "The method that enrolled, if it is not one of gaittorch's own."),
]
Add = Annotated[bool, typer.Option("--add", help="Add to the subjects and sequences in MODEL.")]
Remove = Annotated[
    list[str] | None, make_option("NAME", "Delete a subject from MODEL. May be repeated.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace MODEL if it exists.")]
Fpir = Annotated[
    float | None,
    make_option(
        "RATE",
        "False positive identification rate: the fraction of impostors that identify names.",
        defaults.FPIR,
    ),
]
Impostors = Annotated[
    Path | None,
    make_option("DIR", "Calibrate on these subjects, who are not enrolled and are not stored."),
]
Fmr = Annotated[
    float | None,
    make_option(
        "RATE", "False match rate: the fraction of false claims that verify accepts.", defaults.FMR
    ),
]


@add_model_options
def enroll(
    data: Data = None,
    *,
    out: Out,
    method: Method = None,
    gallery: options.Gallery = None,
    subjects: options.Subjects = None,
    layout: options.Layout = None,
    add: Add = False,
    remove: Remove = None,
    overwrite: Overwrite = False,
    fpir: Fpir = None,
    fmr: Fmr = None,
    impostors: Impostors = None,
    seed: options.OptionalSeed = None,
    workers: options.Workers = None,
    segmenter: options.Segmenter = None,
    settings: dict[str, Any],
) -> None:
    """Enrol subjects in a model file, or add or remove subjects."""
    from gaittorch import recognition
    from gaittorch.recognition.model_info import get_model_info

    if seed is not None:
        settings["seed"] = seed
    with show_progress("Sequences") as progress:
        result = recognition.enroll(
            data,
            out,
            method=method,
            gallery=gallery,
            subjects=subjects,
            layout=layout,
            add=add,
            remove=remove or (),
            overwrite=overwrite,
            fpir=fpir,
            fmr=fmr,
            impostors=impostors,
            progress=progress,
            workers=options.resolve_worker_count(workers),
            segmenter=segmenter,
            **settings,
        )
    print_skipped(result.skipped)
    if result.removed:
        print_line("Erased", ", ".join(map(str, result.removed)))
    if data is not None:
        repeated = f"; {len(result.repeated)} were there already" if result.repeated else ""
        kept = "" if result.refitted or not result.added else "; the gallery is large, so no refit"
        print_line("Added", f"{len(result.added)} sequences{repeated}{kept}")
    if result.model is not None:
        _print_summary(out, get_model_info(result.model))


def identify(
    model: Model,
    walks: Walks,
    top: Top = defaults.TOP,
    as_json: options.Json = False,
    method: OwnMethod = None,
    device: options.Device = None,
    segmenter: options.Segmenter = None,
    annotate: Annotate = None,
    explain: Explain = None,
) -> None:
    """Name the subject of each sequence or tracklet, or report no match."""
    from gaittorch import recognition

    check_figure_path(explain)
    check_outputs([annotate, explain], [model])
    loaded_model = _load_model(model, method, device)
    with show_progress("Video") as progress:
        results = recognition.identify(
            loaded_model,
            walks,
            top=top,
            segmenter=segmenter,
            annotate=annotate,
            explain=explain,
            progress=progress,
        )
    for needs in dict.fromkeys(result.needs for result in results if result.needs):
        print_error("warning", f"the gallery is too small to name anyone: it needs {needs}")
    if as_json:
        print(json.dumps([result.to_dict() for result in results], indent=2))
    elif len(results) > 1 or results[0].candidates:  # else the error below says it all
        print("\n\n".join(map(_format_ranking, results)))
    # A rejected tracklet is no failure in a recording that has a usable one.
    usable_inputs = {result.walk for result in results if not result.error}
    if failed := [a for a in results if a.error and not (a.place and a.walk in usable_inputs)]:
        more = f" (and {len(failed) - 1} more of the inputs)" if len(failed) > 1 else ""
        print_error("error", f"{failed[0].walk}: {failed[0].error}{more}")
        raise typer.Exit(ERROR)


def verify(
    model: Model,
    name: Name,
    walk: options.SequenceInfo,
    as_json: options.Json = False,
    method: OwnMethod = None,
    device: options.Device = None,
    segmenter: options.Segmenter = None,
) -> None:
    """Check a claimed identity. Exits with 0 to accept and 3 to reject."""
    from gaittorch import recognition

    loaded_model = _load_model(model, method, device)
    with show_progress("Video") as progress:
        result = recognition.verify(
            loaded_model, name, walk, segmenter=segmenter, progress=progress
        )
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        decision = "accept" if result else "reject"
        view = "" if result.view is None else f", in view {result.view}"
        details = f"score {result.score:.4f}, threshold {result.threshold:.4f}{view}"
        if result.score == 0 and result.error is None:
            details += ", where this subject is not enrolled"
        details = ", ".join([details, *_format_familiarity(result.familiarity)])
        details += "" if result.place is None else f"; {result.place}"
        print(escape_control_characters(f"{decision}: {result.subject} ({details})"))
    if result.error is not None:
        print_error("error", f"{result.walk}: {result.error}")
        raise typer.Exit(ERROR)
    if not result:
        raise typer.Exit(REJECTED)


def info(model: Model, as_json: options.Json = False, report: Report = None) -> None:
    """Show a model file's settings, subjects and thresholds."""
    from gaittorch import recognition

    model_info = recognition.info(model)
    if report is not None:
        from gaittorch.recognition.gallery_report import write_page

        page = write_page(model, model_info, report)
    if as_json:
        print(json.dumps(model_info.to_dict(), indent=2))
        return
    _print_summary(model, model_info)
    print_line(
        "Settings", ", ".join(f"{name}={value}" for name, value in model_info.settings.items())
    )
    print_line("Format", f"{model_info.format}, written by gaittorch {model_info.release}")
    if model_info.is_custom:
        print_line(
            "Note", "the method is not one of gaittorch's own; give it as --method to use this"
        )
    elif not model_info.is_current:
        print_line("Note", _format_refit_advice(model))
    print_line("Subjects", "with their numbers of sequences")
    for name, walks in model_info.people.items():
        print(f"{walks:>8}  {escape_control_characters(name)}")
    if report is not None:
        print(f"\nThe report is {escape_control_characters(page)}")


def _load_model(path: Path, method: str | None, device: str | None) -> Recognizer:
    from gaittorch.models.registry import ModelFile

    file = ModelFile(path)
    model = file.make_unfitted_model(method, device)
    if file.is_outdated(model):
        print_error("warning", _format_refit_advice(path))
    return file.restore_model(model)


def _format_refit_advice(path: Path) -> str:
    return (
        f"{path} is from another release, and is refitted at each use; "
        "to do that once, run enroll with it as --out and no DATA"
    )


def _format_ranking(result: Identification) -> str:
    notes = [] if result.view is None else [f"view {result.view}"]
    notes += [] if result.threshold is None else [f"threshold {result.threshold:.4f}"]
    notes += [result.error] if result.error else _format_familiarity(result.familiarity)
    decision = "no match" if result.match is None else result.match
    walk = result.walk if result.place is None else f"{result.walk}, {result.place}"
    lines = [f"{walk}: {decision}" + (f" ({', '.join(notes)})" if notes else "")]
    for rank, (subject, score) in enumerate(result.candidates, 1):
        lines.append(f"{rank:>4}  {score:.4f}  {subject}")
    return "\n".join(map(escape_control_characters, lines))


def _format_familiarity(familiarity: float | None) -> list[str]:
    is_unfamiliar = familiarity is not None and familiarity < MIN_FAMILIARITY
    return (
        [f"unlike the gallery's sequences: familiarity {familiarity:.2f}"] if is_unfamiliar else []
    )


def _print_summary(path: Path, model_info: ModelInfo) -> None:
    from gaittorch.recognition.model_info import describe_model

    for label, text in describe_model(model_info).items():
        print_line(label, f"{path}: {text}" if label == "Model" else text)
    for first, second in model_info.lookalikes:
        print_line(
            "Alike",
            f"{first} and {second} seem to be one subject, which may get either name",
        )
    if model_info.unusual:
        names = ", ".join(map(str, model_info.unusual[:MAX_NAMES]))
        names += f" and {len(model_info.unusual) - MAX_NAMES} more" * (
            len(model_info.unusual) > MAX_NAMES
        )
        print_line("Unusual", f"{names}: unlike the others, as from another angle")
    contents = (
        "each sequence's aligned silhouettes"
        if model_info.holds_silhouettes
        else "each sequence's templates"
    )
    print_line("Holds", f"{contents}, which are biometric data")
