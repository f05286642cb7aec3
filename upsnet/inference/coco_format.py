"""Results in COCO's formats, written as they come so that memory stays flat."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from upsnet import __version__
from upsnet.inference.drawing import class_color
from upsnet.inference.prediction import Segment
from upsnet.storage.atomic import replacing
from upsnet.structures import Categories

FORMAT_VERSION = 1
PANOPTIC_JSON = "panoptic.json"
PANOPTIC_FOLDER = "panoptic"

Record = dict[str, Any]


@contextmanager
def json_list(path: Path, opening: str = "", closing: Callable[[], str] = str) -> Iterator[Callable[[Record], None]]:
    """Yield a function that appends to a JSON list, which `opening` and `closing()` may wrap in an object."""
    with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
        separator = "\n"

        def append(record: Record) -> None:
            nonlocal separator
            file.write(separator + json.dumps(record))
            separator = ",\n"

        file.write(f"{opening}[")
        yield append
        file.write(f"\n]{closing()}\n")


@contextmanager
def panoptic_json(path: Path, categories: Categories) -> Iterator[Callable[[Record, str, list[Segment]], None]]:
    """Yield a function that takes an entry of `images`, the name of its PNG and its segments."""
    images: list[Record] = []
    info = {"description": f"Predictions of upsnet {__version__}", "format_version": FORMAT_VERSION}
    listed = [
        {
            "id": category.id,
            "name": category.name,
            "isthing": int(category.isthing),
            "color": class_color(categories, n),
        }
        for n, category in enumerate(categories)
    ]
    opening = f'{{"info": {json.dumps(info)},\n"categories": {json.dumps(listed)},\n"annotations": '
    with json_list(path, opening, lambda: f',\n"images": {json.dumps(images)}}}') as append:

        def add(image: Record, png_name: str, segments: list[Segment]) -> None:
            append({"image_id": image["id"], "file_name": png_name, "segments_info": [*map(_segment_info, segments)]})
            images.append(image)

        yield add


def _segment_info(segment: Segment) -> Record:
    x1, y1, x2, y2 = segment.box
    return {
        "id": segment.id,
        "category_id": segment.category_id,
        "name": segment.name,
        "score": round(segment.score, 4),
        "bbox": [x1, y1, x2 - x1, y2 - y1],
        "area": segment.area,
        "iscrowd": 0,
    }
