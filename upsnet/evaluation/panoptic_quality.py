"""Panoptic quality, by the rules of COCO's and Cityscapes' evaluators.

Shapes: T true and P predicted segments, C classes. Areas come from the pixels, never from a label file.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from upsnet.data.labels import Labelled
from upsnet.inference.prediction import Prediction

MATCH_IOU = 0.5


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

    def weights(self) -> np.ndarray:
        """What PQ divides by, per class; NaN for a class that is neither labelled nor predicted."""
        weight = self.tp + (self.fp + self.fn) / 2
        return np.where(weight > 0, weight, np.nan)

    def qualities(self) -> dict[str, np.ndarray]:
        """PQ, SQ and RQ per class, as fractions; NaN for a class that is neither labelled nor predicted."""
        weight = self.weights()
        sq = np.where(np.isnan(weight), np.nan, self.iou / np.maximum(self.tp, 1))
        return {"pq": self.iou / weight, "sq": sq, "rq": self.tp / weight}


def count_pairs(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """How many pixels have each pair of values in two integer maps."""
    pairs = rows.astype(np.int64) * shape[1] + columns
    return np.bincount(pairs.ravel(), minlength=shape[0] * shape[1]).reshape(shape)


class Pairs(NamedTuple):
    """Pairs of a true and a predicted segment, as columns of one length."""

    true: np.ndarray  # below T
    predicted: np.ndarray  # below P
    overlap: np.ndarray  # in pixels
    iou: np.ndarray  # without the predicted pixels on void
    same_class: np.ndarray

    def where(self, chosen: np.ndarray) -> "Pairs":
        return Pairs(*(column[chosen] for column in self))


@dataclass(frozen=True)
class Matching:
    """How the segments of one image pair up. PQ and the account of its errors both start from here."""

    num_classes: int
    true_classes: np.ndarray  # [T]
    predicted_classes: np.ndarray  # [P]
    true_area: np.ndarray  # [T]
    predicted_area: np.ndarray  # [P]
    on_void: np.ndarray  # [P]: how many of its pixels have no label
    pairs: Pairs  # all that overlap, but for crowds
    matches: Pairs  # those of one class with an IoU over a half: the true positives
    false_negatives: np.ndarray  # bool [T]
    false_positives: np.ndarray  # bool [P]

    def without(self, dropped: np.ndarray) -> Self:
        """The matching if the predicted segments marked in bool [P] were void."""
        lost, false_negatives = dropped[self.matches.predicted], self.false_negatives.copy()
        false_negatives[self.matches.true[lost]] = True
        return replace(
            self,
            predicted_area=self.predicted_area * ~dropped,
            on_void=self.on_void * ~dropped,
            pairs=self.pairs.where(~dropped[self.pairs.predicted]),
            matches=self.matches.where(~lost),
            false_negatives=false_negatives,
            false_positives=self.false_positives & ~dropped,
        )

    def tally(self) -> Tally:
        def per_class(classes: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
            return np.bincount(classes, weights, minlength=self.num_classes)

        found = self.true_classes[self.matches.true]
        return Tally(
            iou=per_class(found, self.matches.iou),
            tp=per_class(found),
            fp=per_class(self.predicted_classes[self.false_positives]),
            fn=per_class(self.true_classes[self.false_negatives]),
        )


def match_segments(truth: Labelled, prediction: Prediction) -> Matching:
    overlap = count_pairs(truth.ids, prediction.ids, (len(truth.classes) + 1, len(prediction.classes) + 1))
    true_area, predicted_area = overlap[1:].sum(1), overlap[:, 1:].sum(0)  # [T], [P]
    on_void, overlap = overlap[0, 1:], overlap[1:, 1:]  # [P], [T, P]

    t, p = np.nonzero(overlap)
    iou = overlap[t, p] / (true_area[t] + predicted_area[p] - overlap[t, p] - on_void[p])
    same_class = truth.classes[t] == prediction.classes[p]
    pairs = Pairs(t, p, overlap[t, p], iou, same_class).where(~truth.crowd[t])
    matches = pairs.where(pairs.same_class & (pairs.iou > MATCH_IOU))

    false_negatives = (true_area > 0) & ~truth.crowd
    false_negatives[matches.true] = False
    # A prediction mostly on void or on a crowd of its class is excused. Of several such crowds the
    # benchmarks look only at the last.
    excused = on_void.copy()
    for index, crowd in {truth.classes[n]: n for n in np.flatnonzero(truth.crowd & (true_area > 0))}.items():
        excused += overlap[crowd] * (prediction.classes == index)
    false_positives = (predicted_area > 0) & (2 * excused <= predicted_area)
    false_positives[matches.predicted] = False
    return Matching(
        *(len(prediction.categories), truth.classes, prediction.classes, true_area, predicted_area, on_void),
        *(pairs, matches, false_negatives, false_positives),
    )


def tally(truth: Labelled, prediction: Prediction) -> Tally:
    return match_segments(truth, prediction).tally()
