"""How training scales from one rank to two, each with one thread, and what the numerical guard costs.

    python tools/bench_training.py small_r18 data.root=FOLDER [key=value ...]

Each run is a real one, and its speed is the median of those in its log. Two unconnected runs side by side show how
much the two cores can give at best.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from upsnet.training.guard import Guard, Health
from upsnet.training.optimizer import trainable
from upsnet.weights.model_file import StoredModel, read_model

LINES = 5  # of the log


def train(arguments: list[str], ranks: int, batch_size: int, steps: int) -> tuple[float, StoredModel]:
    """Images a second, and the model."""
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"output={folder}", f"train.batch_size={batch_size}", f"train.steps={steps}"]
        settings += [f"train.log_every={max(1, steps // LINES)}", "train.final_eval=false", "train.validate_every=null"]
        launcher = ["horovodrun", "-np", str(ranks)] if ranks > 1 else []
        command = [*launcher, sys.executable, "-m", "upsnet", "train", "--cfg", *arguments]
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
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    run = partial(train, args.arguments, steps=args.steps)
    rounds = []  # taking turns evens out a machine whose speed drifts
    for _ in range(args.rounds):
        (alone, stored), (together, _) = run(ranks=1, batch_size=1), run(ranks=2, batch_size=2)
        with ThreadPoolExecutor() as pool:
            rounds.append((alone, together, sum(speed for speed, _ in pool.map(run, [1, 1], [1, 1]))))
    alone, together, apart = map(statistics.mean, zip(*rounds, strict=True))
    for name, speed in {"One rank": alone, "Two ranks": together, "Two unconnected runs": apart}.items():
        print(f"{name}, an image a step each: {speed:.2f} images a second, {speed / alone:.2f} times one rank")
    values = sum(parameter.numel() for parameter in trainable(stored.build()).values())
    seconds = guard_seconds(stored, values)
    print(f"The gradient has {4 * values / 1e6:.1f} MB. The guard takes {1e3 * seconds:.2f} ms,", end=" ")
    print(f"or {seconds * together / 2:.2%} of a step.")


if __name__ == "__main__":
    main()
