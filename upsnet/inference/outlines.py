"""From masks to polygons that cover exactly the same pixels.

Coordinates are continuous: pixel (0, 0) spans 0 to 1. A ring is a float [N, 2] array of (x, y) whose last point joins
its first. Seen with y downwards, the object lies to the right of every edge.
"""

from dataclasses import dataclass

import cv2
import numpy as np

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
    """The parts of a bool [H, W] mask, outlined along pixel edges and moved by an (x, y) offset.

    No ring touches itself, so the polygons are valid in a GIS. Pixels that meet only at a corner are separate parts.
    """
    parts = cv2.connectedComponents(np.pad(mask, 1).astype(np.uint8), connectivity=4)[1]
    filled = parts > 0
    up_left, up_right, down_left, down_right = filled[:-1, :-1], filled[:-1, 1:], filled[1:, :-1], filled[1:, 1:]
    # An outline turns where one or three of the four pixels around a point are set, and twice at a diagonal pair.
    saddles = (up_left == down_right) & (up_right == down_left) & (up_left != up_right)
    y, x = np.nonzero((up_left ^ up_right ^ down_left ^ down_right) | saddles)
    turns = 1 + saddles[y, x]
    y, x = np.repeat(y, turns), np.repeat(x, turns)
    # In reading order, turns 2i and 2i + 1 share a horizontal edge. In column order they share a vertical one.
    # At a saddle the outline keeps two pixels together if they are of one part, which decides the turn that goes up.
    swapped = np.where(up_left[y, x], parts[y, x] == parts[y + 1, x + 1], parts[y, x + 1] != parts[y + 1, x])
    index = np.arange(len(x))
    by_column = np.lexsort((np.where(swapped, -index, index), y, x))
    above_or_below = np.empty_like(index)
    above_or_below[by_column] = by_column[index ^ 1]

    points = np.stack([x, y], axis=1).astype(float) + offset
    partner, seen, polygons = above_or_below.tolist(), [False] * len(x), dict[int, Polygon]()
    for start in range(0, len(x), 2):
        ring, turn = [], start
        while not seen[turn]:
            seen[turn] = seen[turn ^ 1] = True
            ring += [turn, turn ^ 1]
            turn = partner[turn ^ 1]
        if not ring:
            continue
        # A ring starts with its top edge, which has the object below it, or above it if the ring is a hole.
        if below := parts[y[start] + 1, x[start] + 1]:
            polygons[below] = Polygon(points[ring], [])
        else:
            polygons[parts[y[start], x[start] + 1]].holes.append(points[ring[::-1]])
    return list(polygons.values())


def as_ring(polygon: Polygon, tolerance: float = 0) -> np.ndarray:
    """One ring for a format that has no holes: each hole is joined to the outside by a cut of no width.

    With a `tolerance` in pixels, the outline has fewer points and may stray about that far, but keeps its area.
    """
    ring = _for_labelling(polygon.outer, tolerance)
    for hole in sorted((_for_labelling(hole, tolerance) for hole in polygon.holes), key=lambda hole: hole[:, 1].min()):
        ring = _cut_to(ring, hole)
    return ring


def joined(rings: list[np.ndarray]) -> np.ndarray:
    """One ring for a format that has no parts: each is joined to a point nearby by a bridge of no width."""
    ring, *others = sorted(rings, key=len, reverse=True)
    for other in others:
        ring = _bridge_to(ring, other)
    return ring


def signed_area(ring: np.ndarray) -> float:
    """The area inside a ring: positive for an outer one, and negative for a hole."""
    x, y = (ring - ring[0]).T
    return float(x @ np.roll(y, -1) - y @ np.roll(x, -1)) / 2


def _for_labelling(ring: np.ndarray, tolerance: float) -> np.ndarray:
    if tolerance and (fewer := _simplified(ring, tolerance)) is not None:
        return fewer
    directions = np.sign(np.roll(ring, -1, axis=0) - ring)
    return ring + INSET * _turned_right(directions + np.roll(directions, 1, axis=0))


def _simplified(ring: np.ndarray, tolerance: float) -> np.ndarray | None:
    """The ring by Douglas and Peucker's method, or None if it is a rectangle or too small for that."""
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


def _cut_to(ring: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """Join a hole to the edge straight above it. That cut stays inside the object, where no tool can show it."""
    ends = np.roll(hole, -1, axis=0)
    top = int(np.argmin(hole[:, 1] + ends[:, 1]))
    edge = ends[top] - hole[top]
    start = hole[top] + edge * 0.25 / max(float(np.linalg.norm(edge)), 0.5)  # clear of corners and pixel centres
    is_left = ring[:, 0] <= start[0]
    crossed = np.flatnonzero(is_left != np.roll(is_left, -1))
    spans = ring[(crossed + 1) % len(ring)] - ring[crossed]
    hits = ring[crossed] + spans * ((start[0] - ring[crossed, 0]) / spans[:, 0])[:, None]
    above = np.flatnonzero(hits[:, 1] < start[1])
    if not len(above):  # simplifying has moved the hole over the edge
        return _bridge_to(ring, hole)
    nearest = above[np.argmax(hits[above, 1])]
    hit, after = hits[nearest], crossed[nearest] + 1
    return np.vstack([ring[:after], hit, start, np.roll(hole, -top - 1, axis=0), start, hit, ring[after:]])


def _bridge_to(ring: np.ndarray, other: np.ndarray) -> np.ndarray:
    here = _nearest(ring, other.mean(axis=0))
    there = _nearest(other, ring[here])
    return np.vstack([ring[: here + 1], other[there:], other[: there + 1], ring[here:]])


def _nearest(points: np.ndarray, point: np.ndarray) -> int:
    return int(np.argmin((points[:, 0] - point[0]) ** 2 + (points[:, 1] - point[1]) ** 2))
