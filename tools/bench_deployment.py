"""The exported ONNX file against the PyTorch model: agreement, time per image, start-up and memory.

    python tools/bench_deployment.py [agreement] [speed] [--weights MODEL] [--data ROOT]

agreement  the pixels that agree, and both PQs, on the whole validation split
speed      the file, alone and through `upsnet.load`, against the PyTorch model, each in fresh processes

Without `--weights`, it takes the `small_r18` that bench_tiles.py trains.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

import numpy as np

import upsnet
from upsnet.data.opening import open_validation
from upsnet.data.split import Split
from upsnet.evaluation.metrics import mean_percent
from upsnet.evaluation.panoptic_quality import PQStat, pq_stat
from upsnet.evaluation.ranks import evenly_spaced
from upsnet.export.check import NO_TILES, agreeing_pixels, whole_graph_prediction
from upsnet.export.exporter import export_model
from upsnet.inference.loading import configure
from upsnet.weights.model_file import read_model

PARTS = ("agreement", "speed")
WHOLE = [f"test.tile={NO_TILES}", "test.flip=false", "test.extra_sizes=[]"]  # as the whole graph runs an image

LOAD_MODEL = f"import upsnet; predict = upsnet.load(sys.argv[1], 'cpu', {WHOLE})"
LOAD_FILE = "import upsnet; predict = upsnet.load(sys.argv[1])"
ONNX_RUNTIME = """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
session = onnxruntime.InferenceSession(sys.argv[1], options)
predict = lambda image: session.run(None, {"image": image})
"""
MEASURE = """
import json, os, re, sys, time
{load}
ready, ready_cpu, seconds = time.time(), time.process_time(), []
import numpy
for image in numpy.load(sys.argv[2]).values():
    start = time.perf_counter(), time.process_time()
    predict(image)
    seconds.append([time.perf_counter() - start[0], time.process_time() - start[1]])
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(json.dumps([ready, ready_cpu, seconds[1:], peak]))
"""


def agreement(weights: Path, file: Path, split: Split) -> None:
    model, exported = upsnet.load(weights, "cpu", WHOLE), upsnet.load(file)
    totals, shares, stuff = [PQStat.empty(len(split.categories))] * 2, [], split.categories.num_stuff
    for truth in map(split.read, range(len(split))):
        wanted, found = model.predict(truth.image), whole_graph_prediction(exported.backend, exported.test, truth.image)
        totals = [total + pq_stat(truth, each) for total, each in zip(totals, (wanted, found), strict=True)]
        shares.append((agreeing_pixels(wanted, found), wanted.ids.size))
    agreeing, pixels = np.array(shares).T
    print(f"\nOn {len(split)} images of {split.name}, {agreeing.sum() / pixels.sum():.3%} of the pixels agree", end="")
    print(f" (target: 99%), and {(agreeing / pixels).min():.3%} in the worst image. PQ is to be within 0.3.\n")
    print("| Model | PQ | Things | Stuff |\n|---|---|---|---|")
    for name, total in zip(("PyTorch", "ONNX file"), totals, strict=True):
        pq = total.qualities()["pq"]
        figures = map(mean_percent, (pq, pq[stuff:], pq[:stuff]))
        print(f"| {name} |", " | ".join("n/a" if each is None else f"{each:.2f}" for each in figures), "|")


def speed(weights: Path, file: Path, split: Split, args: argparse.Namespace) -> None:
    images, indices = file.with_name("images.npz"), evenly_spaced(len(split), args.images)
    np.savez(images, *(split.read(index).image for index in [indices[0], *indices]))  # the first warms up
    entrants = {
        "The PyTorch model": (LOAD_MODEL, weights),
        "ONNX Runtime alone": (ONNX_RUNTIME, file),
        "`upsnet.load` of the ONNX file": (LOAD_FILE, file),
    }
    environment = os.environ | {"OMP_NUM_THREADS": str(args.threads), "ORT_DISABLE_TELEMETRY": "1"}
    runs: dict[str, list[list[float]]] = {name: [] for name in entrants}
    for _ in range(args.rounds):  # in turns, so that a change in the machine's speed falls on all alike
        for name, (load, model) in entrants.items():
            start = time.time()
            output = subprocess.check_output(
                [sys.executable, "-c", MEASURE.format(load=load), model, images], env=environment
            )
            ready, ready_cpu, seconds, peak = json.loads(output)
            runs[name].append([*map(fmean, zip(*seconds, strict=True)), ready - start, ready_cpu, peak / 1e6])
    rows = {name: list(map(median, zip(*figures, strict=True))) for name, figures in runs.items()}
    print(f"\nMedians of {args.rounds} processes, each with {len(indices)} images on {args.threads} thread(s).\n")
    print("| | Per image | Ratio | Its CPU time | Start | Ratio | Its CPU time | Peak memory |\n" + "|---" * 8 + "|")
    first = rows["The PyTorch model"]
    for name, (image, image_cpu, start, start_cpu, peak) in rows.items():
        print(f"| {name} | {1000 * image:.0f} ms | {image / first[0]:.2f} | {1000 * image_cpu:.0f} ms", end=" ")
        print(f"| {start:.2f} s | {start / first[2]:.2f} | {start_cpu:.2f} s | {peak:.0f} MB |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; unless given, both")
    parser.add_argument("--weights", type=Path, metavar="MODEL")
    parser.add_argument("--data", type=Path, metavar="ROOT", help="unless given, the data that it was trained with")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--images", type=int, default=12, help="to time in each process")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(parts := args.parts or PARTS) - set(PARTS):
        parser.error(f"there is no part called {min(unknown)}")
    if args.weights is None:
        from bench_tiles import trained_models

        args.weights = trained_models()[0]
    weights, overrides = args.weights.resolve(), {"data.root": args.data} if args.data else {}
    stored = read_model(weights)
    split = open_validation(configure(stored, stored.config, overrides).data, stored.categories, stored.config.data)
    with tempfile.TemporaryDirectory() as folder:
        file, start = Path(folder, "model.onnx"), time.perf_counter()
        export_model(weights, file, overrides)
        print(
            f"Exported and checked {weights} in {time.perf_counter() - start:.1f} s: {file.stat().st_size / 1e6:.0f} MB"
        )
        if "agreement" in parts:
            agreement(weights, file, split)
        if "speed" in parts:
            speed(weights, file, split, args)


if __name__ == "__main__":
    main()
