"""Choosing the scale, the crops and the tiles from the objects' sizes and spacing. Lengths are in pixels."""

import math
from collections.abc import Callable

import numpy as np

from upsnet.config import DataConfig
from upsnet.data.autoconfig.object_layout import ObjectLayout, resize_factors
from upsnet.data.autoconfig.object_shapes import ObjectShapes

MOSTLY_EMPTY = 0.5  # of the random crops; from here on objects count as sparse

_MAX_ENLARGEMENT = 2
_LARGEST_SIZE = 3.2  # times `data.max_crop`
_LEAST_OBJECT = 2 / 3  # of `data.object_size`: what objects are enlarged to even in images beyond the largest size
_SMALL_OBJECT = 1 / 8  # of the image's shorter side
_SLENDER = 8  # an object's extent over its thickness; a disc has 2
_GOOD_THICKNESS, _LEAST_THICKNESS = 4.5, 2.5  # more costs steps, and gained nothing
_LONGEST = 0.75  # of a crop; longer objects are too seldom seen whole
_EMPTY_CROPS, _LEAST_OBJECT_CROPS = 0.25, 0.25  # the fraction of crops left empty, and that kept for rare classes
_DECODING_COST = 0.2  # of an image's pixel, in pixels of a crop, if decoding is to take a twentieth of a CPU's step
_MAX_CROPS_PER_IMAGE = 32


