"""Categories, stuff, crowds and the background class."""

import pytest

from tests.data.exports import (
    CAR,
    DOG,
    HEIGHT,
    PICTURE,
    RECTANGLES,
    ROAD,
    WIDTH,
    instances,
    open_train,
    panoptic,
    picture,
    rle,
    write,
)
from upsnet.config import DataConfig
from upsnet.data.opening import open_training, open_validation
from upsnet.errors import InputError


def renumbered(ids, order=slice(None)):
    content = instances()
    for category in content["categories"]:
        category["id"] = ids[category["id"]]
    for item in content["annotations"]:
        item["category_id"] = ids[item["category_id"]]
    return content | {"categories": content["categories"][order]}


def flagged(content, isthing):
    return content | {"categories": [category | {"isthing": isthing} for category in content["categories"]]}


def summary(split):
    return [(category.id, category.name, category.isthing) for category in split.categories]


def test_classes_are_matched_by_name_and_keep_each_files_ids(tmp_path):
    train = renumbered({CAR: 0, ROAD: 40, DOG: 90})
    train["categories"].insert(0, {"id": 7, "name": "dog", "isthing": 1})
    write(tmp_path, train)
    write(tmp_path, renumbered({CAR: 90, ROAD: 0, DOG: 5}, slice(None, None, -1)), "val")
    train, val = open_training(DataConfig(root=tmp_path))
    assert summary(train) == [(40, "road", False), (0, "car", True), (90, "dog", True)]
    assert summary(val) == [(0, "road", False), (90, "car", True), (5, "dog", True)]
    assert picture(train) == picture(val) == PICTURE
    assert summary(open_validation(DataConfig(root=tmp_path), train.categories)) == summary(val)


def test_a_class_that_val_lacks_does_not_share_an_id(tmp_path):
    write(tmp_path, instances())
    val = renumbered({ROAD: ROAD, CAR: DOG, DOG: 9}, slice(2))
    write(tmp_path, val | {"annotations": val["annotations"][:3]}, "val")
    ids = [category.id for category in open_training(DataConfig(root=tmp_path))[1].categories]
    assert ids[:2] == [ROAD, DOG] and len(set(ids)) == 3


def test_classes_that_the_model_lacks_are_ignored_or_refused(tmp_path, caplog):
    write(tmp_path, instances())
    val = instances()
    val["categories"][2]["name"] = "wolf"
    write(tmp_path, val, "val")
    assert picture(open_training(DataConfig(root=tmp_path))[1]) == [p for p in PICTURE if p[0] != "dog"]
    assert "ignored: wolf" in caplog.text
    val["categories"][1]["name"] = "auto"
    write(tmp_path, val, "val")
    with pytest.raises(InputError, match=r"model lacks \(auto, wolf\)"):
        open_training(DataConfig(root=tmp_path))


@pytest.mark.parametrize("isthing", [None, 0])
@pytest.mark.parametrize("make", [instances, panoptic])
def test_without_meaningful_flags_all_are_things_and_the_log_says_so(tmp_path, caplog, make, isthing):
    caplog.set_level("WARNING", "upsnet")
    write(tmp_path, flagged(make(), isthing))
    split = open_train(tmp_path)
    assert [c.name for c in split.categories if c.isthing] == ["road", "car", "dog"]
    assert picture(split) == [("background", 4 * WIDTH), *PICTURE]
    (message,) = caplog.messages
    assert "`data.stuff" in message and "`data.background" in message

    caplog.clear()
    split = open_train(tmp_path, stuff=["Road"])
    assert (split.categories.num_stuff, picture(split), caplog.messages) == (1, PICTURE, [])


def test_a_misspelt_stuff_class_is_refused(tmp_path):
    write(tmp_path, instances())
    with pytest.raises(InputError, match=r"`data.stuff` names `raod`.* nearest are: road"):
        open_train(tmp_path, stuff=["raod"])


