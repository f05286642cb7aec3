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
class PQStat:
    """The sums that PQ is computed from, each [C]. Those of single images add up to those of a split."""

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
        """Return PQ's denominator for each class, or NaN for a class that is neither labelled nor predicted."""
        weight = self.tp + (self.fp + self.fn) / 2
        return np.where(weight > 0, weight, np.nan)

    def qualities(self) -> dict[str, np.ndarray]:
        """Return PQ, SQ and RQ of each class as fractions, or NaN where `weights` is NaN."""
        weight = self.weights()
        sq = np.where(np.isnan(weight), np.nan, self.iou / np.maximum(self.tp, 1))
        return {"pq": self.iou / weight, "sq": sq, "rq": self.tp / weight}


def count_pairs(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Count the pixels of each pair of values in two [H, W] maps of natural numbers.

    Returns the first values, the second values and the counts, sorted by pair. It counts runs of equal pairs, so it
    needs no table of all values by all values.
    """
    first, second = first.ravel(), second.ravel()
    starts = np.append(0, np.flatnonzero((first[1:] != first[:-1]) | (second[1:] != second[:-1])) + 1)
    pairs, of_run = np.unique(first[starts].astype(np.int64) << 32 | second[starts], return_inverse=True)
    return pairs >> 32, pairs & 0xFFFFFFFF, _sums(of_run, np.diff(starts, append=first.size), len(pairs))


def _sums(groups: np.ndarray, counts: np.ndarray, length: int) -> np.ndarray:
    return np.bincount(groups, counts, minlength=length).astype(np.int64)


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
    """The pairing of one image's labelled and predicted segments. PQ and the causes of errors are read from it."""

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
    strays: np.ndarray  # bool [P]: things that lie mostly where no thing is labelled

    def without(self, dropped: np.ndarray) -> Self:
        """Return the matching that results if the predicted segments marked in bool [P] become void."""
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

    def stat(self) -> PQStat:
        """Return the image's sums for PQ."""

        def per_class(classes: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
            return np.bincount(classes, weights, minlength=self.num_classes)

        found = self.true_classes[self.matches.true]
        return PQStat(
            iou=per_class(found, self.matches.iou),
            tp=per_class(found),
            fp=per_class(self.predicted_classes[self.false_positives]),
            fn=per_class(self.true_classes[self.false_negatives]),
        )


def match_segments(truth: Labelled, prediction: Prediction) -> Matching:
    """Pair the segments of a prediction with the labelled segments of the same image."""
    t, p, overlap = count_pairs(truth.ids, prediction.ids)
    true_area = _sums(t, overlap, len(truth.classes) + 1)[1:]  # [T]
    predicted_area = _sums(p, overlap, len(prediction.classes) + 1)[1:]  # [P]
    on_void = _sums(p, overlap * (t == 0), len(prediction.classes) + 1)[1:]  # [P]

    t, p, overlap = (column[(t > 0) & (p > 0)] for column in (t - 1, p - 1, overlap))
    iou = overlap / (true_area[t] + predicted_area[p] - overlap - on_void[p])
    same_class = truth.classes[t] == prediction.classes[p]
    pairs = Pairs(t, p, overlap, iou, same_class).where(~truth.crowd[t])
    matches = pairs.where(pairs.same_class & (pairs.iou > MATCH_IOU))

    false_negatives = (true_area > 0) & ~truth.crowd
    false_negatives[matches.true] = False
    # A prediction mostly on void or on a crowd of its class is excused. Of several such crowds the
    # benchmarks look only at the last.
    last_crowds = {truth.classes[n]: n for n in np.flatnonzero(truth.crowd & (true_area > 0))}
    excused = on_void + _sums(p, overlap * (same_class & np.isin(t, [*last_crowds.values()])), len(on_void))
    false_positives = (predicted_area > 0) & (2 * excused <= predicted_area)
    false_positives[matches.predicted] = False
    num_stuff = prediction.categories.num_stuff
    on_things = _sums(p, overlap * (truth.classes[t] >= num_stuff), len(on_void))
    strays = (prediction.classes >= num_stuff) & (2 * on_things <= predicted_area)
    strays[matches.predicted] = False
    if truth.is_partial:
        false_positives &= ~strays
    matching = Matching(
        *(len(prediction.categories), truth.classes, prediction.classes, true_area, predicted_area, on_void),
        *(pairs, matches, false_negatives, false_positives, strays),
    )
    return matching.without(np.isin(prediction.classes, truth.boxed)) if truth.boxed else matching


def pq_stat(truth: Labelled, prediction: Prediction) -> PQStat:
    """Return the sums for PQ of one image."""
    return match_segments(truth, prediction).stat()
