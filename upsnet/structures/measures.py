"""The sizes and places of the segments of an id map, as plain Python numbers."""

import math
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from upsnet.structures.regions import Regions

PixelBox = tuple[int, int, int, int]  # x1 y1 x2 y2, so that `ids[y1:y2, x1:x2]` holds the segment


class Measure(NamedTuple):
    id: int
    area: int  # in pixels
    box: PixelBox


class Crop(NamedTuple):
    """A mask of which only a box is held."""

    mask: np.ndarray  # bool [h, w]
    left: int
    top: int

    @property
    def box(self) -> PixelBox:
        return self.left, self.top, self.left + self.mask.shape[1], self.top + self.mask.shape[0]

    @property
    def area(self) -> int:
        return int(np.count_nonzero(self.mask))

    def within(self, frame: PixelBox) -> np.ndarray:
        """Return the mask of a larger box."""
        mask = np.zeros((frame[3] - frame[1], frame[2] - frame[0]), bool)
        mask[self.top - frame[1] :, self.left - frame[0] :][: self.mask.shape[0], : self.mask.shape[1]] = self.mask
        return mask


def measure(ids: np.ndarray) -> list[Measure]:
    """Return the id, area and box of each segment in an [H, W] map, by id and without void."""
    regions = Regions(ids)
    rows = zip(regions.values.tolist(), regions.areas.tolist(), regions.boxes.astype(int).tolist(), strict=True)
    return [Measure(id_, area, tuple(box)) for id_, area, box in rows if id_]


def mask_in_box(ids: np.ndarray, id_: int, box: PixelBox) -> np.ndarray:
    """Return a segment's pixels within its box: bool [y2 - y1, x2 - x1]."""
    return ids[box[1] : box[3], box[0] : box[2]] == id_


def run_lengths(crop: np.ndarray, left: int, top: int, shape: tuple[int, ...]) -> dict[str, Any]:
    """Encode an image that is empty but for a bool crop at (left, top) as COCO's RLE. Only the crop costs time."""
    height, width = shape
    rows, columns = np.nonzero(np.diff(crop, axis=0, prepend=False, append=False))
    changes, repeats = np.unique((left + columns) * height + top + rows, return_counts=True)
    # A run that ends one column and begins the next is one run.
    counts = np.diff(changes[(repeats == 1) & (changes < height * width)], prepend=0, append=height * width)
    encoded = coco_mask.frPyObjects({"size": [height, width], "counts": counts.tolist()}, height, width)
    return {"size": [height, width], "counts": encoded["counts"].decode()}


def centroid(mask: np.ndarray) -> tuple[float, float]:
    """Return the (x, y) of a bool [H, W] mask's centre of mass. The first pixel's centre is (0.5, 0.5)."""
    x, y = (float(np.average(np.arange(len(sums)), weights=sums)) + 0.5 for sums in (mask.sum(0), mask.sum(1)))
    return x, y


def perimeter(mask: np.ndarray, pixel: tuple[float, float] = (1, 1)) -> float:
    """Measure a bool [H, W] mask's outline, holes included, by Crofton's formula in four directions.

    The result has the unit of `pixel`, a pixel's width and height. Adding up pixel edges would make a circle 27% too
    long.
    """
    padded, (width, height) = np.pad(mask, 1), pixel
    down, across = np.count_nonzero(padded[1:] != padded[:-1]), np.count_nonzero(padded[:, 1:] != padded[:, :-1])
    diagonal = np.count_nonzero(padded[1:, 1:] != padded[:-1, :-1])
    diagonal += np.count_nonzero(padded[1:, :-1] != padded[:-1, 1:])
    # Each direction's crossings count by the distance between its lines, and by the angles that it is nearest to.
    slope, spacing = math.atan2(height, width), width * height / math.hypot(width, height)
    return float(across * height * slope + down * width * (math.pi / 2 - slope) + diagonal * spacing * math.pi / 4) / 2
