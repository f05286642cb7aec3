"""Describing a folder: every file and value is accounted for, and what is ambiguous is asked."""

import hashlib
import itertools
import json
import random
import shutil

import cv2
import numpy as np
import pytest
import tifffile

from tests.data.exports import instances, open_train, picture, save_image, save_json, write
from tests.data.formats import samples
from tests.data.formats.samples import FORMATS, NAMELESS, PICTURE, notes, painted, save_text, shape, write_label_images
from upsnet.cli import main
from upsnet.config import DataConfig
from upsnet.data.discovery.discover import discover
from upsnet.data.opening import descriptions, open_training
from upsnet.errors import InputError
from upsnet.io.images import read_image

BINARY = painted([255] * 3)


def described(root, file, **settings):
    (text,) = descriptions(DataConfig(root=root, **settings), file).values()
    save_text(file, text)
    return file


def stems(root, **settings):
    splits = open_training(DataConfig(root=root, **settings))
    return ["".join(sorted(split.info(i).path.stem for i in range(len(split)))) for split in splits]


def asks(root, cause, **settings):
    with pytest.raises(InputError, match=cause) as error:
        open_training(DataConfig(root=root, **settings))
    assert "max_unreadable" not in str(error.value)


def write_pairs(root, image, label, names="abc", values=BINARY):
    for name in names:
        save_image(root / image.format(name))
        save_image(root / label.format(name), values)


@pytest.mark.parametrize("name", [*FORMATS, "coco"])
def test_a_description_reads_as_its_folder_does_and_moves_with_it(tmp_path, name):
    root = tmp_path / "set"
    FORMATS[name][0](root, "ab") if name in FORMATS else write(root, instances())
    text = described(root, root / "mine.yaml").read_text()
    identity = open_train(root).identity
    root.rename(tmp_path / "val masks")
    assert (
        open_train(tmp_path / "val masks/mine.yaml").identity == open_train(tmp_path / "val masks").identity == identity
    )
    assert len(text.splitlines()) < 45


def test_an_unknown_layout_takes_a_few_lines(tmp_path):
    write_pairs(tmp_path, "scans/run7_{0}_w1_{0}{0}.png", "done/final-{}/out.png", values=painted([5, 5, 9]))
    lines = ['images: "scans/*_{name}_w1_*.png"', "labels: done/final-{name}/out.png"]
    save_text(file := tmp_path / "d.yaml", "\n".join([*lines, "classes: {5: car, 9: dog}", "stuff: [background]"]))
    assert picture(open_train(file)) == PICTURE
    save_text(file, "\n".join(lines))
    assert picture(open_train(file))[1] == ("class_5", 224)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("images: images\nlables: masks", "`lables`: No such key"),
        ("images: images\nlabels: masks/{name}_m.png", r"No file .* fits masks/\{name\}_m.png"),
        ("images: images\nlabels: {name}", "needs quotes"),
        ("format_version: 2", "this release reads 1"),
        ("root: gone\nimages: images\nlabels: masks", "`root` means"),
        ("images: images\nlabels: masks\nclasses: {one: car}", "must be a number or a colour"),
        ("images: images\nlabels: masks\nclasses:\n  #ff0000: car", "#ff0000 needs quotes"),
        ("images: images\nlabels: masks\nclasses: {1: car}\nstuff: [cra]", "`stuff` names `cra`"),
        ("train: images\nnames: [car]", "YOLO's file"),
    ],
)
def test_a_faulty_description_is_named(tmp_path, text, cause):
    write_label_images(tmp_path)
    save_text(tmp_path / "d.yaml", text)
    asks(tmp_path / "d.yaml", cause)


def test_describe_prints_and_never_replaces_a_file(tmp_path, capsys):
    write_label_images(tmp_path / "set", "abc", painted([1, 1, 2]))
    save_image(tmp_path / "set/later/x.jpg")
    command = [
        "check-data",
        str(tmp_path / "set"),
        "--describe",
        str(file := tmp_path / "d.yaml"),
        "--output",
        str(tmp_path / "s.png"),
    ]
    assert main(command) == 0
    printed = capsys.readouterr().out
    assert (
        "images/{name}.* with masks/{name}.*" in printed and "1 class_1 29.2%" in printed and "later/x.jpg" in printed
    )
    save_text(file, edited := file.read_text().replace("class_1", "car"))
    assert main(command) != 0 and file.read_text() == edited and ("car", 224) in picture(open_train(file))
    asks(file, "`data.label_values` contradicts", label_values="objects")


