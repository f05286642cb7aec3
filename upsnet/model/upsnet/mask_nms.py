"""Ranking masks and finding their duplicates, with fixed shapes, so that a GPU never waits for the host.

Shapes: M masks of G x G logits, K neighbours of each, P points along a side.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from upsnet.operators.boxes import iou, sides
from upsnet.structures.outputs import Detections

ALIKE_IOU = 0.55  # of two boxes
COVER, COVER_IF_ALIKE = 0.6, 0.3  # the fraction of a mask that a better one must cover to suppress it
NEIGHBOURS, POINTS = 6, 32


def expected_iou(masks: Tensor) -> Tensor:
    """Estimate the IoU [M] that [M, G, G] masks have with the truth, if their probabilities are right."""
    logits = masks.flatten(1)
    probabilities, inside = logits.sigmoid(), (logits > 0).float()
    shared = (probabilities * inside).sum(1)
    return shared / (inside.sum(1) + probabilities.sum(1) - shared).clamp(min=1)


def is_duplicate(found: Detections, per_class: bool) -> Tensor:
    """Mark those of [M] detections that a better one covers too far.

    That one must be of the same class, or unless `per_class` have a like box, as a thing may lie on one of another
    class. Each mask is compared on a subset of its points, with the few whose boxes it overlaps most.
    """
    boxes, scores, classes, masks = found.columns
    grid, number, overlap = int(masks.shape[1]), torch.ones_like(classes).cumsum(0), iou(boxes, boxes)
    is_better = (scores > scores[:, None]) | ((scores == scores[:, None]) & (number < number[:, None]))
    may_suppress = classes == classes[:, None]
    may_suppress = may_suppress if per_class else may_suppress | (overlap > ALIKE_IOU)
    overlap = overlap * (1 + 1e-3 * scores)  # two masks share each box, and runtimes break ties differently
    overlap, others = F.pad(overlap * (is_better & may_suppress), (0, NEIGHBOURS)).topk(NEIGHBOURS)
    others = others * (overlap > 0)

    step = max(2, grid // POINTS)
    along = (torch.arange(0, grid, step, device=masks.device) + 0.5) / grid
    points = boxes[:, :2, None] + sides(boxes)[:, :, None] * along  # [M, 2, P]
    theirs = boxes[others]
    cells = (points[:, None] - theirs[:, :, :2, None]) * (grid / sides(theirs).clamp(min=1e-3))[..., None]
    is_inside = ((cells >= 0) & (cells < grid) & (overlap > 0)[:, :, None, None]).float()  # [M, K, 2, P]
    columns, rows = cells.long().clamp(0, grid - 1).unbind(2)
    index = ((others[:, :, None] * grid + rows) * grid)[..., None] + columns[:, :, None]
    covers = (masks.flatten().gather(0, index.flatten()) > 0).float().view_as(index)
    own = (masks[:, ::step, ::step] > 0).float()
    shared = (is_inside[:, :, 1, None] @ (covers * own[:, None]) @ is_inside[:, :, 0, :, None]).flatten(1)
    limits = torch.where(overlap > ALIKE_IOU, COVER_IF_ALIKE, COVER)
    return (shared - limits * own.sum((1, 2))[:, None]).amax(1) > 0
