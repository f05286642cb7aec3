"""labelme."""

import numpy as np
import pytest

from tests.data.exports import HEIGHT, WIDTH, open_train, picture, save_image, save_json
from tests.data.formats.samples import (
    PICTURE,
    as_base64,
    is_lined_up,
    labelme_document,
    notes,
    painted,
    save_text,
    save_turned,
    shape,
    write_labelme,
)
from upsnet.config import DataConfig
from upsnet.data.opening import open_training
from upsnet.errors import InputError

RING = np.pad(np.zeros((2, 2), np.uint8), 2, constant_values=1)


@pytest.mark.parametrize(
    ("images", "labels", "written"),
    [
        ("{}", "{}", "{name}"),
        ("{}/day", "{}/day", "C:\\Users\\me\\{name}"),
        ("{}/photos", "{}/json", "..\\photos\\{name}"),
        ("images/{}", "annotations/{}", "/home/other/{name}"),
        ("{}/images", "{}/labels", "{name}"),
    ],
)
def test_layouts(tmp_path, images, labels, written):
    for split, stems in ("train", "ab"), ("val", "a"):
        for stem in stems:
            save_image(tmp_path / images.format(split) / f"{stem}.jpg")
            document = labelme_document(written.format(name=f"{stem}.jpg"))
            save_json(tmp_path / labels.format(split) / f"{stem}.json", document)
    train, val = open_training(DataConfig(root=tmp_path))
    assert (train.layout, len(train), len(val), train.repairs) == ("labelme", 2, 1, {})
    assert picture(train, 1) == picture(val) == PICTURE
    assert "val" in val.info(0).path.relative_to(tmp_path).parts and "not labelled" not in notes(train)


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ([shape("a", 2, 2, 6, 6), shape("b", 0, 0, 4, 24)], [("a", 8), ("b", 96)]),
        ([shape("a", 0, 0, 2, 2, group_id=0), shape("a", 4, 4, 6, 6, group_id=0)], [("a", 8)]),
        ([shape("a", 0, 0, 2, 2, group_id=1), shape("b", 4, 4, 6, 6, group_id=1)], [("a", 4), ("b", 4)]),
        (
            [shape("a", 0, 0, 4, 4, group_id=1), shape("b", 2, 0, 8, 4), shape("a", 6, 0, 10, 4, group_id=1)],
            [("a", 24), ("b", 16)],
        ),
        ([shape("a", 0, 0, 6, 6), shape("_background_", 2, 2, 4, 4)], [("a", 32)]),
        (
            [shape("a", points=[[8, 6], [2, 2]], shape_type="rectangle"), shape("b", 9, 9, 11, 11)],
            [("a", 24), ("b", 4)],
        ),
        ([shape("a", 2, 2, 8, 6, shape_type="rectangle"), shape("b", 9, 9, 11, 11)], [("a", 24), ("b", 4)]),
        ([shape("a", points=[[12, 12], [12, 22]], shape_type="circle")], [("a", pytest.approx(314, abs=5))]),
        ([shape("a", points=[[-9, 12], [40, 12]], shape_type="line")], [("a", pytest.approx(320, abs=32))]),
        ([shape("a", points=[[3, 4], [8, 9]], shape_type="mask", mask=as_base64(RING))], [("a", 32)]),
        ([shape("a", points=[[-2, 0], [3, 5]], shape_type="mask", mask=as_base64(RING))], [("a", 20)]),
        ([shape("a", 0, 0, 6, 6), shape("eye", points=[[3, 3]], shape_type="point")], [("a", 36)]),
        ([shape("a", 0, 0, 6, 6), shape("a", 8, 0, 9, 6, flags={"iscrowd": True})], [("a", 36), ("a crowd", 6)]),
    ],
)
def test_shapes(tmp_path, shapes, expected):
    write_labelme(tmp_path, shapes=shapes)
    *found, (_, background) = sorted(picture(open_train(tmp_path)), key=lambda pair: pair[0] == "background")
    assert found == expected and background + sum(area for _, area in found) == HEIGHT * WIDTH


@pytest.mark.parametrize("group", [None, 1])
def test_ignored_covered_and_faulty_shapes(tmp_path, group):
    shapes = [shape("a", 1, 1, 2, 2), shape("a", 0, 0, 6, 6, group_id=group), shape("__ignore__", 0, 4, 8, 8)]
    write_labelme(tmp_path, shapes=[*shapes, shape("a", points=[[20, 20], [22, 22]], group_id=group)])
    train = open_train(tmp_path)
    assert picture(train) == [("a", 24), ("background", 768 - 24 - 32 - 4)]
    assert train.repairs == {"hidden_object": 1, "bad_shape": 1}


def test_stuff_flags(tmp_path):
    write_labelme(tmp_path, shapes=[shape("road", 0, 0, 9, 9, flags={"stuff": True}), shape("car", 0, 0, 2, 2)])
    assert [(c.name, c.isthing) for c in open_train(tmp_path).categories] == [("road", False), ("car", True)]


