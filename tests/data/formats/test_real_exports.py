"""Real tools' exports and public data sets train as they are."""

import numpy as np
import pytest
from PIL import Image

from tests.data.exports import open_train
from upsnet.config import DataConfig
from upsnet.data.dataset.samples import TrainingSamples
from upsnet.data.opening import open_training


@pytest.mark.parametrize(
    ("folder", "layout", "images"),
    [
        ("coco", "coco_panoptic", (23, 26)),
        ("facade", "coco_panoptic", (426, 84)),
        ("nuclei", "label-images", (268, 66)),
        ("exports/datumaro_cityscapes", "cityscapes", (1, 1)),
        ("exports/datumaro_mapillary", "mapillary", (1, 2)),
        ("exports/datumaro_voc", "voc", (1, 0)),
        ("exports/roboflow", "coco_instances", (8, 4)),
        ("exports/stardist", "label-images", (1, 0)),
        ("exports/yolo", "yolo", (6, 3)),
    ],
)
def test_samples_can_be_drawn(assets, folder, layout, images):
    config = DataConfig(root=assets / "data" / folder, sizes=64)
    train, val = open_training(config)
    assert (train.layout, (len(train), len(val or ()))) == (layout, images)
    for i in range(2):
        target = TrainingSamples(train, config, 0).draw(i)[0].target
        assert len(target.classes) and target.ids.max() == len(target.classes) - 1


@pytest.mark.parametrize("export", ["datumaro_instances", "datumaro_panoptic"])
def test_exports_whose_only_usable_masks_are_in_val(assets, export):
    config = DataConfig(root=assets / "data/exports" / export, train_split="val", sizes=64)
    assert len(TrainingSamples(open_training(config)[0], config, 0).draw(0)[0].target.classes)


def test_every_nucleus_is_read(assets):
    splits = open_training(DataConfig(root=assets / "data/nuclei"))
    assert sum(split.segment_table().is_object.sum() for split in splits) == 9543


def test_stardist_pixel_for_pixel(assets):
    train = open_train(root := assets / "data/exports/stardist", background=False)
    values = np.asarray(Image.open(root / "masks/a.tif"))
    assert np.array_equal(train.read(0).ids, np.searchsorted(np.unique(values), values))


def test_every_yolo_polygon_is_read(assets):
    splits = open_training(DataConfig(root=assets / "data/exports/yolo"))
    assert sum(split.segment_table().is_object.sum() for split in splits) == 53