@pytest.mark.parametrize("other", ["val", "test", "dev"])
@pytest.mark.parametrize("labels", ["train/masks/{}.npy", "train/masks/other-{0}{0}.png", "train/{}.xml"])
def test_a_split_that_cannot_be_read_is_not_dropped(tmp_path, other, labels):
    write_label_images(tmp_path / other, "xy")
    for name in "abc":
        save_image(tmp_path / f"train/images/{name}.jpg")
        save_image(tmp_path / "m.png", BINARY)
        save_text(file := tmp_path / labels.format(name), "")
        (tmp_path / "m.png").replace(file)
    asks(tmp_path, "no labels of its own for the split `train`.*train/images/")
    assert len(open_train(tmp_path, train_split=other)) == 2


def test_a_missing_json_file_is_not_passed_over(tmp_path):
    for split in "train", "valid":
        save_image(tmp_path / split / "a.jpg")
    save_json(tmp_path / "valid/_annotations.coco.json", instances())
    asks(tmp_path, "`train`.*`data.train_split`")


@pytest.mark.parametrize("label", ["val/x.xml", "val/masks/1.npy", "val/7.png", "val_gt.zip", "outlines/x.npy"])
def test_validation_images_are_asked_about_only_if_a_file_could_be_their_labels(tmp_path, label):
    write_label_images(tmp_path / "train", "abc")
    for name in "val/x.jpg", "val/y.jpg", "test/z.jpg", "preview.jpg":
        save_image(tmp_path / name)
    save_text(tmp_path / "val/README.txt", "The labels are withheld.")
    train, val = open_training(DataConfig(root=tmp_path))
    assert (len(train) + len(val), val.name) == (3, "holdout") and "2 files like val/x.jpg" in notes(train)
    save_image(tmp_path / label, BINARY) if label.endswith(".png") else save_text(tmp_path / label, "?")
    asks(tmp_path, "`val`.*`data.val_split=holdout`")


def test_a_file_of_boxes_does_not_hide_masks(tmp_path):
    write_label_images(tmp_path, "a")
    content = instances()
    save_json(tmp_path / "all.json", content)
    assert open_train(tmp_path).layout == "coco_instances"
    content["annotations"] = [each | {"segmentation": []} for each in content["annotations"]]
    save_json(tmp_path / "all.json", content)
    assert picture(open_train(tmp_path)) == NAMELESS and "all.json" in str(discover(tmp_path).unused)
    shutil.rmtree(tmp_path / "masks")
    assert open_train(tmp_path).num_boxes() == 4


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_a_set_that_is_held_twice_is_asked_about(tmp_path, suffix):
    write_pairs(tmp_path, "one/images/{}.png", "one/masks/{}.png")
    write_pairs(tmp_path, f"two/images/{{}}.{suffix}", f"two/masks/{{}}.{suffix}")
    assert len(open_train(tmp_path)) == 6  # only the names are the same
    for name in "abc":
        save_image(tmp_path / f"two/images/{name}.{suffix}", read_image(tmp_path / f"one/images/{name}.png"))
    asks(tmp_path, f"here twice, as one/images/a.png and two/images/a.{suffix}")


@pytest.mark.parametrize("name", ["coco", "label-studio"])
def test_images_that_a_file_of_labels_omits_are_named(tmp_path, name):
    FORMATS[name][0](tmp_path, "a") if name in FORMATS else write(tmp_path, instances())
    train = open_train(tmp_path)
    assert "Not used" not in notes(train)
    save_image(later := train.info(0).path.parent / "later/x.jpg")
    assert f"Not used: {later}" in notes(open_train(tmp_path))


@pytest.mark.parametrize("first", ["labelme", "voc", "yolo", "label-studio"])
def test_each_split_and_batch_may_have_its_own_format(tmp_path, first):
    keys = {"images": "images", "labels": "labels", "config": None} if first == "yolo" else {}
    for root, names in ("splits", ("train", "val")), ("batches", ("one", "two")):
        FORMATS[first][0](tmp_path / root / names[0], "ab", **keys)
        samples.write_labelme(tmp_path / root / names[1], "x")
        save_text(tmp_path / root / names[0] / "classes.txt", "car\ndog" if keys else "")
    assert stems(tmp_path / "splits") == ["ab", "x"] and len(open_train(tmp_path / "batches")) == 3


