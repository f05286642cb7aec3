"""labelme: a JSON file beside each image, with a polygon for each part of an object."""

from collections.abc import Iterator

from upsnet.inference.coco_format import Record
from upsnet.inference.writers.folder import FormatFolder
from upsnet.inference.writers.results import Result, Results

LABELME_VERSION = "5.0.0"  # the files need nothing newer


def write(results: Results, folder: FormatFolder) -> None:
    """Write `NAME.json` beside a copy of each image."""
    for result in results:
        content = {
            "version": LABELME_VERSION,
            "flags": {},
            "shapes": _shapes(result),
            "imagePath": folder.add_image(result),
            "imageData": None,
            "imageHeight": result.ids.shape[0],
            "imageWidth": result.ids.shape[1],
        }
        folder.write_json(f"{result.name}.json", content)


def _shapes(result: Result) -> Iterator[Record]:
    return (
        {
            "label": segment.name,
            "points": ring.round(2),
            "group_id": segment.id,
            "description": f"score {segment.score}" if segment.isthing else "",
            "shape_type": "polygon",
            "flags": {"stuff": not segment.isthing},
        }
        for segment in result.segments
        for ring in result.rings(segment)
    )
