"""Overlapping and thin objects: what training gets of them, and the settings that are fitted to them."""

import json

import cv2
import numpy as np
import pytest
import torch
from pycocotools import mask as coco_mask

from upsnet.config import load_config
from upsnet.data.autoconfig.fitting import fit_to_data
from upsnet.data.autoconfig.object_shapes import ObjectShapes
from upsnet.data.dataset.samples import TrainingSamples
from upsnet.data.opening import open_training
from upsnet.data.scenes.curves import write_curve_scenes


def opened(root, scenes, *overrides):
    """Write (image, masks) pairs as COCO instances, and return the config of `small` and the training split."""
    (root / "train").mkdir()
    (root / "annotations").mkdir()
    images, annotations = [], []
    for number, (image, masks) in enumerate(scenes):
        cv2.imwrite(str(root / f"train/{number}.png"), image)
        images.append({"id": number, "file_name": f"{number}.png", "height": image.shape[0], "width": image.shape[1]})
        for rle in coco_mask.encode(np.asfortranarray(np.dstack(masks), np.uint8)):
            shape = rle | {"counts": rle["counts"].decode()}
            annotations.append({"id": len(annotations), "image_id": number, "category_id": 1, "segmentation": shape})
    content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "rod"}]}
    (root / "annotations/instances_train.json").write_text(json.dumps(content))
    config = load_config("small", [f"data.root={root}", "data.holdout=0", *overrides])
    return config, open_training(config.data)[0]


def rods(seed, side, length, width, count, spread):
    """Return a scene of straight rods whose middles lie within `spread` of the image's. Each lights one channel."""
    rng, masks = np.random.default_rng(seed), np.zeros((count, side, side), bool)
    y, x = np.mgrid[:side, :side]
    for mask, angle in zip(masks, rng.uniform(0, np.pi) + np.arange(count) * np.pi / count, strict=True):
        u, v = (axis - side / 2 - rng.uniform(-spread, spread) for axis in (x, y))
        along, across = u * np.cos(angle) + v * np.sin(angle), v * np.cos(angle) - u * np.sin(angle)
        mask[:] = (abs(along) < length / 2) & (abs(across) < width / 2)
    return 255 * np.dstack([masks[channel::3].any(0) for channel in range(3)]).astype(np.uint8), list(masks)


def test_each_object_is_trained_on_its_whole_mask_under_any_geometry(tmp_path):
    plain = ["data.brightness=[1,1]", "data.contrast=[1,1]", "data.color=0", "data.blur=0", "data.noise=0"]
    geometry = ["data.sizes=[100,150]", "data.crop=[96,96]", "data.scale=null", "data.min_visible=0"]
    turns = ["data.flip=true", "data.vertical_flip=true", "data.quarter_turns=true", "data.rotation=90"]
    scenes = [rods(seed, 128, 70, 14, 3, spread=4) for seed in range(3)]
    config, split = opened(tmp_path, scenes, *plain, *geometry, *turns)
    samples, deepest = TrainingSamples(split, fit_to_data(config, split).data, seed=0), 0
    for number in range(24):
        sample = samples.draw(number)[0]
        lit, target = sample.image.permute(2, 0, 1) > 127, sample.target
        rows, columns = torch.arange(lit.shape[1])[:, None], torch.arange(lit.shape[2])
        masks = target.holds(torch.arange(len(target.boxes))[:, None, None], rows, columns)
        ious = (masks[:, None] & lit).sum((2, 3)) / (masks[:, None] | lit).sum((2, 3))
        assert len(masks) == 3 and ious.amax(1).min() > 0.88
        for mask, box in zip(masks, target.boxes, strict=True):
            places = mask.nonzero().flip(1)
            assert box.tolist() == [*places.amin(0).tolist(), *(places.amax(0) + 1).tolist()]
        deepest = max(deepest, int(masks.sum(0).max()))
    assert deepest == 3


def test_a_box_includes_the_hidden_end_of_its_object(tmp_path):
    long, lid = np.zeros((2, 64, 64), bool)
    long[20:30, 5:55], lid[18:32, 45:60] = True, True
    config, split = opened(tmp_path, [(np.zeros((64, 64, 3), np.uint8), [long, lid])])
    still = config.data.model_copy(update={"sizes": (64,), "scale_jitter": 1, "flip": False, "crop": None})
    assert TrainingSamples(split, still, seed=0).draw(0)[0].target.boxes.tolist() == [[5, 20, 55, 30], [45, 18, 60, 32]]


@pytest.mark.parametrize(
    ("length", "width", "spread", "size", "grid", "overlaps"),
    [(150, 4, 30, 640, 128, True), (150, 7, 30, 416, 96, True), (70, 60, 0, 320, 32, False)],
    ids=["thin", "slender", "compact"],
)
def test_the_size_the_grid_and_overlaps_follow_the_shapes(tmp_path, length, width, spread, size, grid, overlaps):
    scenes = [rods(seed, 640, length, width, 4 if overlaps else 1, spread) for seed in range(4)]
    config, split = opened(tmp_path, scenes)
    fitted = fit_to_data(config, split)
    assert fitted.test.size == pytest.approx(size, abs=32) and fitted.test.keep_overlaps == overlaps
    assert fitted.model.mask_head.grid == pytest.approx(grid, abs=16)
    assert fitted.test.nms_threshold == (0.75 if overlaps else 0.5)
    assert fitted.test.size / fitted.model.backbone.token_stride < 24
    thickness = np.median(ObjectShapes.measure(split).thickness)
    assert thickness == pytest.approx(length * width / (length + width), rel=0.15)


@pytest.mark.parametrize("has_sky", [False, True])
def test_a_well_that_lies_low_in_a_dark_frame_has_no_up(tmp_path, has_sky):
    scenes = []
    for seed in range(10):
        image, masks = rods(seed, 96, 40, 5, 2, spread=15)
        well = 200 - image // 2
        well[48:] //= 1 + has_sky
        margins = (50, 4), (30, 30)
        scenes.append((np.pad(well, (*margins, (0, 0))), [np.pad(mask, margins) for mask in masks]))
    assert fit_to_data(*opened(tmp_path, scenes)).data.quarter_turns != has_sky


def test_generated_curves_are_long_and_cross(tmp_path):
    write_curve_scenes(tmp_path, train=4, val=1, size=160)
    shapes = ObjectShapes.measure(open_training(load_config("small", [f"data.root={tmp_path}"]).data)[0])
    assert shapes.overlap_often and 3 < np.median(shapes.thickness) < 12 and np.median(shapes.extent) > 60
