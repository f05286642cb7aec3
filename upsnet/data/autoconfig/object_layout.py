"""How large the training objects are, how they lie in their images and which anchors fit them, from the index alone."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from pycocotools import mask as coco_mask

from upsnet.config import DataConfig
from upsnet.data.records import spread
from upsnet.data.split import Split
from upsnet.structures.batch import ANCHOR_STRIDES

_STRIDES = np.array(ANCHOR_STRIDES)
_MAX_BOXES = 2000  # that sizes after resizing are measured on
_MOST_UNLABELLED = 200  # objects that room is made for in one window, where not all are labelled
_TRIED_IMAGES, _TRIED_CROPS = 256, 16  # the second is per image


class ObjectLayout:
    """The N objects of a split whose boxes are known, in the order of their images."""

    def __init__(self, split: Split) -> None:
        table = split.segment_table()
        self._is_partial = split.is_partial
        self.shapes = split.image_sizes()  # [images, 2]: heights and widths
        self.counts = np.bincount(table.image[table.is_object], minlength=len(split))  # with or without a box
        known = table.is_object & (table.boxes[:, 2] > table.boxes[:, 0])
        self.image, self.classes, self.boxes = table.image[known], table.classes[known], table.boxes[known]

    @cached_property
    def sides(self) -> np.ndarray:
        """[N]: the square root of each box's area, in the original image."""
        return box_sides(self.boxes)

    def training_boxes(self, config: DataConfig) -> np.ndarray:
        """Return [M, 4]: the boxes of an even spread of the objects, at the middle training size."""
        chosen = slice(None, None, max(math.ceil(len(self.boxes) / _MAX_BOXES), 1))
        boxes = self.boxes[chosen] * resize_factors(self.shapes, config)[self.image[chosen], None]
        return boxes[(boxes[:, 2:] - boxes[:, :2]).min(axis=1) > 0]

    def busy(self, config: DataConfig, window: tuple[int, int] | None = None) -> int:
        """Count the objects in a busy image, or in a busy window of this height and width after resizing.

        Partial labels do not tell, so there it is at least as many as would cover half of it.
        """
        counts = self.counts[self.counts > 0]
        most = int(np.percentile(counts, 99, method="higher")) if len(counts) else 0
        tried = self._objects_in_windows(config, window, on_objects=True) if window else ()
        most = min(most, int(np.percentile(tried, 99, method="higher"))) if len(tried) else most
        if self._is_partial and len(boxes := self.training_boxes(config)):
            sides = np.median(self.shapes * resize_factors(self.shapes, config)[:, None], axis=0)
            room = np.minimum(sides, window or sides).prod() / np.median(box_sides(boxes)) ** 2
            most = max(most, min(int(room / 2), _MOST_UNLABELLED))
        return most

    def empty_fraction(self, config: DataConfig, crop: tuple[int, int] | None) -> float:
        """Return the fraction of random crops of this height and width, or of whole images, that hold no object."""
        tried = self._objects_in_windows(config, crop, on_objects=False) if crop else ()
        return float(np.mean(np.equal(tried if len(tried) else self.counts, 0)))

    def fraction_in_like_boxes(self, min_iou: float) -> float:
        """Return the fraction of the objects whose box overlaps another's by more than `min_iou`."""
        starts, alike = np.searchsorted(self.image, np.arange(len(self.shapes) + 1)), [np.zeros(1, bool)]
        for image in spread(np.unique(self.image).tolist(), _TRIED_IMAGES):
            boxes = self.boxes[starts[image] : starts[image + 1]][:_MAX_BOXES].astype(float)
            boxes[:, 2:] -= boxes[:, :2]
            alike.append((coco_mask.iou(boxes, boxes, np.zeros(len(boxes))) > min_iou).sum(axis=1) > 1)
        return float(np.concatenate(alike).mean())

    def grow_with_images(self) -> bool | None:
        """Return whether objects are larger in larger images, or None where the images' sizes are too alike to tell.

        They are in photos of one kind of scene by different cameras, and are not in cut-outs of one aerial survey.
        """
        images, rows = np.unique(self.image[self.sides > 0], return_inverse=True)
        own = np.log(self.shapes[images].min(axis=1))
        if len(images) < 6 or own.std() < 0.1:
            return None
        sides = np.bincount(rows, np.log(self.sides[self.sides > 0])) / np.bincount(rows)
        (slope, _), covariance = np.polyfit(own, sides, 1, cov=True)
        return bool(slope > 0.5) if abs(slope - 0.5) > 2 * math.sqrt(covariance[0, 0]) else None

    def _objects_in_windows(self, config: DataConfig, window: tuple[int, int], on_objects: bool) -> np.ndarray:
        """Count the objects whose centre is in each of some windows, which lie at random or around objects."""
        rng, factors, counts = np.random.default_rng(0), resize_factors(self.shapes, config), [np.zeros(0, int)]
        starts = np.searchsorted(self.image, np.arange(len(self.shapes) + 1))
        usable = (np.diff(starts) == self.counts) & (self.counts >= on_objects)
        for image in spread(np.flatnonzero(usable).tolist(), _TRIED_IMAGES):
            centres = self.boxes[starts[image] : starts[image + 1]].reshape(-1, 2, 2).mean(axis=1) * factors[image]
            sides = self.shapes[image, ::-1] * factors[image]
            half = np.minimum(window[::-1], sides) / 2
            if on_objects:
                middles = rng.choice(centres, _TRIED_CROPS).clip(half, sides - half)
            else:
                middles = rng.uniform(half, sides - half, (_TRIED_CROPS, 2))
            counts.append((np.abs(centres - middles[:, None]) <= half).all(axis=2).sum(axis=1))
        return np.concatenate(counts)


