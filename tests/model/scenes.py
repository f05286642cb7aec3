"""Small models and batches of rectangles, built without the data pipeline."""

from pathlib import Path

import torch

from upsnet.config import load_config
from upsnet.model.upsnet.network import UPSNet
from upsnet.structures.batch import Batch, Sample, Target
from upsnet.structures.categories import VOID, Categories, Category

TINY = Path(__file__).parents[1] / "tiny.yaml"
STUFF, THINGS = 2, 3


def tiny_model(*overrides):
    torch.manual_seed(0)
    categories = Categories(tuple(Category(i, f"class {i}", i >= STUFF) for i in range(STUFF + THINGS)))
    return UPSNet(load_config(TINY, overrides).model, categories)


def rectangles(objects, size=(70, 90), seed=0):
    """A sample with `objects` rectangles in the cells of a grid, over two bands of stuff."""
    generator = torch.Generator().manual_seed(seed)
    height, width = size
    ids = torch.full(size, objects + 1, dtype=torch.int32)
    ids[height // 2 :] = objects + 2
    per_side = int(objects**0.5) + 1
    tall, wide = height // per_side, width // per_side
    boxes = torch.zeros(objects, 4)
    for i in range(objects):
        top, left = i // per_side * tall, i % per_side * wide
        ids[top + 1 : top + tall, left + 1 : left + wide] = i + 1
        boxes[i] = torch.tensor([left + 1, top + 1, left + wide, top + tall])
    things = torch.randint(STUFF, STUFF + THINGS, (objects,), generator=generator)
    classes = torch.cat([torch.tensor([VOID]), things, torch.arange(STUFF)])
    image = torch.randint(0, 256, (*size, 3), dtype=torch.uint8, generator=generator)
    return Sample(image, Target(ids, classes, boxes, torch.zeros(0, 4), seed), f"rectangles {seed}")


def batch_of(*object_counts):
    return Batch.collate([rectangles(count, seed=seed) for seed, count in enumerate(object_counts)])
