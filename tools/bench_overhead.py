"""Measure the time that a run takes outside `train.minutes`, by phase, and compare it with another checkout's.

    python tools/bench_overhead.py small data.root=FOLDER [key=value ...] [--before CHECKOUT] [--devices 2]

Each run is a real one, with an empty cache of indices. The phases are told apart by the times of its log's lines.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PHASES = {  # with a part of the line that ends each
    "Start-up": "Training from step",
    "Validation during training": "(100%)",
    "Checkpoint and tuning": "Trained for",
    "Final evaluation": "The results are in",
}


def overhead(checkout: Path, arguments: list[str], minutes: float) -> dict[str, float]:
    """Train with a checkout's code, and return the seconds of each phase, and of them all."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-P", "-m", "upsnet", "train", *arguments]
        command += [f"train.minutes={minutes}", f"output={folder}/run"]
        variables = os.environ | {"PYTHONPATH": str(checkout), "UPSNET_CACHE": f"{folder}/cache"}
        start = time.monotonic()
        with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as run:
            lines = [(time.monotonic(), line.decode(errors="replace")) for line in run.stderr or ()]
        end = time.monotonic()
    ends = [max((at for at, line in lines if words in line), default=0) for words in PHASES.values()]
    if run.returncode or not all(ends):
        sys.exit("".join(line for _, line in lines) + "\nThe run failed, or lacks a phase.")
    names = [*PHASES, "Last validation, best model and report"]
    seconds = {name: b - a for name, a, b in zip(names, [start, *ends], [*ends, end], strict=True)}
    seconds["Validation during training"] -= 60 * minutes
    return seconds | {"All": sum(seconds.values())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("arguments", nargs="+", metavar="EXPERIMENT key=value")
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--devices", default="1")
    parser.add_argument("--before", type=Path, help="a built checkout of an earlier version")
    args = parser.parse_args()

    arguments = ["--devices", args.devices, "--cfg", *args.arguments]
    checkouts = {"Before": args.before.resolve()} if args.before else {}
    runs = {name: overhead(path, arguments, args.minutes) for name, path in (checkouts | {"Now": ROOT}).items()}
    print("| Seconds outside training |", " | ".join(runs), f"|\n|---|{'---|' * len(runs)}")
    for phase in runs["Now"]:
        print(f"| {phase} |", " | ".join(f"{run[phase]:.1f}" for run in runs.values()), "|")
    if args.before:
        print(f"\nThe ratio is {runs['Now']['All'] / runs['Before']['All']:.2f}, and the target 0.5.")


if __name__ == "__main__":
    main()
