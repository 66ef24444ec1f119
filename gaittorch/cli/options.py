"""Arguments and options that several commands share, and their parsers."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from gaittorch import defaults
from gaittorch.errors import GaitError
from gaittorch.utils.files import check_writable, write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURE_SUFFIXES = (".png", ".jpg", ".svg", ".pdf")
METHOD_HELP = (
    f"{', '.join(defaults.METHOD_NAMES)}, a trained .safetensors file, or module:function."
)
SEED_HELP = "The random seed."
IOSPM_PANEL = "Options of --method iospm"


def make_option(
    metavar: str, help: str, default: object = None, *, panel: str | None = None
) -> Any:
    """Declare an option. `default` documents the library's default, for a parameter of None."""
    if isinstance(default, tuple):
        default = ",".join(f"{number:g}" for number in default)
    help = help if default is None else f"{help}  [default: {default}]"
    return typer.Option(metavar=metavar, help=help, rich_help_panel=panel)


_make_seed_option = partial(typer.Option, metavar="N", min=0, max=2**32 - 1)
_make_fusion_option = partial(make_option, panel="Options of --method fusion")
_make_vimgr_option = partial(make_option, panel="Options of --method vimgr")
_make_iospm_option = partial(make_option, panel=IOSPM_PANEL)

Data = Annotated[
    Path, typer.Argument(metavar="DATA", help="The data directory, with one directory per subject.")
]
SequenceInfo = Annotated[
    Path,
    typer.Argument(metavar="WALK", help="A video, a directory of frames, or a sequence file."),
]
Method = Annotated[str, make_option("NAME", METHOD_HELP)]
Gallery = Annotated[
    list[str] | None,
    make_option(
        "GLOB",
        "Sequences to enroll, by their path without the subject's directory: 'fn0[01]', "
        "'nm-01/*'. Each GLOB option may be repeated.",
    ),
]
Probes = Annotated[
    list[str] | None, make_option("GLOB", "Sequences to test.", "all other sequences")
]
Subjects = Annotated[list[str] | None, make_option("GLOB", "Subjects to include.", "all")]
Layout = Annotated[
    str | None,
    make_option(
        "PATTERN",
        "The path of each sequence in DATA, such as '{view}/{subject}/{condition}'.",
        "a standard data set's layout, or <subject>/<sequence>",
    ),
]
Align = Annotated[bool, typer.Option(help="Denoise, scale and center the silhouettes.")]
Size = Annotated[
    str | None,
    make_option("HxW", "Resize the silhouettes to this many pixels.", "128x88 if aligned"),
]
Mirror = Annotated[
    bool, typer.Option(help="Flip a probe whose walking direction is opposite to the gallery's.")
]
Device = Annotated[str | None, make_option("D", "cpu, cuda or cuda:N.", "cuda if available")]
Workers = Annotated[
    int | None,
    make_option(
        "N", "Processes that load and align sequences.", "one per core up to 8 on Linux, else 0"
    ),
]
Segmenter = Annotated[
    str | None,
    make_option(
        "pretrained",
        "Segment videos with pretrained models, which support a moving camera.",
        "background subtraction",
    ),
]
Seed = Annotated[int, _make_seed_option(help=SEED_HELP)]
OptionalSeed = Annotated[int | None, _make_seed_option(help=f"{SEED_HELP}  [default: 0]")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]

NetworkShare = Annotated[
    float | None,
    _make_fusion_option(
        "WEIGHT",
        "The neural network's weight in each score, from 0 to 1. Gabor features get the rest.",
        "grows with the difference in view between probe and gallery",
    ),
]

NSubspaces = Annotated[
    int | None,
    _make_vimgr_option(
        "L",
        "The number of voting classifiers. More give steadier results and take longer.",
        defaults.N_SUBSPACES,
    ),
]
SubspaceDim = Annotated[
    int | None,
    _make_vimgr_option(
        "N", "The number of random PCA eigenvectors per classifier.", defaults.SUBSPACE_DIM
    ),
]
Scales = Annotated[
    str | None,
    _make_vimgr_option(
        "S,S,...",
        "Sigmas of the Gaussian blurs that suppress bags and clothing, in pixels at an image "
        f"height of {defaults.SCALE_HEIGHT}. 0 is no blur.",
        defaults.SCALES,
    ),
]
NDirections = Annotated[
    int | None,
    _make_vimgr_option(
        "N", "The number of linear discriminant (LDA) directions per classifier.", "subjects - 1"
    ),
]
Ridge = Annotated[
    float | None,
    _make_vimgr_option(
        "R",
        "LDA regularization, as a fraction of the mean within-subject variance.",
        defaults.RIDGE,
    ),
]

