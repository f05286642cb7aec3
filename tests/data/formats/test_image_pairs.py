"""Label images: how they are found, decoded and understood."""

import cv2
import numpy as np
import pytest
import tifffile

from tests.data.exports import open_train, picture, save_image
from tests.data.formats.samples import (
    NAMELESS,
    PICTURE,
    is_lined_up,
    notes,
    painted,
    save_palette,
    save_text,
    save_turned,
    write_label_images,
)
from upsnet.config import DataConfig
from upsnet.data.opening import descriptions, open_training
from upsnet.errors import InputError

CLASS_MAP = [("background", 520), ("car", 224), ("dog", 24)]
COLORS = [(200, 0, 0), (200, 0, 0), (9, 9, 9)]


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("{split}/images/{n}.jpg", "{split}/masks/{n}.png"),
        ("images/{split}/{n}.jpg", "annotations/{split}/{n}.png"),
        ("img_dir/{split}/{n}.png", "ann_dir/{split}/{n}.tif"),
        ("{split}/x/{n}.png", "{split}/a/{n}.png"),
        ("{split}/{n}.png", "{split}annot/{n}.png"),
        ("{split}/f{n}.png", "{split}_labels/f{n}_L.png"),
        ("{split}_images/img_{n}.jpg", "{split}_masks/mask_{n}.png"),
        ("{split}/{n}.jpg", "{split}/masks/{n}.jpg.png"),
        ("{split}/images/{n}_training.tif", "{split}/1st_manual/{n}_training_manual.png"),
        ("{split}/{n}.tif", "{split}/{n}_masks.tif"),
        ("{split}/{n}_img.png", "{split}/{n}_masks.png"),
        ("{split}/{n}_sat.jpg", "{split}/{n}-label.png"),
        ("{split}/{n}/image.png", "{split}/{n}/mask.png"),
        ("{split}/JPEGImages/clip{n}/0.jpg", "{split}/Annotations/clip{n}/0.png"),
        ("{split}/{n}/images/{n}.png", "{split}/{n}/masks/x{part}.png"),
        ("{split}/images/{n}.png", "{split}/masks/{n}/{part}.png"),
        ("{split}/images/{n}.png", "{split}/masks/{n}_{part}.png"),
        ("{split}/a ({n}).png", "{split}/a ({n})_mask_{part}.png"),
    ],
)
def test_layouts(tmp_path, image, label):
    for split, count in ("train", 2), ("val", 1):
        for n in range(count):
            save_image(tmp_path / image.format(split=split, n=n))
            for part in range(3):
                values = painted(255 * np.eye(3)[part]) if "part" in label else painted()
                save_image(tmp_path / label.format(split=split, n=n, part=part), values)
    train, val = open_training(DataConfig(root=tmp_path, label_values="objects"))
    assert (train.layout, len(train), len(val), train.repairs) == ("label-images", 2, 1, {})
    assert picture(train, 1) == picture(val) == NAMELESS and "not labelled" not in notes(train)
    assert train.info(1).path == tmp_path / image.format(split="train", n=1)


@pytest.mark.parametrize(
    "files",
    [("train/1.png", "val/1.png"), ("left/1.png", "right/1.png"), ("with_mask/mask_1.png", "with_mask/mask_2.png")],
)
def test_photos_are_not_taken_for_labels(tmp_path, files):
    for file in files:
        save_image(tmp_path / file)
    with pytest.raises(InputError, match="found no labels"):
        open_train(tmp_path)


def test_files_without_a_partner(tmp_path):
    for name in "a.png", "b.png", "later.png":
        save_image(tmp_path / name)
    for name in "a_mask.png", "b_mask.png", "a_2_mask.png":
        save_image(tmp_path / name, painted())
    train = open_train(tmp_path)
    assert [picture(train, i) for i in range(len(train))] == [NAMELESS] * 2
    assert "a_2_mask.png: no image has that name" in notes(train) and "later.png" in notes(train)


