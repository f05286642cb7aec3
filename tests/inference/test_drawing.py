import itertools

import numpy as np
import pytest
from PIL import ImageDraw

from upsnet.errors import InputError
from upsnet.structures.categories import Categories, Category
from upsnet.visualization import drawing
from upsnet.visualization.colors import class_colors
from upsnet.visualization.drawing import Style, draw

GREY = np.full((300, 300, 3), 128, np.uint8)
NOISE = np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8)
STRIPES = np.kron([[1, 2, 3, 0, 4]], np.ones((300, 60), np.int32))
BARE = Style(labels=False)


@pytest.fixture
def written(monkeypatch):
    texts = []
    monkeypatch.setattr(ImageDraw.ImageDraw, "text", lambda self, place, text, **style: texts.append(text))
    return texts


def named(*names):
    """Stuff has capitals. Ids follow the order given."""
    members = (Category(id_, name, name.islower()) for id_, name in enumerate(names))
    return Categories(tuple(sorted(members, key=lambda category: category.isthing)))


def colors_by_name(categories):
    return dict(zip((category.name for category in categories), class_colors(categories), strict=True))


def test_touching_instances_are_tinted_and_told_apart(categories):
    ids = np.kron([[1, 2, 0]], np.ones((300, 100), np.int32))
    picture = draw(GREY, ids, np.array([2, 2]), categories).astype(int)
    first, border, second, void = picture[10, [50, 100, 150, 250]]
    assert first[0] > first[1] + 50 and second[0] > second[1] + 50  # the class is red
    assert border.sum() > max(first.sum(), second.sum()) + 60
    assert (void == 128).all()
    assert (GREY == 128).all()


@pytest.mark.parametrize("color", [(255, 59, 59), (255, 238, 31), (0, 0, 142), (128, 128, 128)])
def test_neighbours_of_one_class_differ_in_colour(color):
    ids = np.kron([[1, 1, 2, 2], [3, 4, 4, 5], [3, 3, 5, 5]], np.ones((100, 75), np.int32))
    picture = draw(GREY, ids, np.zeros(5, int), Categories((Category(1, "cell", True, color),)), style=BARE)
    tints = [np.median(picture[ids == n], axis=0) for n in range(6) if n]
    for one, other in [(1, 2), (1, 3), (1, 4), (2, 4), (2, 5), (3, 4), (3, 5), (4, 5)]:
        assert np.linalg.norm(tints[one - 1] - tints[other - 1]) > 20, (one, other)


@pytest.mark.parametrize("style", [Style(), Style(outlines_only=True)])
def test_a_thin_line_shows_through_its_outline_and_caption(categories, style):
    ids = np.zeros((300, 300), np.int32)
    for row in range(100, 200, 10):
        ids[row : row + 3, 20:280] = 1
    dark, light = (draw(GREY + np.uint8(n), ids, np.array([2]), categories, np.ones(1), style) for n in (0, 100))
    assert (light.astype(int) - dark)[ids == 1].min() > 50 and (dark[99, 20:280] != 128).all()


def test_each_class_is_named_and_tiny_objects_are_not_buried(categories, written):
    ids = np.full((300, 300), 401, np.int32)
    ids[100:200, 100:200] = np.kron(np.arange(1, 401).reshape(20, 20), np.ones((5, 5), int))
    draw(GREY, ids, np.array([3] * 400 + [0]), categories, np.full(401, 0.75))
    assert sorted(written) == ["[b]dog 75%", "sky"]


def test_no_segments_and_segments_without_pixels_draw(categories):
    void = np.zeros((300, 300), np.int32)
    assert np.array_equal(draw(GREY, void, np.zeros(0, int), categories), draw(GREY, void, np.array([2]), categories))