@pytest.mark.parametrize("on_disk", [None, (HEIGHT // 2, WIDTH // 2, 3)])
def test_the_embedded_image_serves_if_the_file_is_gone_or_resized(tmp_path, on_disk):
    save_json(tmp_path / "a.json", labelme_document(imageData=as_base64(painted([(255, 255, 255)]))))
    if on_disk:
        save_image(tmp_path / "a.jpg", np.zeros(on_disk, np.uint8))
    before = sorted(tmp_path.iterdir())
    assert is_lined_up(train := open_train(tmp_path)) and picture(train) == PICTURE
    assert sorted(tmp_path.iterdir()) == before and "not labelled" not in notes(train)


def test_a_copied_file_goes_with_the_image_of_its_own_name(tmp_path):
    write_labelme(tmp_path, "ab")
    save_json(tmp_path / "b.json", labelme_document("a.jpg"))
    train = open_train(tmp_path)
    assert train.info(1).path == tmp_path / "b.jpg" and train.repairs == {"other_image_named": 1}


def test_images_without_a_file_are_not_labelled_yet(tmp_path):
    write_labelme(tmp_path)
    write_labelme(tmp_path, ["empty"], shapes=[])
    save_image(tmp_path / "later.jpg")
    save_json(tmp_path / "settings.json", {"theme": "dark"})
    train = open_train(tmp_path)
    assert len(train) == 2 and "later.jpg" in notes(train) and not train.repairs


def test_a_damaged_file_costs_only_its_image(tmp_path):
    write_labelme(tmp_path, "ab")
    save_text(tmp_path / "b.json", (tmp_path / "b.json").read_text()[:200])
    assert open_train(tmp_path).repairs == {"unreadable_image": 1}
    with pytest.raises(InputError, match=r"b\.json: not valid JSON"):
        open_train(tmp_path, max_unreadable=0)


@pytest.mark.parametrize("orientation", [3, 6])
def test_turned_photos(tmp_path, orientation):
    write_labelme(tmp_path)
    save_turned(tmp_path / "a.jpg", orientation)
    assert is_lined_up(open_train(tmp_path))


@pytest.mark.parametrize("other", ["train", "val/day"])
def test_a_missing_image_is_not_made_up_for_by_a_namesake(tmp_path, other):
    write_labelme(tmp_path / "train", "x")
    write_labelme(tmp_path / other, "a")
    write_labelme(tmp_path / "val/night", "ab")
    (tmp_path / "val/night/a.jpg").unlink()
    assert open_training(DataConfig(root=tmp_path))[1].repairs == {"unreadable_image": 1}


def test_images_may_be_elsewhere(tmp_path):
    write_labelme(tmp_path / "set")
    save_image(tmp_path / "mine/a.jpg")
    assert open_train(tmp_path / "set", train_images=tmp_path / "mine").info(0).path == tmp_path / "mine/a.jpg"


def test_spaces_and_accents_in_names_are_made_plain(tmp_path):
    write_labelme(tmp_path, shapes=[shape("café table", 0, 0, 2, 2), shape(" cafe\u0301\xa0table", 4, 4, 6, 6)])
    assert picture(open_train(tmp_path))[1:] == [("café table", 4)] * 2


@pytest.mark.parametrize(
    ("flags", "is_stuff"),
    [([True, False, False], False), ([True, None, None], False), ([True, False], False), ([True, True, False], True)],
)
def test_the_majority_says_what_is_stuff(tmp_path, flags, is_stuff):
    for n, flag in enumerate(flags):
        fields = {"flags": {} if flag is None else {"stuff": flag}, "group_id": 1}
        write_labelme(
            tmp_path, [str(n)], [shape("a", x, 0, x + 2, 2, **fields) for x in range(0, 15 if flag else 3, 3)]
        )
    train = open_train(tmp_path)
    assert {c.name: c.isthing for c in train.categories}["a"] != is_stuff
    assert f"{flags.count(True)} of its {len(flags)} objects" in notes(train)


@pytest.mark.parametrize(
    "others",
    [
        [shape("car", 20, 0, 22, 2, group_id=1), shape("car", 24, 0, 26, 2, group_id=1)],
        [shape("_background_", 0, 0, 6, 6)],
        [shape("_background_", 0, 0, 6, 6), shape("car", 2, 2, 9, 9)],
    ],
)
def test_a_dropped_shape_is_as_if_never_drawn(tmp_path, others):
    wall = [shape("wall", 0, 0, 16, 16, group_id=2), shape("wall", 0, 18, 9, 20, group_id=2)]
    write_labelme(tmp_path / "with", shapes=[*wall, shape("sign", 4, 4, 12, 12), *others])
    write_labelme(tmp_path / "without", shapes=[*wall, *others])
    dropped = open_train(tmp_path / "with", drop=["sign"], stuff=["wall"])
    assert np.array_equal(dropped.read(0).ids, open_train(tmp_path / "without", stuff=["wall"]).read(0).ids)


@pytest.mark.parametrize("seed", range(10))
def test_groups_and_erasers_agree_with_painting_in_order(tmp_path, seed):
    rng, canvas, shapes = np.random.default_rng(seed), np.full((HEIGHT, WIDTH), "background"), []
    for label in rng.choice([*"abcde", "_background_"], 12).tolist():
        x, y, width, height = rng.integers(1, 12, 4).tolist()
        shapes.append(shape(label, x, y, x + width, y + height, group_id=1))
        canvas[y : y + height, x : x + width] = label.strip("_")
    write_labelme(tmp_path, shapes=shapes)
    labelled = (train := open_train(tmp_path)).read(0)
    names = np.array(["void", *(train.categories[class_].name for class_ in labelled.classes)])
    assert np.array_equal(names[labelled.ids], canvas)
