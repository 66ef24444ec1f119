"""`train`: fit the embedding network to synthetic subjects or a data directory, and save it."""

import math
import os
import time
import warnings
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import gaittorch
from gaittorch import defaults
from gaittorch.errors import GaitError, GaitWarning
from gaittorch.evaluation.dataset import Globs, as_globs, index_source
from gaittorch.evaluation.distributed import SINGLE_PROCESS, Team
from gaittorch.features.extraction import Aligner
from gaittorch.io.index import SkippedFile
from gaittorch.io.recordings import SegmenterChoice
from gaittorch.models.gait_fusion.network import PartNetwork
from gaittorch.models.gait_fusion.weights import PRETRAINED_PATH, load_network, save_network
from gaittorch.ops.backends import Device, has_fast_bfloat16, resolve_device
from gaittorch.training.checkpoint import Checkpoint
from gaittorch.training.data import WALKS, FeatureDataset, read_dataset, render_dataset
from gaittorch.training.trainer import RandomStream, Trainer, TrainingConfig, ValidationResult
from gaittorch.utils.files import check_outputs, check_writable
from gaittorch.utils.validation import check_integer, check_range

VALIDATION_COUNT = 20  # after the one at step 0
CHECKPOINT_SECONDS = 60.0
MAX_NETWORK_WIDTH, MAX_BATCH_SUBJECTS = 512, 4096
MIN_SPLIT_SUBJECTS = 2  # in a batch, in the training set and in the validation set
HELD_OUT_FRACTION = 0.2
MAX_DEFAULT_HELD_OUT = 256  # subjects


@dataclass(frozen=True)
class TrainingResult:
    """The result of `train`.

    Attributes:
        out: The path of the weights file.
        settings: The settings that were used, including defaults.
        held_out: The names of the data directory's subjects that were used only for validation.
        history: The validation results, from step 0 to the last step.
        resumed_at: The number of steps that were restored from a checkpoint.
        skipped: The data directory's unusable sequences, with the reasons.
    """

    out: Path
    settings: dict[str, Any]
    held_out: list[str]
    history: list[ValidationResult]
    resumed_at: int
    skipped: list[SkippedFile]

    def to_dict(self) -> dict[str, Any]:
        """Return the result as JSON-serializable values."""
        return vars(self) | {
            "out": str(self.out),
            "history": [validation._asdict() for validation in self.history],
            "skipped": [entry.to_dict() for entry in self.skipped],
        }


@dataclass(frozen=True)
class _TrainingData:
    """This process's data sets. `settings` describes them in the result and the checkpoint."""

    training_set: FeatureDataset
    validation_set: FeatureDataset | None
    settings: dict[str, Any]
    held_out_names: list[str] = field(default_factory=list)
    skipped: list[SkippedFile] = field(default_factory=list)


