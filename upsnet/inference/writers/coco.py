"""COCO instances. Masks are run-length encoded, which keeps every pixel, hole and part."""

import itertools
from collections.abc import Iterator

from upsnet.inference.coco_format import Record, info_record, segment_record
from upsnet.inference.writers.folder import FormatFolder
from upsnet.inference.writers.results import Results
from upsnet.structures.measures import run_lengths


def write(results: Results, folder: FormatFolder) -> None:
    """Write `annotations.json` and `images/`."""
    # CVAT takes id 0 for "no class", so that class alone gets a new id.
    ids = {c.id: c.id or max(each.id for each in results.categories) + 1 for c in results.categories}
    categories = [
        {"id": ids[c.id], "name": c.name, "supercategory": "", "isthing": int(c.isthing), "color": c.color}
        for c in results.categories
    ]
    images: list[Record] = []  # filled as the annotations are written, which come before it

    def annotations() -> Iterator[Record]:
        numbers = itertools.count(1)
        for image_id, result in enumerate(results, start=1):
            file_name, (height, width) = folder.add_image(result, "images"), result.ids.shape
            images.append({"id": image_id, "file_name": file_name, "height": height, "width": width})
            for segment in result.segments:
                mask = run_lengths(result.mask(segment), *segment.box[:2], result.ids.shape)
                own = {"id": next(numbers), "image_id": image_id, "category_id": ids[segment.category_id]}
                yield segment_record(segment) | own | {"segmentation": mask}

    head = {"info": info_record(results.provenance.as_record()), "licenses": [], "categories": categories}
    folder.write_json("annotations.json", head | {"annotations": annotations(), "images": images})
