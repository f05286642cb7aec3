"""Where a GeoTIFF lies on the map, and how large its pixels are on the ground."""

import logging
import math
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tifffile

from upsnet.io.tiff import is_tiff, open_tiff

log = logging.getLogger(__name__)

# The numbers of TIFF's tags and of GeoTIFF's keys.
_ORIENTATION, _PIXEL_SCALE, _TIE_POINTS, _TRANSFORMATION, _KEY_DIRECTORY = 274, 33550, 33922, 34264, 34735
_MODEL_TYPE, _RASTER_TYPE, _GEOGRAPHIC_SYSTEM, _PROJECTED_SYSTEM = 1024, 1025, 2048, 3072
_CITATIONS, _GEOGRAPHIC, _PIXEL_IS_POINT, _USER_DEFINED = 34737, 2, 2, 32767
_PROJECTION_KEYS = range(3072, 4096)
_WEB_MERCATOR, _ESRI_WEB_MERCATOR = 3857, "WGS_1984_Web_Mercator_Auxiliary_Sphere"  # ESRI gives only this name
_ANGULAR_UNIT, _PROJECTION_METHOD, _LINEAR_UNIT, _DEGREE = 2054, 3075, 3076, 9102
_METRES = {9001: 1.0, 9002: 0.3048, 9003: 1200 / 3937}  # in a metre, a foot and a US survey foot
# EPSG codes of common grids in metres, for files that leave the unit out: UTM's zones, and those of some countries.
_METRIC_GRIDS = (
    *(range(32601, 32661), range(32701, 32761), range(25828, 25839), range(26901, 26924), range(28348, 28359)),
    *(range(7846, 7860), range(31965, 31986), (2056, 2154, 2180, 2193, 3006, 3035, 3067, 5070, 27700, 28992)),
)
_WEB_MERCATORS = (_WEB_MERCATOR, 3785)
# Other maps of the whole world, and the methods of such maps. Their units are far from those on the ground.
_STRETCHED_SYSTEMS, _STRETCHED_METHODS = (3395, 3410, 3832, 3994, 4087, 6933, 8857, 32662), (7, 17, 20, 23, 24, 25, 28)
_RADIUS, _ECCENTRICITY_SQUARED = 6_378_137, 0.00669438  # of the Earth


@dataclass(frozen=True)
class Georeference:
    transform: list[list[float]]  # [2, 3]: map (x, y) = transform @ (x, y, 1) in continuous pixel coordinates
    epsg: int | None  # the code of the coordinate system, if it has one

    def to_map(self, points: np.ndarray) -> np.ndarray:
        """Return the map coordinates of [N, 2] points."""
        matrix = np.array(self.transform)
        return points @ matrix[:, :2].T + matrix[:, 2]


def read_georeference(path: Path) -> Georeference | None:
    """Return a GeoTIFF's georeference, or None for any other image. One that cannot be used is named in the log."""
    if not is_tiff(path):
        return None
    try:
        with path.open("rb") as file, open_tiff(file) as tiff:
            tags = _tags(tiff)
        return _from_tags(tags) if tags else None
    except (ValueError, TypeError, IndexError, struct.error) as error:
        log.warning("%s: its map coordinates cannot be used (%s). `gdalwarp` writes ones that can.", path, error)
        return None


def ground_size(tiff: tifffile.TiffFile) -> tuple[float, float] | None:
    """Return the width and height in metres of a GeoTIFF's pixels, or None for any other TIFF.

    Raises `ValueError` if they are unknown, or differ by over 1% from the image's middle to its edge.
    """
    if not (tags := _tags(tiff)):
        return None
    place, keys, page = _from_tags(tags), _keys(tags), tiff.pages.first
    corners = np.array([(0.5, 0.5), (0, 0), (0, 1), (1, 0), (1, 1)]) * (page.imagewidth, page.imagelength)
    scales = np.array([_ground_scale(keys, place.epsg, y) for _, y in place.to_map(corners).tolist()])
    if not np.allclose(scales, scales[0], rtol=0.01, atol=0):
        raise ValueError("it changes across the image; `gdalwarp` can project that to UTM")
    across, down = (np.array(place.transform)[:, :2] * scales[0, :, None]).T
    width, height = math.hypot(*across), math.hypot(*down)
    if abs(across @ down) > 0.01 * width * height:
        raise ValueError("its pixels are sheared")
    return width, height