def test_several_kinds_of_labels(tmp_path):
    save_image(tmp_path / "images/a.jpg")
    for folder, values in {"instances": [1, 2, 3], "semantic": [1, 1, 2], "masks_vis": COLORS}.items():
        save_image(tmp_path / folder / "a.png", painted(values))
    with pytest.raises(InputError, match="may hold the classes of the objects") as error:
        open_train(tmp_path)
    save_text(tmp_path / "both.yaml", str(error.value).split("`")[1].replace("NAME, ...", "car, dog"))
    assert picture(open_train(tmp_path / "both.yaml")) == PICTURE
    assert picture(open_train(tmp_path, train_split="train-instances")) == NAMELESS
    assert picture(open_train(tmp_path, train_labels=tmp_path / "instances")) == NAMELESS
    names = ["background", "car", "dog"]
    assert picture(open_train(tmp_path, train_split="train-semantic", class_names=names)) == CLASS_MAP
    assert picture(open_train(tmp_path, train_labels=tmp_path / "semantic", class_names=names)) == CLASS_MAP
    save_image(tmp_path / "semantic/a.png", painted([1, 1, 1]))  # which adds nothing to the objects
    assert picture(train := open_train(tmp_path)) == NAMELESS and "train-semantic" in notes(train)


SAVERS = {
    "16 bits": lambda path: save_image(path, painted([1, 257, 513], np.uint16)),
    "16-bit colour": lambda path: cv2.imwrite(str(path), np.dstack([painted(dtype=np.uint16)] * 3)),
    "one colour in a palette": lambda path: save_palette(path, painted(), lambda value: (0, 0, 0)),
    "colour": lambda path: save_image(path, painted([(1, 0, 0), (0, 1, 0), (0, 0, 1)])),
    "on a clear ground": lambda path: save_image(path, np.dstack([~painted()] * 2 + [painted(), painted([255] * 3)])),
    "alpha alone": lambda path: save_image(path, painted([(0, 0, 0, 255)] * 3)),
    "one bit": lambda path: save_image(path, painted() > 0),
    "32 bits": lambda path: tifffile.imwrite(path.with_suffix(".tif"), painted([1, 2**24 + 1, 2**30], np.uint32)),
    "64 bits": lambda path: tifffile.imwrite(path.with_suffix(".tif"), painted(dtype=np.int64)),
    "float": lambda path: tifffile.imwrite(path.with_suffix(".tif"), painted(dtype=np.float32)[None]),
    "white first": lambda path: save_palette(path, 1 - painted([1] * 3), lambda value: (255 * (value == 0),) * 3),
    "GIF": lambda path: save_image(path.with_suffix(".gif"), painted([255] * 3)),
    "JPEG": lambda path: save_image(path.with_suffix(".jpg"), painted([255] * 3), quality=60),
}


@pytest.mark.parametrize("kind", SAVERS)
def test_ways_of_saving_objects(tmp_path, kind):
    save_image(tmp_path / "a.jpg")
    SAVERS[kind](tmp_path / "a_mask.png")
    assert picture(open_train(tmp_path, label_values="objects")) == NAMELESS


def test_blurred_edges(tmp_path):
    def smoothed(values):
        disc = cv2.circle(np.zeros((240, 320, 3), np.uint8), (160, 120), 100, values, -1)
        return cv2.resize(disc, (64, 48), interpolation=cv2.INTER_AREA)

    save_image(tmp_path / "a.png", np.zeros((48, 64), np.uint8))
    save_image(tmp_path / "a_mask.png", smoothed((255, 255, 255)))
    assert picture(open_train(tmp_path))[1:] == [("object", pytest.approx(np.pi * 400, rel=0.02))]
    two_classes = smoothed((255, 255, 255))
    two_classes[:, :24] //= 2
    for pixels in smoothed((255, 0, 100)), two_classes:
        save_image(tmp_path / "a_mask.png", pixels)
        with pytest.raises(InputError, match="nearest neighbour"):
            open_train(tmp_path)


