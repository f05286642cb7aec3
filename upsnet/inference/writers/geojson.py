"""GeoJSON for QuPath and QGIS: a file for each image, in map coordinates if it is a GeoTIFF and else in pixels."""

import logging

import numpy as np

from upsnet.inference.coco_format import Record
from upsnet.inference.outlines import signed_area
from upsnet.inference.prediction import Segment
from upsnet.inference.writers.folder import FormatFolder
from upsnet.inference.writers.results import Result, Results
from upsnet.structures.categories import Category

log = logging.getLogger(__name__)

WGS_84 = 4326  # what GeoJSON assumes


def write(results: Results, folder: FormatFolder) -> None:
    """Write `NAME.geojson` for each image."""
    categories = {category.id: category for category in results.categories}
    unnamed = []
    for result in results:
        collection: Record = {"type": "FeatureCollection"}
        if result.georeference and (epsg := result.georeference.epsg) != WGS_84:
            if epsg is None:
                unnamed.append(result.source)
                collection["crs"] = None  # which says that none can be assumed
            else:
                collection["crs"] = {"type": "name", "properties": {"name": f"urn:ogc:def:crs:EPSG::{epsg}"}}
        collection["features"] = (_feature(result, s, categories[s.category_id]) for s in result.segments)
        folder.write_json(f"{result.name}.geojson", collection)
    if unnamed:
        log.warning(
            "The coordinate system of %s%s has no EPSG code, so the GeoJSON cannot name it. "
            "In QGIS, give the layer the image's system.",
            unnamed[0],
            f" (and {len(unnamed) - 1} more)" if unnamed[1:] else "",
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