Dense = Annotated[
    bool,
    typer.Option(
        "--dense",
        help="Estimate motion on a grid instead of between pixel clusters, which is faster.",
        rich_help_panel=IOSPM_PANEL,
    ),
]
NClusters = Annotated[
    int | None,
    _make_iospm_option(
        "N", "Pixel clusters per frame, which are matched to estimate motion.", defaults.N_CLUSTERS
    ),
]
Blur = Annotated[
    float | None,
    _make_iospm_option(
        "PX",
        f"The softness of that matching, in pixels at a frame height of {defaults.PIXEL_HEIGHT}. "
        "0 solves the exact optimal transport problem, and needs the POT package.",
        defaults.BLUR,
    ),
]
LatticeSpacing = Annotated[
    str | None,
    _make_iospm_option(
        "X,Y,T",
        "The spacing of the lattice on which motion is smoothed: X and Y in pixels, T in frames.",
        defaults.STEPS,
    ),
]
Smoothness = Annotated[
    float | None,
    _make_iospm_option(
        "W",
        "The penalty on motion differences between neighboring lattice nodes.",
        defaults.SMOOTHNESS,
    ),
]
Background = Annotated[
    float | None,
    _make_iospm_option("W", "The penalty on motion outside the silhouette.", defaults.BACKGROUND),
]
Normalization = Annotated[
    str | None,
    _make_iospm_option(
        "probe|global",
        "Standardize the shape and motion distances per probe, or over all training pairs.",
        "probe",
    ),
]
Splits = Annotated[
    int | None,
    _make_iospm_option(
        "N",
        "Also train the weights of shape and motion on N random halves of the subjects, and test "
        "them on the other halves.",
    ),
]
Plot = Annotated[
    Path | None,
    _make_iospm_option("FILE", "With --splits: plot shape against motion, and the ROC curve."),
]


def add_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options of `_parse_model_options` to a command, which gets them as `settings`.

    Typer reads options from a signature, and has no other way to share a group of them.
    """
    command_parameters = dict(inspect.signature(command).parameters)
    del command_parameters["settings"]
    model_parameters = inspect.signature(_parse_model_options).parameters

    @wraps(command)
    def run_command(**values: Any) -> None:
        settings = _parse_model_options(**{name: values.pop(name) for name in model_parameters})
        command(**values, settings=settings)

    parameters = [*command_parameters.values(), *model_parameters.values()]
    cast(Any, run_command).__signature__ = inspect.Signature(parameters)
    run_command.__annotations__ = command.__annotations__ | _parse_model_options.__annotations__
    return run_command


def _parse_model_options(
    *,
    align: Align = True,
    size: Size = None,
    mirror: Mirror = True,
    device: Device = None,
    network_share: NetworkShare = None,
    n_subspaces: NSubspaces = None,
    subspace_dim: SubspaceDim = None,
    scales: Scales = None,
    n_directions: NDirections = None,
    ridge: Ridge = None,
    dense: Dense = False,
    n_clusters: NClusters = None,
    blur: Blur = None,
    steps: LatticeSpacing = None,
    smoothness: Smoothness = None,
    background: Background = None,
    normalisation: Normalization = None,
) -> dict[str, Any]:
    """Return only the options that were set, since a method rejects another method's options."""
    settings = {
        "align": None if align else False,
        "mirror": None if mirror else False,
        "device": device,
        "size": parse_size(size),
        "network_share": network_share,
        "n_subspaces": n_subspaces,
        "subspace_dim": subspace_dim,
        "scales": parse_numbers(scales, ",", float, "--scales must be like 3,16,21"),
        "n_directions": n_directions,
        "ridge": ridge,
        "dense": dense or None,
        "n_clusters": n_clusters,
        "blur": blur,
        "steps": parse_numbers(steps, ",", int, "--steps must be like 4,4,1"),
        "smoothness": smoothness,
        "background": background,
        "normalisation": normalisation,
    }
    return {name: value for name, value in settings.items() if value is not None}


def parse_numbers(
    text: str | None, separator: str, number_type: type, error_message: str
) -> tuple[Any, ...] | None:
    try:
        return None if text is None else tuple(map(number_type, text.lower().split(separator)))
    except ValueError:
        raise GaitError(f"{error_message}, not '{text}'") from None


def parse_size(text: str | None) -> Any:
    return parse_numbers(text, "x", int, "--size must be like 128x88")


def resolve_worker_count(requested_count: int | None) -> int:
    from gaittorch.io.workers import get_default_worker_count

    return get_default_worker_count() if requested_count is None else requested_count


def check_figure_path(path: Path | None) -> None:
    """Raise `GaitError` if a figure cannot be saved to `path`. Call it before the work."""
    if path is None:
        return
    if path.suffix.lower() not in FIGURE_SUFFIXES:
        raise GaitError(f"{path}: a figure's name must end in {', '.join(FIGURE_SUFFIXES)}")
    check_writable(path)


def save_figure(figure: Figure, path: Path, *, private: bool = True) -> None:
    """Save atomically. Pass `private=False` only if it shows no silhouette or template."""
    with write_atomically(path, private=private) as temporary_path:
        figure.savefig(temporary_path)
