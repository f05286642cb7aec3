"""From masks to polygons that cover exactly the same pixels.

Coordinates are continuous: pixel (0, 0) spans 0 to 1. A ring is a float [N, 2] array of (x, y) whose last point joins
its first. Seen with y downwards, the object lies to the right of every edge.
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Polygon:
    """One connected part of an object."""

    outer: np.ndarray
    holes: list[np.ndarray]


def trace(mask: np.ndarray, offset: tuple[int, int] = (0, 0)) -> list[Polygon]:
    """The parts of a bool [H, W] mask, outlined along pixel edges and moved by an (x, y) offset.

    No ring touches itself, so the polygons are valid in a GIS. Pixels that meet only at a corner are separate parts.
    After one pass over the mask it works on the runs within rows, so memory follows the outline's length.
    """
    stride = mask.shape[1] + 1  # a point (x, y) has the number y * stride + x
    sides = np.flatnonzero(np.diff(mask, axis=1, prepend=False, append=False))  # each run's left one, then its right
    if not len(sides):
        return []
    side_parts = np.repeat(_parts(sides[::2], sides[1::2], stride), 2)
    # Sides of one kind that lie above each other form a vertical edge. The outline turns at its top and its bottom.
    is_left = np.arange(len(sides)) % 2 == 0
    y, x = np.divmod(sides, stride)
    keys = (2 * x + is_left) * (len(mask) + 1) + y
    by_column = keys.argsort()
    breaks = np.flatnonzero(np.diff(keys[by_column]) != 1)
    ends = by_column[np.concatenate([[0], np.stack([breaks, breaks + 1], axis=1).ravel(), [-1]])]
    turns = sides[ends] + np.arange(len(ends)) % 2 * stride
    # In reading order, turns 2i and 2i + 1 share a horizontal edge. Two turns coincide where pixels meet at a corner:
    # this order keeps those pixels apart, and the swap joins them if they are of one part.
    order = (2 * turns + is_left[ends]).argsort()
    turns, parts = turns[order], side_parts[ends[order]]
    swapped = np.flatnonzero((turns[1:] == turns[:-1]) & (parts[1:] == parts[:-1]))
    order[swapped], order[swapped + 1] = order[swapped + 1], order[swapped]
    places = np.empty_like(order)
    places[order] = np.arange(len(order))

    points = np.stack(np.divmod(turns, stride)[::-1], axis=1).astype(float) + offset
    above_or_below, seen, polygons = places[order ^ 1].data, bytearray(len(turns)), dict[int, Polygon]()
    for start in range(0, len(turns), 2):
        ring, turn = [], start
        while not seen[turn]:
            seen[turn] = seen[turn ^ 1] = True
            ring += [turn, turn ^ 1]
            turn = above_or_below[turn ^ 1]
        if ring and parts[start] in polygons:  # a part's outer ring has its topmost edge, and so came first
            polygons[parts[start]].holes.append(points[ring[::-1]])
        elif ring:
            polygons[parts[start]] = Polygon(points[ring], [])
    return list(polygons.values())


def signed_area(ring: np.ndarray) -> float:
    """The area inside a ring: positive for an outer one, and negative for a hole."""
    x, y = (ring - ring[0]).T
    return float(x @ np.roll(y, -1) - y @ np.roll(x, -1)) / 2


def _parts(starts: np.ndarray, stops: np.ndarray, stride: int) -> np.ndarray:
    """For each of N runs, the first run of its connected part."""
    first, last = stops.searchsorted(starts - stride, "right"), starts.searchsorted(stops - stride)
    lower, upper = ranges(first, last)  # the pairs of runs that touch
    parts = np.arange(len(starts))
    while len(lower):
        np.minimum.at(parts, np.maximum(lower, upper), np.minimum(lower, upper))
        while not np.array_equal(parts, jumped := parts[parts]):
            parts = jumped
        apart = parts[lower] != parts[upper]
        lower, upper = parts[lower[apart]], parts[upper[apart]]
    return parts


def ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every pair of an index i and a number in `range(starts[i], stops[i])`, as two arrays."""
    counts = stops - starts
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) + (stops - counts.cumsum())[owners]
