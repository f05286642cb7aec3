"""YOLO segmentation."""

import shutil

import pytest

from tests.data.exports import open_train, picture, save_image
from tests.data.formats.samples import (
    OBJECTS,
    PICTURE,
    YOLO_TEXT,
    is_lined_up,
    notes,
    save_text,
    save_turned,
    write_label_images,
    write_yolo,
    yolo_line,
)
from upsnet.config import DataConfig
from upsnet.data.opening import open_training
from upsnet.errors import InputError


@pytest.mark.parametrize(
    ("images", "labels", "config"),
    [
        ("images/{}", "labels/{}", "path: ../datasets/mine\ntrain: images/train\nval: images/val"),
        ("{}/images", "{}/labels", "train: ../train/images\nval: ../val/images\ntest: ../test/images"),
        ("{}/images", "{}/labels", "path: C:\\Users\\me\\set\\\ntrain: train\nval: val"),
        ("{}/images", "{}/labels", "train: /content/set/train/images\nval: D:\\set\\val\\images"),
        ("set/images/{}", "set/labels/{}", "path: set\ntrain: [images/train]\nvalidation: images/val"),
        ("images/{}/day", "labels/{}/day", "train: images/train\nval: images/val"),
        ("images/{}", "labels/{}", "train: images/train\nval: images/misspelt"),
        ("{}", "{}", "train: train\nval: val"),
        ("images/{}", "labels/{}", "train: train.txt\nval: val.txt"),
        ("images/{}", "labels/{}", None),
        ("{}/images", "{}/labels", None),
        ("{}", "{}/labels", None),
    ],
)
def test_layouts(tmp_path, images, labels, config):
    for split, stems in ("train", "ab"), ("val", "a"):
        write_yolo(tmp_path, stems, images.format(split), labels.format(split), config)
    save_text(tmp_path / "train.txt", "./images/train/a.jpg\r\ndata/images/train/b.jpg\r\n")
    save_text(tmp_path / "val.txt", "/home/other/images/val/a.jpg\n")
    save_text(tmp_path / "classes.txt", "car\ndog\n" if config is None else "stale\nnames\n")
    train, val = open_training(DataConfig(root=tmp_path))
    assert (train.layout, len(train), len(val), train.repairs) == ("yolo", 2, 1, {})
    assert picture(train, 1) == picture(val) == PICTURE
    assert "val" in val.info(0).path.relative_to(tmp_path).parts


def test_several_folders_make_one_split(tmp_path):
    for day in "mon", "tue":
        write_yolo(tmp_path, "a", f"{day}/images", f"{day}/labels", "train: [mon/images, tue/images]")
    train = open_train(tmp_path)
    assert [train.info(i).file_name for i in range(2)] == ["mon/images/a.jpg", "tue/images/a.jpg"]
    shutil.rmtree(tmp_path / "tue")
    with pytest.raises(InputError, match="`train` names tue/images"):
        open_train(tmp_path)


def test_a_copy_reads_its_own_files(tmp_path):
    write_yolo(tmp_path / "first", "ab")
    write_yolo(tmp_path / "copy", "a", config=f"path: {tmp_path}/first\ntrain: images/train")
    assert len(open_train(tmp_path / "copy")) == 1
    save_text(tmp_path / "bare/data.yaml", f"path: {tmp_path}/first\ntrain: images/train\nnames: [car, dog]")
    assert "outside `data.root`" in notes(open_train(tmp_path / "bare"))


def test_the_same_folder_twice_is_no_validation_split(tmp_path):
    write_yolo(tmp_path, "abc", "images", "labels", "train: images\nval: images")
    train, val = open_training(DataConfig(root=tmp_path))
    assert val.name == "holdout" and len(train) + len(val) == 3


def test_images_may_be_elsewhere(tmp_path):
    write_yolo(tmp_path / "set")
    shutil.copytree(tmp_path / "set/images/train", tmp_path / "mine")
    train = open_train(tmp_path / "set", train_images=tmp_path / "mine")
    assert train.info(0).path == tmp_path / "mine/a.jpg" and picture(train) == PICTURE


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (YOLO_TEXT.replace("\n", "\r\n"), "utf-8-sig"),
        (YOLO_TEXT.replace(" ", "\t"), "utf-16"),
        ("# class x y\n\n" + YOLO_TEXT.replace("\n1 ", "\n 1.0  "), "utf-8"),
        (YOLO_TEXT.replace(".", ","), "utf-8"),
        (YOLO_TEXT.replace("\n", " 0.87\n"), "utf-8"),
    ],
    ids=["windows", "utf-16", "comments", "decimal commas", "confidences"],
)
def test_ways_of_writing_a_line(tmp_path, text, encoding):
    write_yolo(tmp_path)
    save_text(tmp_path / "labels/train/a.txt", text, encoding)
    assert picture(open_train(tmp_path)) == PICTURE


