import numpy as np
from PIL import ImageDraw

from upsnet.inference.drawing import class_color, draw
from upsnet.structures import Categories, Category

GREY = np.full((300, 300, 3), 128, np.uint8)


def test_touching_instances_are_tinted_and_told_apart(categories):
    ids = np.kron([[1, 2, 0]], np.ones((300, 100), np.int32))
    picture = draw(GREY, ids, np.array([2, 2]), categories).astype(int)
    first, border, second, void = picture[10, [50, 100, 150, 250]]
    assert first[0] > first[1] + 50 and second[0] > second[1] + 50  # the class is red
    assert border.sum() > max(first.sum(), second.sum()) + 150
    assert void[0] == void[1] == void[2] < 128
    assert (GREY == 128).all()


def test_each_class_is_named_and_tiny_objects_are_not_buried(categories, monkeypatch):
    written = []
    monkeypatch.setattr(ImageDraw.ImageDraw, "text", lambda self, place, text, **style: written.append(text))
    ids = np.full((300, 300), 401, np.int32)
    ids[100:200, 100:200] = np.kron(np.arange(1, 401).reshape(20, 20), np.ones((5, 5), int))
    draw(GREY, ids, np.array([3] * 400 + [0]), categories, np.full(401, 0.75))
    assert sorted(written) == ["[b]dog 75%", "sky"]


def test_no_segments_and_segments_without_pixels_draw(categories):
    void = np.zeros((300, 300), np.int32)
    assert np.array_equal(draw(GREY, void, np.zeros(0, int), categories), draw(GREY, void, np.array([2]), categories))


def test_classes_without_a_colour_get_distinct_ones():
    many = Categories(tuple(Category(n, f"{n}", True) for n in range(133)))
    assert len({class_color(many, n) for n in range(133)}) == 133
