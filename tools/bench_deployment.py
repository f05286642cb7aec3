"""The exported ONNX file against the PyTorch model: agreement, time per image, start-up and memory.

    python tools/bench_deployment.py [agreement] [speed] [--weights MODEL] [--data ROOT] [--baseline FOLDER_OR_COMMIT]

agreement  the pixels that agree, and both PQs, on the whole validation split
speed      the file, alone and through `upsnet.load`, against the predictor of release 0.1, each in fresh processes

Without `--weights`, it takes the `small_r18` that bench_tiles.py trains. The baseline runs the same tensors, so it
needs a network that release 0.1 had. A commit is built once, in runs/baselines/.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

import numpy as np
from baseline import ROOT, baseline_folder, python  # beside this file

import upsnet
from upsnet.config.changes import settings
from upsnet.data.opening import open_validation
from upsnet.data.split import Split
from upsnet.evaluation.metrics import mean_percent
from upsnet.evaluation.panoptic_quality import PQStat, tally
from upsnet.evaluation.ranks import evenly_spaced
from upsnet.export.check import agreeing_pixels
from upsnet.export.exporter import export_model
from upsnet.inference.loading import configure
from upsnet.weights.model_file import read_model

PARTS = ("agreement", "speed")
WHOLE = ["test.tile=1000000", "test.flip=false", "test.extra_sizes=[]"]  # as the file runs an image

# The baseline writes a model file of its own format, with the settings that it knows.
REWRITE = """
import json, sys, pathlib, safetensors.torch
from upsnet.config import Config
from upsnet.config.loading import fields, updated
from upsnet.structures.categories import Categories, Category
from upsnet.weights.model_file import save_model
values, classes = json.load(sys.stdin)
config = updated(Config(), {k: v for k, v in values.items() if k in fields() and k.startswith(("model.", "test."))})
categories = Categories(tuple(Category(*each) for each in classes))
save_model(pathlib.Path(sys.argv[2]), safetensors.torch.load_file(sys.argv[1]), config, categories)
"""
LOAD = "import upsnet; predict = upsnet.load(sys.argv[1], 'cpu')"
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
    predictors = upsnet.load(weights, "cpu", WHOLE), upsnet.load(file)
    totals, shares, stuff = [PQStat.empty(len(split.categories))] * 2, [], split.categories.num_stuff
    for truth in map(split.read, range(len(split))):
        wanted, found = (predictor.predict(truth.image) for predictor in predictors)
        totals = [total + tally(truth, each) for total, each in zip(totals, (wanted, found), strict=True)]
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
    baseline, stored = baseline_folder(args.baseline), read_model(weights)
    old_weights, images = file.with_name("baseline.safetensors"), file.with_name("images.npz")
    facts = [settings(stored.config), [[each.id, each.name, each.isthing] for each in stored.categories]]
    python(baseline, ["-c", REWRITE, weights, old_weights], 1, json.dumps(facts))
    indices = evenly_spaced(len(split), args.images)
    np.savez(images, *(split.read(index).image for index in [indices[0], *indices]))  # the first warms up
    entrants = {
        "Baseline predictor": (baseline, LOAD, old_weights),
        "ONNX Runtime alone": (ROOT, ONNX_RUNTIME, file),
        "`upsnet.load` of the ONNX file": (ROOT, LOAD, file),
    }
    runs: dict[str, list[list[float]]] = {name: [] for name in entrants}
    for _ in range(args.rounds):  # in turns, so that a change in the machine's speed falls on all alike
        for name, (checkout, load, model) in entrants.items():
            start = time.time()
            output = python(checkout, ["-c", MEASURE.format(load=load), model, images], args.threads)
            ready, ready_cpu, seconds, peak = json.loads(output)
            runs[name].append([*map(fmean, zip(*seconds, strict=True)), ready - start, ready_cpu, peak / 1e6])
    rows = {name: list(map(median, zip(*figures, strict=True))) for name, figures in runs.items()}
    print(f"\nMedians of {args.rounds} processes, each with {len(indices)} images on {args.threads} thread(s).")
    print("Targets for the file: a ratio of at most 1 per image and of under 0.2 to start, and a peak under 400 MB.\n")
    print("| | Per image | Ratio | Its CPU time | Start | Ratio | Its CPU time | Peak memory |\n" + "|---" * 8 + "|")
    first = rows["Baseline predictor"]
    for name, (image, image_cpu, start, start_cpu, peak) in rows.items():
        print(f"| {name} | {1000 * image:.0f} ms | {image / first[0]:.2f} | {1000 * image_cpu:.0f} ms", end=" ")
        print(f"| {start:.2f} s | {start / first[2]:.2f} | {start_cpu:.2f} s | {peak:.0f} MB |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; unless given, both")
    parser.add_argument("--weights", type=Path, metavar="MODEL")
    parser.add_argument("--data", type=Path, metavar="ROOT", help="unless given, the data that it was trained with")
    parser.add_argument(
        "--baseline", default="bf52784", help="a built checkout, or a commit; unless given, release 0.1"
    )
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
