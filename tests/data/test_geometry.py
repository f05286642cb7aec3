"""Regions and painting against slow, obvious references."""

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from upsnet.data import shapes
from upsnet.structures.regions import Regions

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # pycocotools' decode


@pytest.mark.parametrize("seed", range(20))
def test_regions_agree_with_masks(seed):
    rng = np.random.default_rng(seed)
    ids = rng.choice([0, 3, 2**24 - 1, 500], rng.integers(1, 9, 2)).repeat(rng.integers(1, 4), axis=1)
    regions = Regions(ids)
    assert regions.values.tolist() == np.unique(ids).tolist()
    for value, area, box in zip(regions.values, regions.areas, regions.boxes, strict=True):
        y, x = np.nonzero(ids == value)
        assert (area, box.tolist()) == (len(x), [x.min(), y.min(), x.max() + 1, y.max() + 1])
    assert np.array_equal(regions.relabel(regions.values + 1), ids + 1)


@pytest.mark.parametrize("seed", range(20))
def test_painting_agrees_with_pycocotools(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(4, 300, 2).tolist()
    segmentations, masks = [], []
    for _ in range(4):
        parts = [(rng.uniform(-0.2, 1.2, (5, 2)) * (width, height)).round(2).ravel().tolist() for _ in range(2)]
        segmentations.append(parts)
        masks.append(coco_mask.decode(coco_mask.frPyObjects(parts, height, width)).any(axis=2))
    for share in (0.02, 0.5, 1):
        masks.append(np.asfortranarray(rng.random((height, width)) < share))
        masks[-1][1, 1] = True
        counts = coco_mask.encode(masks[-1].astype(np.uint8))["counts"].decode()
        segmentations.append({"size": [height, width], "counts": counts})
    is_thing = (rng.random(len(masks)) < 0.7).tolist()
    expected = np.zeros((height, width), int)
    for kind in (False, True):
        for i in np.argsort([-mask.sum() for mask in masks], kind="stable"):
            expected[masks[i] & (is_thing[i] == kind)] = i + 1
    packed = [shapes.pack(segmentation, None, height, width).shape for segmentation in segmentations]
    assert np.array_equal(shapes.paint(packed, is_thing, height, width), expected)
