"""Several exports in `data.root`, predictions among them, and the keys that rename, drop and ignore classes."""

import shutil

import numpy as np
import pytest

from tests.data.exports import PICTURE, WIDTH, instances, open_train, panoptic, picture, save_image, save_json, write
from upsnet.config import Config, DataConfig, load_config
from upsnet.config.loading import config_from_tree
from upsnet.data.dataset.samples import TrainingSamples
from upsnet.data.opening import open_training, open_training_as, open_validation
from upsnet.errors import InputError
from upsnet.storage.ownership import PREDICTIONS_MARK, open_output

INFO = {"info": {"description": "Predictions of upsnet 0.1.0"}}


def export(root, photos, split="train", make=instances, **changes):
    """An export whose images differ from each other, and are the same in every export that has their number."""
    write(root, make([f"{n}.jpg" for n in photos]) | changes, split, files=[])
    for n in photos:
        save_image(root / split / f"{n}.jpg", np.random.default_rng(n).integers(0, 256, (24, 32, 3), np.uint8))
    return root


def files(split):
    return sorted(f"{(path := split.info(i).path).parents[1].name}/{path.stem}" for i in range(len(split)))


def renamed(content, **new_names):
    return [c | {"name": new_names.get(c["name"], c["name"])} for c in content["categories"]]


def predict_into(folder, originals, monkeypatch):
    """What `upsnet predict` leaves: overlays and id maps that are named after the originals, and a list of them."""
    content = panoptic([f"{path.parent.name}/{path.name}" for path in originals]) | INFO
    write(folder / "draft", content, files=[])
    with open_output(folder) as output:
        save_json(output.claim("panoptic.json"), content)
        for path in originals:
            save_image(output.claim(f"overlays/{path.name}"))
            shutil.move(
                folder / f"draft/annotations/panoptic_train/{path.stem}.png", output.claim(f"panoptic/{path.stem}.png")
            )
    shutil.rmtree(folder / "draft")
    monkeypatch.chdir(originals[0].parents[1])


@pytest.mark.parametrize("place", ["", "out", "train"])
def test_the_users_labels_win_over_predictions_written_among_them(tmp_path, monkeypatch, place):
    before = open_train(export(tmp_path, [0, 1]))
    predict_into(tmp_path / place, sorted(tmp_path.glob("train/*.jpg")), monkeypatch)
    export(tmp_path / place / "coco", [0, 1], **INFO).joinpath(PREDICTIONS_MARK).touch()
    after = open_train(tmp_path)
    assert (after.identity, after.info(0).path) == (before.identity, tmp_path / "train/0.jpg")
    assert "These are not used" in after.notes[0]
    (tmp_path / place / ".upsnet-files").unlink()  # as after a copy that skips hidden files
    assert open_train(tmp_path).identity == before.identity


def test_predictions_are_labels_only_when_named_and_go_with_the_originals(tmp_path, monkeypatch):
    save_image(original := tmp_path / "photos/a.jpg")
    predict_into(tmp_path / "out", [original], monkeypatch)
    for split in (open_train(tmp_path / "out"), open_train(tmp_path, train_labels="out/panoptic.json")):
        assert (split.info(0).path, picture(split)) == (original, PICTURE) and "predictions" in split.notes[0]
    with pytest.raises(InputError, match=r"labels only when named.*`data.train_labels=.*out/panoptic.json`"):
        open_train(tmp_path)
    predict_into(tmp_path / "photos", [original], monkeypatch)
    with pytest.raises(InputError, match="labels only when named"):
        open_train(tmp_path / "photos")
    shutil.rmtree(tmp_path / "photos")
    with pytest.raises(InputError, match="no such file"):  # and no overlay stands in for it
        open_train(tmp_path / "out")


def test_exports_of_different_layouts_are_joined_by_class_name(tmp_path):
    a = export(export(tmp_path / "a", [0, 1]), [2], "val")
    b = export(tmp_path / "b", [3], make=panoptic, categories=renamed(instances(), car="Car", dog="fox"))
    c = export(tmp_path / "c", [4], "val")
    train, val = open_training(config := DataConfig(root=[a, b, c]))
    assert (files(train), files(val), train.name) == (["a/0", "a/1", "b/3"], ["a/2", "c/4"], "a/train+b/train")
    assert [category.name for category in train.categories] == ["road", "car", "dog", "fox"]
    assert picture(train, 2) == [*PICTURE[:2], ("fox", 24), PICTURE[3]] and "another export has: fox" in train.notes[0]
    assert val.info(0).id != val.info(1).id and open_validation(config, train.categories).identity == val.identity
    assert files(open_training_as(config, train.categories)) == files(train)


def test_an_image_in_several_exports_is_used_once_with_its_best_labels(tmp_path):
    own = instances(["0.jpg", "1.jpg"])["annotations"][:4]  # 1.jpg is not labelled yet
    a = export(export(tmp_path / "a", [0, 1], annotations=own), [2], "val")
    predicted = export(tmp_path / "p", [0, 1, 2, 3], **INFO)
    (predicted / PREDICTIONS_MARK).touch()
    for roots in ([a, predicted], [predicted, a]):
        train, val = open_training(DataConfig(root=roots))
        assert (files(train), files(val)) == (["a/0", "p/1", "p/3"], ["a/2"])