def _ground_scale(keys: dict[int, int], epsg: int | None, y: float) -> tuple[float, float]:
    """Return the metres on the ground in one unit of the map, eastwards and northwards, at the map's coordinate `y`."""
    if epsg in _WEB_MERCATORS:
        latitude = 2 * math.atan(math.tanh(y / _RADIUS / 2))
        return _arcs(latitude, 1 / _RADIUS, math.cos(latitude) / _RADIUS)
    if _is_geographic(keys):
        if epsg is None or keys.get(_ANGULAR_UNIT, _DEGREE) != _DEGREE or abs(y) > 90:
            raise ValueError("its coordinate system is unknown")
        return _arcs(math.radians(y), math.radians(1), math.radians(1))
    if epsg in _STRETCHED_SYSTEMS or keys.get(_PROJECTION_METHOD) in _STRETCHED_METHODS:
        raise ValueError("its projection stretches the ground")
    is_metric = _LINEAR_UNIT not in keys and any(epsg in codes for codes in _METRIC_GRIDS)
    if not (metres := 1.0 if is_metric else _METRES.get(keys.get(_LINEAR_UNIT, 0))):
        raise ValueError("the unit of its coordinates is unknown")
    return metres, metres


def _arcs(latitude: float, east: float, north: float) -> tuple[float, float]:
    """Return the metres in small steps of longitude and latitude. All angles are in radians."""
    flattened = 1 - _ECCENTRICITY_SQUARED * math.sin(latitude) ** 2
    radius = _RADIUS / math.sqrt(flattened)
    return east * radius * math.cos(latitude), north * radius * (1 - _ECCENTRICITY_SQUARED) / flattened


def _tags(tiff: tifffile.TiffFile) -> dict[int, np.ndarray]:
    """Return the tags that place a TIFF on the map, or none if it has no place."""
    codes = (_ORIENTATION, _PIXEL_SCALE, _TIE_POINTS, _TRANSFORMATION, _KEY_DIRECTORY, _CITATIONS)
    tags = {code: np.ravel(tag.value) for code in codes if (tag := tiff.pages.first.tags.get(code))}
    return tags if tags.keys() & {_TIE_POINTS, _TRANSFORMATION} else {}


def _keys(tags: dict[int, np.ndarray]) -> dict[int, int]:
    rows = tags.get(_KEY_DIRECTORY, np.zeros(4, int)).reshape(-1, 4)[1:].tolist()
    return {key: value for key, stored_elsewhere, _, value in rows if not stored_elsewhere}


def _is_geographic(keys: dict[int, int]) -> bool:
    model = keys.get(_MODEL_TYPE)
    return model == _GEOGRAPHIC if model else keys.keys().isdisjoint(_PROJECTION_KEYS)


def _from_tags(tags: dict[int, np.ndarray]) -> Georeference:
    if tags.get(_ORIENTATION, [1])[0] != 1:
        raise ValueError("the image is stored turned")
    if _PIXEL_SCALE in tags and _TIE_POINTS in tags:
        (width, height), (column, row, _, x, y) = tags[_PIXEL_SCALE][:2], tags[_TIE_POINTS][:5]
        matrix = np.array([[width, 0, x - column * width], [0, -height, y + row * height]], float)
    elif _TRANSFORMATION in tags:
        matrix = tags[_TRANSFORMATION].astype(float).reshape(4, 4)[:2, [0, 1, 3]]
    else:
        raise ValueError("it has only control points")
    if not np.isfinite(matrix).all() or np.linalg.det(matrix[:, :2]) == 0:
        raise ValueError("its pixels have no size")
    keys = _keys(tags)
    if keys.get(_RASTER_TYPE) == _PIXEL_IS_POINT:  # it places the first pixel's centre, not its corner
        matrix[:, 2] -= matrix[:, :2].sum(axis=1) / 2
    return Georeference(matrix.tolist(), _epsg(keys, "".join(map(str, tags.get(_CITATIONS, ())))))


def _epsg(keys: dict[int, int], citations: str) -> int | None:
    """Return the code of the coordinates' system. A projection names the geographic system that it builds on, too."""
    code = keys.get(_GEOGRAPHIC_SYSTEM if _is_geographic(keys) else _PROJECTED_SYSTEM, 0)
    if 0 < code < _USER_DEFINED:
        return code
    return _WEB_MERCATOR if f'PROJCS["{_ESRI_WEB_MERCATOR}"' in citations else None