@pytest.mark.parametrize(
    ("pixels", "cause"), [(painted() / 2, "whole numbers"), (np.stack([painted()] * 2), "one plane")]
)
def test_tiffs_that_are_no_labels(tmp_path, pixels, cause):
    save_image(tmp_path / "a.jpg")
    tifffile.imwrite(tmp_path / "a_mask.tif", pixels)
    with pytest.raises(InputError, match=cause):
        open_train(tmp_path)


@pytest.mark.parametrize(
    ("images", "objects"),
    [
        ([[1, 2, 3], [1, 2], [1]], True),
        ([[31, 7, 90], [4, 55, 12]], True),
        ([[1, 2, 255], [1, 2, 3]], True),
        ([[1, 1, 2], [2, 2, 1]], False),
        ([[1, 2], [1, 2], [2, 1]], False),
        ([[7], [12], [7, 12], [7]], False),
        ([[9, 30], [9, 41], [9, 17], [52]], False),
    ],
)
def test_objects_are_told_from_classes(tmp_path, images, objects):
    for n, values in enumerate(images):
        write_label_images(tmp_path, [str(n)], painted(values))
    train = open_train(tmp_path)
    assert train.categories.num_things == objects
    assert f"data.label_values={'classes' if objects else 'objects'}" in notes(train)
    assert open_train(tmp_path, label_values="classes" if objects else "objects").categories.num_things != objects


def test_all_splits_are_judged_together(tmp_path):
    write_label_images(tmp_path / "train", "ab", painted([1, 1, 2]))
    write_label_images(tmp_path / "val", "c", painted([1]))
    assert picture(open_training(DataConfig(root=tmp_path))[1]) == [("background", 688), ("class_1", 80)]


def test_binary_masks(tmp_path):
    write_label_images(tmp_path, values=painted([255] * 3))
    assert picture(train := open_train(tmp_path)) == NAMELESS and "connected part" in notes(train)
    assert picture(open_train(tmp_path, label_values="classes", class_names="ice")) == [
        ("background", 520),
        ("ice", 248),
    ]


@pytest.mark.parametrize("values", [[1, 2, 255], [1, 1, 255]])
def test_255_is_void(tmp_path, values):
    write_label_images(tmp_path, values=painted(values))
    assert sum(area for _, area in picture(open_train(tmp_path))) == 768 - 24


@pytest.mark.parametrize(
    ("name", "text", "values"),
    [
        ("classes.txt", "background\r\ncar\r\ndog\r\n", [1, 1, 2]),
        ("classes.txt", "car\ndog", [1, 1, 2]),
        ("labels.txt", "5 car\n9 dog", [5, 5, 9]),
        ("_classes.csv", "Pixel Value, Class\n0, background\n1, car\n2, dog", [1, 1, 2]),
        ("id2label.json", '{"0": "background", "3": "car", "4": "dog"}', [3, 3, 4]),
        ("data.yaml", "names: [background, car, dog]", [1, 1, 2]),
        ("class_dict.csv", "name,r,g,b\nbackground,0,0,0\ndog,9,9,9\ncar,200,0,0", COLORS),
        ("label_colors.txt", "200 0 0\tcar\n9 9 9\tdog", COLORS),
        ("labelmap.txt", "car:200,0,0\ndog:9,9,9", COLORS),
    ],
)
def test_lists_of_classes(tmp_path, name, text, values):
    write_label_images(tmp_path, values=painted(values))
    save_text(tmp_path / name, text, "utf-8-sig")
    assert picture(open_train(tmp_path)) == CLASS_MAP
    assert picture(open_train(tmp_path, stuff=["background"])) == PICTURE


def test_a_colour_means_one_class_in_every_file(tmp_path):
    write_label_images(tmp_path, "a", painted(COLORS))
    write_label_images(tmp_path, "b", painted([(9, 9, 9)] * 3))
    save_image(tmp_path / "images/c.jpg")
    save_palette(tmp_path / "masks/c.png", painted([1] * 3), lambda value: (9 * (value == 1),) * 3)
    train = open_train(tmp_path)
    assert picture(train, 1) == picture(train, 2) == [("background", 520), ("color_9_9_9", 248)]
    with pytest.raises(InputError, match="name:R,G,B"):
        open_train(tmp_path, class_names=["background", "car", "dog"])


