"""How training scales from one rank to two, each with one thread, and what the numerical guard costs.

    python tools/bench_training.py small_r18 data.root=FOLDER [key=value ...]

Each run is a real one, under `horovodrun`. Its speed is the median of those in its log.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import torch

from upsnet.training.guard import Guard, Health
from upsnet.training.solver import trainable
from upsnet.weights.model_file import StoredModel, read_model

LINES = 5  # of the log


def train(arguments: list[str], ranks: int, batch_size: int, steps: int) -> tuple[float, StoredModel]:
    """Images a second, and the model."""
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"output={folder}", f"train.batch_size={batch_size}", f"train.steps={steps}"]
        settings += [f"train.log_every={max(1, steps // LINES)}", "train.final_eval=false"]
        command = ["horovodrun", "-np", str(ranks), sys.executable, "-m", "upsnet", "train", "--cfg", *arguments]
        done = subprocess.run(command + settings, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True)
        if done.returncode:
            sys.exit((done.stdout + done.stderr).decode())
        speeds = re.findall(r"([\d.]+) images/s", Path(folder, "train.log").read_text())
        return statistics.median(map(float, speeds)), read_model(Path(folder, "model.safetensors"))


def guard_seconds(stored: StoredModel, values: int) -> float:
    """All that the guard adds to a step: the norm of a rank's own gradient, that of the sum, and the verdict."""
    torch.set_num_threads(1)
    gradient, guard = torch.randn(values), Guard(stored.config.train, Health())

    def check() -> None:
        gradient.dot(gradient)
        guard.remember(guard.judge(1.0, float(gradient.dot(gradient)), 0), 0, 1.0)

    return statistics.median(timeit.repeat(check, number=1, repeat=20))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("arguments", nargs="+", metavar="EXPERIMENT key=value")
    parser.add_argument("--steps", type=int, default=75)
    args = parser.parse_args()

    together, stored = train(args.arguments, ranks=2, batch_size=2, steps=args.steps)
    print(f"Two ranks, an image each: {together:.2f} images a second", flush=True)
    for batch_size, name in [(1, "one image a step"), (2, "the same batch of two")]:
        alone, _ = train(args.arguments, ranks=1, batch_size=batch_size, steps=2 * args.steps // batch_size)
        print(f"One rank, {name}: {alone:.2f}, so two are {together / alone:.2f} times as fast", flush=True)
    values = sum(parameter.numel() for parameter in trainable(stored.build()).values())
    seconds = guard_seconds(stored, values)
    print(f"The gradient has {4 * values / 1e6:.1f} MB. The guard takes {1e3 * seconds:.2f} ms,", end=" ")
    print(f"or {seconds * together / 2:.2%} of a step.")


if __name__ == "__main__":
    main()
