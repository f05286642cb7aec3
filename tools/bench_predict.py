"""`upsnet predict` on many images: on two ranks against one, and on ten times as many.

    python tools/bench_predict.py [ranks] [count] [--weights MODEL] [--photos FOLDER] [--images N] [--tiny N]

ranks  two ranks of a thread each against one, on `--images` copies of the photos; their files must be the same
count  time and peak memory on `--tiny` images of 16x16 pixels, against the mean of a tenth of them before and after

Without `--weights` and `--photos`, it takes a tiny model of the tests and its scenes, which `count` always does.
"""

import argparse
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from upsnet.storage.integrity import file_checksum

PARTS = ("ranks", "count")
RELEASES = Path(__file__).parents[1] / "tests/release"
TINY_MODEL, SCENES = RELEASES / "0.2.0/model.onnx", RELEASES / "0.1.0/scenes/val"
LEAST_WORK = ("test.size=32", "test.max_size=32", "test.max_instances=2", "model.rpn.test_proposals=8")


class Run(NamedTuple):
    seconds: float  # of the whole command
    working: float  # seconds from its first id map to its last
    megabytes: float  # the peak of its largest process


def predict(weights: Path, images: Path, output: Path, *words: str) -> Run:
    command = [sys.executable, "-m", "upsnet", "predict", "--weights", str(weights), "--device", "cpu"]
    start = time.perf_counter()
    process = subprocess.Popen(
        [*command, "--output", str(output), str(images), *words], env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    _, status, usage = os.wait4(process.pid, 0)
    seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"predict ended with the exit code {process.returncode}.")
    times = [entry.stat().st_mtime for entry in os.scandir(output / "panoptic")]
    return Run(seconds, max(times) - min(times), usage.ru_maxrss / 1024)


def checksums(folder: Path) -> dict[Path, int]:
    return {path.relative_to(folder): file_checksum(path) for path in folder.rglob("*") if path.is_file()}


def ranks(args: argparse.Namespace, work: Path) -> None:
    (images := work / "photos").mkdir()
    photos = itertools.cycle(sorted(path for path in args.photos.iterdir() if path.is_file()))
    for number, photo in zip(range(args.images), photos, strict=False):
        shutil.copy(photo, images / f"{number:06d}{photo.suffix}")
    one, two = (predict(args.weights, images, work / n, "--devices", n, "--format", args.format) for n in "12")
    if checksums(work / "1") != checksums(work / "2"):
        raise SystemExit("The files of two ranks differ from those of one.")
    print(f"\n| {args.images} images | Whole command, s | First result to last, s |\n|---|---|---|")
    print(
        f"| One rank | {one.seconds:.1f} | {one.working:.1f} |\n| Two ranks | {two.seconds:.1f} | {two.working:.1f} |"
    )
    print(f"| Speed-up (target: 1.8) | {one.seconds / two.seconds:.2f} | {one.working / two.working:.2f} |")


def count(args: argparse.Namespace, work: Path) -> None:
    export = [sys.executable, "-m", "upsnet", "export", "--weights", str(RELEASES / "0.2.0/finished/model.safetensors")]
    subprocess.run([*export, "--output", str(model := work / "model.onnx"), *LEAST_WORK], check=True)
    random, counts = np.random.default_rng(0), (args.tiny // 10, args.tiny)
    for total in counts:
        (images := work / str(total)).mkdir()
        for number in range(total):
            cv2.imwrite(str(images / f"{number:07d}.jpg"), random.integers(0, 256, (16, 16, 3), np.uint8))
    before, many, after = (
        predict(model, work / str(total), work / f"out{turn}", "--format", args.format)
        for turn, total in enumerate((*counts, counts[0]))
    )
    runs = Run(*np.mean([before, after], 0)), many
    print("\n| Images | Whole command, s | First result to last, s | Peak memory, MB |\n|---|---|---|---|")
    for number, run in zip(counts, runs, strict=True):
        print(f"| {number:,} | {run.seconds:.1f} | {run.working:.1f} | {run.megabytes:.0f} |")
    print("| Ratio (targets: 10 and 1.3) |", " | ".join(f"{b / a:.2f}" for a, b in zip(*runs, strict=True)), "|")
    print(f"\nThe short job took {before.seconds:.1f} s before the long one, and {after.seconds:.1f} s after it.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{' or '.join(PARTS)}; unless given, both")
    parser.add_argument("--weights", type=Path, default=TINY_MODEL)
    parser.add_argument("--photos", type=Path, default=SCENES)
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--tiny", type=int, default=100_000)
    parser.add_argument("--format", default="", help="formats to write too, such as coco,csv")
    args = parser.parse_args()
    if set(args.parts) - set(PARTS) or args.images < 2 or args.tiny < 20:
        parser.error(f"the parts are {' and '.join(PARTS)}; --images takes at least 2, and --tiny at least 20")
    for name in args.parts or PARTS:
        with tempfile.TemporaryDirectory() as work:
            {"ranks": ranks, "count": count}[name](args, Path(work))


if __name__ == "__main__":
    main()
