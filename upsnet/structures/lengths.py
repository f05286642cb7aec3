"""How long and how wide an object is, from its outline.

A compact object is measured as with callipers. A slender one is taken for a ribbon, whose outline runs along it twice,
however it bends, branches or closes. That needs no skeleton, and so is quick and has no spurs to prune.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np

_SLENDER = 4  # times its greatest thickness: the least length of a ribbon
_SPECK = 0.05  # of the largest part's area
_LONGEST_GAP = 0.25  # of the visible length
_END = 0.6  # widths that a round end adds to the outline, beyond the way to its tip and back
_MOST_PIXELS = 1 << 22  # a larger mask is probed for its thickness on a coarser grid
_MOST_CORNERS = 2000  # an outline with more is not searched for gaps


class Extent(NamedTuple):
    length: float
    width: float


def extent(mask: np.ndarray, pixel: tuple[float, float] = (1, 1), *, is_one_object: bool = True) -> Extent:
    """Measure a bool [H, W] mask whose pixels have the (width, height) `pixel`, in the unit of those.

    A compact object gives the sides of the smallest rectangle around it. A slender one gives the length along its
    middle from tip to tip, with all branches, and its mean width. If it `is_one_object`, the length spans short gaps.
    """
    scale, pitch = np.array(pixel, float), math.sqrt(pixel[0] * pixel[1])
    padded = np.pad(mask, 1).view(np.uint8)
    thickness = _thickness(padded)
    parts, holes, area, hollow = _outlines(padded, thickness)
    hull = cv2.convexHull(np.concatenate(parts))
    straight = _callipers(hull, area + hollow, scale)
    is_solid = area > 0.4 * cv2.contourArea(hull)
    is_perforated = len(holes) > 2 and area > 0.5 * cv2.contourArea(hull)  # like a wall with windows
    if is_perforated or (is_solid and area < _SLENDER * thickness**2):
        return straight

    # Fewer points do away with the pixels' steps, and with roughness that is small beside the object.
    rings = [cv2.approxPolyDP(ring, max(1, 0.15 * thickness), closed=True)[:, 0] * scale for ring in parts + holes]
    area, open_parts = area * pitch**2, max(len(parts) - len(holes), 0)
    # The rings pass through pixels' centres, and so lie half a pixel inside the object.
    length = (sum(float(_edge_lengths(ring).sum()) for ring in rings) + math.pi * pitch * (len(parts) - len(holes))) / 2
    length -= min(_END * open_parts * area / length, length / 2)
    gaps = _gaps(rings[: len(parts)], _LONGEST_GAP * length, pitch) if is_one_object else 0
    width = area / length
    if straight.width < 1.5 * width and straight.length < 1.1 * (length + gaps):
        return Extent(straight.length, min(straight.width, area / max(straight.length - gaps, length / 2)))
    if holes and (across := _mean_chord(padded, rings, scale, width)) < width:
        # Where a ribbon crosses itself, it hides some length of its area, and twice that of its outline.
        length, width = min(2 * area / across - length, 1.5 * length), across
    elif gaps:
        width = _mean_chord(padded, rings, scale, width)
        length = min(length, area / width)  # slanted cuts add to the outline, but not to the area
    return Extent(length + gaps, width)


def _thickness(mask: np.ndarray) -> float:
    """Return the diameter in pixels of the largest disc that fits into a uint8 mask with an empty border."""
    step = math.ceil(math.sqrt(mask.size / _MOST_PIXELS))
    coarse = np.pad(mask[::step, ::step], 1) if step > 1 else mask
    return max(1, step * (2 * float(cv2.distanceTransform(coarse, cv2.DIST_L2, 5).max()) - 1))


def _outlines(mask: np.ndarray, thickness: float) -> tuple[list[np.ndarray], list[np.ndarray], float, float]:
    """Return the contours of a mask's parts and holes, without specks and pinholes, its area, and that of the holes."""
    contours, hierarchy = cv2.findContours(mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE)
    parents = hierarchy[0, :, 3]
    is_hole, steps = parents >= 0, np.array([len(contour) * (len(contour) > 1) for contour in contours])
    areas = np.array(list(map(cv2.contourArea, contours))) + np.where(is_hole, -steps, steps) / 2 + 1  # Pick's theorem
    is_part = ~is_hole & (areas >= min(_SPECK * areas.max(), thickness**2))
    is_hole &= is_part[parents] & (areas > thickness**2 / 16)
    parts, holes = ([contours[index] for index in np.flatnonzero(chosen).tolist()] for chosen in (is_part, is_hole))
    hollow = float(areas[is_hole].sum())
    return parts, holes, float(areas[is_part].sum()) - hollow, hollow


