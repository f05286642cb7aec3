"""From masks to polygons that cover exactly the same pixels, and on to the single rings that labelling tools take.

Coordinates are continuous: pixel (0, 0) spans 0 to 1. A ring is a float [N, 2] array of (x, y) whose last point joins
its first. Seen with y downwards, the object lies to the right of every edge.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import cv2
import numpy as np

from upsnet.data.shapes import MAX_PERIMETER, MAX_POINTS

# Many tools round a polygon's points down and then fill its edge pixels too, which would widen an outline that lies
# on pixel edges. One that lies this many pixels inside them is exact there, and where pixel centres decide.
INSET = 0.01
_SHORTEST_SIDE = 3  # pixels; a shorter edge is taken for a step in a slanted line


@dataclass(frozen=True)
class Polygon:
    """One connected part of an object."""

    outer: np.ndarray
    holes: list[np.ndarray]


def trace(mask: np.ndarray, offset: tuple[int, int] = (0, 0)) -> list[Polygon]:
    """Return the parts of a bool [H, W] mask, outlined along pixel edges and moved by an (x, y) offset.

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
    """Return the area inside a ring: positive for an outer one, and negative for a hole."""
    x, y = (ring - ring[0]).T
    return float(x @ np.roll(y, -1) - y @ np.roll(x, -1)) / 2


def _parts(starts: np.ndarray, stops: np.ndarray, stride: int) -> np.ndarray:
    """Return, for each of N runs, the first run of its connected part."""
    first, last = stops.searchsorted(starts - stride, "right"), starts.searchsorted(stops - stride)
    lower, upper = _ranges(first, last)  # the pairs of runs that touch
    parts = np.arange(len(starts))
    while len(lower):
        np.minimum.at(parts, np.maximum(lower, upper), np.minimum(lower, upper))
        while not np.array_equal(parts, jumped := parts[parts]):
            parts = jumped
        apart = parts[lower] != parts[upper]
        lower, upper = parts[lower[apart]], parts[upper[apart]]
    return parts


