"""Time prediction, from the decoded image to a full-size mask for each object, beside YOLO26s-seg and YOLO26n-seg.

    pip install ultralytics  # under the AGPL, so in an environment of its own that also has upsnet and onnxruntime
    python tools/bench_yolo.py --peer PEER/bin/python --data ROOT model.safetensors model.onnx old.onnx@CHECKOUT

It takes any number of model files and ONNX files. `@CHECKOUT` runs one with another built checkout of upsnet. Each
entrant has a process of its own, and they take turns image by image, so a change in the machine's speed falls on all.
The images are those of the validation split whose number of labelled objects is nearest to `--objects`.

The peers are ONNX files with their NMS-free head, run by Ultralytics. Nothing is downloaded, so they have random
weights, which take as long as trained ones, and draw masks for their best `--objects` boxes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from upsnet.data.opening import open_validation
from upsnet.inference.loading import configure, read_weights

TOOLS = Path(__file__).resolve().parent
PEERS = ("yolo26s-seg", "yolo26n-seg")

OURS = """
import upsnet
model = upsnet.load(name, "cpu")
def predict(image):
    found = model(image)
    return sum(segment.isthing for segment, mask in zip(found.segments, found.masks))
"""
PEER = """
import pathlib, onnxruntime, peer_ultralytics
class Options(onnxruntime.SessionOptions):
    def __init__(self):
        super().__init__()
        self.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
Session = onnxruntime.InferenceSession  # Ultralytics has no setting for its threads
onnxruntime.InferenceSession = lambda file, *_, **__: Session(file, Options(), ["CPUExecutionProvider"])
YOLO = peer_ultralytics.offline_yolo(pathlib.Path(name).resolve())
model = YOLO(YOLO(name + ".yaml").export(format="onnx", imgsz=size, nms=False, simplify=False), task="segment")
def predict(image):
    model.predict(image, imgsz=size, conf=0.0, max_det=objects, retina_masks=True, device="cpu", verbose=False)
    return objects
"""
WORKER = """
import json, os, sys, time, numpy
replies, name, size, objects = os.fdopen(os.dup(1), "w"), sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
os.dup2(2, 1)
{load}
images = list(numpy.load("images.npz").values())
for line in sys.stdin:
    start = time.perf_counter()
    count = predict(images[int(line)])
    print(json.dumps([time.perf_counter() - start, count]), file=replies, flush=True)
"""


def chosen_images(weights: Path, args: argparse.Namespace) -> list[np.ndarray]:
    stored = read_weights(weights)
    data = configure(stored, stored.config, {"data.root": args.data} if args.data else {}).data
    split = open_validation(data, stored.categories, stored.config.data)
    counts = np.array([(split.read(i).classes >= split.categories.num_stuff).sum() for i in range(len(split))])
    return [split.read(int(i)).image for i in np.argsort(abs(counts - args.objects), stable=True)[: args.images]]


def start(
    python: str, load: str, name: object, paths: list[Path], work: str, args: argparse.Namespace
) -> subprocess.Popen[str]:
    settings = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "OMP_NUM_THREADS": str(args.threads)}
    command = [python, "-c", WORKER.format(load=load), *map(str, (name, args.size, args.objects))]
    environment = os.environ | settings | {"ORT_DISABLE_TELEMETRY": "1"}
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=work, env=environment, text=True
    )


def turn(name: str, worker: subprocess.Popen[str], image: int) -> list[float]:
    """Return the seconds that an entrant takes on an image, and the objects that it finds."""
    assert worker.stdout is not None
    print(image, file=worker.stdin, flush=True)
    if not (reply := worker.stdout.readline()):
        raise SystemExit(f"{name} has stopped.")
    time.sleep(0.05)  # its idle threads spin for a moment
    return json.loads(reply)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL[@CHECKOUT]")
    parser.add_argument("--peer", metavar="PYTHON", help="an interpreter that has Ultralytics; unless given, no peers")
    parser.add_argument("--data", type=Path, metavar="ROOT", help="unless given, that of the first model")
    parser.add_argument("--size", type=int, default=512, help="the side of the peers' input")
    parser.add_argument("--objects", type=int, default=30)
    parser.add_argument("--images", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    entrants = {name: [Path(part).resolve() for part in name.rsplit("@", 1)] for name in args.models}
    images = chosen_images(entrants[args.models[0]][0], args)

    with tempfile.TemporaryDirectory() as work, ExitStack() as stack:
        np.savez(Path(work, "images.npz"), *images)
        workers = {
            name: stack.enter_context(start(sys.executable, OURS, file, checkout or [TOOLS.parent], work, args))
            for name, (file, *checkout) in entrants.items()
        }
        for name in PEERS if args.peer else ():
            python = os.path.abspath(args.peer)  # resolving the link would leave its environment
            workers[name] = stack.enter_context(start(python, PEER, name, [TOOLS, TOOLS.parent], work, args))
        numbers = [0, 0, *list(range(len(images))) * args.rounds]  # the first two warm up
        turns = np.array([[turn(name, worker, number) for name, worker in workers.items()] for number in numbers])
    seconds, objects = np.median(turns[2:].reshape(args.rounds, len(images), -1, 2), 0).mean(0).T

    times = dict(zip(workers, seconds, strict=True))
    bases = [name for name in (args.models[0], *PEERS) if name in times]
    print(f"\nMeans over {len(images)} images of the median of {args.rounds} rounds, on {args.threads} thread(s).\n")
    print("| | Objects | Per image |", *(f"Ratio to {name} |" for name in bases))
    print("|---" * (3 + len(bases)) + "|")
    for (name, own), count in zip(times.items(), objects, strict=True):
        print(f"| {name} | {count:.0f} | {1000 * own:.0f} ms |", *(f"{own / times[base]:.2f} |" for base in bases))


if __name__ == "__main__":
    main()