def test_a_batch_whose_names_do_not_pair_is_not_dropped(tmp_path):
    write_label_images(tmp_path / "one", "abc")
    write_pairs(tmp_path / "two", "images/{}.jpg", "masks/{0}{0}.png", "xyz")
    asks(tmp_path, "two/masks/xx.png fit no image.*two/images/x.jpg")


def test_no_labels_names_the_folders_and_two_files(tmp_path):
    write_pairs(tmp_path, "images/{}.jpg", "masks/{0}{0}.png")
    asks(tmp_path, r"found no labels.*images/ \(3 .jpg\).*images/a.jpg and masks/aa.png do not pair")


@pytest.mark.parametrize("other", ["unet", "masks_v2", "2nd_manual"])
def test_a_second_folder_of_masks_is_asked_about(tmp_path, other):
    write_pairs(tmp_path, "images/{}.jpg", "masks/{}.png")
    write_pairs(tmp_path, "images/{}.jpg", other + "/{}.png", values=painted([255, 255, 0]))
    asks(tmp_path, f"several kinds of labels.*{other}.*`data.train_labels`")
    assert picture(open_train(tmp_path, train_labels="masks")) == NAMELESS
    assert len(picture(open_train(tmp_path, train_labels=other))) == 3
    (tmp_path / other).rename(tmp_path / "predictions")
    assert picture(train := open_train(tmp_path)) == NAMELESS and "predictions/" in notes(train)


def test_a_field_of_view_is_no_label(tmp_path):
    write_pairs(tmp_path, "images/{}.jpg", "vessels/{}.png")
    write_pairs(tmp_path, "images/{}.jpg", "mask/{}.png", values=np.pad(np.full((20, 28), 255, np.uint8), 2))
    assert picture(train := open_train(tmp_path)) == NAMELESS and "field of view" in notes(train)


def test_a_second_folder_of_images_is_asked_about_and_keys_win(tmp_path):
    for folder in "red", "green":
        write_pairs(tmp_path, folder + "/{}.jpg", "masks/{}.png")
    asks(tmp_path, "fit the images.*`data.train_images`")
    for folder in "red", "green":
        assert open_train(tmp_path, train_images=folder).info(0).path.parent.name == folder
    save_image(tmp_path / "blue/other.jpg")
    save_image(tmp_path / "blue/more.jpg")
    asks(tmp_path, "`data.train_images` must name", train_images="blue")
    asks(tmp_path, "`data.val_images` must name", train_images="red", val_images="blue")


def test_keys_name_folders_anywhere(tmp_path):
    write_pairs(tmp_path, "p/q/{}.jpg", "r/s/t/u/{}_x.png")
    write_pairs(tmp_path, "v/{}.jpg", "w/{}.png", "xy")
    keys = {"train_images": "p/q", "train_labels": "r/s/t/u", "val_images": "v", "val_labels": "w"}
    assert stems(tmp_path, **keys) == stems(None, **{k: tmp_path / v for k, v in keys.items()}) == ["abc", "xy"]
    assert stems(described(tmp_path, tmp_path / "d.yaml", **keys)) == ["abc", "xy"]


@pytest.mark.parametrize(
    "labels",
    [
        "masks/{kind}/{name}.png",
        "masks/{name}_{kind}.png",
        "{kind}_masks/{name}.png",
        "masks/{name}/{kind}.png",
        "images/{name}_mask_{kind}.png",
    ],
)
def test_a_mask_for_each_class(tmp_path, labels):
    for name in "a_1", "a_2", "b_1":
        save_image(tmp_path / f"images/{name}.jpg")
        for kind, values in ("car", [255, 255, 0]), ("guide_dog", [0, 0, 255]):
            save_image(tmp_path / labels.format(name=name, kind=kind), painted(values))
    train = open_train(tmp_path, rename={"guide_dog": "dog"})
    assert [picture(train, i) for i in range(len(train))] == [PICTURE] * 3
    assert open_train(described(tmp_path, tmp_path / "d.yaml")).identity == open_train(tmp_path).identity


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("images/A{n:02}.tif", "worms/A{n:02}_0{k}_ground_truth.png"),
        ("images/{n}_test.tif", "1st_manual/{n}_manual{k}.png"),
        ("{hash}/images/{hash}.png", "{hash}/masks/{own}.png"),
        ("images/{n}.jpg", "masks/{n}_{k}.png"),
        ("images/{n}.jpg", "masks/{k}_{n}.png"),
        ("0{half}/t{n:03}.tif", "0{half}_GT/SEG/man_seg{n:03}_{k}.tif"),
    ],
)
def test_numbers_that_agree_by_chance_pair_nothing(tmp_path, image, label):
    for n, k in itertools.product(range(12), range(1, 4)):
        hashes = {key: hashlib.sha256(str(seed).encode()).hexdigest() for key, seed in [("hash", n), ("own", (n, k))]}
        save_image(tmp_path / image.format(n=n, half=n % 2, **hashes))
        mask = np.roll(painted(255 * np.eye(3)[k - 1]), n % 3, axis=1)
        save_image(tmp_path / label.format(n=n, k=k, half=n % 2, **hashes), mask)
    splits = open_training(DataConfig(root=tmp_path))
    assert [picture(split, i) for split in splits for i in range(len(split))] == [NAMELESS] * 12