def test_added_predictions_leave_the_held_out_images_as_they_are(tmp_path):
    a, predicted = export(tmp_path / "a", range(10)), tmp_path / "p"
    export(predicted, range(5, 30), categories=renamed(instances(), dog="fox"), **INFO)
    (predicted / PREDICTIONS_MARK).touch()
    _, alone = open_training(DataConfig(root=a, holdout=0.4))
    train, val = open_training(DataConfig(root=[a, predicted], holdout=0.4, ask=False))
    assert files(val) == files(alone) and len(train) + len(val) == 30
    assert val.identity == alone.identity  # so that the two runs can be compared, despite the new class


def test_a_splits_name_is_for_the_exports_that_have_it(tmp_path):
    a, b = export(export(tmp_path / "a", [0], "day"), [1], "night"), export(tmp_path / "b", [2])
    assert files(open_train([a, b], train_split="night")) == ["a/1", "b/2"]
    with pytest.raises(InputError, match="names `dusk`"):
        open_train([a, b], train_split="dusk")
    with pytest.raises(InputError, match=r"`data.train_images` cannot be set"):
        open_train([a, b], train_images=a)


@pytest.mark.parametrize(
    ("text", "stored"), [("a", "a"), ("1.10", "1.10"), ("yes", "yes"), ("[a]", "a"), ("[a, 2024]", ["a", "2024"])]
)
def test_one_folder_stays_a_path_in_a_stored_config(text, stored):
    config = load_config("small_r18", [f"data.root={text}", "data.rename={a.b: c d}"])
    tree = config.model_dump(mode="json")
    assert (tree["data"]["root"], tree["data"]["rename"]) == (stored, {"a.b": "c d"})
    assert isinstance(config, Config) and config_from_tree(tree, "stored") == config


@pytest.mark.parametrize("make", [instances, panoptic])
@pytest.mark.parametrize(
    ("keys", "classes", "expected"),
    [
        ({"rename": {"dog": "fox"}}, ["road", "car", "fox"], [*PICTURE[:2], ("fox", 24), PICTURE[3]]),
        ({"rename": {"Dog": "car"}}, ["road", "car"], [("car", 24), *PICTURE[:2], PICTURE[3]]),
        ({"rename": {"dog": "it", "car": "it"}}, ["road", "it"], [("it", 24), ("it", 80), ("it", 144), PICTURE[3]]),
        (
            {"rename": {"dog": "car", "car": "dog"}},
            ["road", "dog", "car"],
            [("car", 24), ("dog", 80), ("dog", 144), PICTURE[3]],
        ),
        ({"rename": {"dog": "road"}}, ["road", "car"], [*PICTURE[:2], ("road", 416)]),
        ({"ignore": "car"}, ["road", "dog"], PICTURE[2:]),
        ({"ignore": "road"}, ["background", "car", "dog"], [("background", 4 * WIDTH), *PICTURE[:3]]),
        ({"drop": "road"}, ["background", "car", "dog"], [("background", 4 * WIDTH + 392), *PICTURE[:3]]),
        ({"rename": {"road": "background"}}, ["background", "car", "dog"], [("background", 520), *PICTURE[:3]]),
    ],
    ids=str,
)
def test_classes_are_renamed_merged_dropped_and_ignored_in_every_split(tmp_path, make, keys, classes, expected):
    export(export(tmp_path, [0], make=make), [1], "val", make=make)
    train, val = open_training(config := DataConfig(root=tmp_path, **keys))
    assert [category.name for category in train.categories] == classes
    assert picture(train) == picture(val) == picture(open_validation(config, train.categories)) == expected
    assert train.identity != open_train(tmp_path).identity
    assert not any("no class for" in note for note in val.notes)


def test_a_dropped_shape_uncovers_what_lies_under_it(tmp_path):
    split = open_train(export(tmp_path, [0]), drop="car")
    assert picture(split) == [("dog", 24), ("road", 616)]
    assert len(split.instances(0)) == split.segment_table().is_object.sum() == 1


@pytest.mark.parametrize("keys", [{"rename": {"dgo": "fox"}}, {"drop": "dgo"}, {"ignore": "dgo"}], ids=str)
def test_a_misspelt_class_is_refused(tmp_path, keys):
    with pytest.raises(InputError, match=rf"`data.{next(iter(keys))}` names `dgo`.* nearest are: dog"):
        open_train(export(tmp_path, [0]), **keys)


def test_dropping_every_class_is_refused(tmp_path):
    with pytest.raises(InputError, match="leave no class"):
        open_train(export(tmp_path, [0]), drop=["road", "car"], ignore="dog")


def test_objects_of_an_ignored_class_are_no_negatives_but_its_large_regions_hide_no_false_box(tmp_path):
    split = open_train(export(tmp_path, [0]), ignore=["car", "road"])
    assert sorted((item["area"], item["iscrowd"]) for item in split.instances(0)) == [(24, 0), (80, 1), (144, 1)]
    target = TrainingSamples(split, DataConfig(sizes=24, flip=False), 0).draw(0)[0].target
    assert sorted(target.ignored_boxes.tolist()) == [[2, 6, 12, 14], [16, 8, 28, 20]]
