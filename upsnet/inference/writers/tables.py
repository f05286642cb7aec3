"""The formats that have a row for each segment: CSV for a spreadsheet, and GeoJSON for QuPath and QGIS."""

import csv
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from tempfile import TemporaryFile

import numpy as np

from upsnet.console import printable
from upsnet.inference.coco_format import Record
from upsnet.inference.outlines import signed_area
from upsnet.inference.prediction import Segment
from upsnet.inference.writers.folder import FormatFolder, and_more
from upsnet.inference.writers.results import AddResult, Result, Results
from upsnet.io.pixel_size import UNITS, PixelSize
from upsnet.structures.categories import Category
from upsnet.structures.lengths import extent
from upsnet.structures.measures import Crop, centroid, perimeter

log = logging.getLogger(__name__)

WGS_84 = 4326  # what GeoJSON assumes
IMAGE_COLUMNS = ("name", "image", "frame")
OBJECT_COLUMNS = (
    *("segment_id", "class", "category_id", "isthing", "score", "area"),
    *("centroid_x", "centroid_y", "x1", "y1", "x2", "y2", "perimeter", "time", "length", "width"),
)
_REAL = {"area": 2, "perimeter": 1, "length": 1, "width": 1}  # the sizes in real units, with the power of the unit
_FORMULA_START = re.compile(r'(?:^|(?<=[;\t\n]))(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])')  # full-width signs too


@contextmanager
def csv_tables(results: Results, folder: FormatFolder) -> Iterator[AddResult]:
    """Write `objects.csv` and `counts.csv`. Real sizes have the smallest unit of any image's pixel size."""
    things = [category for category in results.categories if category.isthing]
    uses = Counter([*IMAGE_COLUMNS, "objects", *(category.name for category in things)])
    headings = [c.name if uses[c.name] == 1 else f"{c.name} ({c.id})" for c in things]
    units = set[str]()

    def add(result: Result) -> None:
        image = [result.name, str(result.source), result.frame]
        for segment in sorted(result.segments, key=lambda segment: segment.id):
            in_pixels, in_metres = object_row(
                segment, Crop(result.mask(segment), *segment.box[:2]), result.pixel_size, result.time
            )
            print(json.dumps([image + in_pixels, in_metres]), file=rows)
        counts = Counter(segment.category_id for segment in result.segments if segment.isthing)
        add_counts([*image, counts.total(), *(counts[category.id] for category in things)])
        if result.pixel_size:
            units.add(result.pixel_size.unit)

    # The rows wait in a file, because the last image may change the columns.
    with _table(folder, "counts.csv") as add_counts, TemporaryFile("w+", dir=folder.staging) as rows:
        add_counts([*IMAGE_COLUMNS, "objects", *headings])
        yield add
        unit = min(units, key=UNITS.__getitem__, default="")
        columns = {f"{name}_{unit}{'2' * (power > 1)}": UNITS[unit] ** power for name, power in _REAL.items() if unit}
        with _table(folder, "objects.csv") as add_object:
            add_object([*IMAGE_COLUMNS, *OBJECT_COLUMNS, *columns])
            rows.seek(0)
            for row, in_metres in map(json.loads, rows):
                real = [float(f"{value / size:.6g}") for value, size in zip(in_metres, columns.values(), strict=False)]
                add_object([*row, *real, *[None] * (len(columns) - len(real))])


def object_row(
    segment: Segment, crop: Crop, size: PixelSize | None = None, time: float | None = None
) -> tuple[list[object], list[float]]:
    """Return the `OBJECT_COLUMNS` of a segment's whole mask, and with a pixel size its `_REAL` sizes in metres."""
    mask = crop.mask

    def lengths(pixel: tuple[float, float]) -> list[float]:
        return [perimeter(mask, pixel), *extent(mask, pixel, is_one_object=segment.isthing)]

    (x, y), in_pixels = centroid(mask), lengths((1, 1))
    outline, length, width = (round(value, 2) for value in in_pixels)
    kind = [segment.id, segment.name, segment.category_id, int(segment.isthing), segment.score]
    place = [round(crop.left + x, 2), round(crop.top + y, 2), *crop.box]
    row = [*kind, crop.area, *place, outline, time, length, width]
    if not size:
        return row, []
    metres, aspect = size.width * UNITS[size.unit], size.height / size.width
    in_widths = in_pixels if aspect == 1 else lengths((1, aspect))
    return row, [crop.area * aspect * metres**2, *(value * metres for value in in_widths)]


@contextmanager
def _table(folder: FormatFolder, name: str) -> Iterator[Callable[[Sequence[object]], None]]:
    # Without the byte order mark, Excel misreads every letter beyond ASCII.
    with folder.writing(name) as path, path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        yield lambda row: writer.writerow([as_text(cell) if isinstance(cell, str) else cell for cell in row])


def as_text(cell: str) -> str:
    """Put an apostrophe before whatever a spreadsheet would take for a formula.

    That goes for the text after a semicolon, tab or line break too, since in many countries Excel splits rows there.
    """
    return _FORMULA_START.sub("'", printable(cell))


@contextmanager
def geojson(results: Results, folder: FormatFolder) -> Iterator[AddResult]:
    """Write `NAME.geojson` for each image, in map coordinates if it is a GeoTIFF and else in pixels."""
    categories = {category.id: category for category in results.categories}
    unnamed = []

    def add(result: Result) -> None:
        collection: Record = {"type": "FeatureCollection"}
        if result.georeference and (epsg := result.georeference.epsg) != WGS_84:
            if epsg is None:
                unnamed.append(str(result.source))
                collection["crs"] = None  # which says that none can be assumed
            else:
                collection["crs"] = {"type": "name", "properties": {"name": f"urn:ogc:def:crs:EPSG::{epsg}"}}
        collection["features"] = (_feature(result, s, categories[s.category_id]) for s in result.segments)
        folder.write_json(f"{result.name}.geojson", collection)

    yield add
    if unnamed:
        log.warning(
            "The coordinate system of %s has no EPSG code, so the GeoJSON cannot name it. "
            "In QGIS, give the layer the image's system.",
            and_more(unnamed),
        )


def _feature(result: Result, segment: Segment, category: Category) -> Record:
    parts = [
        (_ring(result, ring, is_hole=number > 0) for number, ring in enumerate([polygon.outer, *polygon.holes]))
        for polygon in result.polygons(segment)
    ]
    kind, coordinates = ("MultiPolygon", iter(parts)) if parts[1:] else ("Polygon", parts[0])
    return {
        "type": "Feature",
        "geometry": {"type": kind, "coordinates": coordinates},
        "properties": {
            # A GIS shows these as columns.
            "segment_id": segment.id,
            "class": segment.name,
            "category_id": segment.category_id,
            "isthing": segment.isthing,
            "score": segment.score,
            "area_pixels": segment.area,
            # QuPath reads these.
            "objectType": "annotation",
            "classification": {"name": segment.name, "color": category.color},
            "measurements": {"score": segment.score},
        },
    }


def _ring(result: Result, ring: np.ndarray, *, is_hole: bool) -> np.ndarray:
    """Close the ring, and wind it as the standard asks: with y upwards, holes clockwise and others anticlockwise."""
    points = result.georeference.to_map(ring) if result.georeference else ring.astype(int)
    if (signed_area(points) < 0) != is_hole:
        points = points[::-1]
    return np.vstack([points, points[0]])