def test_a_list_may_name_clips_and_unlisted_images_are_named(tmp_path):
    for clip in "abc":
        write_pairs(tmp_path, f"images/clip_{clip}/{{}}.jpg", f"masks/clip_{clip}/{{}}.png", [f"{clip}1", f"{clip}2"])
    save_text(tmp_path / "sets/train.txt", "clip_a")
    save_text(tmp_path / "sets/val.txt", "clip_b")
    assert stems(tmp_path) == ["a1a2", "b1b2"] and "clip_c/c1.jpg: no split list" in notes(open_train(tmp_path))


def test_numbers_that_start_differently_are_asked_about(tmp_path):
    for n in range(4):
        write_pairs(tmp_path, f"images/frame_{n}.jpg", f"masks/mask_{n + 1}.png", "a")
    asks(tmp_path, "frame_0.jpg has no labels and masks/mask_4.png has no image")


def test_a_further_mask_leaves_the_first_its_parts(tmp_path):
    write_pairs(tmp_path, "{}.jpg", "{}_mask.png", values=painted([255, 255, 0]))
    save_image(tmp_path / "a_mask_1.png", painted([0, 0, 255]))
    assert picture(open_train(tmp_path)) == NAMELESS


def test_edits_of_the_classes_merge_ignore_or_are_refused(tmp_path):
    write_label_images(tmp_path / "maps", values=painted([5, 7, 9]))
    samples.write_yolo(tmp_path / "yolo")
    maps = "root: maps\nimages: images/*.jpg\nlabels: masks/*.png\nlabel_values: classes\nclasses: "
    save_text(file := tmp_path / "d.yaml", maps + "{5: car, 7: car, 9: dog}")
    assert picture(open_train(file)) == [("background", 520), ("car", 224), ("dog", 24)]
    save_text(file, maps + "{1: car, 2: dog}")
    asks(file, "holds the value 5, which is no known class")
    save_text(file, "root: yolo\nimages: images\nlabels: labels\nclasses: {0: car, 1: ignore}")
    assert picture(open_train(file)) == PICTURE[:3]


def test_labels_beside_the_splits_are_asked_about_and_keys_answer(tmp_path):
    write_label_images(tmp_path / "a/train", "ab")
    write_label_images(tmp_path / "a/kept", "x")
    asks(tmp_path / "a", "labels of no split")
    assert stems(tmp_path / "a", val_split="default") == stems(tmp_path / "a", val_labels="kept/masks") == ["ab", "x"]
    write_label_images(tmp_path / "b/beaker", "ab")
    write_label_images(tmp_path / "b/test_tube", "x")
    asks(tmp_path / "b", "`test_tube` may be a test split")


def test_a_tools_own_export_beside_its_files_is_not_more_data(tmp_path):
    samples.write_labelme(tmp_path, "abc")
    write_pairs(tmp_path, "{}_json/img.png", "{}_json/label.png")
    write_pairs(tmp_path, "{}_json/img.png", "{}_json/label_viz.png", values=None)
    assert sorted("".join(stems(tmp_path))) == list("abc")


def test_class_and_object_in_one_number_are_asked_about(tmp_path):
    write_label_images(tmp_path, "abc", painted([1001, 1002, 2001], np.uint16))
    asks(tmp_path, r"1000 x class \+ object")


