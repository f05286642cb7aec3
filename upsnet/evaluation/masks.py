"""Instances as COCO records, with run-length masks that are built without a full-size bitmap each."""

from upsnet.data.labels import Labelled
from upsnet.inference.coco_format import Record
from upsnet.structures.categories import Categories
from upsnet.structures.masks import binary_mask
from upsnet.structures.measures import mask_in_box, measure, run_lengths
from upsnet.structures.outputs import Detections


def detected_instances(detections: Detections, shape: tuple[int, int]) -> list[Record]:
    """COCO results for an image of `shape` (height, width), with class indices as `category_id`."""
    return [
        {
            "category_id": int(index),
            "score": round(float(score), 6),
            "bbox": [round(value, 2) for value in (*box[:2].tolist(), *(box[2:].astype(float) - box[:2]).tolist())],
            "segmentation": run_lengths(*binary_mask(mask, box, shape), shape),
        }
        for box, score, index, mask in zip(*detections.columns, strict=True)
    ]


def labelled_instances(truth: Labelled, categories: Categories) -> list[Record]:
    """COCO annotations of the things in an id map, with class indices as `category_id`."""
    return [
        {
            "category_id": int(truth.classes[id_ - 1]),
            "iscrowd": int(truth.crowd[id_ - 1]),
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "segmentation": run_lengths(mask_in_box(truth.ids, id_, (x1, y1, x2, y2)), x1, y1, truth.ids.shape),
        }
        for id_, _, (x1, y1, x2, y2) in measure(truth.ids)
        if categories[truth.classes[id_ - 1]].isthing
    ]