def _ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return every pair of an index i and a number in `range(starts[i], stops[i])`, as two arrays."""
    counts = stops - starts
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) + (stops - counts.cumsum())[owners]


def object_rings(
    mask: np.ndarray, corner: tuple[int, int], size: tuple[int, ...], tolerance: float = 0, join: bool = False
) -> list[np.ndarray]:
    """Return a ring for each part of a bool crop at an (x, y) corner, in an image of `size` (height, width).

    `tolerance` is that of `as_ring`. With `join`, one ring holds all the parts. Any that would be too long to train on
    is cut into bands.
    """
    rings = [as_ring(part, tolerance).clip(0, size[::-1]) for part in trace(mask, corner)]
    rings = [joined(rings)] if join and rings else rings
    if all(map(is_readable, rings)) or not (half := len(mask) // 2):
        return rings
    bands = (mask[:half], corner), (mask[half:], (corner[0], corner[1] + half))
    return [ring for band in bands for ring in object_rings(*band, size, tolerance, join)]


def as_ring(polygon: Polygon, tolerance: float = 0) -> np.ndarray:
    """Return a polygon as one ring, for a format that has no holes.

    Each hole is joined to the edge straight above it by a cut of no width, which stays inside the object. With a
    `tolerance` in pixels, the outline has fewer points and may stray about that far, but keeps its area.
    """
    outer = _for_labelling(polygon.outer, tolerance)
    if not polygon.holes:
        return outer
    holes = sorted((_for_labelling(hole, tolerance) for hole in polygon.holes), key=lambda hole: hole[:, 1].min())
    chain = _Chain([outer, *map(_from_the_top, holes)])
    starts = chain.firsts[1:-1]
    edges, hits = chain.edges_above(starts)
    is_cut = edges >= 0
    ends = np.empty_like(starts)
    ends[is_cut] = chain.insert(edges[is_cut], hits[is_cut])
    ends[~is_cut] = [_nearest(outer, chain.points[start]) for start in starts[~is_cut]]  # simplified over the edge
    return chain.bridged(ends, starts)


def joined(rings: list[np.ndarray]) -> np.ndarray:
    """Join rings into one by short bridges of no width, for a format that has no parts."""
    if len(rings) == 1:
        return rings[0]
    chain = _Chain(sorted(rings, key=len, reverse=True))
    points, by_y = chain.points, chain.points[:, 1].argsort(kind="stable")
    rows, bridges = points[by_y, 1], []
    for first, stop in pairwise(chain.firsts[1:].tolist()):
        middle, reach = points[first:stop].mean(axis=0), 8.0
        while True:  # search ever more rows for the nearest point of an earlier ring
            near = by_y[slice(*rows.searchsorted([middle[1] - reach, middle[1] + reach]))]
            near = near[near < first]
            if len(near) and math.dist(points[here := near[_nearest(points[near], middle)]], middle) <= reach:
                break
            reach *= 2
        bridges.append((here, first + _nearest(points[first:stop], points[here])))
    return chain.bridged(*np.transpose(bridges))


def is_readable(ring: np.ndarray) -> bool:
    """Return whether a ring is within the limits of our readers of labels, with room for rounding."""
    return len(ring) <= MAX_POINTS and np.abs(ring - np.roll(ring, 1, axis=0)).max(axis=1).sum() < 0.99 * MAX_PERIMETER


def shortened(ring: np.ndarray) -> np.ndarray:
    """Simplify a ring by a pixel, which may make it short enough for `is_readable`."""
    return cv2.approxPolyDP(ring.astype(np.float32), 1, closed=True)[:, 0].astype(float)


class _Chain:
    """Rings as linked points, so that joining two takes the same time however long they are.

    Points are known by their index, and an edge by the point that it starts from.
    """

    def __init__(self, rings: list[np.ndarray]) -> None:
        self.points = np.concatenate(rings)
        self.firsts = np.cumsum([0, *map(len, rings)])  # of each ring, and one past the last
        self._next = np.arange(1, len(self.points) + 1)
        self._next[self.firsts[1:] - 1] = self.firsts[:-1]

    def edges_above(self, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the nearest edge of an earlier ring straight above each of N points, or -1, and where it is met.

        The points are the first of their rings. Edges are sorted into columns of pixels, so each point meets few.
        """
        x, y = self.points.T
        edges = np.flatnonzero(x != x[self._next])
        spans = np.floor(np.sort([x[edges], x[self._next[edges]]], axis=0)).astype(int)
        columns, of_start = np.unique(np.floor(x[starts]), return_inverse=True)
        owners, crossed = _ranges(columns.searchsorted(spans[0]), columns.searchsorted(spans[1], "right"))
        order = crossed.argsort(kind="stable")
        edges, bounds = edges[owners[order]], crossed[order].searchsorted(np.arange(len(columns) + 1))
        (x1, y1), (x2, y2) = self.points[edges].T, self.points[self._next[edges]].T
        found, hits = np.full(len(starts), -1), self.points[starts]
        for number, (start, column) in enumerate(zip(starts.tolist(), of_start.tolist(), strict=True)):
            low = bounds[column]
            own = slice(low, low + edges[low : bounds[column + 1]].searchsorted(start))
            heights = y1[own] + (y2[own] - y1[own]) * ((x[start] - x1[own]) / (x2[own] - x1[own]))
            above = np.flatnonzero(((x1[own] <= x[start]) != (x2[own] <= x[start])) & (heights < y[start]))
            if len(above):
                nearest = above[heights[above].argmax()]
                found[number], hits[number, 1] = edges[low + nearest], heights[nearest]
        return found, hits

    def insert(self, edges: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Put [N, 2] points on these edges, and return their indices."""
        farthest_first = np.argsort(-np.linalg.norm(points - self.points[edges], axis=1), kind="stable")
        added = self._add(points)
        for edge, point in zip(edges[farthest_first].tolist(), added[farthest_first].tolist(), strict=True):
            self._next[point], self._next[edge] = self._next[edge], point
        return added

    def bridged(self, heres: np.ndarray, theres: np.ndarray) -> np.ndarray:
        """Return one ring that goes from each of `heres` to its point of `theres`, round that ring, and back."""
        copies = self._add(self.points[heres]), self._add(self.points[theres])
        following = self._next.data
        for here, there, here_again, there_again in np.transpose([heres, theres, *copies]).tolist():
            following[here_again], following[there_again] = following[here], following[there]
            following[here], following[there] = there_again, here_again

        def walk() -> Iterator[int]:
            point = 0
            while True:
                yield point
                point = following[point]

        return self.points[np.fromiter(walk(), int, len(self.points))]

    def _add(self, points: np.ndarray) -> np.ndarray:
        added = len(self.points) + np.arange(len(points))
        self.points, self._next = np.concatenate([self.points, points]), np.concatenate([self._next, added])
        return added


def _from_the_top(hole: np.ndarray) -> np.ndarray:
    """Return the ring, starting from a new point on its top edge that is clear of corners and of pixels' centres."""
    ends = np.roll(hole, -1, axis=0)
    top = int(np.argmin(hole[:, 1] + ends[:, 1]))
    edge = ends[top] - hole[top]
    return np.vstack([hole[top] + edge * 0.25 / max(math.hypot(*edge), 0.5), hole[top + 1 :], hole[: top + 1]])


def _nearest(points: np.ndarray, point: np.ndarray) -> int:
    return int(np.argmin((points[:, 0] - point[0]) ** 2 + (points[:, 1] - point[1]) ** 2))


def _for_labelling(ring: np.ndarray, tolerance: float) -> np.ndarray:
    if tolerance and (fewer := _simplified(ring, tolerance)) is not None:
        return fewer
    directions = np.sign(np.roll(ring, -1, axis=0) - ring)
    return ring + INSET * _turned_right(directions + np.roll(directions, 1, axis=0))


def _simplified(ring: np.ndarray, tolerance: float) -> np.ndarray | None:
    """Simplify a ring by Douglas and Peucker's method. Return None if it is a rectangle or too small."""
    following = np.roll(ring, -1, axis=0)
    is_step = np.abs(following - ring).sum(axis=1) < _SHORTEST_SIDE
    is_corner = ~is_step & ~np.roll(is_step, 1)
    # The line that a staircase stands for goes through the middle of each step.
    points = np.where(is_step[:, None], (ring + following) / 2, ring)[is_step | is_corner]
    if len(ring) == 4 or len(points) < 3:
        return None
    fewer = cv2.approxPolyDP(points.astype(np.float32), tolerance, closed=True)[:, 0].astype(float)
    if len(fewer) < 3 or signed_area(fewer) / signed_area(ring) < 0.5:
        return None
    # Chords lie inside a curve, so round objects would shrink. Moving all points outwards alike gives the area back.
    for _ in range(2):
        gradients = _turned_right(np.roll(fewer, 1, axis=0) - np.roll(fewer, -1, axis=0)) / 2  # of the area
        lengths = np.linalg.norm(gradients, axis=1, keepdims=True).clip(min=1e-9)
        fewer += gradients / lengths * (signed_area(ring) - signed_area(fewer)) / lengths.sum()
    return fewer


def _turned_right(vectors: np.ndarray) -> np.ndarray:
    return vectors[:, ::-1] * (-1, 1)
