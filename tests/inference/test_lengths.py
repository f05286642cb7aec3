import math

import cv2
import numpy as np
import pytest

from upsnet.structures.lengths import extent
from upsnet.structures.measures import perimeter

T = np.linspace(0, 1, 1500)
CURVES = {  # as complex points
    "line": 200 * T + 0j,
    "wave": 300 * T + 30j * np.sin(12 * T),
    "hook": 50 * np.exp(4.5j * T),
    "spiral": (25 + 70 * T) * np.exp(14j * T),
    "ring": 60 * np.exp(2j * np.pi * T),
    "loop": 220 * T + 65 * np.exp(2j * np.pi * T + 0.5j * np.pi),
    "eight": 110 * np.sin(2 * np.pi * T) + 45j * np.sin(4 * np.pi * T),
    "narrow eight": 190 * np.sin(2 * np.pi * T) + 30j * np.sin(4 * np.pi * T),
    "two loops": 300 * T + 55 * np.exp(4j * np.pi * T + 0.5j * np.pi),
}


def ribbon(points, width, pixel=(1, 1)):
    """The pixels whose centres lie within half the width of the points."""
    points = points - complex(points.real.min(), points.imag.min()) + (width + 4) * (1.03 + 1.01j)
    reach = np.arange(-math.ceil(width / 2) - 1, math.ceil(width / 2) + 2)
    x = np.rint(points.real / pixel[0]).astype(int)[:, None, None] + reach
    y = np.rint(points.imag / pixel[1]).astype(int)[:, None, None] + reach[:, None]
    x, y = np.broadcast_arrays(x.clip(0), y.clip(0))
    is_near = np.abs(x * pixel[0] + 1j * y * pixel[1] - points[:, None, None]) <= width / 2
    mask = np.zeros((y.max() + 1, x.max() + 1), bool)
    mask[y[is_near], x[is_near]] = True
    return mask


def tip_to_tip(points, width):
    return np.abs(np.diff(points)).sum() + width * (abs(points[0] - points[-1]) > 1)


@pytest.mark.parametrize("name", CURVES)
def test_curves_of_any_width_and_angle(name):
    for width in (3, 5, 8, 12):
        for degrees in (0, 7, 22, 45, 71):
            points = CURVES[name] * np.exp(1j * math.radians(degrees))
            mask, length = ribbon(points, width), tip_to_tip(points, width)
            # The grid gives a straight diagonal only some widths.
            drawn = mask.sum() / (length - 0.21 * width) if name == "line" else width
            assert extent(mask) == pytest.approx((length, drawn), rel=0.05), (width, degrees)


@pytest.mark.parametrize("name", ["line", "wave", "hook", "ring", "loop"])
def test_the_length_spans_the_gaps_where_others_cross(name):
    for width in (3, 7, 12):
        points = CURVES[name] * np.exp(0.4j)
        mask = ribbon(points, width)
        for share in (0.35, 0.7):
            mask[:, int(share * mask.shape[1]) :][:, :6] = False
        assert extent(mask) == pytest.approx((tip_to_tip(points, width), width), rel=0.05), width


@pytest.mark.parametrize("pixel", [(1, 2), (1.5, 1)])
def test_pixels_need_not_be_square(pixel):
    for name in ("line", "wave", "ring", "eight"):
        points = CURVES[name] * np.exp(1j)
        assert extent(ribbon(points, 8, pixel), pixel) == pytest.approx((tip_to_tip(points, 8), 8), rel=0.05), name
    disc = ribbon(np.zeros(1, complex), 80, pixel)
    assert (*extent(disc, pixel), perimeter(disc, pixel)) == pytest.approx((80, 80, 80 * math.pi), rel=0.03)


@pytest.mark.parametrize("shape", [(1, 1), (1, 2), (2, 2), (1, 50), (3, 100), (30, 30), (20, 60), (100, 20), (200, 12)])
def test_an_upright_rectangle_gives_its_sides(shape):
    assert extent(np.ones(shape, bool)) == pytest.approx((max(shape), min(shape)))


def test_discs_ovals_and_turned_rectangles_give_their_sides():
    for diameter in (12, 25, 90):
        assert extent(ribbon(np.zeros(1, complex), diameter)) == pytest.approx((diameter,) * 2, abs=0.9)
    grid = np.add.outer(1j * np.arange(-60, 60), np.arange(-60, 60)) + 0.3 + 0.2j
    for degrees in (10, 30, 45, 80):
        x, y = (turned := grid * np.exp(1j * math.radians(degrees))).real, turned.imag
        assert extent((abs(x) < 40) & (abs(y) < 15)) == pytest.approx((80, 30), rel=0.04)
        assert extent(np.hypot(x / 40, y / 20) < 1) == pytest.approx((80, 40), rel=0.04)


def test_a_wall_with_windows_is_no_ribbon():
    wall = np.tile(np.pad(np.zeros((20, 20), bool), 8, constant_values=True), (4, 6))
    assert extent(wall) == pytest.approx((216, 144))


def test_specks_pinholes_and_a_rough_edge_change_little():
    mask = np.pad(ribbon(CURVES["wave"], 10), 40)
    clean, random = extent(mask), np.random.default_rng(0)
    edge = mask & ~cv2.erode(mask.view(np.uint8), cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))).view(bool)
    mask &= random.random(mask.shape) > np.where(edge, 0.2, 0.005)
    mask[:2, :2] = True
    assert extent(mask) == pytest.approx(tuple(clean), rel=0.05)


def test_any_mask_has_a_length_and_a_width():
    random = np.random.default_rng(0)
    for _ in range(300):
        mask = random.random(random.integers(1, 40, 2)) < random.random()
        mask[0, 0] = True
        length, width = extent(mask, is_one_object=bool(random.integers(2)))
        assert 0 < width <= length < 4 * mask.size
