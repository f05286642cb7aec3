"""Results as JSON, in COCO's formats. They are written a piece at a time, so that memory stays flat."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from upsnet import __version__
from upsnet.storage.migrations import current_version
from upsnet.structures.categories import Categories
from upsnet.visualization.colors import class_colors

if TYPE_CHECKING:
    from upsnet.inference.prediction import Segment

PANOPTIC_JSON = "panoptic.json"
PANOPTIC_FOLDER = "panoptic"
OVERLAY_FOLDER = "overlays"
ROWS_AT_A_TIME = 10_000  # of an array; the outlines of a large image would take gigabytes as Python lists

Record = dict[str, Any]


def json_pieces(value: Any) -> Iterator[str]:
    """Yield the text that `json.dumps` would give. Arrays, iterators and mappings are taken bit by bit.

    Real lists hold none of them.
    """
    if isinstance(value, np.ndarray):
        yield "["
        for start in range(0, len(value), ROWS_AT_A_TIME):
            yield ", " * bool(start) + json.dumps(value[start : start + ROWS_AT_A_TIME].tolist())[1:-1]
        yield "]"
    elif isinstance(value, Iterator):
        yield "["
        for number, item in enumerate(value):
            yield ", " * bool(number)
            yield from json_pieces(item)
        yield "]"
    elif isinstance(value, Mapping) and (not isinstance(value, dict) or any(map(_has_pieces, value.values()))):
        yield "{"
        for number, (key, item) in enumerate(value.items()):
            yield f"{', ' * bool(number)}{json.dumps(key)}: "
            yield from json_pieces(item)
        yield "}"
    else:
        yield json.dumps(value)


def _has_pieces(value: Any) -> bool:
    return not isinstance(value, int | float | str | list) and isinstance(value, np.ndarray | Iterator | Mapping)


@contextmanager
def json_list(
    path: Path, opening: str = "", closing: Callable[[], Iterable[str]] = str
) -> Iterator[Callable[[Record], None]]:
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
        file.writelines(chain(["\n]"], closing(), "\n"))


def coco_json(path: Path, head: Record, images: Iterable[Record]) -> AbstractContextManager[Callable[[Record], None]]:
    """Return a `json_list` of a COCO file's annotations. `images` follows them, so it may grow until the end."""
    return json_list(
        path,
        f'{json.dumps(head)[:-1]},\n"annotations": ',
        lambda: chain([',\n"images": '], json_pieces(iter(images)), "}"),
    )


@contextmanager
def panoptic_json(
    path: Path, categories: Categories, provenance: Record | None = None
) -> Iterator[Callable[[Record, str, list[Segment]], None]]:
    """Yield a function that takes an entry of `images`, the name of its PNG and its segments."""
    images: list[Record] = []
    head = {"info": info_record(provenance or {}), "categories": category_records(categories)}
    with coco_json(path, head, images) as append:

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
