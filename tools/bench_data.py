"""Measure the data pipeline.

    python tools/bench_data.py loader data/coco      images a second of one loader worker
    python tools/bench_data.py index --images 118000 --layout panoptic      start-up time and memory at COCO's size

The second generates a data set in a temporary folder. Its files are hard links to a few real ones, so the disk's
cache is warm; its JSON has COCO's proportions.
"""

import argparse
import json
import multiprocessing
import os
import pickle
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import psutil

from upsnet.config import load_config
from upsnet.data.autoconfig.fitting import fit_to_data
from upsnet.data.dataset.loader import Loader
from upsnet.data.dataset.samples import TrainingSamples
from upsnet.data.opening import open_training
from upsnet.io.images import encode_ids
from upsnet.structures.regions import Regions

SEGMENTS = 11  # in an image, as in COCO's panoptic labels
POINTS = 27  # of a polygon, as in COCO's instances
LINKS = 10_000  # to one file; file systems have a limit
MB = 2**20


def bench_loader(root: Path, overrides: list[str], seconds: float) -> None:
    config = load_config("r50_coco", [f"data.root={root}", *overrides]).data
    samples = TrainingSamples(open_training(config)[0], config, seed=0)
    with closing(Loader(samples, workers=1, pin_memory=False)) as loader:

        def fetch(number: int) -> None:
            loader.get(range(number, number + 1), [range(n, n + 1) for n in range(number + 1, number + 3)])

        fetch(0)
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            count += 1
            fetch(count)
    print(f"{count / elapsed:.1f} images a second at {config.sizes}, capped at {config.max_size}")


def generate(root: Path, images: int, layout: str) -> None:
    labels = root / "annotations" / f"{layout}_train"
    labels.mkdir(parents=True)
    (root / "train").mkdir()
    ids = np.zeros((480, 640), np.int32)
    angles = np.linspace(0, 2 * np.pi, POINTS, endpoint=False)
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    polygons = [(circle * (8 + 4 * n) + (30 + 54 * n, 90 + 300 * (n % 2))).round(2) for n in range(SEGMENTS)]
    for n, polygon in enumerate(polygons):
        cv2.fillPoly(ids, [polygon.round().astype(np.int32)], [n + 1])
    regions = Regions(ids)
    segments = [
        {"id": n + 1, "category_id": 1 + 12 * n, "iscrowd": 0, "area": area, "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for n, (area, (x1, y1, x2, y2)) in enumerate(
            zip(regions.areas[1:].tolist(), regions.boxes[1:].tolist(), strict=True)
        )
    ]
    _link_copies(root / "train", ".jpg", cv2.imencode(".jpg", (ids * 20).astype(np.uint8))[1].tobytes(), images)
    if layout == "panoptic":
        _link_copies(labels, ".png", encode_ids(ids), images)
        bodies = [json.dumps({"file_name": "NUMBER.png", "segments_info": segments})]
    else:
        bodies = [
            json.dumps(s | {"segmentation": [p.ravel().tolist()]}) for s, p in zip(segments, polygons, strict=True)
        ]
    head = {
        "images": [{"id": i, "file_name": f"{i:012}.jpg", "height": 480, "width": 640} for i in range(images)],
        "categories": [{"id": i, "name": f"class {i}", "isthing": int(i <= 80)} for i in range(1, 134)],
    }
    rows = (f'{{"image_id": {i}, {body[1:].replace("NUMBER", f"{i:012}")}' for i in range(images) for body in bodies)
    labels.with_suffix(".json").write_text(f'{json.dumps(head)[:-1]}, "annotations": [{", ".join(rows)}]}}')


def _link_copies(folder: Path, suffix: str, content: bytes, count: int) -> None:
    for i in range(count):
        path = folder / f"{i:012}{suffix}"
        if i % LINKS:
            os.link(folder / f"{i - i % LINKS:012}{suffix}", path)
        else:
            path.write_bytes(content)


def start(root: Path, rank: int) -> tuple[str, bytes]:
    """What a rank does before its first step, and what it would send to a loader worker."""
    before, peak_before, began = _private_memory(), _peak_memory(), time.perf_counter()
    cpu_before = time.process_time()
    config = load_config("small_r18", [f"data.root={root}"])
    train, _ = open_training(config.data)
    samples = TrainingSamples(train, (config if rank else fit_to_data(config, train)).data, seed=0)
    samples.draw(0)
    seconds, peak, kept = time.perf_counter() - began, _peak_memory() - peak_before, _private_memory() - before
    times = f"{seconds:.1f} s ({time.process_time() - cpu_before:.1f} s of CPU)"
    return f"{times}, peak memory +{peak / MB:.0f} MB, +{kept / MB:.0f} MB kept", pickle.dumps(samples)


def work(pickled: bytes) -> str:
    before = _private_memory()
    samples = pickle.loads(pickled)
    for number in range(200):
        samples.draw(number)
    return f"+{(_private_memory() - before) / MB:.0f} MB after 200 samples, from a pickle of {len(pickled) / MB:.1f} MB"


def _private_memory() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def bench_index(images: int, layout: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        root, os.environ["UPSNET_CACHE"] = Path(folder, "data"), str(Path(folder, "cache"))
        _in_new_process(generate, root, images, layout)
        size = next(root.glob("annotations/*.json")).stat().st_size
        print(f"{images:,} images, {images * SEGMENTS:,} segments, {size / MB:.0f} MB of {layout} JSON", flush=True)
        print("first start: ", _in_new_process(start, root, 0)[0], flush=True)
        figures, pickled = _in_new_process(start, root, 0)
        print("later starts:", figures)
        print("another rank:", _in_new_process(start, root, 1)[0])
        print("a worker:    ", _in_new_process(work, pickled))
        print(f"index file:   {sum(file.stat().st_size for file in Path(folder).glob('cache/*/*')) / MB:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    loader = commands.add_parser("loader")
    loader.add_argument("root", type=Path)
    loader.add_argument("overrides", nargs="*", metavar="key=value")
    loader.add_argument("--seconds", type=float, default=5)
    index = commands.add_parser("index")
    index.add_argument("--images", type=int, default=118_000)
    index.add_argument("--layout", choices=["panoptic", "instances"], default="panoptic")
    args = parser.parse_args()
    if args.command == "loader":
        bench_loader(args.root, args.overrides, args.seconds)
    else:
        bench_index(args.images, args.layout)


if __name__ == "__main__":
    main()
