"""Train the default segmenter's network, and save its weights."""

import argparse
from pathlib import Path
from statistics import fmean

import torch

from gaittorch.errors import GaitError
from gaittorch.models.gait_fusion.weights import save_network
from gaittorch.training.segmenter import STEP_COUNT, evaluate_segmenter, train_segmenter

LOG_INTERVAL = 250  # steps


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m gaittorch.training", description=__doc__)
    parser.add_argument("out", type=Path, help="the .safetensors file to write")
    parser.add_argument("--steps", type=int, default=STEP_COUNT, help="default: %(default)s")
    parser.add_argument("--device", help="default: cuda if available")
    parser.add_argument("--workers", type=int, default=0, help="rendering processes (default: 0)")
    options = parser.parse_args(arguments)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    losses = []

    def log_loss(step: int, loss: float) -> None:
        losses.append(loss)
        if step % LOG_INTERVAL == 0:
            mean_loss = fmean(losses[-LOG_INTERVAL:])
            print(f"step {step} of {options.steps}: loss {mean_loss:.4f}", flush=True)

    torch.set_num_threads(1)  # the summation order, and so the weights, depend on the thread count
    network = train_segmenter(
        options.steps, device=options.device, worker_count=options.workers, loss_callback=log_loss
    )
    try:
        save_network(network, options.out)
    except GaitError as error:
        parser.exit(1, f"error: {error}\n")
    print(f"intersection over union on new rendered scenes: {evaluate_segmenter(network):.3f}")


if __name__ == "__main__":
    main()
