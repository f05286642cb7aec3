"""Finding splits and files."""

import logging
import unicodedata

import pytest

from tests.data.exports import PICTURE, instances, names, open_train, panoptic, picture, save_image, save_json, write
from upsnet.config import DataConfig
from upsnet.data.filenames import result_names
from upsnet.data.opening import open_training, open_validation
from upsnet.errors import InputError

# The label file, the image, and the image's name in the label file.
TOOLS = {
    "coco": ("annotations/instances_train2017.json", "train2017/a.jpg", "a.jpg"),
    "coco with images/": ("annotations/instances_train2017.json", "images/train2017/a.jpg", "a.jpg"),
    "roboflow": ("train/_annotations.coco.json", "train/a.jpg", "a.jpg"),
    "cvat task": ("annotations/instances_default.json", "images/a.jpg", "a.jpg"),
    "cvat project": ("annotations/instances_Train.json", "images/Train/day/a.jpg", "day/a.jpg"),
    "label studio": ("result.json", "images/5f-a.jpg", "..\\..\\label-studio\\media\\upload\\1\\5f-a.jpg"),
    "label studio, local files": ("result.json", "images/a b.jpg", "/data/local-files/?d=photos%2Fa%20b.jpg"),
    "label studio, cloud": ("result.json", "images/a.jpg", "s3://bucket/a.jpg?signature=x/y"),
    "fiftyone": ("labels.json", "data/a.jpg", "a.jpg"),
    "fiftyone splits": ("train/labels.json", "train/data/a.jpg", "a.jpg"),
    "labelme": ("annotations.json", "JPEGImages/a.jpg", "JPEGImages/a.jpg"),
    "labelme2coco": ("runs/labelme2coco/dataset.json", "photos/a.jpg", "C:\\Users\\me\\photos\\a.jpg"),
    "flat": ("train.json", "a.jpg", "./a.jpg"),
    "unpacked one level down": ("export/train/_annotations.coco.json", "export/train/a.jpg", "a.jpg"),
}


def tree(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


@pytest.mark.parametrize(("labels", "image", "name"), TOOLS.values(), ids=TOOLS)
def test_each_tools_layout_is_read_and_left_unchanged(tmp_path, labels, image, name):
    save_json(tmp_path / labels, instances([name]))
    save_image(tmp_path / image)
    save_image(tmp_path / "Visualization/a.jpg")
    save_json(tmp_path / "a.json", {"shapes": [], "imagePath": "a.jpg"})
    save_json(tmp_path / "annotations/captions_train2017.json", instances([name]) | {"annotations": []})
    before = tree(tmp_path)
    split = open_train(tmp_path)
    assert (split.info(0).path, split.info(0).file_name, picture(split)) == (tmp_path / image, name, PICTURE)
    assert tree(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("sub\\a.jpg", "sub/a.jpg"),
        ("somewhere/else/a.jpg", "a.jpg"),
        ("a.jpg", "deep/down/a.jpg"),
        ("../../../a.jpg", "a.jpg"),
        ("my photo 100%.jpg", "my photo 100%.jpg"),
        ("café.jpg", unicodedata.normalize("NFD", "café.jpg")),
        ("a.JPG", "a.jpg"),
    ],
)
def test_file_names_are_found_however_they_are_spelt(tmp_path, name, file):
    write(tmp_path, instances([name]), files=[file])
    info = open_train(tmp_path).info(0)
    assert info.path == tmp_path / "train" / file
    assert (tmp_path / info.label_name).resolve().parent == tmp_path


def test_folders_tell_equal_names_apart(tmp_path):
    files = ["left/1.jpg", "right/1.jpg", "1.jpg", "A.jpg", "a.jpg"]
    write(tmp_path, instances(["x\\left\\1.jpg", *files[1:]]), files=files)
    split = open_train(tmp_path)
    assert [split.info(i).path for i in range(5)] == [tmp_path / "train" / file for file in files]
    assert len({split.info(i).label_name.lower() for i in range(5)}) == 5


def test_a_missing_file_does_not_borrow_its_namesake(tmp_path, caplog):
    write(tmp_path, instances(["left/1.jpg", "right/1.jpg"]), files=["right/1.jpg"])
    assert len(open_train(tmp_path)) == 1
    assert "left/1.jpg: no such file" in caplog.text


def test_an_ambiguous_name_is_refused(tmp_path):
    write(tmp_path, instances(["1.jpg"]), files=["left/1.jpg", "right/1.jpg"])
    with pytest.raises(InputError, match=r"1.jpg: could be .*left/1.jpg or .*right/1.jpg"):
        open_train(tmp_path)


def test_result_names_stay_in_their_folder_and_differ():
    results = result_names(["../../x.jpg", "/etc/x.png", "C:\\x.jpg", "x_1.jpg", "..", "", "a\0b", "é" * 300, "X.JPG"])
    assert len({name.lower() for name in results}) == len(results)
    assert all(len(name.encode()) < 255 and not set(name) & set("/\\\0") and name[0] != "." for name in results)


