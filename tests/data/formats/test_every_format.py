"""What holds for every reader: recognition, limits, fuzzing and linear growth."""

import json
import random
import sys

import numpy as np
import pytest

from tests.data import exports
from tests.data.exports import HEIGHT, open_train, picture, save_image, save_json
from tests.data.formats import samples
from tests.data.formats.samples import FORMATS, result, save_text, shape, task
from tests.data.test_fuzz import mutate
from upsnet.config import DataConfig
from upsnet.data.dataset.samples import TrainingSamples
from upsnet.data.opening import open_training
from upsnet.data.shapes import MAX_POINTS
from upsnet.errors import InputError
from upsnet.storage.ownership import PREDICTIONS_MARK

ROUNDS = [40, pytest.param(1500, marks=pytest.mark.slow)]
ODD_WORDS = ["nan", "inf", "-1", "1e400", "9" * 20, "2.5", "..", "", *"01é:,[]{&*!\0\\/~'\"# \n"]


@pytest.mark.parametrize("name", FORMATS)
def test_a_folder_with_every_format(tmp_path, name):
    for other, (write, _) in FORMATS.items():
        write(tmp_path / other, "ab")
    root = tmp_path / name if name == "label-images" else tmp_path
    assert picture(open_train(root, format=name)) == FORMATS[name][1]


@pytest.mark.parametrize("name", FORMATS)
def test_predictions_inside_the_data_are_not_labels(tmp_path, name):
    FORMATS[name][0](tmp_path, "ab")
    for other, (write, _) in FORMATS.items():
        write(tmp_path / "predicted" / other, "xyz")
        save_json(tmp_path / "predicted" / other / PREDICTIONS_MARK, {})
    save_json(tmp_path / "old/panoptic.json", exports.panoptic() | {"info": {"description": "Predictions of upsnet"}})
    save_image(tmp_path / "old/overlays/a.jpg")
    save_image(tmp_path / "old/panoptic/a.png", samples.painted())
    train = open_train(tmp_path)
    assert (train.layout, len(train)) == (name, 2)


@pytest.mark.parametrize("name", FORMATS)
def test_odd_names(tmp_path, name):
    stems = ["a b", "é.v2", "猫 [1]", "-1", "x" * 200]
    FORMATS[name][0](root := tmp_path / "my [test] set", stems)
    train = open_train(root, label_values="objects")
    assert sorted(train.info(i).path.stem for i in range(len(train))) == sorted(stems) and not train.repairs


@pytest.mark.parametrize("name", FORMATS)
def test_new_and_missing_images_are_noticed(tmp_path, name):
    for stems in "ab", "abc":
        FORMATS[name][0](tmp_path, stems)
        train = open_train(tmp_path)
        assert len(train) == len(stems)
    train.info(1).path.unlink()
    train = open_train(tmp_path)
    assert len(train) == 2 and (
        train.repairs == {"unreadable_image": 1} or "no image has that name" in samples.notes(train)
    )


