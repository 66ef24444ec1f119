"""Train in two processes with separate output directories, and save each one's results."""

import json
import sys
from contextlib import suppress
from pathlib import Path

import torch._dynamo  # the optimizers need it; importing it before the fork does that once
import torch.distributed as dist

from gaittorch import train
from gaittorch.evaluation.distributed import Team
from gaittorch.training import run
from gaittorch.training.trainer import Trainer


def interrupt_training(stage, done, _):
    if (stage, done) == ("Steps", 2):
        raise KeyboardInterrupt


def run_process(rank, shared_directory, data):
    report, train_step = {}, Trainer.train_step

    def record_step(trainer, pool):
        train_step(trainer, pool)
        report["pool"] = pool.compute_checksum()
        report["weights"] = [weight.sum().item() for weight in trainer.network.parameters()]

    run.CHECKPOINT_SECONDS, Trainer.train_step = 0, record_step
    dist.init_process_group("gloo", (shared_directory / "store").as_uri(), world_size=2, rank=rank)
    (output_directory := shared_directory / str(rank)).mkdir()
    settings = {"width": 2, "batch": 2, "steps": 3, "device": "cpu", "team": Team()}
    report["tree"] = train(output_directory / "tree.safetensors", data, **settings).to_dict() | {
        "out": ""
    }
    train(output_directory / "uninterrupted.safetensors", people=5, **settings)
    with suppress(KeyboardInterrupt):
        train(
            output_directory / "resumed.safetensors",
            people=5,
            **settings,
            progress=interrupt_training,
        )
    report["resumed"] = train(
        output_directory / "resumed.safetensors", people=5, **settings
    ).resumed_at
    output_directory.with_suffix(".json").write_text(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    start_method = "fork" if sys.platform == "linux" else "spawn"
    torch.multiprocessing.start_processes(
        run_process, (*map(Path, sys.argv[1:]),), 2, start_method=start_method
    )
