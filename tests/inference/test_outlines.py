import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask

from upsnet.inference.outlines import as_ring, joined, signed_area, trace
from upsnet.structures.measures import centroid, perimeter


def noise(seed):
    """Masks full of holes, islands and pixels that meet at a corner."""
    random = np.random.default_rng(seed)
    mask = random.random(random.integers(1, 16, 2)) < random.uniform(0.3, 0.9)
    mask[0, 0] = True
    return mask


def disc(radius):
    y, x = np.mgrid[: 2 * radius + 9, : 2 * radius + 9] + 0.5
    return np.hypot(x - radius - 4.2, y - radius - 4.7) < radius


def by_pycocotools(rings, shape):
    return coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects([r.ravel().tolist() for r in rings], *shape))) > 0


def by_pixel_centres(rings, shape):
    """The even-odd rule, slowly."""
    y, x = np.mgrid[: shape[0], : shape[1]] + 0.5
    inside = np.zeros(shape, bool)
    for ring in rings:
        for (x1, y1), (x2, y2) in zip(ring, np.roll(ring, -1, 0), strict=True):
            if y1 != y2:
                inside ^= ((y1 > y) != (y2 > y)) & (x < x1 + (y - y1) * (x2 - x1) / (y2 - y1))
    return inside


def test_outlines_cover_exactly_the_mask_and_never_touch_themselves():
    holes = 0
    for mask in map(noise, range(150)):
        polygons = trace(mask)
        rings = [ring for polygon in polygons for ring in (polygon.outer, *polygon.holes)]
        holes += len(rings) - len(polygons)
        assert np.array_equal(by_pixel_centres(rings, mask.shape), mask)
        assert sum(map(signed_area, rings)) == mask.sum()
        assert all(len(np.unique(ring, axis=0)) == len(ring) for ring in rings)
        assert len(polygons) == cv2.connectedComponents(mask.astype(np.uint8), connectivity=4)[0] - 1
    assert holes > 100


@pytest.mark.filterwarnings("ignore:__array__ implementation")  # inside pycocotools
def test_holes_and_parts_survive_being_joined_into_one_ring():
    for mask in map(noise, range(150)):
        rings = [as_ring(polygon) for polygon in trace(mask)]
        assert np.array_equal(by_pixel_centres(rings, mask.shape), mask)
        assert np.array_equal(by_pycocotools(rings, mask.shape), mask)
        assert np.array_equal(by_pycocotools([joined(rings)], mask.shape), mask)


def test_tools_that_round_down_and_fill_the_edge_get_the_same_pixels():
    mask = disc(20)
    mask[15:22, 12:19] = mask[28:30, 14:33] = False
    (ring,) = map(as_ring, trace(mask))
    picture = Image.new("1", mask.shape[::-1])
    ImageDraw.Draw(picture).polygon([*map(tuple, ring.tolist())], outline=1, fill=1)  # as labelme does
    assert np.array_equal(picture, mask)
    assert np.array_equal(cv2.fillPoly(np.zeros(mask.shape, np.uint8), [ring.astype(np.int32)], 1), mask)  # as YOLO


@pytest.mark.parametrize("radius", [5, 12, 60])
def test_simplifying_keeps_the_area_and_the_place(radius):
    mask = disc(radius)
    (polygon,) = trace(mask)
    ring = as_ring(polygon, tolerance=1)
    moments = cv2.moments(ring.astype(np.float32))
    assert len(ring) < len(polygon.outer) / 3
    assert moments["m00"] == pytest.approx(mask.sum(), rel=0.002)
    assert (moments["m10"] / moments["m00"], moments["m01"] / moments["m00"]) == pytest.approx(centroid(mask), abs=0.4)


def test_simplifying_takes_any_mask():
    for seed in range(100):
        for polygon in trace(noise(seed)):
            ring = as_ring(polygon, tolerance=seed % 4 + 0.5)
            area = sum(map(signed_area, [polygon.outer, *polygon.holes]))
            assert len(ring) >= 3 and signed_area(ring) == pytest.approx(area, rel=0.1)


@pytest.mark.parametrize("invert", [False, True])
def test_joining_four_times_the_holes_or_parts_handles_far_fewer_than_sixteen_times_the_points(invert, monkeypatch):
    """Work is counted as the values that NumPy searches or copies."""
    work = []

    def counting(real):
        def call(values, *rest, **options):
            work[-1] += values.size if isinstance(values, np.ndarray) else sum(map(np.size, values))
            return real(values, *rest, **options)

        return call

    for name in ("vstack", "concatenate", "flatnonzero", "argmin", "roll"):
        monkeypatch.setattr(np, name, counting(getattr(np, name)))
    for side in (12, 24):
        work.append(0)
        mask = np.tile(np.pad(np.zeros((2, 2), bool), 2, constant_values=True), (side, side)) ^ invert
        assert signed_area(joined([*map(as_ring, trace(mask))])) == pytest.approx(mask.sum(), rel=0.03)
    assert work[1] < 9 * work[0]


def test_a_disc_has_its_true_centre_and_perimeter():
    assert centroid(disc(40)) == pytest.approx((44.2, 44.7), abs=0.05)
    assert perimeter(disc(40)) == pytest.approx(2 * np.pi * 40, rel=0.01)
