"""Completing an image's labels with what a model finds."""

import numpy as np
import pytest
import torch

from upsnet.structures.batch import Target
from upsnet.structures.categories import VOID
from upsnet.structures.outputs import Detections
from upsnet.training.pseudo_labels import DOUBTFUL, LEVELS, SURE, typical_scores, with_objects, with_stuff
from upsnet.weights.convert.classes import numbered

CATEGORIES, SIDE = numbered(2, 2), 24
CAR, DOG = 2, 3


def labels():
    """A car, a crowd of dogs, an ignored strip, stuff on the left and nothing on the right."""
    ids = torch.full((SIDE, SIDE), 4, dtype=torch.int32)
    ids[:, :12], ids[2:8, 2:8], ids[16:22, 2:8], ids[:, 22:] = 3, 1, 2, 0
    boxes, crowds = torch.tensor([[2.0, 2, 8, 8]]), torch.tensor([[2.0, 16, 8, 22]])
    return Target(ids, torch.tensor([VOID, CAR, DOG, 1, VOID]), boxes, crowds, seed=0, is_partial=True)


def detections(*rows):
    boxes, scores, classes = (np.array(column) for column in zip(*rows, strict=True))
    return Detections(boxes.astype(np.float32), scores, classes, np.full((len(rows), 4, 4), 5, np.float32))


def whole_mask(target, number):
    return target.holds(torch.tensor(number), torch.arange(SIDE)[:, None], torch.arange(SIDE))


@pytest.mark.parametrize("typical", [0.9, 0.1])
def test_objects_are_judged_by_their_own_class_and_labels_stand(typical):
    sure, doubtful, faint = typical * np.array([SURE + 0.05, DOUBTFUL + 0.05, DOUBTFUL - 0.05])
    found = detections(
        ([2, 2, 8, 7], 0.6, CAR),  # the labelled car
        ([2, 2, 8, 8], 0.5, CAR),  # again
        ([2, 2, 8, 8], 0.9, DOG),  # under another class
        ([3, 17, 7, 21], 0.9, DOG),  # in the crowd
        ([21, 0, 24, 6], 0.9, DOG),  # in the ignored strip
        ([7, 2, 17, 8], sure, DOG),  # new, and a little beneath the car
        ([8, 2, 16, 8], sure, DOG),  # again
        ([10, 10, 16, 14], doubtful, DOG),
        ([10, 16, 16, 20], faint, DOG),
    )
    before = labels()
    after, matched = with_objects(before, found, np.array([0, 0, 1, typical]), CATEGORIES)
    assert after.boxes.tolist() == [[2, 2, 8, 8], [7, 2, 17, 8]] and after.object_classes.tolist() == [CAR, DOG]
    assert after.ignored_boxes.tolist() == [[10, 10, 16, 14]]
    assert matched.sum(2).tolist() == [[0, 0, 1, 0], [0, 0, 0, 3]]
    assert matched[0, CAR] @ LEVELS == pytest.approx(0.6, rel=0.1)
    wanted = before.classes[before.ids]
    wanted[2:8, 8:17], wanted[10:14, 10:16] = DOG, VOID
    assert after.classes[after.ids].equal(wanted)
    assert whole_mask(after, 0).equal(before.ids == 1) and whole_mask(after, 1).sum() == 60


def test_a_class_whose_false_objects_outnumber_its_labels_is_taught_only_at_its_best():
    counts, (low, high) = np.zeros((2, 3, len(LEVELS))), (15, 25)
    counts[0, :2, low], counts[0, :2, high] = 30, 10
    counts[1, :2] = 2 * counts[0, :2]  # a third is labelled
    counts[1, 1, low : high - 2] += 200
    easy, hard, unseen = SURE * typical_scores(counts, prior=0.5)
    assert easy < 1.2 * LEVELS[low] and hard == pytest.approx(LEVELS[high - 2])
    assert unseen == pytest.approx(SURE * 0.5)


def test_any_detections_leave_labelled_things_and_give_tight_boxes():
    random, before, added = np.random.default_rng(0), labels(), 0
    for _ in range(100):
        corners = random.integers(-2, SIDE, (8, 2))
        boxes = np.hstack([corners, corners + random.integers(1, 9, (8, 2))]).astype(np.float32)
        found = Detections(boxes, random.random(8), random.integers(2, 4, 8), random.normal(1, 2, (8, 4, 4)))
        after, _ = with_objects(before, found, np.full(4, 0.6), CATEGORIES)
        is_settled = before.ids <= 2
        assert after.classes[after.ids][is_settled].equal(before.classes[before.ids][is_settled])
        assert (after.ids == 1).equal(before.ids == 1) and after.ids.dtype == torch.int32
        for number, box in enumerate(after.boxes.tolist()):
            y, x = whole_mask(after, number).nonzero().T
            assert box == [x.min(), y.min(), x.max() + 1, y.max() + 1]
        added += len(after.boxes) - 1
    assert added > 100


@pytest.mark.parametrize("learns_void", [True, False])
def test_only_unknown_pixels_get_stuff_and_only_what_is_sure(learns_void):
    semantic, before = torch.zeros(5, 6, 6), labels()
    semantic[0, :2], semantic[CAR, 2], semantic[4, 3], semantic[0, 4] = 9, 9, 9, 0.5
    after = with_stuff(before, semantic, CATEGORIES, learns_void)
    wanted = before.classes[before.ids]
    wanted[:8, 12:22], wanted[12:16, 12:22] = 0, 4 if learns_void else VOID
    assert after.classes[after.ids].equal(wanted)
