"""COCO instances. Masks are run-length encoded, which keeps every pixel, hole and part."""

import itertools
import json

from upsnet.inference.coco_format import Record, info_record, json_list, segment_record
from upsnet.inference.writers.folder import FormatFolder
from upsnet.inference.writers.results import Results
from upsnet.structures.measures import run_lengths


def write(results: Results, folder: FormatFolder) -> None:
    """Write `annotations.json` and `images/`."""
    info = info_record(results.provenance.as_record())
    categories = [
        {"id": c.id, "name": c.name, "supercategory": "", "isthing": int(c.isthing), "color": c.color}
        for c in results.categories
    ]
    images: list[Record] = []
    ids = itertools.count(1)
    opening = f'{{"info": {json.dumps(info)}, "licenses": [],\n"categories": {json.dumps(categories)},\n"annotations": '
    with (
        folder.writing("annotations.json") as path,
        json_list(path, opening, lambda: f',\n"images": {json.dumps(images)}}}') as append,
    ):
        for image_id, result in enumerate(results, start=1):
            file_name, (height, width) = folder.add_image(result, "images"), result.ids.shape
            images.append({"id": image_id, "file_name": file_name, "height": height, "width": width})
            for segment in result.segments:
                mask = run_lengths(result.mask(segment), *segment.box[:2], result.ids.shape)
                append(segment_record(segment) | {"id": next(ids), "image_id": image_id, "segmentation": mask})