def test_splits_may_be_told_by_the_names_of_files(tmp_path):
    write_label_images(tmp_path, ["train_a", "train_b", "val_a"])
    assert stems(tmp_path) == ["train_atrain_b", "val_a"]


def test_a_list_whose_names_fit_nothing_and_a_split_without_label_files_are_asked_about(tmp_path):
    write_label_images(tmp_path / "list", "abc")
    save_text(tmp_path / "list/val.txt", "x\ny")
    asks(tmp_path / "list", "val.txt seems to list the validation images")
    samples.write_yolo(tmp_path / "yolo", config="train: images/train\nval: images/val")
    save_image(tmp_path / "yolo/images/val/x.jpg")
    asks(tmp_path / "yolo", "`val` has no label files")


def test_masks_of_both_polarities_are_asked_about(tmp_path):
    write_label_images(tmp_path, "ab", BINARY)
    write_label_images(tmp_path, "cd", ~BINARY)
    asks(tmp_path, "c.png looks inverted")


@pytest.mark.parametrize("values", [[255] * 3, [128, 128, 255]])
def test_a_voc_folder_of_grey_levels(tmp_path, values):
    write_pairs(tmp_path, "JPEGImages/{}.jpg", "SegmentationClass/{}.png", values=painted(values))
    assert sum(area for name, area in picture(open_train(tmp_path)) if name != "background") == 248


