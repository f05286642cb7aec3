"""Why PQ is lost: a verdict on each segment that PQ counts, from the same matches.

A class's PQ is `sum(IoU) / W`, where `W = TP + FP / 2 + FN / 2`. What it lacks of 1 is therefore

    (sum(1 - IoU) + FP / 2 + FN / 2) / W

Each term of that sum is one segment and gets one cause, so the causes add up to `1 - PQ` exactly.
"""

from enum import IntEnum

import numpy as np

from upsnet.evaluation.panoptic_quality import MATCH_IOU, Matching, PQStat

NEAR_IOU = 0.1  # above this, an unmatched prediction is a poor attempt at an unmatched segment


class CountedAs(IntEnum):
    """How a segment enters PQ."""

    TRUE_POSITIVE = 0
    FALSE_POSITIVE = 1
    FALSE_NEGATIVE = 2


class Cause(IntEnum):
    """Why a segment costs PQ. Where several fit, the order is wrong class, split, merged, outline."""

    MISSED = 0  # a label for which none of the others holds
    FALSE = 1  # likewise, a prediction
    WRONG_CLASS = 2  # a label and a prediction that would match but for their classes
    SPLIT = 3  # a label, and two or more predictions of its class that lie mostly in it and cover most of it
    MERGED = 4  # a prediction, and two or more labels of its class of which it covers most
    OUTLINE = 5  # what a match lacks of a full IoU, or a label and a prediction whose IoU is too low to match


CAUSES = {  # the keys in result files and their titles, in the order of `Cause`
    "missed": "missed",
    "false": "false",
    "wrong_class": "wrong class",
    "split": "split",
    "merged": "merged",
    "outline": "poor outline",
}

VERDICT = np.dtype(
    [
        ("counted_as", "i1"),
        ("cause", "i1"),
        ("class", "i4"),
        ("other_class", "i4"),  # of the partner in a wrong class; else -1
        ("segment", "i4"),  # its id among the predictions if it is a false positive, and else among the labels
        ("area", "i8"),  # of that segment
        ("iou", "f8"),  # of a true positive; else 0
    ]
)


def judge(matching: Matching) -> np.ndarray:
    """Return one `VERDICT` for each true positive, false negative and false positive of an image."""
    pairs, matches = matching.pairs, matching.matches
    labels = _blank(CountedAs.FALSE_NEGATIVE, Cause.MISSED, matching.true_classes, matching.true_area)
    found = _blank(CountedAs.FALSE_POSITIVE, Cause.FALSE, matching.predicted_classes, matching.predicted_area)

    unmatched = matching.false_negatives[pairs.true] & ~np.isin(pairs.predicted, matches.predicted)
    near = pairs.where(pairs.same_class & unmatched & (pairs.iou > NEAR_IOU))

    covered = pairs.where(pairs.same_class & (2 * pairs.overlap > matching.true_area[pairs.true]))
    merged = covered.where(np.bincount(covered.predicted)[covered.predicted] >= 2)

    on_labels = (matching.predicted_area - matching.on_void)[pairs.predicted]
    pieces = pairs.where(pairs.same_class & (2 * pairs.overlap > on_labels))
    counts, together = (np.bincount(pieces.true, weights)[pieces.true] for weights in (None, pieces.overlap))
    split = pieces.where((counts >= 2) & (2 * together > matching.true_area[pieces.true]))

    confused = pairs.where(~pairs.same_class & (pairs.iou > MATCH_IOU) & matching.false_positives[pairs.predicted])
    labels["other_class"][confused.true] = matching.predicted_classes[confused.predicted]
    found["other_class"][confused.predicted] = matching.true_classes[confused.true]

    weakest_first = {Cause.OUTLINE: near, Cause.MERGED: merged, Cause.SPLIT: split, Cause.WRONG_CLASS: confused}
    for cause, chosen in weakest_first.items():
        labels["cause"][chosen.true] = found["cause"][chosen.predicted] = cause

    hits = labels[matches.true]
    hits["counted_as"], hits["cause"], hits["iou"] = CountedAs.TRUE_POSITIVE, Cause.OUTLINE, matches.iou
    return np.concatenate([hits, labels[matching.false_negatives], found[matching.false_positives]])


def _blank(counted_as: CountedAs, cause: Cause, classes: np.ndarray, areas: np.ndarray) -> np.ndarray:
    verdicts = np.zeros(len(classes), VERDICT)
    verdicts["counted_as"], verdicts["cause"], verdicts["other_class"] = counted_as, cause, -1
    verdicts["class"], verdicts["area"], verdicts["segment"] = classes, areas, 1 + np.arange(len(classes))
    return verdicts


def points_lost(verdicts: np.ndarray, num_classes: int) -> np.ndarray:
    """Return the terms of the sum above by class and cause, [C, 6], not yet divided by W."""
    lost = np.zeros((num_classes, len(Cause)))
    terms = np.where(verdicts["counted_as"] == CountedAs.TRUE_POSITIVE, 1 - verdicts["iou"], 0.5)
    np.add.at(lost, (verdicts["class"], verdicts["cause"]), terms)
    return lost


def stat_of(verdicts: np.ndarray, num_classes: int) -> PQStat:
    """Return PQ's sums over any selection of verdicts."""
    counts = (
        np.bincount(verdicts["class"][verdicts["counted_as"] == kind], minlength=num_classes) for kind in CountedAs
    )
    return PQStat(np.bincount(verdicts["class"], verdicts["iou"], num_classes), *counts)


def confusion_matrix(verdicts: np.ndarray, num_classes: int) -> np.ndarray:
    """Count the segments by labelled class (rows) and predicted class (columns), giving [C + 1, C + 1].

    The last column holds the labels, and the last row the predictions, that have no partner in any class. So a class's
    row adds up to TP + FN, and its column to TP + FP.
    """
    matrix = np.zeros((num_classes + 1, num_classes + 1), np.int64)
    hits, false, missed = (verdicts[verdicts["counted_as"] == kind] for kind in CountedAs)
    np.add.at(matrix, (hits["class"], hits["class"]), 1)
    np.add.at(matrix, (missed["class"], missed["other_class"]), 1)  # -1 is the last column
    np.add.at(matrix, (-1, false["class"][false["other_class"] < 0]), 1)
    return matrix