def fitted_sizes(objects: ObjectLayout, shapes: ObjectShapes, config: DataConfig, may_be_large: bool) -> list[int]:
    """Return three shorter sides at which the objects are large enough to learn."""
    own = objects.shapes.min(axis=1)
    if config.scale:
        size = max(round(config.scale * np.median(own)), 1)
    else:
        for_boxes = _size(objects.sides / own[objects.image], np.median(own), config, may_be_large)
        size = 32 * round(max(for_boxes, _size_for_thickness(objects, shapes, config)) / 32)
    return [size - size // 12, size, size + size // 12]


def fitted_scale(
    objects: ObjectLayout, shapes: ObjectShapes, config: DataConfig, has_no_up: Callable[[], bool]
) -> float | None:
    """Return the factor to resize all images by, or None where each is better resized to one size.

    A factor suits objects that have their size in pixels whatever the image's. Mixed image sizes show whether they do.
    Otherwise it is assumed of objects too small for the usual sizes, and of small ones that are seen from above.
    """
    own = np.median(objects.shapes.min(axis=1))
    fractions = objects.sides[objects.sides > 0] / own
    if not len(fractions) or (grow := objects.grow_with_images()):
        return None
    size = _size(fractions, own, config, may_be_large=True)
    is_tiny = config.object_size / np.median(fractions) > _LARGEST_SIZE * config.max_crop
    if grow is None and not is_tiny and not (np.median(fractions) < _SMALL_OBJECT and has_no_up()):
        return None
    size = max(size, _size_for_thickness(objects, shapes, config))
    return 1 if 0.87 < size / own < 1.15 else float(f"{size / own:.2g}")


def _size(fractions: np.ndarray, own: float, config: DataConfig, may_be_large: bool) -> float:
    """Return the shorter side for objects that measure these fractions of it, where the images' own is `own`."""
    wanted = config.object_size / np.median(fractions[fractions > 0]) if (fractions > 0).any() else 0
    largest = _LARGEST_SIZE * config.max_crop
    if may_be_large:
        largest = max(largest, min(wanted, own), _LEAST_OBJECT * wanted)
    return float(np.clip(min(wanted, _MAX_ENLARGEMENT * own), config.max_crop, largest))


def _size_for_thickness(objects: ObjectLayout, shapes: ObjectShapes, config: DataConfig) -> float:
    """Return the shorter side at which slender objects are thick enough to draw, or 0 if most objects are not slender.

    It is never above the images' own, which would add no detail. Long objects still fit into a crop if they can do so
    while they are visible at all.
    """
    if not len(shapes.image) or np.median(shapes.extent / shapes.thickness) < _SLENDER:
        return 0
    own = objects.shapes.min(axis=1)[shapes.image]
    thin, long = np.percentile(shapes.thickness / own, 25), np.percentile(shapes.extent / own, 90)
    size = max(min(_GOOD_THICKNESS / thin, _LONGEST * config.max_crop / long), _LEAST_THICKNESS / thin)
    return float(min(size, np.median(own), _LARGEST_SIZE * config.max_crop))


def enlargement_for_thinness(objects: ObjectLayout, shapes: ObjectShapes, config: DataConfig) -> float:
    """Return how many times larger images are kept for their objects' thickness than their boxes would need."""
    own = objects.shapes.min(axis=1)
    for_boxes = _size(objects.sides / own[objects.image], np.median(own), config, may_be_large=True)
    return min(_size_for_thickness(objects, shapes, config), float(np.median(config.sizes))) / for_boxes


def fitted_max_size(objects: ObjectLayout, size: int) -> int:
    """Return a cap on the longer side under which nearly all images reach the shorter side `size`."""
    elongation = np.percentile(objects.shapes.max(axis=1) / objects.shapes.min(axis=1), 95)
    return math.ceil(size * max(elongation, 5 / 3))


def fitted_crop(objects: ObjectLayout, config: DataConfig) -> list[int]:
    """Return a square crop. It is small where objects are tiny and sparse, as a large one would only cost time."""
    side = config.max_crop
    if len(objects.boxes) and objects.empty_fraction(config, (side, side)) >= MOSTLY_EMPTY:
        side = min(_whole_cells(max(4 * _long_side(objects, config), side / 2)), side)
    return [side, side]


def fitted_object_crops(objects: ObjectLayout, config: DataConfig) -> float:
    """Return the fraction of crops on objects that leaves a quarter of all empty, but some for rare classes."""
    if not objects.counts.any():
        return 0
    empty = max(objects.empty_fraction(config, config.crop), _EMPTY_CROPS)
    return round(max(1 - _EMPTY_CROPS / empty, _LEAST_OBJECT_CROPS), 2)


def fitted_crops_per_image(objects: ObjectLayout, config: DataConfig) -> int:
    """Return enough crops to make decoding cheap beside them, but no more than a typical image has room for."""
    if config.crop is None:
        return 1
    crops = objects.shapes.prod(axis=1) / math.prod(config.crop)
    room = np.median(crops * resize_factors(objects.shapes, config) ** 2)
    return int(np.clip(min(_DECODING_COST * crops.mean(), room), 1, _MAX_CROPS_PER_IMAGE))


def fitted_tile(objects: ObjectLayout, config: DataConfig) -> int | None:
    """Return the side of the tiles to predict in, or None where images of a fixed size are better taken whole.

    A tile is not much larger than a crop, as norms and attention see all of it, unless the objects need more room.
    """
    resized = objects.shapes.max(axis=1) * resize_factors(objects.shapes, config)
    whole = _whole_cells(np.percentile(resized, 95))
    for_objects = min(4 * _long_side(objects, config), _LARGEST_SIZE * config.max_crop)
    tile = _whole_cells(max(2 * max(config.crop), for_objects)) if config.crop else whole
    if config.scale:
        return min(tile, whole)
    return tile if 2 * tile < whole else None


def _long_side(objects: ObjectLayout, config: DataConfig) -> float:
    """Return the longer side of a large object's box, after resizing."""
    boxes = objects.training_boxes(config)
    return float(np.percentile((boxes[:, 2:] - boxes[:, :2]).max(axis=1), 99)) if len(boxes) else 0


def _whole_cells(length: float) -> int:
    """Round a length up to the pyramid's coarsest stride, so that nothing is padded."""
    return 32 * math.ceil(length / 32)
