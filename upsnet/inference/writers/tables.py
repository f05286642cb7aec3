"""The formats that have a row for each segment: CSV for a spreadsheet, and GeoJSON for QuPath and QGIS."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from upsnet.console import printable
from upsnet.inference.coco_format import Record
from upsnet.inference.outlines import signed_area
from upsnet.inference.prediction import Segment
from upsnet.inference.writers.folder import FormatFolder, and_more
from upsnet.inference.writers.results import AddResult, Result, Results
from upsnet.structures.categories import Category
from upsnet.structures.measures import centroid, perimeter

log = logging.getLogger(__name__)

WGS_84 = 4326  # what GeoJSON assumes
IMAGE_COLUMNS = ("name", "image", "frame")
OBJECT_COLUMNS = (
    *("segment_id", "class", "category_id", "isthing", "score", "area"),
    *("centroid_x", "centroid_y", "x1", "y1", "x2", "y2", "perimeter", "time"),
)
_FORMULA_START = re.compile(r'(?:^|(?<=[;\t\n]))(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])')  # full-width signs too


@contextmanager
def csv_tables(results: Results, folder: FormatFolder) -> Iterator[AddResult]:
    """Write `objects.csv` and `counts.csv`. Lengths and areas are in pixels."""
    things = [category for category in results.categories if category.isthing]
    uses = Counter([*IMAGE_COLUMNS, "objects", *(category.name for category in things)])
    headings = [c.name if uses[c.name] == 1 else f"{c.name} ({c.id})" for c in things]

    def add(result: Result) -> None:
        image = [result.name, str(result.source), result.frame]
        for segment in sorted(result.segments, key=lambda segment: segment.id):
            mask = result.mask(segment)
            x, y = centroid(mask)
            kind = [segment.id, segment.name, segment.category_id, int(segment.isthing), segment.score]
            place = [round(segment.box[0] + x, 2), round(segment.box[1] + y, 2), *segment.box]
            add_object([*image, *kind, segment.area, *place, round(perimeter(mask), 2), result.time])
        counts = Counter(segment.category_id for segment in result.segments if segment.isthing)
        add_counts([*image, counts.total(), *(counts[category.id] for category in things)])

    with _table(folder, "objects.csv") as add_object, _table(folder, "counts.csv") as add_counts:
        add_object([*IMAGE_COLUMNS, *OBJECT_COLUMNS])
        add_counts([*IMAGE_COLUMNS, "objects", *headings])
        yield add


@contextmanager
def _table(folder: FormatFolder, name: str) -> Iterator[Callable[[Sequence[object]], None]]:
    # Without the byte order mark, Excel misreads every letter beyond ASCII.
    with folder.writing(name) as path, path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        yield lambda row: writer.writerow([_as_text(cell) if isinstance(cell, str) else cell for cell in row])


def _as_text(cell: str) -> str:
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
                unnamed.append(result.source)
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