def _callipers(hull: np.ndarray, area: float, scale: np.ndarray) -> Extent:
    """Return the sides of the smallest rectangle around the hull of pixels' centres, once that has grown to `area`.

    An upright edge lies half a pixel beyond the centres, but a slanted one all but touches them.
    """
    points = hull[:, 0]
    spans, lacking = float(np.ptp(points, axis=0).sum()), max(area - cv2.contourArea(hull), 0)
    side = min((math.sqrt(spans**2 + 4 * lacking) - spans) / 2, 1)
    grown = points[:, None] + side / 2 * np.array([(-1, -1), (-1, 1), (1, -1), (1, 1)])
    width, length = sorted(cv2.minAreaRect((grown.reshape(-1, 2) * (scale / scale.max())).astype(np.float32))[1])
    return Extent(length * float(scale.max()), width * float(scale.max()))


def _edge_lengths(ring: np.ndarray) -> np.ndarray:
    return np.linalg.norm(np.roll(ring, -1, axis=0) - ring, axis=1)


def _gaps(parts: list[np.ndarray], longest: float, pitch: float) -> float:
    """Add up the shortest bridges that join the parts' rings, apart from those over `longest`."""
    if len(parts) == 1 or sum(map(len, parts)) > _MOST_CORNERS:
        return 0
    points, owners = np.concatenate(parts), np.repeat(np.arange(len(parts)), list(map(len, parts)))
    nearest, newest, total = np.full(len(points), np.inf), 0, 0.0
    for _ in parts[1:]:  # Prim's method
        points, nearest, owners = (values[owners != newest] for values in (points, nearest, owners))
        nearest = np.minimum(nearest, np.linalg.norm(points[:, None] - parts[newest], axis=2).min(axis=1))
        newest, gap = owners[nearest.argmin()], float(nearest.min()) - pitch
        total += gap if gap <= longest else 0
    return total


def _mean_chord(mask: np.ndarray, rings: list[np.ndarray], scale: np.ndarray, width: float) -> float:
    """Return the mean way straight across a ribbon of about `width`, away from its crossings."""
    starts, ends = np.concatenate(rings), np.concatenate([np.roll(ring, -1, axis=0) for ring in rings])
    lengths = np.concatenate(list(map(_edge_lengths, rings)))
    stops = lengths.cumsum()
    if not stops[-1]:
        return width
    places = (np.arange(400) + 0.5) / 400 * stops[-1]
    edges = stops.searchsorted(places)
    along = (ends - starts)[edges] / lengths[edges, None]
    points = ends[edges] - along * (stops[edges] - places)[:, None]
    pitch = float(scale.max())
    # OpenCV's contours have the object on their left.
    depths, step = np.linspace(-2 * pitch - 0.2 * width, 1.5 * width + pitch, 100, retstep=True)
    rays = points[:, None] + depths[:, None] * (along[:, ::-1] * (1, -1))[:, None]
    x, y = np.rint(rays / scale).astype(int).clip(0, np.subtract(mask.shape[::-1], 1)).T
    inside = mask[y, x]
    chords = inside.sum(axis=0)[inside.any(axis=0) & ((inside[0] | inside[-1]) == 0)] * step
    if len(chords) < len(places) / 2:  # it is no ribbon of an even width
        return width
    return float(chords[chords <= 1.1 * np.median(chords) + pitch].mean())
