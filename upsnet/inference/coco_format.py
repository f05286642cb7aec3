"""Results in COCO's formats, written as they come so that memory stays flat."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from upsnet import __version__
from upsnet.inference.json_text import json_pieces
from upsnet.inference.prediction import Segment
from upsnet.storage.migrations import current_version
from upsnet.structures.categories import Categories
from upsnet.visualization.colors import class_colors

PANOPTIC_JSON = "panoptic.json"
PANOPTIC_FOLDER = "panoptic"
OVERLAY_FOLDER = "overlays"

Record = dict[str, Any]


@contextmanager
def json_list(path: Path, opening: str = "", closing: Callable[[], str] = str) -> Iterator[Callable[[Record], None]]:
    """Yield a function that appends to a JSON list, which `opening` and `closing()` may wrap in an object.

    It writes straight to `path`, which should be a temporary one.
    """
    with path.open("w", encoding="utf-8") as file:
        separator = "\n"

        def append(record: Record) -> None:
            nonlocal separator
            file.write(separator)
            file.writelines(json_pieces(record))
            separator = ",\n"

        file.write(f"{opening}[")
        yield append
        file.write(f"\n]{closing()}\n")


@contextmanager
def panoptic_json(
    path: Path, categories: Categories, provenance: Record | None = None
) -> Iterator[Callable[[Record, str, list[Segment]], None]]:
    """Yield a function that takes an entry of `images`, the name of its PNG and its segments."""
    images: list[Record] = []
    info, listed = info_record(provenance or {}), category_records(categories)
    opening = f'{{"info": {json.dumps(info)},\n"categories": {json.dumps(listed)},\n"annotations": '
    with json_list(path, opening, lambda: f',\n"images": {json.dumps(images)}}}') as append:

        def add(image: Record, png_name: str, segments: list[Segment]) -> None:
            append({"image_id": image["id"], "file_name": png_name, "segments_info": [*map(segment_record, segments)]})
            images.append(image)

        yield add


def info_record(provenance: Record) -> Record:
    """Return a file's `info`. The readers of labels know predictions by the start of its description."""
    version = current_version("predictions")
    return {"description": f"Predictions of upsnet {__version__}", "format_version": version, **provenance}


def category_records(categories: Categories) -> list[Record]:
    return [
        {"id": c.id, "name": c.name, "isthing": int(c.isthing), "color": list(color)}
        for c, color in zip(categories, class_colors(categories), strict=True)
    ]


def segment_record(segment: Segment) -> Record:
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
