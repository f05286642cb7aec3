"""The formats that are data sets, with a copy of each image: COCO, labelme, YOLO and Label Studio."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote
from xml.etree import ElementTree

import yaml

from upsnet.console import printable
from upsnet.data.formats.brush import encode_brush
from upsnet.errors import InputError
from upsnet.inference.coco_format import Record, coco_json, info_record, json_list, segment_record
from upsnet.inference.outlines import is_readable, joined, shortened
from upsnet.inference.prediction import Segment
from upsnet.inference.writers.folder import FormatFolder
from upsnet.inference.writers.results import AddResult, Result, Results
from upsnet.storage.disk_dict import DiskDict
from upsnet.structures.categories import Category
from upsnet.structures.measures import run_lengths

log = logging.getLogger(__name__)

LABELME_VERSION = "5.0.0"  # the files need nothing newer
IMAGE_TAG, LABEL_TAG = "image", "label"  # in Label Studio's interface


@contextmanager
def coco(results: Results, folder: FormatFolder) -> Iterator[AddResult]:
    """Write `annotations.json` and `images/`. Masks are run-length encoded, which keeps every pixel, hole and part."""
    # CVAT takes id 0 for "no class", so that class alone gets a new id.
    ids = {c.id: c.id or max(each.id for each in results.categories) + 1 for c in results.categories}
    categories = [
        {"id": ids[c.id], "name": c.name, "supercategory": "", "isthing": int(c.isthing), "color": c.color}
        for c in results.categories
    ]
    head = {"info": info_record(results.provenance.as_record()), "licenses": [], "categories": categories}
    images, image_ids, numbers = DiskDict[Record](), itertools.count(1), itertools.count(1)

    def add(result: Result) -> None:
        file_name, (height, width) = folder.add_image(result, "images"), result.ids.shape
        image_id = next(image_ids)
        images[result.name] = {"id": image_id, "file_name": file_name, "height": height, "width": width}
        for segment in result.segments:
            mask = run_lengths(result.mask(segment), *segment.box[:2], result.ids.shape)
            own = {"id": next(numbers), "image_id": image_id, "category_id": ids[segment.category_id]}
            append(segment_record(segment) | own | {"segmentation": mask})

    with folder.writing("annotations.json") as path, coco_json(path, head, images.values()) as append:
        yield add


@contextmanager
def labelme(results: Results, folder: FormatFolder) -> Iterator[AddResult]:
    """Write `NAME.json` beside a copy of each image, with a polygon for each part of an object."""

    def add(result: Result) -> None:
        shapes = (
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
        content = {
            "version": LABELME_VERSION,
            "flags": {},
            "shapes": shapes,
            "imagePath": folder.add_image(result),
            "imageData": None,
            "imageHeight": result.ids.shape[0],
            "imageWidth": result.ids.shape[1],
        }
        folder.write_json(f"{result.name}.json", content)

    yield add


@contextmanager
def yolo(results: Results, folder: FormatFolder) -> Iterator[AddResult]:
    """Write `data.yaml`, `images/` and `labels/`, where each line has an object's class and one polygon."""
    numbers = {category.id: number for number, category in enumerate(results.categories)}

    def add(result: Result) -> None:
        try:
            folder.write_text(f"labels/{result.name}.txt", _yolo_lines(result, numbers))
        except _TooIntricate as error:
            results.report(error)
        else:
            folder.add_image(result, "images")

    yield add
    description = {
        "train": "images",
        "val": "images",  # Ultralytics refuses a file without it
        "names": dict(enumerate(category.name for category in results.categories)),
        "stuff": [category.name for category in results.categories if not category.isthing],
    }
    folder.write_text("data.yaml", yaml.safe_dump(description, sort_keys=False, allow_unicode=True))


class _TooIntricate(InputError):
    """An object's outline is longer than the readers of labels take."""


def _yolo_lines(result: Result, numbers: dict[int, int]) -> Iterator[str]:
    """Yield the lines of a label file. `numbers` has the class's number for each category's id."""
    for segment in result.segments:
        rings = result.rings(segment, join=True)
        if segment.isthing and rings[1:]:  # each line is an object, so only stuff can be cut into bands
            rings = [shortened(joined(rings))]
            if not is_readable(rings[0]):
                raise _TooIntricate(
                    f"{result.source}: a `{segment.name}` is too intricate for YOLO. Use `--format coco`."
                )
            log.info("%s: a `%s` is simplified by a pixel for YOLO.", result.source, segment.name)
        for ring in rings:
            values = (ring / result.ids.shape[::-1]).ravel().tolist()
            yield f"{numbers[segment.category_id]} {' '.join(f'{value:.7f}' for value in values)}\n"


@contextmanager
def label_studio(results: Results, folder: FormatFolder) -> Iterator[AddResult]:
    """Write `tasks.json` with brush masks, `config.xml` for the project's interface, and `images/`."""

    def add(result: Result) -> None:
        file_name = folder.add_image(result, "images", for_browser=True)
        regions = (_brush_region(result, segment) for segment in result.segments)
        prediction: Record = {"model_version": f"upsnet {results.provenance.checksum}", "result": regions}
        if scores := [segment.score for segment in result.segments if segment.isthing]:
            prediction["score"] = round(sum(scores) / len(scores), 4)  # for sorting the doubtful tasks first
        append(
            {"data": {"image": f"/data/local-files/?d=images/{quote(file_name)}"}, "predictions": iter([prediction])}
        )

    with folder.writing("tasks.json") as path, json_list(path) as append:
        yield add
    folder.write_text("config.xml", _interface(results.categories))


def _brush_region(result: Result, segment: Segment) -> Record:
    label = printable(segment.name)  # as in the interface, whose XML cannot hold control characters
    rle = encode_brush(result.mask(segment), segment.box[:2], result.ids.shape)
    return {
        "id": f"segment{segment.id}",
        "type": "brushlabels",
        "from_name": LABEL_TAG,
        "to_name": IMAGE_TAG,
        "original_width": result.ids.shape[1],
        "original_height": result.ids.shape[0],
        "image_rotation": 0,
        "score": segment.score,
        "value": {"format": "rle", "rle": rle, "brushlabels": [label]},
    }


def _interface(categories: list[Category]) -> str:
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name=IMAGE_TAG, value="$image", zoom="true")
    labels = ElementTree.SubElement(view, "BrushLabels", name=LABEL_TAG, toName=IMAGE_TAG)
    for category in categories:
        color = f"#{bytes(category.color or ()).hex()}"
        ElementTree.SubElement(labels, "Label", value=printable(category.name), background=color)
    ElementTree.indent(view)
    return ElementTree.tostring(view, encoding="unicode") + "\n"
