"""Labels that would teach or score something wrong on one of two readings. Opening them stops and asks."""

import numpy as np
import pytest

from tests.data.exports import save_image, save_json
from upsnet.config import DataConfig
from upsnet.config.loading import config_from_tree
from upsnet.data.opening import open_training, open_validation
from upsnet.errors import InputError


def photos(folder, count, seed=0):
    for n in range(count):
        save_image(folder / f"{n}.png", np.random.default_rng([seed, n]).integers(0, 256, (24, 32, 3), np.uint8))


def coco(root, labels, split="train", listed=None, crowd=None):
    """An export with an image for each entry of `labels`, which names the classes of its objects."""
    listed = listed or sorted({name for each in labels for name in each})
    objects = [(n, place, name) for n, each in enumerate(labels) for place, name in enumerate(each)]
    content = {
        "images": [{"id": n, "file_name": f"{n}.png"} for n in range(len(labels))],
        "categories": [{"id": id_, "name": name} for id_, name in enumerate(listed, 1)],
        "annotations": [
            {"id": id_, "image_id": n, "category_id": 1 + listed.index(name), "iscrowd": int(name == crowd)}
            | {"segmentation": [[6 * place, 2, 6 * place + 5, 2, 6 * place + 5, 9, 6 * place, 9]]}
            for id_, (n, place, name) in enumerate(objects)
        ],
    }
    save_json(root / f"annotations/instances_{split}.json", content)
    photos(root / split, len(labels), seed=sum(f"{root.name}{split}".encode()))
    return root


def opened(root, **keys):
    return open_training(DataConfig(root=root, holdout=0, **keys))[0]


def yolo(root, empty_files):
    photos(root / "images", 10)
    (root / "labels").mkdir()
    for n in range(10 if empty_files else 4):
        (root / f"labels/{n}.txt").write_text("0 0.1 0.1 0.6 0.1 0.6 0.7\n" * (n < 4))


def labelme(root, empty_files):
    photos(root, 10)
    for n in range(10 if empty_files else 4):
        shapes = [{"label": "cat", "points": [[1, 1], [20, 1], [20, 15]]}] * (n < 4)
        save_json(root / f"{n}.json", {"shapes": shapes, "imagePath": f"{n}.png"})


def masks(root, empty_files):
    photos(root / "images", 10)
    for n in range(10 if empty_files else 4):
        save_image(root / f"masks/{n}.png", np.pad(np.full((8, 8), 255 * (n < 4), np.uint8), ((8, 8), (12, 12))))


@pytest.mark.parametrize("make", [lambda root: coco(root, [["cat"]] * 4 + [[]] * 6), lambda root: yolo(root, False)])
def test_many_images_without_annotations_are_asked_about(tmp_path, make):
    make(tmp_path)
    with pytest.raises(InputError, match=r"6 of its 10 images.*`data.skip_empty_images=true` if they are not labelled"):
        opened(tmp_path)
    assert [len(opened(tmp_path, skip_empty_images=skip)) for skip in (True, False)] == [4, 10]


@pytest.mark.parametrize(
    ("make", "empty_files", "kept"),
    [(yolo, True, 10), (labelme, True, 10), (labelme, False, 4), (masks, True, 10), (masks, False, 4)],
)
def test_a_format_that_tells_empty_from_unlabelled_decides(tmp_path, make, empty_files, kept):
    make(tmp_path, empty_files)
    train = opened(tmp_path)
    assert len(train) == kept and not any("have no labels" in note for note in train.notes)


def test_a_small_share_of_empty_images_and_a_split_of_images_alone_are_not_asked_about(tmp_path):
    coco(coco(tmp_path, [["cat"]] * 27 + [[]] * 3), [[]] * 5, "test", listed=["cat"])
    train = opened(tmp_path)
    assert len(train) == 30 and len(open_validation(DataConfig(root=tmp_path, val_split="test"), train.categories)) == 5


def test_unlabelled_validation_images_are_asked_about(tmp_path):
    coco(tmp_path, [["cat"], [], [], []], "val")
    with pytest.raises(InputError, match="3 of its 4 images"):
        open_validation(DataConfig(root=tmp_path), None)


def test_a_stored_run_goes_on_as_it_began(tmp_path):
    coco(tmp_path, [["cat"]] * 4 + [[]] * 6)
    stored = {"format_version": 1, "output": "run", "auto": [], "data": {"root": str(tmp_path), "holdout": 0}}
    train, _ = open_training(config_from_tree(stored, "a checkpoint").data)
    assert len(train) == 10 and any("6 of its 10 images" in note for note in train.notes)


def test_an_export_that_lacks_a_class_is_asked_about_unless_that_may_be_chance(tmp_path):
    cats = coco(tmp_path / "cats", [["cat"]] * 6)
    common, rare = (coco(tmp_path / f"dogs{n}", [["cat", "dog"]] * n + [["cat"]] * (6 - n)) for n in (5, 1))
    with pytest.raises(InputError, match=r"cats.* lacks classes that another export has: dog.*`data.ask=false`"):
        opened([common, cats])
    assert len(opened([common, cats], ask=False)) == len(opened([common, cats], drop=["dog"])) == 12
    assert any("lacks classes" in note for note in opened([rare, cats]).notes)


@pytest.mark.parametrize(
    ("val", "said", "answer"),
    [
        ([["cat"]] * 11 + [["dogs"]], "`data.rename={dogs: dog}`", {"rename": {"dogs": "dog"}}),
        ([["cat", "dog", "hound"]] * 3, "3 of its 9 segments", {"ignore": ["hound"]}),
    ],
)
def test_classes_that_the_model_lacks_are_asked_about(tmp_path, val, said, answer):
    coco(coco(tmp_path, [["cat", "dog"]] * 2), val, "val")
    with pytest.raises(InputError, match=said):
        opened(tmp_path)
    assert not any("has no class" in note for note in opened(tmp_path, **answer).notes)


def test_a_class_that_has_only_crowds_is_asked_about(tmp_path):
    coco(tmp_path, [["cat", "cat", "dog"]] * 3, crowd="dog")
    with pytest.raises(InputError, match="including every dog"):
        opened(tmp_path)
    counts = [opened(tmp_path, crowds_as_objects=on).segment_table().is_object.sum() for on in (True, False)]
    assert counts == [9, 6]


@pytest.mark.parametrize(
    ("classes", "meant"),
    [
        ("0: backgroud, 255: cat", "background"),
        ("0: Back Ground, 255: cat", "background"),
        ("0: background, 255: cat, 9: ingore", "ignore"),
        ("0: background, 255: backgrounds", None),
        ("0: _background_, 255: foreground", None),
    ],
)
def test_a_description_that_misspells_a_special_name_is_refused(tmp_path, classes, meant):
    masks(tmp_path, False)
    (file := tmp_path / "set.yaml").write_text(f"images: images\nlabels: masks\nclasses: {{{classes}}}\n")
    if meant:
        with pytest.raises(InputError, match=f"Write `{meant}` if that is meant"):
            opened(file)
    else:
        assert len(opened(file).categories) == 2
