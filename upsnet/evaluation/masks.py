"""Instances as COCO records, with run-length masks that are built without a full-size bitmap each."""

import numpy as np

from upsnet.data.labels import Labelled
from upsnet.inference.coco_format import Record
from upsnet.inference.measures import mask_in_box, measure, run_lengths
from upsnet.model import Detections
from upsnet.structures.categories import Categories


def detected_instances(detections: Detections, shape: tuple[int, int]) -> list[Record]:
    """COCO results for an image of `shape` (height, width), with class indices as `category_id`."""
    columns = (detections.boxes, detections.scores, detections.classes)
    probabilities = detections.mask_logits.float().sigmoid().cpu().numpy()
    return [
        {
            "category_id": index,
            "score": round(score, 6),
            "bbox": [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)],
            "segmentation": paste(mask, (x1, y1, x2, y2), shape),
        }
        for (x1, y1, x2, y2), score, index, mask in zip(*(c.tolist() for c in columns), probabilities, strict=True)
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


def paste(probabilities: np.ndarray, box: tuple[float, float, float, float], shape: tuple[int, int]) -> Record:
    """Resize an [M, M] mask bilinearly onto the pixels whose centres lie in `box`, and cut it at 0.5."""
    top, vertical = _bilinear_weights(box[1], box[3], shape[0], probabilities.shape[0])
    left, horizontal = _bilinear_weights(box[0], box[2], shape[1], probabilities.shape[1])
    return run_lengths(vertical @ probabilities @ horizontal.T > 0.5, left, top, shape)


def _bilinear_weights(start: float, end: float, pixels: int, cells: int) -> tuple[int, np.ndarray]:
    """The first pixel covered, and each covered pixel's weights on the mask's cells: float32 [n, cells]."""
    first, stop = np.clip(np.ceil([start - 0.5, end - 0.5]), 0, pixels).astype(int).tolist()
    position = (np.arange(first, stop) + 0.5 - start) * cells / max(end - start, 1e-6) - 0.5
    distance = np.abs(position.clip(0, cells - 1)[:, None] - np.arange(cells))
    return first, (1 - distance).clip(min=0).astype(np.float32)
