"""The interface that every label format fills in, tried through formats of the tests' own."""

import io
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.data.exports import HEIGHT, WIDTH, open_train, picture, polygon, save_image
from upsnet.data import shapes
from upsnet.data.formats import IGNORED, Crowd, Source, register_format, table
from upsnet.errors import InputError
from upsnet.structures.categories import VOID

EXAMPLE = Path(__file__).parents[2] / "examples/circle_format.py"


@pytest.fixture(autouse=True)
def no_other_formats(monkeypatch):
    monkeypatch.setattr(table, "_registered", {})


@pytest.fixture
def split_of(tmp_path):
    """Opens a data set of one image, whose labels a function adds."""

    def open_(label, **settings):
        save_image(tmp_path / "a.png")
        register_format(
            "own",
            lambda root: [Source("default", root / "a.png", (root,), details=(label.__name__,))],
            lambda source, listing: label(listing, listing.add_image(source.labels)),
        )
        return open_train(tmp_path, **settings)

    return open_


def test_the_example_is_found_through_the_plugin_variable_and_workers_need_no_plugin(tmp_path, monkeypatch):
    save_image(tmp_path / "images/a.png")
    (tmp_path / "train.circles.csv").write_text("image,class,x,y,radius\na.png,colony,12,12,8\na.png,dust,26,5,3\n")
    with pytest.raises(InputError, match="found no labels"):
        open_train(tmp_path)
    monkeypatch.setenv("UPSNET_PLUGINS", str(EXAMPLE))
    try:
        pickled = pickle.dumps(open_train(tmp_path))
    finally:
        del sys.modules[EXAMPLE.stem]
    table._registered.clear()
    split = pickle.loads(pickled)
    areas = dict(picture(split))
    assert split.layout == "circles" and not table._registered
    y, x = np.mgrid[:HEIGHT, :WIDTH] + 0.5
    assert (areas["colony"], areas["dust"]) == (
        (np.hypot(x - 12, y - 12) < 8).sum(),
        (np.hypot(x - 26, y - 5) < 3).sum(),
    )


def test_an_unknown_format_is_refused_with_the_known_ones(tmp_path):
    with pytest.raises(InputError, match=r"`data.format` is `cocoa`.*coco.*UPSNET_PLUGINS"):
        open_train(tmp_path, format="cocoa")


@pytest.mark.parametrize(("ordered", "expected"), [(False, [("a", 4), ("b", 96)]), (True, [("b", 100)])])
def test_paint_order(split_of, ordered, expected):
    def label(listing, image):
        listing.ordered = ordered
        image.add_polygons("a", [[(2, 2), (4, 2), (4, 4), (2, 4)]])
        image.add_polygons("b", np.array([polygon(0, 0, 10, 10)]))

    split = split_of(label, background=False)
    assert picture(split) == expected
    assert split.repairs == ({"hidden_object": 1} if ordered else {})


@pytest.mark.parametrize("seed", range(40))
def test_masks_and_crops_are_painted_as_arrays_would_be(seed):
    rng, (height, width) = np.random.default_rng(seed), (60, 17)
    expected, packed = np.zeros((height + 80, width + 80), int), []
    for _ in range(4):
        crop, (x, y) = (
            rng.random(rng.integers(1, [rng.choice([4, 30]), 20])) < 0.7,
            rng.integers(-12, [width + 3, height + 3]),
        )
        rle = {"size": [height, width], "counts": shapes.mask_runs(crop, (x, y), height, width)}
        if shape := shapes.pack(rle, None, height, width).shape:
            packed.append(shape)
        expected[40 + y :, 40 + x :][: crop.shape[0], : crop.shape[1]][crop] = len(packed) if shape else -1
    assert np.array_equal(shapes.paint(packed, None, height, width), expected[40:-40, 40:-40])


def test_a_label_image_with_every_meaning_and_shapes_on_top(split_of, tmp_path):
    values = np.zeros((HEIGHT, WIDTH), np.uint16)
    for row, value in enumerate([1, 2, 3, 4, 300]):
        values[row] = value
    save_image(tmp_path / "labels.png", values)

    def label(listing, image):
        listing.add_category("car", id=7, isthing=True)
        listing.add_category("road", isthing=False)
        image.add_label_image(tmp_path / "labels.png", {0: IGNORED, 1: 7, 2: Crowd("car"), 3: "road", 4: 99, 300: None})
        image.add_mask("car", np.ones((2, 2)), origin=(0, 2))
        image.add_box("car", (30, 0, 32, 3))

    split = split_of(label)
    assert picture(split) == [("car", 4), ("car", 32), ("car crowd", 32), ("road", 28)]
    assert split.repairs == {"unknown_category": 1} and split.num_boxes() == 1
    assert [(category.id, category.name) for category in split.categories] == [(8, "road"), (7, "car")]
    marked = split.read(0, mark_ignored=True)
    assert np.array_equal(marked.ids == 0, values == 300) and split.unlabelled_fraction == 1 / HEIGHT
    (box,) = np.flatnonzero((marked.classes == VOID) & marked.crowd) + 1
    assert np.argwhere(marked.ids == box).tolist() == [[2, 30], [2, 31]]  # the things in it are spared


def test_a_class_map_gives_an_object_for_each_connected_part(split_of, tmp_path):
    values = np.zeros((HEIGHT, WIDTH), np.uint8)
    values[:2, :2] = values[2:4, 2:4] = values[10:13, 10:13] = 1
    values[4:6, :5] = values[20:, :5] = 2
    save_image(tmp_path / "labels.png", values)

    def label(listing, image):
        image.add_label_image(tmp_path / "labels.png", {1: "cell", 2: "gel"}, components=True)

    assert picture(split_of(label, stuff="gel")) == [("cell", 8), ("cell", 9), ("gel", 30)]


def test_mask_files_are_watched_and_checked(split_of, tmp_path):
    def label(listing, image):
        image.add_mask_file("cell", tmp_path / "masks/0.png")

    for rows in (2, 3):
        save_image(tmp_path / "masks/0.png", np.repeat(np.arange(HEIGHT)[:, None] < rows, WIDTH, axis=1))
        assert ("cell", rows * WIDTH) in picture(split_of(label))
    save_image(tmp_path / "masks/0.png", np.ones((5, 5), bool))
    with pytest.raises(InputError, match="but its labels are 5x5"):
        split_of(label)


@pytest.mark.parametrize("name", ["b.png", "../../b.png", "C:\\photos\\b.png", "..", "a\0" + "é" * 300, "\udcff"])
def test_an_embedded_image_becomes_a_file_in_the_cache(split_of, tmp_path, monkeypatch, name):
    monkeypatch.setenv("UPSNET_CACHE", str(tmp_path / "cache"))
    Image.new("RGB", (9, 7), (1, 2, 3)).save(content := io.BytesIO(), "PNG")

    def label(listing, image):
        listing.assume("all is well (`data.format` says otherwise)")
        listing.add_image(name, content=content.getvalue()).add_polygons("a", [polygon(0, 0, 3, 3)])

    for _ in range(2):  # the second time, the cache has lost the image
        split = split_of(label)
        assert split.read(1).image.tolist() == [[[1, 2, 3]] * 9] * 7
        assert split.info(1).path.resolve().is_relative_to(tmp_path / "cache")
        assert "Assuming that all is well" in split.notes[0]
        split.info(1).path.unlink()
