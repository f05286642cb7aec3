"""Real photos and real tools' exports."""

import json

import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO

from tests.data.exports import picture
from upsnet.config import DataConfig, load_config
from upsnet.data.autoconfig.fitting import fit_to_data
from upsnet.data.opening import open_training, open_validation
from upsnet.errors import InputError


def test_coco_matches_its_own_files(assets):
    labels = assets / "data/coco/annotations"
    train, val = open_training(DataConfig(root=labels.parent))
    assert (len(train), len(val), val.categories.num_stuff, val.categories.num_things) == (23, 26, 53, 80)
    assert train.repairs == val.repairs == {}
    truth = {a["image_id"]: a for a in json.loads((labels / "panoptic_val2017.json").read_text())["annotations"]}
    official = COCO(labels / "instances_val2017.json")
    for i in range(len(val)):
        info, labelled = val.info(i), val.read(i)
        ids = cv2.imread(str(labels / "panoptic_val2017" / info.label_name)).astype(int) @ [65536, 256, 1]
        assert len(labelled.classes) == len(truth[info.id]["segments_info"])
        for segment in truth[info.id]["segments_info"]:
            (ours,) = np.unique(labelled.ids[ids == segment["id"]]) - 1
            assert val.categories[labelled.classes[ours]].id == segment["category_id"]
            assert labelled.crowd[ours] == segment["iscrowd"]
        for ours, theirs in zip(val.instances(i), official.imgToAnns[info.id], strict=True):
            assert ours["segmentation"] == official.annToRLE(theirs)
            assert ours["bbox"] == pytest.approx(theirs["bbox"], abs=1e-3)
            assert (val.categories[ours["category_id"]].id, ours["iscrowd"]) == (
                theirs["category_id"],
                theirs["iscrowd"],
            )


def test_roboflow(assets):
    config = load_config("small_r18", [f"data.root={assets}/data/exports/roboflow", "data.stuff=[facade,street]"])
    train, val = open_training(config.data)
    assert (len(train), len(val), len(train.categories), train.repairs) == (8, 4, 10, {})
    assert [(c.id, c.name) for c in val.categories if not c.isthing] == [(3, "facade"), (7, "street")]
    assert 400 <= fit_to_data(config, train).model.rpn.train_proposals <= 600


@pytest.mark.parametrize(
    ("export", "fault", "expected"),
    [
        ("instances", "has only a box", [("a", 2), ("b crowd", 18)]),
        ("panoptic", "10x5, but its labels are 5x5", [("a", 20), ("b", 20)]),
    ],
)
def test_datumaro_coco(assets, export, fault, expected):
    config = DataConfig(root=assets / f"data/exports/datumaro_{export}", background=False, masks_from_boxes=None)
    assert picture(open_validation(config, None)) == expected
    with pytest.raises(InputError, match=rf"{fault}(.|\n)*`data.train_split=val`"):  # faulty as it ships
        open_training(config)
    assert len(open_training(config.model_copy(update={"train_split": "val"}))[0]) == 1


def test_datumaro_cityscapes(assets):
    train, val = open_training(DataConfig(root=assets / "data/exports/datumaro_cityscapes", val_split="test"))
    assert (len(train), len(val), len(train.categories)) == (1, 2, 19)
    assert [train.categories[c].name for c in train.read(0).classes] == ["person"]
