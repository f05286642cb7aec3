import json
from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from tests.evaluation.helpers import read_json, read_png
from tests.inference import test_writers as formats
from tests.inference.test_command import save
from upsnet.config import DataConfig
from upsnet.config.model import MASK_SIZE
from upsnet.data.opening import open_training
from upsnet.inference.prediction import Prediction
from upsnet.inference.predictor import Predictor
from upsnet.structures.outputs import Detections

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # inside pycocotools


def rectangles(*boxes):
    mask = np.zeros((75, 100), bool)
    for x1, y1, x2, y2 in boxes:
        mask[y1:y2, x1:x2] = True
    return mask


def painted(categories, *masks):
    """Cars on the sky, where the first lies on top. Their masks share a box that reaches beyond the image."""
    ids, logits = np.ones((75, 100), np.int32), np.full((len(masks), MASK_SIZE, MASK_SIZE), -9, np.float32)
    for number, mask in reversed(list(enumerate(masks))):
        ids[mask] = 2 + number
        logits[number, 2:, 2:][mask[: MASK_SIZE - 2, : MASK_SIZE - 2]] = 9
    classes, scores = np.array([0] + [2] * len(masks)), np.linspace(1, 0.5, 1 + len(masks), dtype=np.float32)
    boxes = np.float32([[-2, -2, MASK_SIZE - 2, MASK_SIZE - 2]] * len(masks))
    things = Detections(boxes, scores[1:], classes[1:], logits)
    return Prediction(np.zeros((75, 100, 3), np.uint8), ids, classes, scores, categories, things)


CROSSING = [rectangles((10, 0, 14, 25)), rectangles((0, 8, 25, 11)), rectangles((2, 18, 13, 21))]


@pytest.mark.parametrize(
    ("top", "below", "whole"),
    [
        ((10, 0, 14, 25), [(0, 8, 25, 11)], [(0, 8, 25, 11)]),  # a crossing
        ((10, 0, 11, 25), [(0, 8, 25, 9)], [(0, 8, 25, 9)]),  # of hairlines
        ((10, 0, 11, 25), [(0, 2, 25, 22)], [(0, 2, 25, 22)]),  # a hairline on a blob
        ((10, 0, 25, 25), [(0, 8, 20, 10)], [(0, 8, 20, 10)]),  # a thin end that is covered
        ((10, 0, 25, 25), [(0, 2, 11, 20)], [(0, 2, 10, 20)]),  # a rim
        ((10, 0, 25, 25), [(0, 2, 8, 20), (15, 5, 20, 10)], [(0, 2, 8, 20)]),  # a speck
    ],
)
def test_a_whole_mask_has_what_others_cover_but_no_rims_and_specks(categories, top, below, whole):
    found = painted(categories, rectangles(top), rectangles(*below))
    assert np.array_equal(found.instance_masks, [rectangles(top), rectangles(*whole)])
    assert np.array(found.masks).sum(0).max() == 1
    assert found.whole(found.segments[2]).box == whole[0]


def test_stuff_and_void_cover_nothing_and_a_things_own_pixels_stay(categories):
    found = painted(categories, *CROSSING[:2])
    found.ids[8:11, 20:22], found.ids[8:11, 22:], found.ids[60:62, 60:62] = 1, 0, 3
    assert np.array_equal(found.instance_masks[1], rectangles((0, 8, 20, 11), (60, 60, 62, 62)))


def test_without_the_things_own_masks_they_are_exclusive(categories):
    found = painted(categories, *CROSSING)
    bare = Prediction(found.image, found.ids, found.classes, found.scores, categories)
    assert np.array_equal(bare.instance_masks, bare.masks[1:]) and "whole" not in bare.to_json()


def test_json_stays_exclusive_and_adds_the_whole(categories):
    found = painted(categories, *CROSSING)
    _, top, crossed, tucked = json.loads(found.to_json("rle"))["segments"]
    assert "whole" not in top and np.array_equal(coco_mask.decode(crossed["rle"]), found.masks[2])
    assert np.array_equal(coco_mask.decode(crossed["whole"]["rle"]), CROSSING[1])
    assert (tucked["box"], tucked["whole"]["box"], tucked["whole"]["area"]) == ([2, 18, 10, 21], [2, 18, 13, 21], 33)
    crossed = json.loads(found.to_json())["segments"][2]
    assert (len(crossed["polygons"]), len(crossed["whole"]["polygons"])) == (2, 1)


def test_every_format_holds_whole_masks_also_of_an_earlier_command(predict, photo, categories, monkeypatch):
    masks = [*CROSSING[:2], CROSSING[2] | rectangles((50, 50, 55, 55))]  # the last is in two parts
    found = painted(categories, *masks)
    monkeypatch.setattr(Predictor, "predict", lambda *_: painted(categories, *masks))
    monkeypatch.setattr(formats, "NAMES", ["car"])
    save(photo, "a.png")
    assert predict("a.png", "--format", formats.ALL) == 0
    assert np.array_equal(read_png("out/panoptic/a.png"), found.ids)
    expected = sorted(mask.tobytes() for mask in masks)
    for name in ("coco", "labelme", "yolo", "label_studio", "geojson"):
        read = getattr(formats, f"read_{name}")(found.ids.shape)
        assert sorted(mask.tobytes() for label, mask in read if label == "car") == expected, name
    for name in ("coco", "labelme", "yolo"):
        split, _ = open_training(DataConfig(root=Path("out", name), holdout=0))
        assert (split.read(0).classes >= split.categories.num_stuff).sum() == 3, name
    tucked = read_json(Path("out/coco/annotations.json"))["annotations"][-1]
    assert (tucked["area"], tucked["bbox"]) == (58, [2, 18, 53, 37])

    before = formats.table("objects")
    assert [before[2][key] for key in ("area", "length", "width")] == ["75", "25.0", "3.0"]
    save(photo, "b.png")
    assert predict("b.png", "--format", "csv") == 0 and formats.table("objects")[4:] == before