def test_turned_photos(tmp_path):
    write_label_images(tmp_path)
    save_turned(tmp_path / "images/a.jpg", 6)
    assert is_lined_up(open_train(tmp_path))
    save_image(tmp_path / "masks/a.png", np.ascontiguousarray(np.rot90(painted())))
    assert is_lined_up(open_train(tmp_path))


def test_colours_in_tiffs(tmp_path):
    for name, colors in {"a": [(255, 255, 255), (0, 0, 255)], "b": [(255, 255, 255)]}.items():
        save_image(tmp_path / f"{name}.tif")
        tifffile.imwrite(tmp_path / f"{name}_label.tif", painted(colors))
    assert picture(open_train(tmp_path, label_values="classes"), 1) == [("background", 688), ("color_255_255_255", 80)]


@pytest.fixture
def judges_a_and_c(monkeypatch):
    """Of the label images a to d."""
    monkeypatch.setattr("upsnet.data.discovery.label_samples.JUDGED_IMAGES", (2, 2))


def blurred_mask():
    return cv2.GaussianBlur(painted([255] * 3), (5, 5), 0.8)


@pytest.mark.usefixtures("judges_a_and_c")
@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (painted([1] * 3), [1, 2, 255]),
        (painted([255] * 3), [255, 128, 1]),
        (painted([(200, 0, 0)] * 3), [(200, 0, 0), (0, 200, 0), (0, 0, 200)]),
        (blurred_mask(), [255, 128, 1]),
    ],
)
def test_a_value_in_a_file_that_was_not_judged_stops_with_the_line_that_names_it(tmp_path, usual, odd):
    write_label_images(tmp_path, "acd", usual)
    write_label_images(tmp_path, "b", painted(odd))
    ((file, text),) = descriptions(DataConfig(root=tmp_path), tmp_path / "d.yaml").items()
    with pytest.raises(InputError, match=r"b.png: holds the value") as error:
        open_train(tmp_path)
    text = text.replace("other_values: undecided", "other_values: ignore")
    save_text(file, text)
    train = open_train(file)
    assert picture(train, 1) == [("background", 520), ("object", 80)] and train.repairs == {"unknown_category": 1}
    line = str(error.value).split("`")[1].replace("NAME", "rare")
    save_text(file, text.replace("\nother_values:", f"\n  {line}\nother_values:"))
    assert "rare" in dict(picture(open_train(file), 1))
    assert ("object", 144) in picture(open_train(tmp_path, label_values="objects"), 1)


@pytest.mark.usefixtures("judges_a_and_c")
def test_a_rare_value_that_would_shift_a_list_stops(tmp_path):
    write_label_images(tmp_path, "acd", painted([1, 1, 2]))
    write_label_images(tmp_path, "b", painted([1, 2, 3]))
    with pytest.raises(InputError, match=r"b.png: holds the value 3"):
        open_train(tmp_path, class_names=["car", "dog", "cat"])


@pytest.mark.usefixtures("judges_a_and_c")
@pytest.mark.parametrize(
    ("usual", "odd", "areas"),
    [
        (painted([255] * 3), blurred_mask(), [24, 80, 144]),
        (painted([0]), painted([7] * 3), [24, 80, 144]),
        (painted(), painted([1, 2, 255]), [80, 144]),
    ],
)
def test_files_unlike_the_first_judged(tmp_path, usual, odd, areas):
    write_label_images(tmp_path, "acd", usual)
    write_label_images(tmp_path, "b", odd)
    train = open_train(tmp_path, label_values="objects")
    assert [area for _, area in picture(train, 1)[1:]] == pytest.approx(areas, abs=4) and not train.repairs


def test_class_names_names_objects_beside_a_list_of_several(tmp_path):
    write_label_images(tmp_path)
    save_text(tmp_path / "classes.txt", "car\ndog")
    assert picture(open_train(tmp_path, label_values="objects", class_names="cell"))[1] == ("cell", 24)