def test_object_255_is_an_object_in_an_image_that_has_so_many(tmp_path, monkeypatch):
    monkeypatch.setattr("upsnet.data.discovery.label_samples.JUDGED_IMAGES", (1, 1))
    write_label_images(tmp_path, "a")
    write_label_images(tmp_path, "b", np.arange(768, dtype=np.uint16).reshape(24, 32) // 2)
    assert len(picture(open_train(tmp_path), 1)) == 384


LISTS = {
    "no extension": {"splits/train": "a\nb\nc", "splits/val": "d\ne"},
    "a title": {"val.csv": "sep=,\nOur split 2\nimage,note\nd.jpg,x\ne.jpg,y"},
    "a flag": {"labels.csv": "name,is_valid\na.jpg,False\nb.jpg,0\nc.jpg,False\nd.jpg,True\ne.jpg,1"},
    "YAML": {"splits.yaml": "train: [a, b, c]\nval: [d, e]"},
    "names to splits": {"split.json": json.dumps(dict.fromkeys("abc", "train") | dict.fromkeys("de", "val"))},
    "folds": {"splits_final.json": json.dumps([{"train": ["a", "b", "c"], "val": ["d", "e"]}])},
    "stems": {"train.txt": "a\nb\nc", "val.txt": "d\ne"},
    "paths elsewhere": {
        "meta/splits/train_list.txt": "C:\\x\\images\\a.jpg\nb.jpg\nc.jpg",
        "meta/splits/valid.lst": "./d.jpg\ne.jpg",
    },
    "pairs": {
        "train.txt": "images/a.jpg masks/a.png\nimages/b.jpg masks/b.png\nimages/c.jpg masks/c.png",
        "val.csv": "image,mask\nd.jpg,d.png\ne.jpg,e.png",
    },
    "only validation": {"val.txt": "d\ne"},
    "a column": {"meta.csv": "n;file;split\n1;a.jpg;train\n2;b.jpg;train\n3;c.jpg;train\n4;d.jpg;val\n5;e.jpg;val"},
    "JSON": {"splits.json": json.dumps({"train": ["a", "b", "c"], "val": ["d", "e"]})},
}


@pytest.mark.parametrize("lists", LISTS)
@pytest.mark.parametrize("name", ["label-images", "labelme", "yolo", "coco"])
def test_split_lists_are_honoured(tmp_path, name, lists):
    if name == "coco":
        write(tmp_path, instances([f"{stem}.jpg" for stem in "abcde"]), "all")
    else:
        FORMATS[name][0](tmp_path, "abcde", *(("images", "labels", None) if name == "yolo" else ()))
    for file, text in LISTS[lists].items():
        save_text(tmp_path / file, text)
    assert stems(tmp_path) == stems(described(tmp_path, tmp_path / "d.yaml")) == ["abc", "de"]


def test_a_list_that_contradicts_the_folders_is_asked_about(tmp_path):
    write_label_images(tmp_path / "train", "abc")
    write_label_images(tmp_path / "val", "xy")
    save_text(tmp_path / "val.txt", "x\ny")
    assert stems(tmp_path) == ["abc", "xy"]
    save_text(tmp_path / "val.txt", "a\nb")
    asks(tmp_path, "val.txt lists images for validation that lie in the split `train`")


@pytest.mark.parametrize(
    ("values", "listed"), [([128, 128, 255], False), ([85, 85, 255], True), ([100, 100, 200], True)]
)
def test_grey_levels_are_classes(tmp_path, values, listed):
    write_label_images(tmp_path, "abc", painted(values))
    save_text(tmp_path / "classes.txt", "background\ncar\ndog" * listed)
    found = picture(open_train(tmp_path))
    assert [area for _, area in found] == [520, 224, 24] and (not listed or found[2][0] == "dog")


def test_255_is_asked_about_where_it_may_be_a_class(tmp_path):
    write_label_images(tmp_path / "set", "abc", painted([255, 255, 1]))
    asks(tmp_path / "set", "255 covers 29%.*--describe")
    asks(file := described(tmp_path / "set", tmp_path / "d.yaml"), "delete its `undecided`")
    lines = [line for line in file.read_text().splitlines() if not line.startswith("undecided")]
    save_text(file, "\n".join(lines).replace("255: ignore", "255: car"))
    assert ("car", 224) in picture(open_train(file))


@pytest.mark.parametrize("no_data", [99, -9999, 65000, float("nan"), -3.4028235e38])
def test_declared_no_data_is_void(tmp_path, no_data):
    values = painted([1, 1, 2]).astype(np.int32 if isinstance(no_data, int) else np.float32)
    values[:2] = no_data
    save_image(tmp_path / "a.jpg")
    tifffile.imwrite(tmp_path / "a_label.tif", values, extratags=[(42113, "s", 0, str(no_data))])
    assert [area for _, area in picture(open_train(tmp_path))] == [520 - 64, 224, 24]


@pytest.mark.parametrize("how", [cv2.INTER_LINEAR, cv2.INTER_CUBIC, cv2.INTER_NEAREST])
def test_interpolated_class_maps_are_named(tmp_path, how):
    for name in "abc":
        save_image(tmp_path / f"images/{name}.jpg", np.zeros((72, 96), np.uint8))
        save_image(tmp_path / f"masks/{name}.png", cv2.resize(painted([3, 3, 1]), (96, 72), interpolation=how))
    if how == cv2.INTER_NEAREST:
        assert len(picture(open_train(tmp_path))) == 3
    else:
        asks(tmp_path, "nearest neighbour")


@pytest.mark.parametrize("values", [[1, 1, 2], [60, 60, 120]])
def test_class_maps_in_jpeg_are_named(tmp_path, values):
    write_pairs(tmp_path, "images/{}.png", "masks/{}.jpg", values=painted(values))
    asks(tmp_path, "JPEG")


def test_a_slanting_line_parts_bodies_but_a_thin_object_stays_whole(tmp_path):
    mask = painted([0, 255])
    mask[np.arange(8, 20), np.arange(16, 28)] = 0
    mask[np.arange(2, 12), np.arange(2, 12)] = 255
    write_label_images(tmp_path, values=mask)
    assert [area for _, area in picture(open_train(tmp_path))[1:]] == [10, 66, 66]


@pytest.mark.parametrize("name", ["yolo", "label-images"])
def test_each_folder_is_read_by_its_own_list(tmp_path, name):
    for folder, order in ("one", ["car", "dog"]), ("two", ["dog", "car"]):
        numbers = [order.index(thing) for thing, *_ in samples.OBJECTS]
        save_image(tmp_path / folder / "images/a.jpg")
        save_text(tmp_path / folder / "classes.txt", "\n".join(order))
        if name == "yolo":
            lines = (samples.yolo_line(n, *box) for n, (_, *box) in zip(numbers, samples.OBJECTS, strict=True))
            save_text(tmp_path / folder / "labels/a.txt", "\n".join(lines))
        else:
            save_image(tmp_path / folder / "masks/a.png", painted([n + 1 for n in numbers]))
    train = open_train(tmp_path, stuff=["background"])
    assert picture(train, 0) == picture(train, 1) == PICTURE


@pytest.mark.parametrize("names", [["1 cent", "2 cent"], ["10 mm bolt", "12 mm nut"], ["1 euro", "2 pence"]])
def test_names_may_begin_with_a_number(tmp_path, names):
    samples.write_yolo(tmp_path, config=None)
    save_text(tmp_path / "classes.txt", "\n".join(names))
    assert [category.name for category in open_train(tmp_path).categories][1:] == names


def test_two_lists_that_disagree_are_asked_about(tmp_path):
    samples.write_yolo(tmp_path, config=None)
    save_text(tmp_path / "classes.txt", "dog\ncar")
    save_text(tmp_path / "obj.names", "car\ndog")
    asks(tmp_path, "list different classes")
    assert picture(open_train(tmp_path, class_names=["car", "dog"])) == PICTURE


def box_of(x1, y1, x2, y2):
    return f"{(x1 + x2) / 64} {(y1 + y2) / 48} {(x2 - x1) / 32} {(y2 - y1) / 24}"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{n} {outline} 0.87 {track}", None),
        ("{n} {outline} 0.87 1", None),
        ("{n} {outline} {track}", None),
        ("{n} {box} {outline}", None),
        ("{n} {box} {centre} {centre}", "keypoints"),
        ("{n} {box} {centre} 2 0 0 0", "keypoints"),
        ("{n} 0.5 0.2 0.8 0.5 0.6 0.7 0.3 0.4", "oriented boxes"),
    ],
)
def test_yolo_lines_with_more_than_an_outline(tmp_path, line, cause):
    samples.write_yolo(tmp_path)
    lines = []
    for track, (name, *box) in enumerate(samples.OBJECTS, 1):
        fields = {
            "outline": samples.yolo_line(0, *box)[2:],
            "box": box_of(*box),
            "centre": " ".join(box_of(*box).split()[:2]),
        }
        lines.append(line.format(n=int(name == "dog"), track=track, **fields))
    save_text(tmp_path / "labels/train/a.txt", "\n".join(lines))
    if cause:
        asks(tmp_path, cause)
    else:
        assert picture(open_train(tmp_path)) == PICTURE