def resize_factors(shapes: np.ndarray, config: DataConfig) -> np.ndarray:
    """Return [N]: the factors by which the middle training size resizes images of [N, 2] heights and widths."""
    if config.scale:
        return np.full(len(shapes), config.scale)
    return np.minimum(np.median(config.sizes) / shapes.min(axis=1), config.max_size / shapes.max(axis=1))


def box_sides(boxes: np.ndarray) -> np.ndarray:
    """[N, 4] -> [N]: the square roots of the areas."""
    return np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(axis=1))


def anchor_overlaps(boxes: np.ndarray, sizes: Sequence[float], ratios: Sequence[float]) -> np.ndarray:
    """Return [N, 5]: the IoU of each box with its best anchor on each level, which is one of the nearest cell's."""
    extent = (boxes[:, 2:] - boxes[:, :2]).T[:, :, None, None]  # [xy, N, 1, 1]
    centre = (boxes[:, 2:] + boxes[:, :2]).T[:, :, None, None] / 2
    anchor = np.array(sizes)[:, None] * np.array(ratios) ** np.array([-0.5, 0.5]).reshape(2, 1, 1, 1)  # [xy, 1, 5, A]
    offset = np.abs(centre % _STRIDES[:, None] - _STRIDES[:, None] / 2)
    shared = np.clip((extent + anchor) / 2 - offset, 0, np.minimum(extent, anchor)).prod(axis=0)
    return (shared / (extent.prod(axis=0) + anchor.prod(axis=0) - shared)).max(axis=2)


def best_anchor_sizes(boxes: np.ndarray, ratios: Sequence[float]) -> list[int]:
    """Return the geometric series that covers the boxes best. The square root favours those covered worst."""
    series = [
        [round(first * growth**level) for level in range(len(_STRIDES))]
        for growth in (2, 1.8, 2.2, 1.6)
        for first in (6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48)
    ]
    return max(series, key=lambda sizes: np.sqrt(anchor_overlaps(boxes, sizes, ratios).max(axis=1)).mean().round(3))
