"""COCO instances. Masks are run-length encoded, which keeps every pixel, hole and part."""

import itertools
import json

import numpy as np
from pycocotools import mask as coco_mask

from upsnet.inference.coco_format import Record, info_record, json_list, segment_record
from upsnet.inference.prediction import Segment
from upsnet.inference.writers.folder import FormatFolder
from upsnet.inference.writers.results import Result, Results


def write(results: Results, folder: FormatFolder) -> None:
    """Write `annotations.json` and `images/`."""
    info = info_record(results.origin.as_record())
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
                own = {"id": next(ids), "image_id": image_id, "segmentation": _run_lengths(result, segment)}
                append(segment_record(segment) | own)


def _run_lengths(result: Result, segment: Segment) -> Record:
    """The segment as a compressed RLE. It is found within the box, so that its cost does not grow with the image."""
    (height, width), (left, top) = result.ids.shape, segment.box[:2]
    columns, rows = np.nonzero(np.diff(result.mask(segment).T, axis=1, prepend=False, append=False))
    changes, repeats = np.unique((left + columns) * height + top + rows, return_counts=True)
    # A run that ends one column and begins the next is one run.
    counts = np.diff(changes[(repeats == 1) & (changes < height * width)], prepend=0, append=height * width)
    encoded = coco_mask.frPyObjects({"size": [height, width], "counts": counts.tolist()}, height, width)
    return {"size": [height, width], "counts": encoded["counts"].decode()}