def train(
    out: str | os.PathLike[str],
    data: str | os.PathLike[str] | None = None,
    *,
    start: str | os.PathLike[str] | None = None,
    steps: int | None = None,
    people: int | None = None,
    held_out: int | None = None,
    width: int | None = None,
    batch: int | None = None,
    learning_rate: float | None = None,
    mixed_precision: bool | None = None,
    seed: int = 0,
    device: Device = None,
    subjects: Globs = None,
    layout: str | None = None,
    align: bool = True,
    segmenter: SegmenterChoice = None,
    workers: int = 0,
    team: Team = SINGLE_PROCESS,
    progress: Callable[[str, int, int], None] | None = None,
    report: Callable[[ValidationResult], None] | None = None,
) -> TrainingResult:
    """Train the embedding network of `GaitFusion`. The defaults reproduce the shipped weights.

    The run keeps a checkpoint beside `out` until it ends, and the same call resumes from it.

    Args:
        out: The `.safetensors` file to write. It may replace only another weights file. It has
            owner-only permissions if `data` is given, or if `start` is a path.
        data: A directory in any layout that `evaluate` reads. None renders synthetic subjects.
        start: "shipped" or a weights file to fine-tune. None starts from random weights.
        steps: The number of optimizer steps. The default is 10,000. With `data` it is 100 epochs,
            or 20 with `start`, limited to between 100 and 10,000 steps.
        people: The number of subjects to render, with four sequences each. The default is 60,000.
        held_out: The number of validation subjects, or 0. The default is a fifth of the subjects,
            between 2 and 256. Synthetic ones are rendered in addition to `people`.
        width: The channels of the first layer, which the others scale with. The default is 32.
        batch: The subjects per step and process, with four sequences each. The default is 64.
        learning_rate: The peak learning rate. The default is 0.003, or 0.0003 with `start`.
        mixed_precision: Whether to compute in bfloat16. None enables it where it is fast.
        seed: The seed of the initial weights, the rendered and held-out subjects, and the batches.
        device: The device to train on. None selects CUDA if it is available.
        subjects, layout, align, segmenter, workers: How `data` is read. See `evaluate`.
        team: The processes of a distributed run, which all make this call. Rank 0 writes the files.
        progress: Called with the stage ("Walks", then "Steps"), the completed count and the total.
        report: Called with each validation result.

    Returns:
        The output path, the settings that were used and the validation history.

    Raises:
        GaitError: If an argument is out of range, `data` has too few subjects, `out` is another
            kind of file, a checkpoint has other settings, or training diverges.

    Examples:
        >>> from tempfile import TemporaryDirectory
        >>> with TemporaryDirectory() as directory:
        ...     result = train(f"{directory}/net.safetensors", people=2, held_out=0, steps=2)
        >>> [validation.step for validation in result.history]
        [0, 1, 2]
    """
    out, device = Path(out), resolve_device(device)
    checkpoint_path = out.with_name(f"{out.name}.checkpoint")
    start_path = None if start is None else PRETRAINED_PATH if start == "shipped" else Path(start)
    progress = progress or (lambda *_: None)
    if data is None and (subjects or layout or segmenter or not align):
        raise GaitError("subjects, layout, align and segmenter require data, which is None")
    if data is not None and people is not None:
        raise GaitError(
            f"people={people} is the number of subjects to render; with data, use subjects instead"
        )
    if team.is_main_process:
        _check_output_paths(out, checkpoint_path, [data, start_path])
    seed = check_integer("seed", seed, 0)
    network = _make_initial_network(start_path, width, seed)

    batch = defaults.TRAINING_BATCH_SUBJECTS if batch is None else batch
    batch = check_integer("batch", batch, MIN_SPLIT_SUBJECTS, MAX_BATCH_SUBJECTS)
    if learning_rate is None:
        factor = 1 if start_path is None else defaults.FINE_TUNING_LR_FACTOR
        learning_rate = defaults.LEARNING_RATE * factor
    learning_rate = check_range("learning_rate", learning_rate, 1e-9, 1)
    use_bfloat16 = has_fast_bfloat16(device) if mixed_precision is None else bool(mixed_precision)
    settings: dict[str, Any] = {
        "version": gaittorch.__version__,
        "start": start_path and f"weights {zlib.crc32(start_path.read_bytes()):08x}",
        "width": network.width,
        "learning_rate": learning_rate,
        "mixed_precision": use_bfloat16,
        "seed": seed,
        "processes": team.size,
    }
    if held_out is not None:
        settings["held_out"] = held_out = check_integer("held_out", held_out, 0)
        if 0 < held_out < MIN_SPLIT_SUBJECTS:
            raise GaitError(f"held_out must be 0 or at least {MIN_SPLIT_SUBJECTS}, not {held_out}")
    if data is None:
        people = defaults.TRAINING_SUBJECTS if people is None else people
        people = check_integer("people", people, MIN_SPLIT_SUBJECTS * team.size)
        steps = defaults.TRAINING_STEPS if steps is None else steps
        settings |= {"data": "rendered", "people": people, "batch": min(batch, people // team.size)}
    if steps is not None:
        settings["steps"] = steps = check_integer("steps", steps, 1)
    has_checkpoint = team.is_main_process and checkpoint_path.exists()
    checkpoint = team.gather(Checkpoint.load(checkpoint_path) if has_checkpoint else None)[0]
    if checkpoint is not None:  # fail before loading the data, which may take minutes
        checkpoint.check_settings(settings, checkpoint_path)

    load_progress = partial(progress, "Walks")
    if data is None:
        datasets = _render_data(settings["people"], held_out, seed, device, load_progress, team)
    else:
        source = index_source(data, as_globs(subjects), None, layout, team, segmenter)
        loaded = read_dataset(source, Aligner(align, None, device), load_progress, team, workers)
        datasets = _split_data(*loaded, held_out, seed)
    batch = settings.get("batch", min(batch, datasets.training_set.people))
    if steps is None:
        epochs = defaults.TRAINING_EPOCHS if start_path is None else defaults.FINE_TUNING_EPOCHS
        steps = datasets.training_set.walks * epochs // (batch * WALKS * team.size)
        steps = min(max(steps, defaults.MIN_TRAINING_STEPS), defaults.TRAINING_STEPS)
    config = TrainingConfig(steps, batch, learning_rate, use_bfloat16, seed)
    settings |= datasets.settings | asdict(config)

    trainer = Trainer(network, config, device, team)
    if checkpoint is not None:
        checkpoint.check_settings(settings, checkpoint_path)
        trainer.restore_checkpoint(checkpoint)
    resumed_at = trainer.completed_steps

    def save_checkpoint() -> None:
        if team.is_main_process:
            trainer.make_checkpoint(settings).save(checkpoint_path)

    _run_training_loop(
        trainer, datasets, save_checkpoint, partial(progress, "Steps"), report or (lambda _: None)
    )
    if team.is_main_process:
        # Any initial weights but the shipped ones may come from real subjects too.
        is_biometric = data is not None or start_path not in (None, PRETRAINED_PATH)
        save_network(network.cpu(), out, private=is_biometric)
        checkpoint_path.unlink(missing_ok=True)
    team.gather(None)  # a barrier, so that the file exists when any process returns
    first, last = trainer.history[0].rank1, trainer.history[-1].rank1
    if team.is_main_process and first is not None and last is not None and last < first:
        message = f"rank-1 on the held-out subjects fell from {first:.1%} to {last:.1%}"
        warnings.warn(message, GaitWarning, stacklevel=2)
    return TrainingResult(
        out, settings, datasets.held_out_names, trainer.history, resumed_at, datasets.skipped
    )


@torch.enable_grad()
def _run_training_loop(
    trainer: Trainer,
    datasets: _TrainingData,
    save_checkpoint: Callable[[], None],
    progress_callback: Callable[[int, int], None],
    validation_callback: Callable[[ValidationResult], None],
) -> None:
    if not trainer.history:
        trainer.validate(datasets.validation_set)
    for validation in trainer.history:
        validation_callback(validation)
    step_count, checkpoint_time = trainer.config.steps, time.monotonic()
    validation_interval = math.ceil(step_count / VALIDATION_COUNT)
    for step in range(trainer.completed_steps + 1, step_count + 1):
        trainer.train_step(datasets.training_set)
        if step % validation_interval == 0 or step == step_count:
            validation_callback(trainer.validate(datasets.validation_set))
        if time.monotonic() - checkpoint_time >= CHECKPOINT_SECONDS:
            save_checkpoint()
            checkpoint_time = time.monotonic()
        progress_callback(step, step_count)


def _render_data(
    subject_count: int,
    held_out: int | None,
    seed: int,
    device: torch.device,
    progress_callback: Callable[[int, int], None],
    team: Team,
) -> _TrainingData:
    """Render this process's shard of the subjects, and on rank 0 the validation subjects."""
    held_out = _get_default_held_out(subject_count) if held_out is None else held_out
    shard_size = len(team.share(range(subject_count)))
    validation_size = held_out if team.is_main_process else 0
    total = (shard_size + validation_size) * WALKS

    def render_subjects(count: int, generator: torch.Generator, offset: int) -> FeatureDataset:
        return render_dataset(
            count, generator, device, lambda done: progress_callback(offset + done, total)
        )

    generator = RandomStream.SUBJECTS.make_generator(seed, team.rank)
    training_set, validation_set = render_subjects(shard_size, generator, 0), None
    if validation_size:
        generator = RandomStream.HELD_OUT.make_generator(seed)
        validation_set = render_subjects(validation_size, generator, shard_size * WALKS)
    settings = {"walks": subject_count * WALKS, "held_out": held_out}
    return _TrainingData(training_set, validation_set, settings)


def _split_data(
    dataset: FeatureDataset,
    names: list[str],
    skipped: list[SkippedFile],
    held_out: int | None,
    seed: int,
) -> _TrainingData:
    """Hold out random subjects, among those with enough sequences for a gallery and a probe."""
    eligible = np.flatnonzero(dataset.counts > 1)
    held_out = _get_default_held_out(len(eligible)) if held_out is None else held_out
    if len(eligible) < MIN_SPLIT_SUBJECTS + held_out:
        raise GaitError(
            f"training needs {MIN_SPLIT_SUBJECTS + held_out} subjects with two or more usable "
            f"sequences, including held_out={held_out}, but data has {len(eligible)}"
        )
    rng = RandomStream.HELD_OUT.make_numpy_rng(seed)
    indices = np.sort(rng.choice(eligible, held_out, replace=False))
    training_set = dataset.take(np.setdiff1d(np.arange(dataset.people), indices))
    settings = {
        "people": training_set.people,
        "walks": training_set.walks,
        "held_out": held_out,
        "data": f"summaries {dataset.compute_checksum():08x}",
    }
    validation_set = dataset.take(indices) if held_out else None
    held_out_names = [names[index] for index in indices]
    return _TrainingData(training_set, validation_set, settings, held_out_names, skipped)


def _get_default_held_out(subject_count: int) -> int:
    count = round(HELD_OUT_FRACTION * subject_count)
    return min(max(count, MIN_SPLIT_SUBJECTS), MAX_DEFAULT_HELD_OUT)


def _check_output_paths(
    out: Path, checkpoint_path: Path, inputs: list[str | os.PathLike[str] | None]
) -> None:
    check_writable(out)
    if out.suffix != ".safetensors":
        raise GaitError(f"{out}: the name of a weights file must end in .safetensors")
    check_writable(checkpoint_path)
    # Both files are parsed before they are replaced, which rejects any other kind of file.
    check_outputs([out, checkpoint_path], inputs, is_earlier_output=lambda _: True)
    if out.exists():
        try:
            load_network(out)
        except GaitError as error:
            raise GaitError(f"{error}; choose another output path to keep this file") from error


def _make_initial_network(path: Path | None, width: int | None, seed: int) -> PartNetwork:
    if path is None:
        width = defaults.TRAINING_WIDTH if width is None else width
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.set_rng_state(RandomStream.WEIGHTS.make_generator(seed).get_state())
            return PartNetwork(check_integer("width", width, 1, MAX_NETWORK_WIDTH))
    if not path.is_file():
        raise GaitError(f"{path}: no such file; start must be 'shipped' or a weights file")
    network = load_network(path)
    if width not in (None, network.width):
        raise GaitError(f"width is {width}, but {path} has a width of {network.width}")
    return network
