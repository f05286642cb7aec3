"""Polygons for the round and turned shapes that labelling tools offer."""

import math

import numpy as np

_ELLIPSE_POINTS = 128  # the outline is then within 0.03% of the radius


def ellipse(centre: tuple[float, float], radii: tuple[float, float], degrees: float = 0) -> list[float]:
    """`[x, y, x, y, ...]` of an ellipse that is turned clockwise about its centre."""
    angles = np.linspace(0, 2 * math.pi, _ELLIPSE_POINTS, endpoint=False)
    return _turned(np.stack([np.cos(angles), np.sin(angles)], axis=1) * radii, centre, degrees)


def rectangle(corner: tuple[float, float], sides: tuple[float, float], degrees: float = 0) -> list[float]:
    """`[x, y, x, y, ...]` of a rectangle that is turned clockwise about its top left corner."""
    return _turned(np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * sides, corner, degrees)


def _turned(offsets: np.ndarray, origin: tuple[float, float], degrees: float) -> list[float]:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    with np.errstate(all="ignore"):  # absurd numbers are reported with the polygon
        return (offsets @ np.array([[cos, sin], [-sin, cos]]) + origin).ravel().tolist()