@pytest.mark.parametrize(("encoding", "name"), [("gbk", "汽车"), ("shift_jis", "自動車"), ("cp1251", "машина")])
def test_other_encodings_are_asked_about(tmp_path, encoding, name):
    samples.write_labelme(tmp_path / "json")
    document = samples.labelme_document(shapes=[shape(name, 2, 6, 12, 14)])
    save_text(tmp_path / "json/a.json", json.dumps(document, ensure_ascii=False), encoding)
    samples.write_yolo(tmp_path / "list", config=None)
    save_text(tmp_path / "list/classes.txt", f"{name}\ndog", encoding)
    for root in tmp_path.iterdir():
        asks(root, "not UTF-8.*`data.encoding")
        assert (name, 80) in picture(open_train(described(root, root / "d.yaml", encoding=encoding)))


@pytest.mark.parametrize("group", [None, 1])
def test_shapes_that_are_no_objects(tmp_path, group):
    triangle = shape("car", points=[[2, 6], [12, 6], [2, 14]], group_id=group)
    box = shape("car", points=[[1, 5], [12, 14]], shape_type="rectangle", group_id=group)
    samples.write_labelme(tmp_path, shapes=[triangle, box, shape("car", points=[])])
    assert picture(train := open_train(tmp_path))[1:] == [("car", 40)] and train.repairs == {"bad_shape": 1}


def test_two_annotations_of_one_task_and_a_box_around_a_polygon(tmp_path):
    regions = [{"points": samples.percent(*box), "polygonlabels": [name]} for name, *box in samples.OBJECTS]
    box = {"x": 3, "y": 25, "width": 35, "height": 34, "rectanglelabels": ["car"]}
    rows = [
        {"id": 1, "annotation_id": n, "image": "a.jpg", "label": label}
        for n, label in enumerate([regions[:1], [*regions, box]], 1)
    ]
    samples.write_label_studio(tmp_path, tasks=rows)
    assert len(train := open_train(tmp_path)) == 1 and picture(train) == PICTURE


