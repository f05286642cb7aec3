from collections import Counter

import numpy as np
import pytest

from upsnet.data.labels import Labelled
from upsnet.evaluation.metrics import semantic_overlap
from upsnet.evaluation.panoptic_quality import pq_stat
from upsnet.inference.prediction import Prediction
from upsnet.structures.categories import Categories, Category

CATEGORIES = Categories((Category(7, "road", False), Category(3, "car", True), Category(0, "dog", True)))


def pair(true_ids, true_classes, ids, classes, crowd=()):
    true_ids, ids = np.atleast_2d(true_ids).astype(np.int32), np.atleast_2d(ids).astype(np.int32)
    image = np.zeros((*ids.shape, 3), np.uint8)
    is_crowd = np.isin(np.arange(1, len(true_classes) + 1), crowd)
    truth = Labelled(image, true_ids, np.array(true_classes, np.int64), is_crowd)
    return truth, Prediction(image, ids, np.array(classes, np.int64), np.ones(len(classes)), CATEGORIES)


def counts(result):
    return result.tp.sum(), result.fp.sum(), result.fn.sum()


def slow_stat(truth, prediction):
    totals, matched = Counter(), set()
    for t, true_class in enumerate(truth.classes):
        true_mask = truth.ids == t + 1
        if truth.crowd[t] or not true_mask.any():
            continue
        outcome = "fn"
        for p in np.flatnonzero(prediction.classes == true_class):
            mask = (prediction.ids == p + 1) & (truth.ids != 0)
            if (iou := (mask & true_mask).sum() / (mask | true_mask).sum()) > 0.5:
                outcome = "tp"
                totals["iou", true_class] += iou
                matched.add(p)
        totals[outcome, true_class] += 1
    for p, predicted_class in enumerate(prediction.classes):
        under = truth.ids[prediction.ids == p + 1]
        crowds = [t + 1 for t in np.flatnonzero(truth.crowd & (truth.classes == predicted_class)) if t + 1 in truth.ids]
        if p not in matched and under.size and np.isin(under, [0, *crowds[-1:]]).mean() <= 0.5:
            totals["fp", predicted_class] += 1
    return totals


def test_the_stat_agrees_with_a_slow_reference():
    random, seen = np.random.default_rng(0), Counter()
    for _ in range(200):
        true_ids, true_classes = random.integers(0, 8, (5, 5)), random.integers(0, 3, 8)
        ids = np.where(random.random((5, 5)) < 0.7, true_ids, random.integers(0, 10, (5, 5)))
        classes = np.where(random.random(9) < 0.8, [*true_classes, 0], random.integers(0, 3, 9))
        truth, prediction = pair(true_ids, true_classes, ids, classes, crowd=random.integers(1, 9, 3))
        result, expected = pq_stat(truth, prediction), slow_stat(truth, prediction)
        for name in ("iou", "tp", "fp", "fn"):
            assert getattr(result, name) == pytest.approx([expected[name, index] for index in range(3)])
        seen.update(expected)
    assert len(seen) == 12


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (([1, 1, 1, 1], [1], [1, 1, 0, 0], [1]), (0, 1, 1)),  # an IoU of exactly a half is no match
        (([1, 0, 0, 0], [1], [1, 1, 1, 1], [1]), (1, 0, 0)),  # void does not count against a match
        (([1, 1, 0, 0], [1], [1, 1, 1, 1], [2]), (0, 1, 1)),  # exactly half on void is not excused
        (([1, 0, 0, 0], [1], [1, 1, 1, 1], [2]), (0, 0, 1)),
        (([1, 1, 1, 1], [1], [1, 1, 1, 1], [1], [1]), (0, 0, 0)),  # on a crowd of its class
        (([1, 1, 1, 1], [1], [1, 1, 1, 1], [2], [1]), (0, 1, 0)),  # on a crowd of another
        (([1, 1, 1, 1], [1, 2], [1, 1, 1, 1], [1, 0]), (1, 0, 0)),  # a segment with no pixels does not exist
        (([0, 0, 0, 0], [], [0, 0, 0, 0], []), (0, 0, 0)),
    ],
)
def test_borderline_cases(case, expected):
    assert counts(pq_stat(*pair(*case))) == expected


def test_semantic_overlap_joins_instances_and_ignores_void():
    truth, _ = pair([1, 1, 2, 3, 3, 0], [1, 1, 0], [0] * 6, [])
    intersection, union = semantic_overlap(truth, np.array([[1, 0, 1, 0, 2, 2]]), 3)
    assert intersection.tolist() == [1, 2, 0]
    assert union.tolist() == [3, 3, 1]


@pytest.mark.parametrize(("is_partial", "false"), [(False, [0, 2, 1]), (True, [0, 0, 1])])
def test_under_partial_labels_an_object_is_false_only_on_a_labelled_one(is_partial, false):
    """A car found too wide, two on the road, and a dog where a car is labelled."""
    truth, prediction = pair([1, 1, 1, 3, 3, 3, 3, 3, 2, 2], [1, 1, 0], [1, 1, 1, 1, 2, 2, 3, 0, 4, 4], [1, 1, 1, 2])
    stat = pq_stat(truth._replace(is_partial=is_partial), prediction)
    assert (stat.fp.tolist(), stat.fn.tolist(), stat.iou.tolist()) == (false, [1, 1, 0], [0, 0.75, 0])