@pytest.mark.parametrize("line", ["car 0 0 1 0 1 1", "0 2 6 12 6 12 14", "0 0.5", "-1 0 0 1 0 1 1", "0 nan 0 1 0 1 1"])
def test_a_line_that_has_no_place_costs_its_image(tmp_path, line):
    write_yolo(tmp_path)
    save_text(tmp_path / "labels/train/a.txt", YOLO_TEXT + line)
    with pytest.raises(InputError, match=r"a\.txt: line 4"):
        open_train(tmp_path)


def test_boxes_and_unknown_classes_are_ignored(tmp_path):
    write_yolo(tmp_path)
    lines = [yolo_line(0, *OBJECTS[0][1:]), yolo_line(7, *OBJECTS[1][1:]), "1 0.875 0.125 0.25 0.25"]
    save_text(tmp_path / "labels/train/a.txt", "\n".join(lines))
    train = open_train(tmp_path, masks_from_boxes=None)
    assert picture(train) == [("background", 768 - 80 - 144 - 48), ("car", 80)]
    assert train.repairs == {"no_mask": 1, "unknown_category": 1}


def test_key_points_are_not_taken_for_outlines(tmp_path):
    write_yolo(tmp_path, config="train: images/train\nkpt_shape: [2, 2]")
    assert open_train(tmp_path).num_boxes() == 3


def test_files_without_a_partner(tmp_path):
    write_yolo(tmp_path, ["a", "b.v2", "gone"])
    (tmp_path / "images/train/gone.jpg").unlink()
    (tmp_path / "images/train/a.jpg").rename(tmp_path / "images/train/A.JPG")
    save_image(tmp_path / "images/train/empty.png")
    save_text(tmp_path / "labels/train/classes.txt", "car\ndog")
    train = open_train(tmp_path)
    assert [picture(train, i) for i in range(3)] == [PICTURE, PICTURE, [("background", 768)]]
    assert "gone.txt: no image has that name" in notes(train)
    save_text(tmp_path / "labels/train/empty.txt", YOLO_TEXT)
    assert picture(open_train(tmp_path), 2) == PICTURE


def test_names(tmp_path):
    write_yolo(tmp_path, config=None)
    assert "data.class_names" in notes(train := open_train(tmp_path))
    assert [c.name for c in train.categories] == ["background", "class_0", "class_1"]
    assert picture(open_train(tmp_path, class_names=["car", "dog"])) == PICTURE
    save_text(tmp_path / "mine.yml", "train: images/train\nnames:\n  1: no\n  0: 007\nstuff: [no]")
    assert [(c.id, c.name, c.isthing) for c in open_train(tmp_path).categories] == [(1, "no", False), (0, "007", True)]


@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_turned_photos_are_labelled_upright(tmp_path, orientation):
    write_yolo(tmp_path)
    save_turned(tmp_path / "images/train/a.jpg", orientation)
    assert is_lined_up(train := open_train(tmp_path)) and "data.label_frame" in notes(train)
    assert not is_lined_up(open_train(tmp_path, label_frame="stored"))


@pytest.mark.parametrize(
    "extra", ["x: " + "[" * 99 + "]" * 99, "x: &x [1]\ny: [" + "*x," * 99 + "]", "#" * 2**20], ids=len
)
def test_the_limits_of_a_config_hold_for_the_yaml_file(tmp_path, extra):
    write_yolo(tmp_path, config=f"train: images/train\n{extra}")
    with pytest.raises(InputError, match=r"data\.yaml.*(past the limit|over 1 MB)"):
        open_train(tmp_path)


def test_empty_label_files_are_named(tmp_path):
    write_yolo(tmp_path)
    save_text(tmp_path / "labels/train/a.txt", "")
    with pytest.raises(InputError, match="has no usable masks"):
        open_train(tmp_path)


@pytest.mark.parametrize("text", ["0 0.5 0.5 0.2 1e-05", "1 721.5 0 609.5 0 721.5 172.8"], ids=["boxes", "a camera"])
def test_other_numbers_do_not_hide_label_images(tmp_path, text):
    write_label_images(tmp_path)
    save_text(tmp_path / "labels/a.txt", text)
    assert open_train(tmp_path).layout == "label-images"
