"""Box and mask AP through pycocotools, in two halves so that no mask outlives its image.

`match` runs on the rank that has the image. `precision` turns the matches of all images into AP.
"""

import io
from contextlib import redirect_stdout

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from upsnet.inference.coco_format import Record

KINDS = {"box": "bbox", "mask": "segm"}  # our names, and pycocotools'
THRESHOLDS = np.linspace(0.5, 0.95, 10)

Matches = dict[tuple[str, int], Record]  # by kind and class


def match(truth: list[Record], detected: list[Record], shape: tuple[int, int]) -> Matches:
    """Pair the instances of one image. Their `category_id` is a class index."""
    classes = sorted({instance["category_id"] for instance in truth + detected})
    matches = {}
    with redirect_stdout(io.StringIO()):  # pycocotools narrates each call
        for kind, iou_type in KINDS.items():
            evaluator = _evaluator(_as_coco(truth, shape), _as_coco(detected, shape), iou_type, len(detected))
            evaluator.params.imgIds, evaluator.params.catIds = [0], classes
            evaluator.evaluate()
            for index, found in zip(classes, evaluator.evalImgs, strict=True):
                matches[kind, index] = {
                    "dtScores": np.array(found["dtScores"]),
                    **{key: found[key].astype(bool) for key in ("dtMatches", "dtIgnore", "gtIgnore")},
                }
    return matches


def precision(images: list[Record]) -> np.ndarray:
    """AP at each of the `THRESHOLDS`, from the matches of one kind and class; NaN if it has no labelled object."""
    if not images:
        return np.full(len(THRESHOLDS), np.nan)
    with redirect_stdout(io.StringIO()):
        nothing = _as_coco([], (1, 1))
        evaluator = _evaluator(nothing, nothing, "bbox", max(len(image["dtScores"]) for image in images))
        evaluator.params.imgIds, evaluator.params.catIds = list(range(len(images))), [0]
        evaluator.evaluate()  # this only fixes the parameters that `accumulate` reads
        evaluator.evalImgs = images
        evaluator.accumulate()
    curves = evaluator.eval["precision"][:, :, 0, 0, 0]  # [threshold, recall]
    return np.where(curves < 0, np.nan, curves).mean(1)


def _evaluator(truth: COCO, detected: COCO, iou_type: str, detections: int) -> COCOeval:
    evaluator = COCOeval(truth, detected, iou_type)
    evaluator.params.iouThrs = THRESHOLDS
    # The model has applied `test.max_instances` already, so every detection counts.
    evaluator.params.maxDets = [max(detections, 1)]
    evaluator.params.areaRng, evaluator.params.areaRngLbl = [[0, np.inf]], ["all"]
    return evaluator


def _as_coco(instances: list[Record], shape: tuple[int, int]) -> COCO:
    coco = COCO()
    coco.dataset = {
        "categories": [],  # the evaluator is told them
        "images": [{"id": 0, "height": shape[0], "width": shape[1]}],
        # Ids start at 1, since pycocotools takes a match with id 0 for none. Areas only sort objects by size.
        "annotations": [
            {"iscrowd": 0, **instance, "id": number, "image_id": 0, "area": 1}
            for number, instance in enumerate(instances, 1)
        ],
    }
    coco.createIndex()
    return coco