def test_void_background_and_hidden_classes_keep_their_pixels():
    categories, classes = named("Background", "Road", "car", "a, b"), np.arange(4)
    for hide, drawn in [((), {2, 3, 4}), ("car", {2, 4}), (["a, b"], {2, 3}), (["Road, car"], {4})]:
        picture = draw(NOISE, STRIPES, classes, categories, style=Style(hide=hide, labels=False))
        assert set(STRIPES[(picture != NOISE).any(2)]) == drawn
    with pytest.raises(InputError, match=r"no class 'cra' to hide\. Did you mean 'car'"):
        draw(NOISE, STRIPES, classes, categories, style=Style(hide=["cra"]))


def test_opacity_goes_from_the_photo_to_the_colour(categories):
    def middle(**options):
        style = Style(labels=False, **options)
        picture = draw(NOISE, STRIPES, np.arange(4), categories, style=style, steady=True)
        assert (picture[:, 120, 0] > picture[:, 120, 1].astype(int) + 30).mean() > 0.9  # the outline is always there
        return picture[:, 130:170]

    assert (middle(opacity=1) == (200, 0, 0)).all()
    assert np.array_equal(middle(opacity=0), NOISE[:, 130:170])
    assert np.array_equal(middle(outlines_only=True), NOISE[:, 130:170])
    for opacity in (-0.1, 45, float("nan")):
        with pytest.raises(InputError, match="from 0 to 1"):
            Style(opacity)


def test_painting_in_bands_leaves_no_seam(categories, monkeypatch):
    ids = np.kron(np.random.default_rng(0).integers(0, 5, (20, 20)), np.ones((15, 15), np.int32))
    whole = draw(NOISE, ids, np.arange(4), categories)
    monkeypatch.setattr(drawing, "_BAND_PIXELS", 1)
    assert np.array_equal(draw(NOISE, ids, np.arange(4), categories), whole)


def test_the_legend_counts_what_is_drawn_and_keeps_off_the_objects(categories, written):
    style, ids = Style(hide="sky", labels=False, legend=True), STRIPES[:, ::-1] * (np.arange(300) < 200)[:, None]
    classes = np.array([1, 0, 2, 2])
    picture = draw(GREY, ids, classes, categories, style=style)
    assert [text for text in written if text] == ["car", "2", "stra\xdfe"]
    changed = (picture != draw(GREY, ids, classes, categories, style=Style(hide="sky", labels=False))).any(2)
    assert changed.any() and not (changed & (ids >= 3)).any()


@pytest.mark.parametrize("shape", [(1, 1), (2, 400), (400, 2), (40, 40), (150, 200)])
def test_any_number_of_classes_fits_any_picture(shape, written):
    many = named(*(f"class with a long name {n}" for n in range(133)))
    ids = np.resize(np.arange(134, dtype=np.int32), shape)
    picture = draw(np.zeros((*shape, 3), np.uint8), ids, np.arange(133), many, style=Style(legend=True))
    assert picture.shape == (*shape, 3) and (min(shape) < 40 or any(text.endswith(" more") for text in written))


def test_a_speck_in_a_large_picture_is_circled(categories):
    ids, black = np.zeros((1500, 1500), np.int32), np.zeros((1500, 1500, 3), np.uint8)
    ids[100:108, 100:108], ids[700:704, 700:704] = 1, 2
    for style, is_circled in ((Style(), True), (BARE, False)):
        assert draw(black, ids, np.array([2, 2]), categories, style=style)[702, 710:720].any() == is_circled


def test_classes_get_distinct_colours():
    assert len(set(class_colors(named(*(f"c{n}" for n in range(133)))))) == 133
    for seed in range(30):
        colors = np.array(class_colors(named(*(f"{kind}{seed}{n}" for n in range(5) for kind in "tS"))))
        assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(colors, 2)) > 55


def test_a_class_that_is_added_changes_no_colour():
    names = ["window", "Wall", "car", "Road", "door", "Sky", *(f"c{n}" for n in range(20))]
    whole = colors_by_name(named(*names))
    assert all(colors_by_name(named(*names[:count])).items() <= whole.items() for count in range(1, len(names)))