@pytest.mark.parametrize("name", ["labelme", "label-images"])
def test_a_class_is_split_into_its_connected_parts(tmp_path, name):
    if name == "labelme":
        samples.write_labelme(tmp_path, shapes=[shape("object", *box, group_id=1) for _, *box in samples.OBJECTS])
    else:
        write_label_images(tmp_path, values=painted([1, 1, 2]))
    keys = {"label_values": "objects"} if name == "label-images" else {}
    assert len(picture(open_train(tmp_path, **keys))) < 4
    train = open_train(described(tmp_path, tmp_path / "d.yaml", connected_parts="object", **keys))
    assert picture(train) == NAMELESS and train.segment_table().is_object.sum() == 3
    asks(tmp_path, "`data.connected_parts` names `objcet`", connected_parts="objcet")


LAYOUTS = [
    ("{split}/images/{name}", "{split}/masks/{name}"),
    ("img/{split}/{name}", "gt/{split}/{name}_gt"),
    ("{split}/images/plate{n}/{name}", "{split}/masks/{name}"),
    ("images/{split}/{name}", "labels/{name}"),
    ("{split}/{name}", "{split}/{name}-label"),
    ("{split}/{name}/image", "{split}/{name}/mask"),
    ("{split}/x/{name}_0000", "{split}/y/{name}"),
    ("data/{split}_img/{name}", "data/{split}_lab/{name}_01_ground_truth"),
    ("{split}/day{n}/rgb/frame_{name}", "{split}/day{n}/seg/seg_{name}"),
    ("{split}/{name}", "{split}/{name}"),
]
NAMES = [
    "{n}",
    "{n:04}",
    "s{n}",
    "IMG_2024_{n}",
    "scan ({n})",
    "{letter}0{n}",
    "é {letter}.v{n}",
    "猫{n}",
    "{letter}f3a{n}c9",
    "mask_{letter}",
]
SCHEMES = [
    (0, [255] * 3),
    (0, [1] * 3),
    (255, [0] * 3),
    (0, [7, 31, 90]),
    ((68, 1, 84), [(253, 231, 36)] * 3),
    ((255, 255, 255), [(200, 0, 0)] * 3),
]


@pytest.mark.parametrize("seed", range(60))
def test_one_data_set_reads_the_same_however_it_is_saved(tmp_path, seed):
    rng = random.Random(seed)
    (image, label), naming, (ground, marks) = LAYOUTS[seed % len(LAYOUTS)], rng.choice(NAMES), rng.choice(SCHEMES)
    root = tmp_path / rng.choice(["set", "train", "val_masks", "labels", "images"])
    encoding, suffix = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]), rng.choice([".png", ".tif", ".bmp"])
    save_text(root / rng.choice(["classes.txt", "obj.names"]), "pièce\r\n", encoding)
    expected = {}
    for n, letter in enumerate("abcdef", 1):
        fields = {"split": "train" if n < 5 else "valid", "n": n % 2, "name": naming.format(n=n, letter=letter)}
        values = np.roll(painted(marks if len(set(marks)) == 1 else [mark + n for mark in marks]), n % 3, axis=1)
        values[np.roll(painted(), n % 3, axis=1) == 0] = ground
        save_image(
            path := root / f"{image.format(**fields)}.jpg",
            np.random.default_rng(n).integers(0, 256, (24, 32, 3), np.uint8),
        )
        save_image(root / f"{label.format(**fields)}{suffix}", values)
        expected[path] = n < 5, np.roll(painted(), n % 3, axis=1) > 0
    if encoding == "cp1252":
        asks(root, "data.encoding")
    settings = {"encoding": "cp1252"} if encoding == "cp1252" else {}
    for given in root, described(root, tmp_path / "d.yaml", **settings):
        splits = open_training(DataConfig(root=given, **settings))
        assert [len(split) for split in splits] == [4, 2]
        for split, i in [(each, i) for each in splits for i in range(len(each))]:
            is_train, mask = expected[split.info(i).path]
            assert is_train == (split is splits[0]) and np.array_equal(split.read(i).ids <= 3, mask)
            assert picture(split, i) == [("background", 520), ("pièce", 24), ("pièce", 80), ("pièce", 144)]


def test_every_file_is_used_or_named(tmp_path):
    write_label_images(tmp_path, "abc")
    shutil.copytree(tmp_path / "images", tmp_path / "overlays")
    for file in "old/classes.txt", "boxes/a.xml", "images/d.heic":
        save_text(tmp_path / file, "<bndbox>")
    unused = " ".join(discover(tmp_path).unused)
    assert all(text in unused for text in ("3 files like overlays/a.jpg", "old/classes.txt", "file of boxes", "d.heic"))
