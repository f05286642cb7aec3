import io
import json
import multiprocessing
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask

import upsnet
from tests.inference.test_outlines import by_pixel_centres
from tests.inference.test_writers import scene
from tests.storage.full_disk import size_limit
from upsnet.inference import coco_format
from upsnet.inference.coco_format import json_pieces
from upsnet.inference.prediction import Prediction
from upsnet.visualization import drawing

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # inside pycocotools


@pytest.fixture
def found(photo, categories):
    return Prediction(
        photo, scene(*photo.shape[:2]), np.array([0, 2, 2, 3]), np.float32([1, 0.9, 0.8, 0.7]), categories
    )


@pytest.fixture
def nothing(photo, categories):
    return Prediction(photo, np.zeros(photo.shape[:2], np.int32), np.zeros(0, int), np.zeros(0), categories)


def test_masks_polygons_and_json_hold_each_segments_pixels(found):
    expected = found.ids == np.arange(1, 5)[:, None, None]
    assert np.array_equal(np.array(found.masks), expected) and np.array_equal([*found.masks], expected)
    assert np.array_equal(found.masks[-1], expected[3]) and np.array_equal(found.masks[1:3], expected[1:3])
    outlined, encoded, bare = (json.loads(found.to_json(shapes)) for shapes in ("polygons", "rle", None))
    for n, mask in enumerate(expected):
        for parts in (map(vars, found.polygons[n]), outlined["segments"][n]["polygons"]):
            rings = [np.array(ring) for part in parts for ring in (part["outer"], *part["holes"])]
            assert np.array_equal(by_pixel_centres(rings, mask.shape), mask)
        assert np.array_equal(coco_mask.decode(encoded["segments"][n]["rle"]), mask)
    car = {"id": 2, "category_id": 7, "name": "car", "isthing": True, "score": 0.9, "box": [5, 5, 31, 33], "area": 163}
    assert (bare["format_version"], bare["height"], bare["width"], bare["segments"][1]) == (1, 75, 105, car)
    with pytest.raises(ValueError, match="'polygons', 'rle' or None"):
        found.to_json("boxes")


def test_an_image_with_nothing_in_it_has_all_of_those(nothing):
    assert (np.array(nothing.masks).shape, nothing.polygons) == ((0, 75, 105), [])
    assert json.loads(nothing.to_json())["segments"] == []
    assert np.array_equal(Image.open(io.BytesIO(nothing._repr_png_())), nothing.image)


def test_save_goes_by_the_suffix_and_never_leaves_a_part(found, tmp_path):
    path = found.save(tmp_path / "new/a.PNG", legend=True)
    assert np.array_equal(Image.open(path), found.draw(legend=True))
    assert Image.open(found.save(str(tmp_path / "a.jpeg"))).format == "JPEG"
    assert found.save(tmp_path / "a.json", shapes="rle").read_text() == found.to_json("rle")
    with pytest.raises(ValueError, match=r"a\.txt: end the name in"):
        found.save(tmp_path / "a.txt")
    before = path.read_bytes()
    with size_limit(100), pytest.raises(OSError):
        found.save(path)
    assert path.read_bytes() == before and [*path.parent.iterdir()] == [path]


def test_a_notebook_shows_a_large_prediction_shrunk(found):
    image, ids = (values.repeat(20, 0).repeat(20, 1) for values in (found.image, found.ids))
    large = Prediction(image, ids, found.classes, found.scores, found.categories)
    assert Image.open(io.BytesIO(large._repr_png_())).size == (800, 571)


def test_json_in_pieces_is_json_whole(monkeypatch):
    monkeypatch.setattr(coco_format, "ROWS_AT_A_TIME", 2)
    rows = np.arange(10).reshape(5, 2) / 3
    lazy = {"a": iter([{'"': rows, "none": rows[:0]}, iter([]), {}]), "b": {"c": [1, None, "\xe9"]}}
    whole = {"a": [{'"': rows.tolist(), "none": []}, [], {}], "b": {"c": [1, None, "\xe9"]}}
    assert "".join(json_pieces(lazy)) == json.dumps(whole)


def test_drawing_and_outlining_take_a_few_bytes_a_pixel(categories, monkeypatch):
    monkeypatch.setattr(drawing, "_BAND_PIXELS", 1 << 15)
    ids = np.ones((1400, 1400), np.int32)
    ids[50::100, 50::100] = np.arange(2, 198).reshape(14, 14)
    found = Prediction(np.zeros((*ids.shape, 3), np.uint8), ids, np.array([0] + [2] * 196), np.ones(197), categories)
    for work in (found.draw, found.to_json, lambda: found.to_json("rle")):
        tracemalloc.start()
        try:
            work()
            assert tracemalloc.get_traced_memory()[1] < 4.5 * ids.size
        finally:
            tracemalloc.stop()


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_worker_forked_after_several_threads_predicts_on_one_and_returns_the_result(weights, photo):
    def work():
        torch.set_num_threads(1)
        results.put(predictor(photo))

    fork, threads = multiprocessing.get_context("fork"), torch.get_num_threads()
    results, worker = fork.Queue(), fork.Process(target=work)
    torch.set_num_threads(2)
    try:
        predictor = upsnet.load(weights, "cpu")
        expected = predictor(photo)
        worker.start()
        assert (results.get(timeout=120).ids == expected.ids).mean() > 0.99
    finally:
        torch.set_num_threads(threads)
        if worker.pid:
            worker.kill()
            worker.join()