def test_stuff_only(tmp_path, caplog):
    content = flagged(instances(), 0)
    del content["annotations"][1]
    write(tmp_path, content)
    split = open_train(tmp_path)
    assert split.categories.num_things == 0 and split.instances(0) == []
    assert "no objects are learnt" in caplog.text and "`data.stuff" in caplog.text
    assert picture(open_train(tmp_path, stuff=["road", "car", "dog"])) == [("car", 144), ("dog", 24), ("road", 472)]


def test_masks_that_are_all_marked_as_crowds_are_objects(tmp_path, caplog):
    content = instances()
    for item, (_, *box) in zip(content["annotations"], RECTANGLES, strict=True):
        item.update(segmentation=rle(*box), iscrowd=1)
    write(tmp_path, content)
    split = open_train(tmp_path)
    assert picture(split) == PICTURE and not any(item["iscrowd"] for item in split.instances(0))
    assert "`data.crowds_as_objects=false`" in caplog.text
    kept = picture(open_train(tmp_path, crowds_as_objects=False))
    assert [name for name, _ in kept] == ["car crowd", "car crowd", "dog crowd", "road crowd"]


def test_a_class_of_crowds_alone_is_never_silently_untrained(tmp_path, caplog):
    content = instances()
    content["annotations"][3]["iscrowd"] = 1
    write(tmp_path, content)
    assert ("dog crowd", 24) in picture(open_train(tmp_path))
    assert "including every dog" in caplog.text and "`data.crowds_as_objects=true`" in caplog.text
    assert picture(open_train(tmp_path, crowds_as_objects=True)) == PICTURE


def test_crowds_keep_the_order_of_the_file(tmp_path):
    content = panoptic()
    segments = content["annotations"][0]["segments_info"]
    segments[1:3] = [segments[2] | {"iscrowd": 1}, segments[1] | {"iscrowd": 1}]
    write(tmp_path, content)
    labelled = open_train(tmp_path, crowds_as_objects=False).read(0)
    assert [(labelled.ids == i + 1).sum() for i in labelled.crowd.nonzero()[0]] == [144, 80]


@pytest.mark.parametrize("make", [instances, panoptic])
def test_things_only_get_a_background_in_training_and_scoring(tmp_path, make):
    content = flagged(make(["a.jpg", "empty.jpg"]), 1)
    content["annotations"] = [item for item in content["annotations"] if item["image_id"] == 1]
    write(tmp_path, content)
    write(tmp_path, content, "val")
    train = open_train(tmp_path)
    for split in (train, open_validation(DataConfig(root=tmp_path), train.categories)):
        assert picture(split) == [("background", 4 * WIDTH), *PICTURE]
        assert picture(split, 1) == [("background", HEIGHT * WIDTH)]
    without = open_train(tmp_path, background=False)
    assert (without.categories.num_stuff, picture(without), picture(without, 1)) == (0, PICTURE, [])


def test_a_background_beside_other_stuff_follows_the_model_into_scoring(tmp_path):
    write(tmp_path, instances())
    write(tmp_path, instances(), "val")
    categories = open_train(tmp_path, background=True).categories
    assert picture(open_validation(DataConfig(root=tmp_path), categories)) == [("background", 4 * WIDTH), *PICTURE]


def test_a_users_own_background_class_does_not_take_void(tmp_path):
    content = instances()
    content["categories"][0]["name"] = "background"
    write(tmp_path, content)
    assert picture(open_train(tmp_path))[0] == ("background", 392)


def test_joined_splits_share_classes_by_name(tmp_path):
    write(tmp_path, instances(), "day")
    night = renumbered({ROAD: 2, CAR: 1, DOG: 3})
    night["categories"][2]["name"] = "fox"
    write(tmp_path, night, "night")
    split = open_train(tmp_path, train_split="day+night")
    assert [c.name for c in split.categories] == ["road", "car", "dog", "fox"]
    assert len({c.id for c in split.categories}) == 4
    assert (picture(split, 0), picture(split, 1)) == (PICTURE, [*PICTURE[:2], ("fox", 24), PICTURE[3]])
    assert split.info(0).label_name != split.info(1).label_name
