"""Small data sets, built the way tools write them, that a test then spoils in one way."""

import json
import os
import re
import zlib
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from upsnet.config import DataConfig
from upsnet.data.opening import open_training
from upsnet.io.images import encode_ids

HEIGHT, WIDTH = 24, 32
ROAD, CAR, DOG = 1, 2, 3
CATEGORIES = [
    {"id": ROAD, "name": "road", "isthing": 0},
    {"id": CAR, "name": "car", "isthing": 1},
    {"id": DOG, "name": "dog", "isthing": 1},
]
# category, x1, y1, x2, y2. The top four rows are unlabelled.
RECTANGLES = [(ROAD, 0, 4, 32, 24), (CAR, 2, 6, 12, 14), (CAR, 16, 8, 28, 20), (DOG, 4, 16, 8, 22)]
PICTURE = [("car", 80), ("car", 144), ("dog", 24), ("road", 392)]


def save_image(path, pixels=None, **options):
    if pixels is None:
        name = re.sub(r"^.*/test_[^/]*", "", str(path))  # below `tmp_path`; equal images would count as copies
        pixels = np.random.default_rng(zlib.crc32(os.fsencode(name))).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def save_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def polygon(x1, y1, x2, y2):
    return [x1, y1, x2, y1, x2, y2, x1, y2]


def rle(x1, y1, x2, y2):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8, order="F")
    mask[y1:y2, x1:x2] = 1
    return {"size": [HEIGHT, WIDTH], "counts": coco_mask.encode(mask)["counts"].decode()}


def annotation(id_, image_id, category, x1, y1, x2, y2):
    box = [x1, y1, x2 - x1, y2 - y1]
    shape = [polygon(x1, y1, x2, y2)]
    return {"id": id_, "image_id": image_id, "category_id": category, "bbox": box, "iscrowd": 0, "segmentation": shape}


def instances(names=("a.jpg",)):
    """The content of a COCO instances file in which every image has `RECTANGLES`."""
    images = [{"id": i + 1, "file_name": name, "height": HEIGHT, "width": WIDTH} for i, name in enumerate(names)]
    annotations = [
        annotation(10 * image["id"] + n, image["id"], *rectangle)
        for image in images
        for n, rectangle in enumerate(RECTANGLES)
    ]
    return {"images": images, "annotations": annotations, "categories": [dict(c) for c in CATEGORIES]}


def id_map():
    ids = np.zeros((HEIGHT, WIDTH), np.int32)
    for n, (_, x1, y1, x2, y2) in enumerate(RECTANGLES):
        ids[y1:y2, x1:x2] = 70_000 + n
    return ids


def panoptic(names=("a.jpg",)):
    """The same as a panoptic file, whose PNGs hold `id_map()`."""
    content, ids = instances(names), id_map()

    def segments():
        return [
            {"id": 70_000 + n, "category_id": c, "iscrowd": 0, "area": int((ids == 70_000 + n).sum())}
            | {"bbox": [x1, y1, x2 - x1, y2 - y1]}
            for n, (c, x1, y1, x2, y2) in enumerate(RECTANGLES)
        ]

    content["annotations"] = [
        {"image_id": image["id"], "file_name": f"{Path(image['file_name']).stem}.png", "segments_info": segments()}
        for image in content["images"]
    ]
    return content


def write(root, content, split="train", files=None, ids=None):
    """Lay a file out as COCO does. `files` are the images' names on disk, if not those in the JSON."""
    pngs = [a["file_name"] for a in content.get("annotations", []) if "segments_info" in a]
    file = root / "annotations" / f"{'panoptic' if pngs else 'instances'}_{split}.json"
    save_json(file, content)
    for name in [image["file_name"] for image in content["images"]] if files is None else files:
        save_image(root / split / name)
    for name in pngs:
        file.with_suffix("").mkdir(exist_ok=True)
        (file.with_suffix("") / name).write_bytes(encode_ids(id_map() if ids is None else ids))
    return file


def open_train(root, **settings):
    return open_training(DataConfig(root=root, **{"holdout": 0} | settings))[0]


def picture(split, i=0):
    """Each segment's class name and area."""
    labelled = split.read(i)
    areas = np.bincount(labelled.ids.ravel(), minlength=len(labelled.classes) + 1)[1:].tolist()
    names = [
        split.categories[c].name + " crowd" * bool(k) for c, k in zip(labelled.classes, labelled.crowd, strict=True)
    ]
    return sorted(zip(names, areas, strict=True))


def names(count):
    return [f"{i}.jpg" for i in range(count)]
