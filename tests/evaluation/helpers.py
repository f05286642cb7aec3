"""Predictions of known quality, and small data sets written by hand."""

import json
import runpy
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

from upsnet.config import DataConfig, ModelConfig, TestConfig, load_config
from upsnet.data.opening import open_validation
from upsnet.evaluation.evaluate import evaluate_split
from upsnet.evaluation.ranks import Alone
from upsnet.evaluation.records import Data, Identity, Weights
from upsnet.io.images import UnreadableImage
from upsnet.model.upsnet.network import UPSNet
from upsnet.structures.outputs import Detections, Segmentation
from upsnet.weights.model_file import save_model

RELEASE = Path(__file__).parents[1] / "release/0.1.0"  # with a small trained model and its scenes
TINY = Path(__file__).parents[1] / "tiny.yaml"


class Copyist:
    """A predictor that returns the labels: exactly, or `sloppy`, with segments moved, lost, renamed and invented."""

    def __init__(self, split, sloppy=False):
        self.categories, self.sloppy, self.calls = split.categories, sloppy, 0
        self.split, self.index_of, self.test = split, {}, TestConfig()
        self.backend = SimpleNamespace(config=ModelConfig(), is_exported=False)
        for index in range(len(split)):
            try:
                self.index_of[zlib.crc32(split.read(index).image.tobytes())] = index
            except UnreadableImage:
                continue

    def forward(self, rgb, min_score=None, for_ap=False):
        found = self.segment(rgb, for_ap)
        return SimpleNamespace(found=found, instances=SimpleNamespace(scores=torch.zeros(0)))

    def fuse(self, raw, size, test=None):
        return raw.found

    def segment(self, rgb, detections=False):
        self.calls += 1
        key = zlib.crc32(rgb.tobytes())
        truth, random = self.split.read(self.index_of[key]), np.random.default_rng(key)
        ids, classes = truth.ids, list(truth.classes)
        if self.sloppy:
            ids, classes = self._spoil(ids, classes, random)
        present = np.flatnonzero(np.bincount(ids.ravel())[1:]) + 1
        renumber = np.zeros(len(classes) + 1, np.int32)
        renumber[present] = np.arange(1, len(present) + 1)
        ids, classes = torch.tensor(renumber[ids]), torch.tensor(classes, dtype=torch.int64)[present - 1]
        scores = torch.tensor(random.uniform(0.6, 1, len(classes)), dtype=torch.float32)
        semantic = torch.cat([torch.zeros(1, dtype=torch.int64), classes])[ids]
        return Segmentation(
            ids, classes, scores, semantic, self._detect(ids, classes, scores) if detections else None
        ).numpy()

    def _spoil(self, ids, classes, random):
        ids = np.roll(ids, random.integers(-3, 4, 2), (0, 1))
        for n in range(len(classes)):
            if random.random() < 0.1:
                ids[ids == n + 1] = 0
            elif random.random() < 0.1:
                classes[n] = random.choice(classes)
        for _ in range(4 if classes else 0):
            top, left = (random.integers(side) for side in ids.shape)
            classes.append(random.choice(classes))
            ids[top : top + ids.shape[0] // 8, left : left + ids.shape[1] // 8] = len(classes)
        return ids, classes

    def _detect(self, ids, classes, scores):
        things = torch.nonzero(classes >= self.categories.num_stuff)[:, 0]
        boxes, logits = torch.zeros(len(things), 4), torch.zeros(len(things), 28, 28)
        for n, index in enumerate(things.tolist()):
            mask = ids.numpy() == index + 1
            rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
            boxes[n] = torch.tensor([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1])
            crop = torch.tensor(mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]).float()
            logits[n] = torch.nn.functional.interpolate(crop[None, None], (28, 28), mode="bilinear")[0, 0] * 8 - 4
        return Detections(boxes, scores[things], classes[things], logits)


def validation(root, categories=None, **settings):
    return open_validation(DataConfig(root=root, **settings), categories)


def evaluate(predictor, split, folder, cluster=None, checksum="00000000"):
    identity = Identity(Weights("model.safetensors", checksum), Data(split.name, "data", split.identity), {})
    return evaluate_split(predictor, split, identity, folder, cluster or Alone())


def on_ranks(size, work):
    """What `work(cluster)` returns on each of some ranks, which are threads."""
    barrier, board = threading.Barrier(size, timeout=120), [None] * size

    def run(rank):
        def allgather(item):
            board[rank] = item
            barrier.wait()
            items = list(board)
            barrier.wait()
            return items

        return work(SimpleNamespace(rank=rank, size=size, allgather=allgather))

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


def copy_labels(split, folder, sloppy=False, **options):
    return evaluate(Copyist(split, sloppy), split, folder, **options)


def reference_pq(assets, truth, prediction):
    return runpy.run_path(str(assets / "tools/score_pq.py"))["score"](truth, prediction)


def read_json(path):
    return json.loads(path.read_text())


def read_png(path):
    return np.array(Image.open(path).convert("RGB"), np.int64) @ [1, 256, 65536]


def category(id, name, isthing):
    return {"id": id, "name": name, "isthing": isthing}


def write_split(root, name, categories, images):
    """COCO panoptic. Each image is `(ids, segments_info)`, or that and a dict of fields for its entry in `images`."""
    (root / "annotations" / f"panoptic_{name}").mkdir(parents=True)
    content = {"categories": categories, "images": [], "annotations": []}
    for number, (ids, segments, *fields) in enumerate(images):
        entry = {"id": number + 1, "file_name": f"{number}.png", "height": ids.shape[0], "width": ids.shape[1]}
        entry.update(*fields)
        photo = root / name / entry["file_name"].replace("\\", "/")
        photo.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(
            np.random.default_rng([number, *name.encode()]).integers(0, 256, (*ids.shape, 3), np.uint8)
        ).save(photo, "PNG")
        colors = np.stack([ids % 256, ids // 256 % 256, ids // 65536], -1).astype(np.uint8)
        Image.fromarray(colors).save(root / "annotations" / f"panoptic_{name}" / f"{number}.png")
        content["images"].append(entry)
        content["annotations"].append(
            {"image_id": entry["id"], "file_name": f"{number}.png", "segments_info": segments}
        )
    (root / "annotations" / f"panoptic_{name}.json").write_text(json.dumps(content))


def segments(*category_ids):
    return [{"id": number, "category_id": id, "iscrowd": 0} for number, id in enumerate(category_ids, 1)]


def save_untrained_model(path, categories, *overrides, seed=0):
    """A real model with random weights, and a threshold low enough for it to find things."""
    config = load_config(TINY, ["test.score_threshold=0.01", *overrides])
    torch.manual_seed(seed)
    save_model(path, UPSNet(config.model, categories).state_dict(), config, categories)
    return path
