"""What an install without a compiler costs: the CPU time of a training step and of a prediction, with and without.

python tools/bench_without_kernels.py --cfg small data.root=my_export
"""

import argparse
import tempfile
import time
from itertools import pairwise
from statistics import median

import numpy as np

import upsnet
from upsnet.nms import backends

REPEATS = 3


class Clock:
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step(self, *_: object) -> None:
        self.times.append(time.process_time())

    @property
    def seconds(self) -> float:
        """Of a step. The first, which warms up, only starts the clock."""
        return median(end - start for start, end in pairwise(self.times))


def measure(cfg: str, settings: list[str]) -> tuple[float, float]:
    """Return the seconds of a training step, and those of predicting a 640x480 image."""
    training, predicting = Clock(), Clock()
    image = np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        own = [f"output={folder}", f"train.steps={1 + REPEATS}", "train.minutes=null", "train.final_eval=false"]
        own += ["tune.score_threshold=false", "tune.stuff_area_limit=false", "train.validate_every=null"]
        predictor = upsnet.load(upsnet.train(cfg, [*own, *settings], [training]).weights)
    for _ in range(1 + REPEATS):
        predicting.on_step(predictor(image))
    return training.seconds, predicting.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cfg", default="small")
    parser.add_argument("settings", nargs="*")
    args = parser.parse_args()
    quick = measure(args.cfg, args.settings)
    backends.cpu = None
    backends.box_kernels.cache_clear()
    slow = measure(args.cfg, args.settings)
    for name, ours, torchs in zip(("Training step", "Prediction"), quick, slow, strict=True):
        print(f"{name}: {ours:.2f} s with the kernels, {torchs:.2f} s without, {torchs / ours:.1f} times as long")


if __name__ == "__main__":
    main()
