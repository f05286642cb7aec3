"""Label Studio's own JSON."""

import numpy as np
import pytest

from tests.data.exports import HEIGHT, WIDTH, open_train, picture, save_image, save_json
from tests.data.formats.samples import (
    PICTURE,
    as_base64,
    is_lined_up,
    notes,
    painted,
    percent,
    result,
    save_turned,
    task,
    write_label_studio,
)
from upsnet.config import DataConfig
from upsnet.data.formats.brush import encode_brush
from upsnet.data.opening import open_training
from upsnet.errors import InputError

SQUARE = result("polygonlabels", "a", points=percent(0, 0, 4, 4))


@pytest.mark.parametrize(
    ("address", "file"),
    [
        ("/data/upload/3/0a1b2c3d-a.jpg", "images/0a1b2c3d-a.jpg"),
        ("/data/upload/3/0a1b2c3d-my_photo_1.jpg", "photos/my photo (1).jpg"),
        ("/data/local-files/?d=set%5Cday%201%5Ca.jpg", "day 1/a.jpg"),
        ("s3://bucket/set/a.jpg", "a.jpg"),
        ("https://example.com/a.jpg?signature=x/y", "images/a.jpg"),
        (f"data:image/png;base64,{as_base64(painted())}", "other.jpg"),
    ],
    ids=lambda text: text[:24],
)
def test_addresses(tmp_path, address, file):
    save_image(tmp_path / file)
    write_label_studio(tmp_path, [], [task(data={"photo": address, "camera": "left"})])
    train = open_train(tmp_path)
    assert (train.layout, picture(train), train.repairs) == ("label-studio", PICTURE, {})


def test_splits(tmp_path):
    for split in "train", "val":
        save_image(tmp_path / "images" / split / "a.jpg")
        save_json(tmp_path / f"{split}.json", [task("/data/upload/1/0a1b2c3d-a.jpg")])
    train, val = open_training(DataConfig(root=tmp_path))
    assert [split.info(0).path.parent.name for split in (train, val)] == ["train", "val"]


def test_json_min(tmp_path):
    values = [r["value"] | {"original_width": WIDTH} for r in task()["annotations"][0]["result"]]
    write_label_studio(tmp_path, tasks=[{"image": "a.jpg", "id": 1, "label": values[:2], "brush": values[2:]}])
    assert picture(open_train(tmp_path)) == PICTURE


CLEAR = f"data:image/png;base64,{as_base64(painted([(0, 0, 0, 255)]))}"


@pytest.mark.parametrize(
    ("results", "expected", "ignored"),
    [
        ([result("polygon", None, "x", points=percent(0, 0, 4, 4)), result("labels", "a", "x")], [("a", 16)], 0),
        ([result(kind, "a", "x", points=percent(0, 0, 4, 4)) for kind in ("polygon", "labels")], [("a", 16)], 0),
        ([result("polygonlabels", "a", "x", points=percent(0, y, 4, y + 2)) for y in (0, 4)], [("a", 8)] * 2, 0),
        ([result("bitmasklabels", "a", imageDataURL=CLEAR)], [("a", 80)], 0),
        ([result("ellipselabels", "a", x=50, y=50, radiusX=25, radiusY=25)], [("a", pytest.approx(151, abs=4))], 0),
        ([SQUARE, result("rectanglelabels", "a", x=50, y=50, width=25, height=25)], [("a", 16)], 48),
        ([SQUARE, result("polygon", None, points=percent(8, 8, 10, 10))], [("a", 16)], 4),
        ([SQUARE, result("keypointlabels", "eye", x=5, y=5, width=1), result("choices", "blurred")], [("a", 16)], 0),
    ],
)
def test_regions(tmp_path, results, expected, ignored):
    write_label_studio(tmp_path, tasks=[task(results=results)])
    *found, (_, background) = picture(open_train(tmp_path))
    assert found == expected and background + sum(area for _, area in found) + ignored == HEIGHT * WIDTH


def test_which_annotation_counts(tmp_path):
    square, whole = {"result": [SQUARE]}, task()["annotations"][0]
    annotations = {
        "a": [whole | {"updated_at": "2025-02"}, square | {"updated_at": "2025-01"}],
        "b": [whole | {"ground_truth": True}, square],
        "c": [whole, square | {"was_cancelled": True}],
        "d": [{"result": []}],
        "e": [],
    }
    tasks = [task(f"{stem}.jpg", annotations=chosen, predictions=[square]) for stem, chosen in annotations.items()]
    write_label_studio(tmp_path, annotations, tasks)
    train = open_train(tmp_path)
    assert [picture(train, i) for i in range(len(train))] == [PICTURE] * 3 + [[("background", 768)]]
    assert "e.jpg" in notes(train) and "ground truth" in notes(train)


def test_predictions_are_not_labels(tmp_path):
    write_label_studio(tmp_path, tasks=[task(annotations=[], predictions=[{"result": [SQUARE]}])])
    with pytest.raises(InputError, match="`predictions` are not taken as labels"):
        open_train(tmp_path)


@pytest.mark.parametrize(
    ("results", "cause"),
    [
        ([result("brushlabels", "a", rle=encode_brush(np.ones((3, 3))))], "not one of 32x24"),
        (
            [result("brushlabels", "a", rle=encode_brush(painted().T)) | {"original_width": 24, "original_height": 32}],
            "24x32",
        ),
        ([SQUARE | {"original_width": 100, "original_height": 20}], "its labels are 100x20"),
        ([SQUARE, SQUARE | {"to_name": "second"}], "several images"),
        ([result("vectorlabels", "a", vertices=[])], "is a vector"),
    ],
)
def test_regions_that_cannot_be_placed_cost_their_image(tmp_path, results, cause):
    write_label_studio(tmp_path, tasks=[task(results=results)])
    with pytest.raises(InputError, match=cause):
        open_train(tmp_path)


def test_percentages_fit_a_resized_copy(tmp_path):
    write_label_studio(tmp_path, tasks=[task(results=[SQUARE | {"original_width": 4033, "original_height": 3024}])])
    assert picture(open_train(tmp_path))[0] == ("a", 16)


@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_turned_photos_are_labelled_upright(tmp_path, orientation):
    write_label_studio(tmp_path)
    save_turned(tmp_path / "images/a.jpg", orientation)
    assert is_lined_up(train := open_train(tmp_path)) and picture(train) == PICTURE
