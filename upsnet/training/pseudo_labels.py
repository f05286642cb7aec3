"""Filling what an image's labels leave unknown with what a model finds there.

Labels always stand. An object that the model is sure of joins them, and one that it doubts is ignored, so that it is
learnt neither as an object nor as background.

Shapes: K semantic channels, C classes, L levels of scores, N labelled objects.
"""

from dataclasses import replace

import numpy as np
import torch

from upsnet.structures.batch import Target
from upsnet.structures.categories import VOID, Categories
from upsnet.structures.masks import binary_mask
from upsnet.structures.outputs import SEMANTIC_STRIDE, Detections

SURE, DOUBTFUL = 0.8, 0.3  # scores, as fractions of the class's typical score
SURE_STUFF = 0.7  # a probability
LEVELS = np.geomspace(0.03, 0.95, 40)  # where few objects are labelled, all score low at first
_MATCH_IOU = 0.5
_MOST_SHARED = 0.3  # of a new object's pixels, with those before it


def with_objects(
    target: Target, found: Detections, typical: np.ndarray, categories: Categories
) -> tuple[Target, np.ndarray]:
    """Add the objects that were `found` and are not labelled, judged by each class's `typical` score [C].

    Also returns [2, C, L]: how many labelled and unlabelled objects were found at each of the score `LEVELS`.
    """
    ids, classes, count = target.ids.numpy(), target.classes.numpy(), len(target.boxes)
    is_settled = (classes >= categories.num_stuff) & (classes < len(categories))
    taken, areas = is_settled[ids] | (ids == 0), np.bincount(ids.ravel(), minlength=len(classes))
    added, beneath = np.zeros((2, *ids.shape), np.int32)  # new ids, or -1 to ignore
    counts, is_found = np.zeros((2, len(categories), len(LEVELS))), np.zeros(len(classes), bool)
    new_classes, boxes, doubtful = [], [target.boxes], [target.ignored_boxes]
    for frame, score, class_, logits in zip(found.boxes, found.scores, found.classes, found.mask_logits, strict=True):
        mask, left, top = binary_mask(logits, frame, ids.shape)
        rows, columns = np.nonzero(mask)
        if not len(rows):
            continue
        y, x = rows + top, columns + left
        shared = np.bincount(ids[y, x], minlength=len(classes))
        is_same = (shared > _MATCH_IOU * (len(y) + areas - shared)) & (classes == class_)
        level = np.searchsorted(LEVELS[1:], score)
        if is_same[1 : 1 + count].any():
            counts[0, class_, level] += not is_found[is_same].all()
            is_found |= is_same
            continue
        is_free = ~taken[y, x]
        if is_free.mean() < 1 - _MOST_SHARED:
            continue
        counts[1, class_, level] += 1
        if score < DOUBTFUL * typical[class_]:
            continue
        box, id_ = torch.tensor([[x.min(), y.min(), x.max() + 1, y.max() + 1]], dtype=torch.float32), -1
        if score < SURE * typical[class_]:
            doubtful.append(box)
        else:
            boxes.append(box)
            new_classes.append(class_)
            beneath[y[~is_free], x[~is_free]] = id_ = count + len(new_classes)
        added[y[is_free], x[is_free]], taken[y, x] = id_, True
    completed = replace(
        target,
        ids=torch.from_numpy(np.where(added, added.clip(min=0), ids + np.int32(len(new_classes)) * (ids > count))),
        classes=torch.from_numpy(np.insert(classes, 1 + count, new_classes)),
        boxes=torch.cat(boxes),
        ignored_boxes=torch.cat(doubtful),
        covered=torch.stack([*target.covered, torch.from_numpy(beneath)]) if beneath.any() else target.covered,
    )
    return completed, counts


def typical_scores(counts: np.ndarray, prior: float) -> np.ndarray:
    """Return [C]: the mean score of the labelled objects in the `counts` of `with_objects`, or more in a hard class.

    There false objects score as high, and would be learnt ever more surely. So nothing is `SURE` below the score with
    the highest `recall^2 / detections`, which stands in for F1 where only positives are labelled.
    """
    labelled, unlabelled = np.flip(np.flip(counts, 2).cumsum(2), 2)  # from each level up
    best = LEVELS[(labelled**2 / (labelled + unlabelled + 1)).argmax(1)]
    return np.maximum((counts[0] @ LEVELS + prior) / (labelled[:, 0] + 1), best / SURE)


def with_stuff(target: Target, semantic: torch.Tensor, categories: Categories, learns_void: bool) -> Target:
    """Give unknown pixels the stuff that logits [K, H / 4, W / 4] are sure of, and the void too if that is learnt."""
    sureness, best = (each.cpu() for each in semantic.softmax(0).max(0))
    is_stuff = (sureness > SURE_STUFF) & ((best < categories.num_stuff) | (best == len(categories)) & learns_void)
    new_ids = torch.where(is_stuff, len(target.classes) + best, 0).int()
    y, x = (torch.arange(side) // SEMANTIC_STRIDE for side in target.ids.shape)
    is_unknown = (target.ids > 0) & (target.classes[target.ids] == VOID)
    ids = new_ids[y[:, None], x].where(is_unknown, target.ids)
    return replace(target, ids=ids, classes=torch.cat([target.classes, torch.arange(len(categories) + learns_void)]))
