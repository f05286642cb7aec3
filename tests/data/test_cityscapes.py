import numpy as np
import pytest

from tests.data.exports import HEIGHT, PICTURE, WIDTH, open_train, panoptic, picture, save_image, save_json
from tests.data.exports import id_map as panoptic_ids
from upsnet.config import DataConfig
from upsnet.data.formats.cityscapes import CITYSCAPES
from upsnet.data.opening import open_training, open_validation
from upsnet.errors import InputError
from upsnet.io.images import encode_ids

NAME = "ulm_000001_000019"
# Road, sky, two cars, a crowd of cars, a person; then ignored: ego vehicle, a caravan, parking.
VALUES = [7, 23, 26000, 26001, 26, 24000, 1, 29000, 9]


def write_frame(root, split, values=VALUES, images="leftImg8bit", labels="gtFine"):
    """Value n fills n + 1 pixels of row n."""
    save_image(root / images / split / "ulm" / f"{NAME}_leftImg8bit.png")
    ids = np.zeros((HEIGHT, WIDTH), np.uint16)
    for n, value in enumerate(values):
        ids[n, : n + 1] = value
    if labels:
        save_image(root / labels / split / "ulm" / f"{NAME}_gtFine_instanceIds.png", ids)


@pytest.mark.parametrize(
    "folders", [{}, {"images": "leftImg8bit_trainvaltest/leftImg8bit", "labels": "gtFine_trainvaltest/gtFine"}]
)
def test_raw_cityscapes_is_read_with_crowds_and_ignored_classes(tmp_path, folders):
    for split in ("train", "val"):
        write_frame(tmp_path, split, **folders)
    train, val = open_training(DataConfig(root=tmp_path))
    assert (val.layout, val.categories, train.categories) == ("cityscapes", CITYSCAPES, CITYSCAPES)
    assert picture(val) == [("car", 3), ("car", 4), ("car crowd", 5), ("person", 6), ("road", 1), ("sky", 2)]
    assert (val.info(0).id, val.info(0).label_name) == (NAME, f"{NAME}_gtFine_panoptic.png")


def test_the_classes_are_those_of_the_benchmark():
    labels = pytest.importorskip("cityscapesscripts.helpers.labels").labels
    evaluated = sorted((label for label in labels if not label.ignoreInEval), key=lambda label: label.trainId)
    expected = [(label.id, label.name, label.hasInstances, label.color) for label in evaluated]
    assert [(c.id, c.name, c.isthing, c.color) for c in CITYSCAPES] == expected


@pytest.mark.parametrize("labels", ["gtFine", None])
def test_the_test_split_has_no_labels(tmp_path, labels):
    write_frame(tmp_path, "test", values=[1, 3], labels=labels)
    test = open_validation(DataConfig(root=tmp_path, val_split="test"), CITYSCAPES)
    assert (test.labelled, len(test), picture(test)) == (False, 1, [])


def test_an_edited_label_is_noticed(tmp_path):
    write_frame(tmp_path, "train")
    open_train(tmp_path)
    write_frame(tmp_path, "train", values=[33000])
    assert picture(open_train(tmp_path)) == [("bicycle", 1)]


def test_cvat_exports_its_own_classes_in_this_layout(tmp_path):
    write_frame(tmp_path, "default", values=[1, 2001, 2002], images="imgsFine/leftImg8bit")
    (tmp_path / "label_colors.txt").write_text("0 0 0 background\n9 9 9 open sea\n255 0 0 ship\n")
    split = open_train(tmp_path)
    assert picture(split)[1:] == [("open sea", 1), ("ship", 2), ("ship", 3)]
    assert [category.name for category in split.categories if category.isthing] == ["ship"]


def test_the_converted_panoptic_file_names_no_city(tmp_path):
    content = panoptic([f"{NAME}_gtFine_leftImg8bit.png"])
    content["annotations"][0]["file_name"] = f"{NAME}_gtFine_panoptic.png"
    save_json(tmp_path / "gtFine/cityscapes_panoptic_train.json", content)
    (tmp_path / "gtFine/cityscapes_panoptic_train").mkdir()
    (tmp_path / f"gtFine/cityscapes_panoptic_train/{NAME}_gtFine_panoptic.png").write_bytes(encode_ids(panoptic_ids()))
    write_frame(tmp_path, "train", labels=None)
    assert picture(open_train(tmp_path)) == PICTURE


def test_labels_without_images_name_the_missing_archive(tmp_path):
    write_frame(tmp_path, "train", images="elsewhere")
    with pytest.raises(InputError, match="Unpack leftImg8bit"):
        open_train(tmp_path)


def test_a_frame_with_no_label_image_is_a_fault_unless_a_tool_exported_it(tmp_path):
    write_frame(tmp_path, "train")
    save_image(tmp_path / "leftImg8bit/train/bonn" / f"{NAME}_leftImg8bit.png")
    assert open_train(tmp_path).repairs == {"unreadable_image": 1}
    save_json(tmp_path / "dataset_meta.json", {"label_map": {"0": "background", "7": "bench", "26": "hammer"}})
    split = open_train(tmp_path)
    assert [split.info(i).id for i in range(2)] == [f"bonn/{NAME}", f"ulm/{NAME}"]
    assert picture(split) == [("background", HEIGHT * WIDTH)]
    assert picture(split, 1)[1:] == [("bench", 1), ("hammer", 3), ("hammer", 4), ("hammer crowd", 5)]


@pytest.mark.parametrize("content", [[], {}, {"label_map": {"x": "a"}}, {"label_map": {"0": None}}], ids=str)
def test_a_meta_file_with_no_usable_classes_is_refused(tmp_path, content):
    write_frame(tmp_path, "train")
    save_json(tmp_path / "dataset_meta.json", content)
    with pytest.raises(InputError, match=r"dataset_meta\.json: .*(`label_map`|needs a name)"):
        open_train(tmp_path)