def test_splits_are_recognised_by_name_or_chosen(tmp_path):
    for count, split in enumerate(["train", "valid", "test", "train_extra"], 1):
        write(tmp_path, instances(names(count)), split)

    def sizes(**settings):
        return [len(split) for split in open_training(DataConfig(root=tmp_path, **settings))]

    assert sizes() == sizes(val_split="val") == [1, 2]
    assert sizes(train_split="train+train_extra", val_split="test") == [5, 3]
    assert sizes(val_split="train") == [1, 1]
    with pytest.raises(InputError, match=r"`data.val_split` names `tset`.*: test, train, train_extra, valid"):
        sizes(val_split="tset")


def test_explicit_paths_override_the_layout(tmp_path):
    write(tmp_path, instances(names(3)))
    save_json(tmp_path / "x/y/z/mine.json", instances(["0.jpg"]))
    save_image(tmp_path / "photos/0.jpg")
    relative = {"root": tmp_path, "train_labels": "x/y/z/mine.json", "train_images": "photos"}
    absolute = {"train_labels": tmp_path / "x/y/z/mine.json", "train_images": tmp_path / "photos"}
    for settings in (relative, absolute):
        split, _ = open_training(DataConfig(**settings))
        assert (len(split), split.info(0).path) == (1, tmp_path / "photos/0.jpg")


def test_what_cannot_be_recognised_names_the_setting(tmp_path):
    def refused(message, **settings):
        with pytest.raises(InputError, match=message):
            open_training(DataConfig(**settings))

    refused("`data.root` is not set")
    refused("no such folder", root=tmp_path / "absent")
    refused("found no labels", root=tmp_path)
    file = write(tmp_path, instances(), "train2014")
    refused("`data.train_labels`", root=file)
    refused("`data.train_images` names this", root=tmp_path, train_images="absent")
    write(tmp_path, instances(), "train2017")
    refused("choose with `data.train_split` among these splits: train2014, train2017", root=tmp_path)
    write(tmp_path / "copy", instances(), "train2017")
    refused("both hold the split `train2017`", root=tmp_path, train_split="train2017")


def test_a_run_folder_among_the_data_is_not_data(tmp_path):
    save_json(tmp_path / "labels.json", instances())
    save_image(tmp_path / "a.jpg")
    save_json(tmp_path / "run/eval/panoptic.json", panoptic())
    (tmp_path / "run/config.yaml").touch()
    (tmp_path / "run/train.log").touch()
    train, val = open_training(DataConfig(root=tmp_path))
    assert (train.layout, val) == ("coco_instances", None)


def test_panoptic_trains_and_instances_are_the_truth_for_ap(tmp_path):
    for split in ("train", "val"):
        write(tmp_path, panoptic(), split)
        content = instances()
        content["annotations"][1]["bbox"] = [2.25, 6, 9.5, 8]
        write(tmp_path, content | {"annotations": content["annotations"][:2]}, split)
    train, val = open_training(DataConfig(root=tmp_path))
    assert (train.layout, picture(val), val.info(0).label_name) == ("coco_panoptic", PICTURE, "a.png")
    (car,) = val.instances(0)
    assert (val.categories[car["category_id"]].name, car["bbox"], car["area"]) == ("car", [2.25, 6, 9.5, 8], 80)


def test_a_split_without_labels(tmp_path):
    write(tmp_path, panoptic(), "train2017")
    listed = {"images": instances()["images"], "categories": [{"id": 9, "name": "car"}]}
    save_json(tmp_path / "annotations/image_info_test-dev2017.json", listed)
    save_image(tmp_path / "test2017/a.jpg")
    categories = open_train(tmp_path).categories
    test = open_validation(DataConfig(root=tmp_path, val_split="test-dev2017"), categories)
    assert (test.labelled, test.categories, test.info(0).path) == (False, categories, tmp_path / "test2017/a.jpg")
    assert not test.read(0).ids.any()
    with pytest.raises(InputError, match="no usable masks"):
        open_train(tmp_path, train_split="test-dev2017")


def test_the_held_out_share_is_stable(tmp_path, caplog):
    caplog.set_level(logging.INFO, "upsnet")

    def sides(root, files, **settings):
        write(root, instances(files))
        config = DataConfig(root=root, holdout=0.25, **settings)
        train, val = open_training(config)
        assert open_validation(config, train.categories).identity == val.identity
        return [{split.info(i).file_name for i in range(len(split))} for split in (train, val)]

    train, val = sides(tmp_path / "a", names(80))
    assert train | val == set(names(80)) and not train & val and 10 <= len(val) <= 30
    assert f"no validation split. Holding out {len(val)} of the 80 images" in caplog.text
    assert sides(tmp_path / "b", names(40)[::-1])[1] == val & set(names(40))
    write(tmp_path / "a", instances(), "val")
    assert sides(tmp_path / "a", names(80), val_split="holdout")[1] == val

    copies = [f"{photo}_jpg.rf.{copy}abc.jpg" for photo in "ab" for copy in range(3)]
    assert sorted(sorted({name[0] for name in side}) for side in sides(tmp_path / "c", copies)) == [["a"], ["b"]]
