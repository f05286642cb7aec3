"""The sizes and places of the segments of an id map, as plain Python numbers."""

import math

import numpy as np

from upsnet.data.regions import Regions

PixelBox = tuple[int, int, int, int]  # x1 y1 x2 y2, so that `ids[y1:y2, x1:x2]` holds the segment


def measure(ids: np.ndarray) -> list[tuple[int, int, PixelBox]]:
    """The id, area and box of each segment in an [H, W] map, by id and without void."""
    regions = Regions(ids)
    rows = zip(regions.values.tolist(), regions.areas.tolist(), regions.boxes.astype(int).tolist(), strict=True)
    return [(id_, area, tuple(box)) for id_, area, box in rows if id_]


def centroid(mask: np.ndarray) -> tuple[float, float]:
    """The (x, y) of a bool [H, W] mask's centre of mass. The first pixel's centre is (0.5, 0.5)."""
    x, y = (float(np.average(np.arange(len(sums)), weights=sums)) + 0.5 for sums in (mask.sum(0), mask.sum(1)))
    return x, y


def perimeter(mask: np.ndarray) -> float:
    """The length in pixels of a bool [H, W] mask's outline, holes included, by Crofton's formula in four directions.

    Adding up pixel edges would make a circle 27% too long.
    """
    padded = np.pad(mask, 1)
    straight = np.count_nonzero(padded[1:] != padded[:-1]) + np.count_nonzero(padded[:, 1:] != padded[:, :-1])
    diagonal = np.count_nonzero(padded[1:, 1:] != padded[:-1, :-1])
    diagonal += np.count_nonzero(padded[1:, :-1] != padded[:-1, 1:])
    return math.pi / 8 * float(straight + diagonal / math.sqrt(2))
