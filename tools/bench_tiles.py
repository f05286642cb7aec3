"""Quality, time and memory on large images, and what smooth outlines change.

    python tools/bench_tiles.py [outlines] [mosaics] [time] [memory] [--weights MODEL ...]

outlines  PQ on the validation split with resized and with smooth outlines, and their steps at 4000 pixels
mosaics   things PQ of 36 validation images one by one, and as one 6x6 mosaic in tiles, on three grids
time      seconds per megapixel as the image grows
memory    the peak of `upsnet predict` on 100 megapixels: in tiles with 20,000 objects, and resized as usual

The first two score each model on the data that it was trained with. Without `--weights`, `small_r18` is trained for a
minute on facade/ and on nuclei/ of UPSNET_TEST_ASSETS, or else on generated scenes, and kept in runs/bench-tiles/.
In the last two, a stand-in for the network finds generated discs by their colour. All else is the real code.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

import upsnet
from upsnet import cli
from upsnet.config import TestConfig, load_config
from upsnet.config.model import MASK_SIZE
from upsnet.data.labels import Labelled
from upsnet.data.opening import open_validation
from upsnet.data.scenes import write_scenes
from upsnet.data.split import Split
from upsnet.evaluation.metrics import mean_pq
from upsnet.evaluation.panoptic_quality import PQStat, pq_stat
from upsnet.inference.loading import build_predictor
from upsnet.inference.predictor import Predictor, as_prediction
from upsnet.io.resizing import resize, resize_ids
from upsnet.model.upsnet.network import UPSNet
from upsnet.structures.categories import Categories, Category
from upsnet.structures.outputs import Detections, ModelOutput, Segmentation
from upsnet.weights.model_file import read_model, save_model

PARTS = ("outlines", "mosaics", "time", "memory")
KEPT = Path("runs/bench-tiles")
GRID = 6  # photos along each side of a mosaic
SHIFTS = (0, 0.23, 0.51)  # of the tiles against the photos, as fractions of a photo
HUGE, PITCH, RADIUS = 10_000, 70, 22  # the side of the largest image, and its discs, in pixels
TILES = ("test.scale=1", "test.tile=512")


def trained_models() -> list[Path]:
    assets = os.environ.get("UPSNET_TEST_ASSETS")
    roots = [Path(assets, "data", name) for name in ("facade", "nuclei")] if assets else [KEPT / "scenes"]
    if not assets and not roots[0].exists():
        write_scenes(roots[0], train=200, val=GRID**2, size=256)
    models = [KEPT / f"{root.name}-run" / "model.safetensors" for root in roots]
    for root, model in zip(roots, models, strict=True):
        if not model.exists():
            brief = {"train.minutes": 1, "train.final_eval": False, "train.validate_every": None}
            upsnet.train("small_r18", {"data.root": root, "output": model.parent, **brief})
    return models


def opened(weights: Path) -> tuple[str, Predictor, Split]:
    stored = read_model(weights)
    split = open_validation(stored.config.data, stored.categories, stored.config.data)
    return Path(str(stored.config.data.root)).name, build_predictor(stored, stored.config, None), split


def under(predictor: Predictor, **settings: object) -> Predictor:
    return Predictor(predictor.backend, predictor.test.model_copy(update=settings), warns=False)


def quality(pairs: Iterable[tuple[Labelled, Segmentation]], categories: Categories) -> list[float]:
    """PQ over all classes, things and stuff."""
    stats = (pq_stat(truth, as_prediction(truth.image, found, categories)) for truth, found in pairs)
    return [part or 0 for part in mean_pq(sum(stats, PQStat.empty(len(categories))), categories)]


def row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def header(*names: str) -> None:
    print()
    row(*names)
    print("|---" * len(names) + "|")


def step_height(ids: np.ndarray) -> float:
    """How far an outline typically jumps from one column to the next, where it moves at all, in pixels."""
    upright = np.pad(ids[:, 1:] != ids[:, :-1], ((1, 1), (0, 0))).T.ravel()
    starts, stops = np.flatnonzero(upright[1:] != upright[:-1]).reshape(-1, 2).T
    return float(np.median(stops - starts))


def outlines(models: Sequence[Path]) -> None:
    header("Data", "Outlines", "PQ", "Things", "Stuff", "Median step at 4000 px")
    for name, predictor, split in map(opened, models):
        truths = [split.read(index) for index in range(len(split))]
        raws = [under(predictor).forward(truth.image) for truth in truths]
        for smooth in (False, True):
            fuse = under(predictor, smooth_outlines=smooth).fuse
            found = (fuse(raw, truth.ids.shape) for raw, truth in zip(raws, truths, strict=True))
            figures = quality(zip(truths, found, strict=True), split.categories)
            steps = step_height(fuse(raws[0], (4000, 4000)).ids)
            row(name, "smooth" if smooth else "resized", *figures, f"{steps:g}")


def mosaic(photos: Sequence[Labelled], num_stuff: int) -> Labelled:
    """Photos of one size as a square, with one segment for each stuff class."""
    classes, crowd, maps = list(range(num_stuff)), [False] * num_stuff, []
    for photo in photos:
        is_thing = photo.classes >= num_stuff
        numbers = np.where(is_thing, len(classes) + is_thing.cumsum(), photo.classes + 1)
        maps.append(np.append(0, numbers).astype(np.int32)[photo.ids])
        classes, crowd = [*classes, *photo.classes[is_thing]], [*crowd, *photo.crowd[is_thing]]
    image, ids = (
        np.vstack([np.hstack(parts[first : first + GRID]) for first in range(0, GRID**2, GRID)])
        for parts in ([photo.image for photo in photos], maps)
    )
    return Labelled(image, ids, np.array(classes), np.array(crowd))


def photos_of(split: Split) -> list[Labelled]:
    """The first 36 images, repeated if there are fewer, all at the size of the first."""
    photos = [split.read(index % len(split)) for index in range(GRID**2)]
    size = photos[0].ids.shape
    return [photo._replace(image=resize(photo.image, *size), ids=resize_ids(photo.ids, *size)) for photo in photos]


def shifted(predictor: Predictor, image: np.ndarray, shift: int) -> Segmentation:
    """The segmentation of an image whose tiles are moved, by a margin at its top and left that is cut off again."""
    found = predictor.segment(np.pad(image, ((shift, 0), (shift, 0), (0, 0))))
    return replace(found, ids=found.ids[shift:, shift:])


def mosaics(models: Sequence[Path]) -> None:
    header("Things PQ", "One by one", "Mosaic, resized", *(f"Tiles, shifted by {shift:g}" for shift in SHIFTS))
    for name, predictor, split in map(opened, models):
        photos, categories = photos_of(split), split.categories
        whole, side = mosaic(photos, categories.num_stuff), len(photos[0].ids)
        plain = under(predictor, smooth_outlines=True)
        tiled = under(plain, scale=predictor.input_size(photos[0].ids.shape)[0] / side)
        cases = [
            [(photo, plain.segment(photo.image)) for photo in photos],
            [(whole, under(plain, scale=None, tile=None, find_scale=False).segment(whole.image))],
            *([(whole, shifted(tiled, whole.image, round(shift * side)))] for shift in SHIFTS),
        ]
        row(name, *(quality(case, categories)[1] for case in cases))


def discs(side: int) -> np.ndarray:
    """A green image with a red disc every `PITCH` pixels."""
    cell = np.full((PITCH, PITCH, 3), (30, 120, 30), np.uint8)
    cv2.circle(cell, (PITCH // 2, PITCH // 2), RADIUS, (230, 60, 60), -1)
    return np.pad(cell, ((0, side - PITCH), (0, side - PITCH), (0, 0)), mode="wrap")


def stand_in(model: UPSNet, pixels: Tensor, sizes: Tensor, test: TestConfig, *options: bool) -> ModelOutput:
    """In place of `UPSNet.forward`, for a batch of one: each red blob is an object of the last class."""
    (red,) = model.geometry.pad(pixels)[..., 0].cpu() > 128
    semantic = torch.zeros(1, len(model.categories), red.shape[0] // 4, red.shape[1] // 4)
    semantic[0, 0], semantic[0, -1] = 2, F.avg_pool2d(red[None].float(), 4)[0] * 4
    stats = torch.from_numpy(cv2.connectedComponentsWithStats(red.byte().numpy())[2][1 : 1 + test.max_instances])
    boxes = torch.cat([stats[:, :2], stats[:, :2] + stats[:, 2:4]], 1).float()
    along, count = torch.linspace(-1, 1, MASK_SIZE), len(boxes)
    masks = (5 - 5 * along.hypot(along[:, None])).expand(count, -1, -1)
    found = Detections(boxes, torch.full((count,), 0.9), torch.full((count,), len(model.categories) - 1), masks)
    return ModelOutput(semantic, sizes, found[None])


def untrained_model(path: Path, classes: int) -> Path:
    """A `small_r18` of whose classes half are stuff."""
    categories = Categories(tuple(Category(n, f"class {n}", n >= classes // 2) for n in range(classes)))
    config = load_config("small_r18", {"test.size": 384, "test.max_instances": 150, "test.smooth_outlines": True})
    save_model(path, UPSNet(config.model, categories).state_dict(), config, categories)
    return path


def linearity(folder: Path) -> None:
    header("Megapixels", "Objects", "Tiles per megapixel", "CPU seconds per megapixel, without the network")
    predictor = upsnet.load(untrained_model(folder / "model.safetensors", 10), "cpu", TILES)
    for side in (1250, 2500, 5000):
        image, megapixels = discs(side), side**2 / 1e6
        with patch.object(UPSNet, "forward", autospec=True, side_effect=stand_in) as network:
            start = time.process_time()
            found = predictor.segment(image)
            seconds = time.process_time() - start
        row(megapixels, len(found.classes) - 1, network.call_count / megapixels, seconds / megapixels)


def memory(folder: Path, classes: int) -> None:
    header("100 megapixels", "Classes", "Segments", "Peak, GB", "CPU seconds")
    image, weights = folder / "huge.jpg", untrained_model(folder / "model.safetensors", classes)
    cv2.imwrite(str(image), discs(HUGE)[..., ::-1])
    for name, settings in {"In tiles, with the stand-in": TILES, "Resized, with the network": ()}.items():
        output = folder / f"results-{len(settings)}"
        arguments = ["--weights", weights, "--device", "cpu", "--output", output, image, *settings]
        command = [sys.executable, __file__, "--predict", *map(str, arguments)]
        peak, seconds = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()[-2:]
        row(name, classes, (output / "panoptic.json").read_text().count('"area"'), float(peak), seconds)


def measured_prediction(arguments: list[str]) -> int:
    """Run `upsnet predict`, and print this process's peak in GB and its CPU seconds."""
    with patch.object(UPSNet, "forward", stand_in) if TILES[0] in arguments else nullcontext():
        code = cli.main(["predict", *arguments])
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())  # getrusage counts the parent's too
    print(int(peak) * 1024 / 1e9, round(time.process_time()))
    return code


def main() -> None:
    if sys.argv[1:2] == ["--predict"]:
        sys.exit(measured_prediction(sys.argv[2:]))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; unless given, all")
    parser.add_argument("--weights", type=Path, nargs="+", metavar="MODEL")
    parser.add_argument("--classes", type=int, default=10, help="of the model whose memory is measured")
    args = parser.parse_args()
    if unknown := set(parts := args.parts or PARTS) - set(PARTS):
        parser.error(f"there is no part called {min(unknown)}")
    for measure in (outlines, mosaics):
        if measure.__name__ in parts:
            measure(args.weights or trained_models())
    with tempfile.TemporaryDirectory() as folder:
        if "time" in parts:
            linearity(Path(folder))
        if "memory" in parts:
            memory(Path(folder), args.classes)


if __name__ == "__main__":
    main()
