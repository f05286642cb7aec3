"""What training is told about pixels that have no label, and about those that are to be ignored."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.model.examples import TINY
from upsnet.config import load_config
from upsnet.config.loading import EXPERIMENTS
from upsnet.data.autoconfig.fitting import fit_to_data
from upsnet.data.dataset.samples import TrainingSamples
from upsnet.data.opening import open_training
from upsnet.structures.categories import VOID


def fitted(root, ground_from, *overrides):
    """One image of 40x40: ground from a row on, and below row 30 an object, a crowd and an ignored object."""

    def box(number, category, x1, y1, x2, y2, **more):
        polygon, bbox = [x1, y1, x2, y1, x2, y2, x1, y2], [x1, y1, x2 - x1, y2 - y1]
        return {"id": number, "image_id": 1, "category_id": category, "segmentation": [polygon], "bbox": bbox, **more}

    things = [box(2, 2, 0, 30, 10, 40), box(3, 2, 10, 30, 20, 40, iscrowd=1), box(4, 2, 20, 30, 30, 40, ignore=1)]
    content = {
        "images": [{"id": 1, "file_name": "a.png", "height": 40, "width": 40}],
        "categories": [{"id": 1, "name": "ground"}, {"id": 2, "name": "car"}],
        "annotations": [box(1, 1, 0, ground_from, 40, 40), *things],
    }
    (root / "train").mkdir()
    (root / "train/_annotations.coco.json").write_text(json.dumps(content))
    Image.new("RGB", (40, 40)).save(root / "train/a.png")
    plain = ["data.holdout=0", "data.sizes=40", "data.flip=false", "data.stuff=ground", "data.crowds_as_objects=false"]
    config = load_config(TINY, [f"data.root={root}", *plain, *overrides])
    split = open_training(config.data)[0]
    return fit_to_data(config, split), split


@pytest.mark.parametrize("learns", [False, True])
def test_only_pixels_with_no_label_are_learnt_as_unlabelled(tmp_path, learns):
    config, split = fitted(tmp_path, 10, f"model.learn_unlabelled={learns}")
    target = TrainingSamples(split, config.data, 0, config.model).draw(0)[0].target
    wanted = np.zeros((40, 40))
    wanted[:10], wanted[30:, :20], wanted[30:, 20:30] = 2 if learns else VOID, 1, VOID
    assert np.array_equal(target.classes[target.ids], wanted)
    boxes = [each.tolist() for each in (target.boxes, target.crowd_boxes, target.ignored_boxes)]
    assert boxes == [[[0, 30, 10, 40]], [[10, 30, 20, 40]], [[20, 30, 30, 40]]]


@pytest.mark.parametrize(
    ("rows", "setting", "learns", "advised"),
    [(10, "auto", True, False), (4, "auto", False, False), (10, "false", False, True), (4, "false", False, False)],
)
def test_much_that_is_unlabelled_is_learnt_or_named(tmp_path, caplog, rows, setting, learns, advised):
    config, _ = fitted(tmp_path, rows, f"model.learn_unlabelled={setting}")
    assert config.model.learn_unlabelled == learns
    warnings = " ".join(record.message for record in caplog.records if record.levelname == "WARNING")
    assert ("25% of the pixels have no label" in warnings and "`model.learn_unlabelled=true`" in warnings) == advised


def test_drawing_a_sample_leaves_opencv_s_threads(tmp_path):
    config, split = fitted(tmp_path, 10)
    before = cv2.getNumThreads()
    cv2.setNumThreads(3)
    try:
        TrainingSamples(split, config.data, 0).draw(0)
        assert cv2.getNumThreads() == 3
    finally:
        cv2.setNumThreads(before)


def test_what_is_unlabelled_decides_unless_the_recipe_is_the_paper_s(tmp_path):
    assert fitted(tmp_path, 10)[0].model.learn_unlabelled
    for recipe in EXPERIMENTS.glob("*.yaml"):
        config, is_for_any_data = load_config(recipe), recipe.stem in ("small", "small_r18", "fast", "large", "demo")
        assert ("model.learn_unlabelled" in config.auto) == is_for_any_data, recipe
        assert not config.model.learn_unlabelled
