"""Where a GeoTIFF lies on the map."""

import logging
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from upsnet.io.tiff import open_tiff

log = logging.getLogger(__name__)

# The numbers of TIFF's tags and of GeoTIFF's keys.
_ORIENTATION, _PIXEL_SCALE, _TIE_POINTS, _TRANSFORMATION, _KEY_DIRECTORY = 274, 33550, 33922, 34264, 34735
_MODEL_TYPE, _RASTER_TYPE, _GEOGRAPHIC_SYSTEM, _PROJECTED_SYSTEM = 1024, 1025, 2048, 3072
_CITATIONS, _GEOGRAPHIC, _PIXEL_IS_POINT, _USER_DEFINED = 34737, 2, 2, 32767
_PROJECTION_KEYS = range(3072, 4096)
_WEB_MERCATOR, _ESRI_WEB_MERCATOR = 3857, "WGS_1984_Web_Mercator_Auxiliary_Sphere"  # ESRI gives only this name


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
    if path.suffix.lower() not in (".tif", ".tiff"):
        return None
    with path.open("rb") as file:
        if file.read(2) not in (b"II", b"MM"):  # another format under this suffix
            return None
    try:
        with path.open("rb") as file, open_tiff(file) as tiff:
            codes = (_ORIENTATION, _PIXEL_SCALE, _TIE_POINTS, _TRANSFORMATION, _KEY_DIRECTORY, _CITATIONS)
            tags = {code: np.ravel(tag.value) for code in codes if (tag := tiff.pages.first.tags.get(code))}
        return _from_tags(tags) if tags.keys() & {_TIE_POINTS, _TRANSFORMATION} else None
    except (ValueError, TypeError, IndexError, struct.error) as error:
        log.warning("%s: its map coordinates cannot be used (%s). `gdalwarp` writes ones that can.", path, error)
        return None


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
    rows = tags.get(_KEY_DIRECTORY, np.zeros(4, int)).reshape(-1, 4)[1:].tolist()
    keys = {key: value for key, stored_elsewhere, _, value in rows if not stored_elsewhere}
    if keys.get(_RASTER_TYPE) == _PIXEL_IS_POINT:  # it places the first pixel's centre, not its corner
        matrix[:, 2] -= matrix[:, :2].sum(axis=1) / 2
    return Georeference(matrix.tolist(), _epsg(keys, "".join(map(str, tags.get(_CITATIONS, ())))))


def _epsg(keys: dict[int, int], citations: str) -> int | None:
    """Return the code of the coordinates' system. A projection names the geographic system that it builds on, too."""
    model = keys.get(_MODEL_TYPE)
    is_geographic = model == _GEOGRAPHIC if model else keys.keys().isdisjoint(_PROJECTION_KEYS)
    code = keys.get(_GEOGRAPHIC_SYSTEM if is_geographic else _PROJECTED_SYSTEM, 0)
    if 0 < code < _USER_DEFINED:
        return code
    return _WEB_MERCATOR if f'PROJCS["{_ESRI_WEB_MERCATOR}"' in citations else None