def write_polygons(name, root, polygons):
    """One image whose objects are these polygons, each [N, 2] as fractions of its sides."""
    FORMATS[name][0](root)
    if name == "yolo":
        lines = (" ".join(map(str, [0, *points.ravel().tolist()])) for points in polygons)
        save_text(root / "labels/train/a.txt", "\n".join(lines))
    elif name == "labelme":
        shapes = [shape("a", points=(points * (32, 24)).tolist(), group_id=n // 2) for n, points in enumerate(polygons)]
        samples.write_labelme(root, shapes=shapes)
    else:
        results = [result("polygonlabels", "a", points=(points * 100).tolist()) for points in polygons]
        samples.write_label_studio(root, tasks=[task(results=results)])


@pytest.mark.parametrize("name", ["yolo", "labelme", "label-studio"])
def test_the_limit_on_points(tmp_path, name):
    write_polygons(name, tmp_path, [np.resize([0, 0, 1, 0, 1, 1], (MAX_POINTS + 1, 2))])
    with pytest.raises(InputError, match=r"1 of its 1 images(.|\n)*over 100,000 points"):  # it costs only its image
        open_train(tmp_path)


def work_to_open(root):
    """The number of lines that Python runs, which unlike time is the same on any machine."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        open_train(root, label_values="objects").read(0)
    finally:
        sys.settrace(previous)
    return count


def assert_linear(root, write, sizes):
    """Each of two equal steps in size adds the same work. If it grew as the square, the second would add 67% more."""
    for size in sizes:
        write(root / str(size), size)
    open_train(root / str(sizes[0]))  # imports and compiles what is needed, under other settings
    small, middle, large = (work_to_open(root / str(size)) for size in sizes)
    assert 0 < large - middle < 1.1 * (middle - small)


@pytest.fixture
def no_threads(monkeypatch):
    monkeypatch.setattr("upsnet.data.records._WORTH_THREADS", float("inf"))  # their work would not be counted


@pytest.mark.usefixtures("no_threads")
@pytest.mark.parametrize("name", FORMATS)
def test_work_grows_linearly_with_images(tmp_path, name):
    def write(root, count):
        FORMATS[name][0](root, [f"i{n}" for n in range(count)])

    assert_linear(tmp_path, write, [10, 20, 30])


@pytest.mark.usefixtures("no_threads")
@pytest.mark.parametrize("images", ["images", "{}/images", "{}"])
def test_work_grows_linearly_with_folders(tmp_path, monkeypatch, images):
    monkeypatch.setattr("upsnet.data.discovery.label_samples.JUDGED_IMAGES", (1, 1))

    def write(root, count):
        for folder in (f"clip{n}" for n in range(count)):
            place = f"images/{folder}" if images == "images" else images.format(folder)
            save_image(root / place / "0.jpg")
            labels = place.replace("images", "masks") if "images" in place else f"{place}_masks"
            save_image(root / labels / "0.png", samples.painted())

    assert_linear(tmp_path, write, [15, 30, 45])


@pytest.mark.usefixtures("no_threads")
@pytest.mark.parametrize("name", ["yolo", "labelme", "label-studio", "voc", "label-images"])
def test_work_grows_linearly_with_objects(tmp_path, name):
    def write(root, count):
        cells = np.arange(1, 193).reshape(12, 16)
        values = np.kron(cells * (cells <= count), np.ones((2, 2))).astype(np.uint8)
        if name == "voc":
            samples.write_voc(root, classes=np.minimum(values, 1), objects=values)
        elif name == "label-images":
            samples.write_label_images(root, values=values)
        else:
            square = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
            write_polygons(name, root, [(square + divmod(n, 12)) / (16, 12) for n in range(count)])

    assert_linear(tmp_path, write, [60, 120, 180])


def write_rich(name, root):
    """A data set that uses most of what its format has."""
    FORMATS[name][0](root, "ab")
    if name == "labelme":
        kinds = ("rectangle", "circle", "linestrip", "mask")
        mask = samples.as_base64(np.eye(6, dtype=np.uint8))
        shapes = [shape("a", points=[[3, 4], [8, 9]], shape_type=kind, mask=mask, group_id=1) for kind in kinds]
        samples.write_labelme(root, "b", [*shapes, shape("_background_", 4, 4, 6, 6, flags={"stuff": False})])
    elif name == "label-studio":
        results = [
            result("ellipselabels", "a", "e", x=50, y=50, radiusX=25, radiusY=9, rotation=30),
            result("rectanglelabels", "a", "r", x=5, y=5, width=25, height=9, rotation=30),
            result("bitmasklabels", "a", imageDataURL="data:image/png;base64," + samples.as_base64(samples.painted())),
        ]
        short = {"image": "/data/upload/1/0a1b2c3d-b.jpg", "label": [results[0]["value"]]}
        samples.write_label_studio(root, [], [task(), task("b.jpg", results), short])
    elif name == "voc":
        save_text(root / "labelmap.txt", "background:0,0,0::\ncar:128,128,128::\ndog:64,0,128::\n")
        save_text(root / "ImageSets/Segmentation/train.txt", "a\nb\n")
    elif name == "yolo":
        save_text(root / "list.txt", "./images/train/a.jpg\n./images/train/b.jpg\n")
        save_text(root / "data.yaml", "path: .\ntrain: [images/train]\nval: list.txt\nnames:\n  0: car\n  1: dog\n")
    elif name == "label-images":
        save_text(root / "_classes.csv", "Pixel Value, Class\n0, background\n1, a\n2, b\n3, c\n")


def spoil(content, suffix, rng):
    if suffix == ".json":
        mutate(document := json.loads(content), rng)
        return json.dumps(document).encode()
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(content) + 1)
        new = rng.randbytes(1) if suffix == ".png" else rng.choice(ODD_WORDS).encode()
        content = content[:at] + new + content[at + (1 if suffix == ".png" else rng.randrange(6)) :]
    return content


@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize("name", FORMATS)
def test_spoilt_files_give_a_sound_result_or_an_input_error(tmp_path, name, rounds):
    write_rich(name, tmp_path)
    files = sorted(file for file in tmp_path.rglob("*.*") if file.is_file() and file.suffix != ".jpg")
    config, sound = DataConfig(root=tmp_path, sizes=HEIGHT, holdout=0, max_unreadable=1), 0
    for seed in range(rounds):
        rng = random.Random(seed)
        file = rng.choice(files)
        whole = file.read_bytes()
        file.write_bytes(spoil(whole, file.suffix, rng))
        try:
            for split in filter(None, open_training(config)):
                for i in range(len(split)):
                    target = TrainingSamples(split, config, 0).draw(i)[0].target
                    assert (target.boxes[:, 2:] > target.boxes[:, :2]).all(), f"seed {seed}"
                    assert all(class_ < len(split.categories) for class_ in target.classes), f"seed {seed}"
            sound += 1
        except InputError as error:
            assert str(tmp_path) in str(error), f"seed {seed}"
        file.write_bytes(whole)
    assert sound > rounds / 2


@pytest.mark.parametrize("name", ["yolo", "yolo-list", "voc", "label-images"])
def test_an_exports_own_names_win_over_class_names(tmp_path, name):
    classes = samples.painted([1, 1, 2])
    if name.startswith("yolo"):
        samples.write_yolo(tmp_path, config="train: images/train" if name == "yolo" else None)
    elif name == "voc":
        samples.write_voc(tmp_path, classes=classes)
    else:
        samples.write_label_images(tmp_path, values=classes)
    if name != "yolo":
        save_text(tmp_path / "classes.txt", "car\ndog")
    train = open_train(tmp_path, class_names=["background", "dog", "car"], stuff=["background"])
    assert picture(train) == samples.PICTURE and "not `data.class_names`" in samples.notes(train)


@pytest.mark.parametrize("name", ["mapillary", "labelme", "label-studio", "voc", "yolo"])
def test_a_dropped_class_is_unlabelled(tmp_path, name):
    write, whole = FORMATS[name]
    write(tmp_path)
    found = picture(open_train(tmp_path, drop=["dog"], background=True))
    assert dict(found)["background"] == dict(whole).get("background", 0) + 24 and "dog" not in dict(found)
