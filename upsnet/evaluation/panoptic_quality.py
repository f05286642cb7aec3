"""Panoptic quality, by the rules of COCO's and Cityscapes' evaluators.

Shapes: T true and P predicted segments, C classes. Areas come from the pixels, never from a label file.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from upsnet.data.splits import Labelled
from upsnet.inference.prediction import Prediction


@dataclass(frozen=True)
class Tally:
    """Sums per class, each [C]. The tallies of images add up to that of a split."""

    iou: np.ndarray  # of the matches
    tp: np.ndarray
    fp: np.ndarray
    fn: np.ndarray

    @classmethod
    def empty(cls, num_classes: int) -> Self:
        return cls(np.zeros(num_classes), *np.zeros((3, num_classes), np.int64))

    def __add__(self, other: Self) -> Self:
        return type(self)(self.iou + other.iou, self.tp + other.tp, self.fp + other.fp, self.fn + other.fn)

    def qualities(self) -> dict[str, np.ndarray]:
        """PQ, SQ and RQ per class, as fractions; NaN for a class that is neither labelled nor predicted."""
        weight = self.tp + (self.fp + self.fn) / 2
        weight[weight == 0] = np.nan
        sq = np.where(np.isnan(weight), np.nan, self.iou / np.maximum(self.tp, 1))
        return {"pq": self.iou / weight, "sq": sq, "rq": self.tp / weight}


def count_pairs(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """How many pixels have each pair of values in two integer maps."""
    pairs = rows.astype(np.int64) * shape[1] + columns
    return np.bincount(pairs.ravel(), minlength=shape[0] * shape[1]).reshape(shape)


def tally(truth: Labelled, prediction: Prediction) -> Tally:
    overlap = count_pairs(truth.ids, prediction.ids, (len(truth.classes) + 1, len(prediction.classes) + 1))
    true_area, predicted_area = overlap[1:].sum(1), overlap[:, 1:].sum(0)  # [T], [P]
    on_void, overlap = overlap[0, 1:], overlap[1:, 1:]  # [P], [T, P]

    t, p = np.nonzero(overlap)
    iou = overlap[t, p] / (true_area[t] + predicted_area[p] - overlap[t, p] - on_void[p])
    match = (iou > 0.5) & (truth.classes[t] == prediction.classes[p]) & ~truth.crowd[t]
    t, p, iou = t[match], p[match], iou[match]

    missed = (true_area > 0) & ~truth.crowd
    missed[t] = False
    # A prediction mostly on void or on a crowd of its class is excused. Of several such crowds the
    # benchmarks look only at the last.
    excused = on_void.copy()
    for index, crowd in {truth.classes[n]: n for n in np.flatnonzero(truth.crowd & (true_area > 0))}.items():
        excused += overlap[crowd] * (prediction.classes == index)
    wrong = (predicted_area > 0) & (2 * excused <= predicted_area)
    wrong[p] = False

    def per_class(classes: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(classes, weights, minlength=len(prediction.categories))

    found = truth.classes[t]
    return Tally(
        per_class(found, iou), per_class(found), per_class(prediction.classes[wrong]), per_class(truth.classes[missed])
    )
