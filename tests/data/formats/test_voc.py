"""Pascal VOC."""

import shutil

import numpy as np
import pytest

from tests.data.exports import open_train, picture, save_image, save_json
from tests.data.formats.samples import PICTURE, notes, painted, save_palette, save_text, write_voc
from upsnet.config import DataConfig
from upsnet.data.formats.voc import voc_color
from upsnet.data.opening import open_training
from upsnet.errors import InputError


def test_the_palette():
    assert [voc_color(value) for value in (1, 7, 15, 255)] == [
        (128, 0, 0),
        (128,) * 3,
        (192, 128, 128),
        (224, 224, 192),
    ]


def test_the_benchmark_as_it_is_downloaded(tmp_path):
    home, classes, objects = tmp_path / "VOCdevkit/VOC2012", painted([7, 7, 12]), painted()
    classes[0] = objects[0] = 255
    write_voc(home, "abc", classes, objects)
    save_image(home / "JPEGImages/d.jpg")
    for name, text in {"train": "a\r\nb\r\n", "val": "c.jpg", "trainval": "a\nb\nc", "test": "d"}.items():
        save_text(home / f"ImageSets/Segmentation/{name}.txt", text, "utf-8-sig")
    train, val = open_training(DataConfig(root=tmp_path))
    assert (train.layout, len(train), len(val), train.categories.num_things, train.repairs) == ("voc", 2, 1, 20, {})
    assert picture(val) == [("background", 520 - 32), *PICTURE[1:]]
    assert {c.name: c.id for c in train.categories}["dog"] == 12
    assert not open_training(DataConfig(root=tmp_path, val_split="test"))[1].labelled


@pytest.mark.parametrize(
    ("name", "text", "classes"),
    [
        ("class_names.txt", "_background_\ncar\ndog", painted([1, 1, 2])),
        ("labels.txt", "__ignore__\n_background_\ncar\ndog", painted([1, 1, 2])),
        ("classes.txt", "car\ndog", painted([(1, 1, 1), (1, 1, 1), (2, 2, 2)])),
        ("labelmap.txt", "# label:color_rgb:parts:actions\ncar:::\nbackground:::\ndog:::", painted([1, 1, 2])),
        ("labelmap.txt", "background:0,0,0::\ndog:9,9,9::\ncar:9,0,0::", painted([(9, 0, 0), (9, 0, 0), (9, 9, 9)])),
        ("other.txt", "", painted([voc_color(7), voc_color(7), voc_color(12)])),
    ],
)
def test_lists_of_classes(tmp_path, name, text, classes):
    write_voc(tmp_path)
    save_text(tmp_path / name, text)
    save_image(tmp_path / "SegmentationClass/a.png", classes)
    assert picture(train := open_train(tmp_path)) == PICTURE and not train.repairs


def test_a_grey_colour_is_not_an_index(tmp_path):
    write_voc(tmp_path)
    save_image(tmp_path / "SegmentationClass/a.png", painted([voc_color(7)] * 3))
    assert {name for name, _ in picture(open_train(tmp_path))} == {"background", "car"}


def test_listed_colours_win_over_a_palette_in_another_order(tmp_path):
    write_voc(tmp_path)
    meta = {"label_map": {"0": "background", "1": "car", "2": "dog"}}
    save_json(tmp_path / "dataset_meta.json", meta | {"segmentation_colors": [[0, 0, 0], [9, 0, 0], [0, 9, 0]]})
    palette = {1: (0, 9, 0), 2: (9, 0, 0)}
    save_palette(tmp_path / "SegmentationClass/a.png", painted([2, 2, 1]), lambda value: palette.get(value, (0, 0, 0)))
    assert picture(open_train(tmp_path)) == PICTURE


def test_classes_without_objects_are_stuff(tmp_path):
    write_voc(tmp_path, objects=painted([1, 2, 0]))
    train = open_train(tmp_path)
    assert picture(train) == PICTURE and [c.name for c in train.categories if not c.isthing] == ["background", "dog"]


def test_pixels_of_no_object_and_of_no_class_are_ignored(tmp_path):
    write_voc(tmp_path, classes=painted([7, 7, 99]), objects=painted([1, 0, 3]))
    train = open_train(tmp_path)
    assert picture(train) == PICTURE[:2] and train.repairs == {"unknown_category": 1}


def test_class_maps_alone(tmp_path):
    write_voc(tmp_path)
    shutil.rmtree(tmp_path / "SegmentationObject")
    assert picture(train := open_train(tmp_path)) == [("background", 520), ("car", 224), ("dog", 24)]
    assert "data.stuff" in notes(train) and picture(open_train(tmp_path, stuff=["background"])) == PICTURE


@pytest.mark.parametrize("folder", ["SegmentationClass", "SegmentationObject"])
def test_another_size_is_named(tmp_path, folder):
    write_voc(tmp_path)
    save_image(tmp_path / folder / "a.png", np.ones((5, 5), np.uint8))
    with pytest.raises(InputError, match="5x5"):
        open_train(tmp_path)


@pytest.mark.parametrize(("drop", "background"), [([], 520), (["car"], 520 + 80)])
def test_a_things_pixels_without_an_object_stay_ignored(tmp_path, drop, background):
    write_voc(tmp_path, objects=painted([1, 0, 3]))
    found = picture(open_train(tmp_path, drop=drop))
    assert found[0] == ("background", background) and sum(area for _, area in found) == 768 - 144
