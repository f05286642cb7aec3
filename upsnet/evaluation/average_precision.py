"""Box and mask AP through pycocotools, in two steps so that no mask is kept after its image.

`match` runs on the rank that has the image, and `precision` turns the matches of all images into AP. Instances are COCO
records with run-length masks, whose `category_id` is a class index.

Shapes: T thresholds, D detections, G labelled instances.
"""

import io
from contextlib import redirect_stdout

import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from upsnet.data.labels import Labelled
from upsnet.evaluation.records import Record
from upsnet.structures.arrays import Size
from upsnet.structures.categories import Categories
from upsnet.structures.masks import binary_mask
from upsnet.structures.measures import mask_in_box, measure, run_lengths
from upsnet.structures.outputs import Detections

KINDS = {"box": "bbox", "mask": "segmentation"}  # and the field of an instance that each compares
THRESHOLDS = np.linspace(0.5, 0.95, 10)

Matches = dict[tuple[str, int], Record]  # by kind and class


def detected_instances(detections: Detections, shape: Size) -> list[Record]:
    """Return the detections in an image of `shape` (height, width) as COCO results.

    Where the detections' boxes have margins, the results get the boxes of their masks.
    """
    results: list[Record] = [
        {
            "category_id": int(index),
            "score": round(float(score), 6),
            "bbox": [round(value, 2) for value in (*box[:2].tolist(), *(box[2:].astype(float) - box[:2]).tolist())],
            "segmentation": run_lengths(*binary_mask(mask, box, shape), shape),
        }
        for box, score, index, mask in zip(*detections.columns, strict=True)
    ]
    for result in results if detections.has_margins else ():
        result["bbox"] = coco_mask.toBbox(result["segmentation"]).tolist()
    return results


def labelled_instances(truth: Labelled, categories: Categories) -> list[Record]:
    """Return the things in a labelled id map as COCO annotations."""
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


def match(truth: list[Record], detected: list[Record], is_partial: bool = False) -> Matches:
    """Pair the labelled and the detected instances of one image. There is no limit on the number of detections.

    Under partial labels, a detection that matches nothing is false only if most of it lies on labelled objects.
    """
    matches = {}
    ranked = sorted(detected, key=lambda instance: -instance["score"])
    for index in {instance["category_id"] for instance in truth + detected}:
        labelled, found = ([item for item in items if item["category_id"] == index] for items in (truth, ranked))
        scores = np.array([item["score"] for item in found])
        is_unknown = np.full(len(found), is_partial)
        if is_partial and found and truth:
            masks = ([item["segmentation"] for item in items] for items in (found, truth))
            is_unknown = coco_mask.iou(*masks, np.ones(len(truth), bool)).sum(1) <= 0.5  # as crowds, they give shares
        for kind, field in KINDS.items():
            crowd = np.array([item["iscrowd"] or (kind == "mask" and "boxed" in item) for item in labelled], bool)
            ious = coco_mask.iou([item[field] for item in found], [item[field] for item in labelled], crowd)
            ious = np.reshape(ious, (len(found), len(labelled)))
            hits = _assign(ious[:, ~crowd])
            on_crowd = ious[:, crowd].max(1, initial=0) >= THRESHOLDS[:, None]
            # What `COCOeval.accumulate` reads of an image.
            matches[kind, index] = {
                "dtScores": scores,
                "dtMatches": hits,
                "dtIgnore": (on_crowd | is_unknown) & ~hits,
                "gtIgnore": crowd,
            }
    return matches


def _assign(ious: np.ndarray) -> np.ndarray:
    """Assign the detections, best first, to objects that are still free. Returns bool hits [T, D] for IoUs [D, G].

    This is the rule of `COCOeval.evaluateImg`, whose Python loops take seconds on an image of 400 objects.
    """
    ious = ious[:, ::-1]  # of equals it takes the last
    levels = np.arange(len(THRESHOLDS))
    hits, taken = np.zeros((len(levels), ious.shape[0]), bool), np.zeros((len(levels), ious.shape[1]), bool)
    for detection in np.flatnonzero(ious.max(1, initial=0) >= THRESHOLDS[0]):
        free = np.where(taken, 0, ious[detection])
        hits[:, detection] = free.max(1) >= THRESHOLDS
        taken[levels, free.argmax(1)] |= hits[:, detection]
    return hits


def precision(images: list[Record]) -> np.ndarray:
    """Return AP at each threshold, [T], from the matches of one kind and class. It is NaN if nothing is labelled."""
    if not images:
        return np.full(len(THRESHOLDS), np.nan)
    nothing = COCO()
    nothing.dataset = {"categories": [], "annotations": []}
    evaluator = COCOeval(nothing, nothing, "bbox")
    params = evaluator.params
    params.imgIds, params.catIds, params.iouThrs = list(range(len(images))), [0], THRESHOLDS
    params.maxDets, params.areaRng = [max(len(image["dtScores"]) for image in images)], [[0, np.inf]]
    with redirect_stdout(io.StringIO()):  # pycocotools narrates each call
        evaluator.evaluate()  # on nothing: it only fixes the parameters that `accumulate` reads
        evaluator.evalImgs = images
        evaluator.accumulate()
    curves = evaluator.eval["precision"][:, :, 0, 0, 0]  # [T, recall levels]
    return np.where(curves < 0, np.nan, curves).mean(1)
