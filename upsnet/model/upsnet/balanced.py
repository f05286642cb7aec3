"""`model.detection_losses=balanced`: a proposal network and a box head that learn from few steps and few examples.

Under the paper's losses an object counts by how many anchors and proposals happen to match it, so small, thin and rare
ones are learnt last. Here every object has matches from the first step on, and the weight

    w = 1 / sqrt(the number of objects of its class in the image)

which its matches share. Boxes learn by generalised IoU, and scores learn how well a box fits, so that NMS keeps the
best one. The layers, and so inference, are the paper's.

Shapes: B images, N objects, M anchors or regions of an image, S sampled ones.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from upsnet.model.upsnet.box_head import DELTA_WEIGHTS, BoxHead, Rois, accuracy, of_class
from upsnet.model.upsnet.geometry import Pyramid
from upsnet.model.upsnet.rpn import NEGATIVE_IOU, RPN, Dense
from upsnet.model.upsnet.sampling import (
    Picks,
    lies_inside,
    lies_on,
    match,
    normal_noise,
    pick,
    random_keys,
    rows,
    sum_of_means,
    uniform_noise,
)
from upsnet.operators.boxes import area, centres, decode, iou, sides
from upsnet.structures.batch import Losses, Target

POSITIVE_IOU = 0.6
OWN_ANCHORS = 4  # that each object is given whatever their IoU
JITTERED_COPIES = 3  # of each labelled box, which join the proposals
SHIFT_STD, GROWTH_STD = 0.12, 0.22  # of the jitter, as a fraction of the box's side and of its logarithm
QUALITY_IOUS = (0.3, 0.8)  # between these, a region's wanted score rises from 0 to 1
REFINED_IOU = 0.35  # from which a region learns to move onto its object
BOX_WEIGHT = 2

_KEYS = 2**31  # `random_keys` are below this
_SHORTLIST, _OBJECTS_AT_ONCE = 32, 32
_TINY = 1e-6


class BalancedRPN(RPN):
    def losses(self, pyramid: Pyramid, targets: list[Target], dense: Dense) -> Losses:
        """Binary cross-entropy towards `(1 + IoU) / 2` for positive anchors and 0 for negative ones, and GIoU."""
        levels = pyramid.with_p6()
        anchors = self._anchors(levels)
        objectness = torch.cat([level.permute(0, 2, 3, 1).flatten(1) for level in dense.logits], dim=1)
        samples = [self.mine(anchors, *image) for image in zip(targets, objectness, strict=True)]
        index, positive, used, boxes, weights = map(
            torch.stack, zip(*((*p, *rest) for p, *rest in samples), strict=True)
        )
        logits, deltas = self._at_anchors(levels, index)
        overlap, generalised = paired_iou(decode(deltas, anchors[index]), boxes)
        wanted = torch.where(positive, (1 + overlap.detach()) / 2, 0)
        weights = _with_mean_one(weights, positive)
        cross_entropy = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        terms = {
            "rpn_cls_loss": sum_of_means(weights * cross_entropy, used, over=used),
            "rpn_bbox_loss": sum_of_means(weights * (1 - generalised), positive, over=positive),
        }
        return Losses(terms)

    def mine(self, anchors: Tensor, target: Target, objectness: Tensor) -> tuple[Picks, Tensor, Tensor]:
        """Return the anchors in one image's loss, their objects' boxes [S, 4], and their weights [S].

        A quarter of the slots go to the negatives with the highest [M] `objectness`: random ones are nearly all easy.
        """
        inside, slots = self._inside(anchors, target), self.config.sampled_anchors
        usable = anchors * inside[:, None]  # an emptied anchor matches nothing
        matches, owner = match(target.boxes, usable), _owners(target.boxes, usable)
        positive, objects = (matches.iou >= POSITIVE_IOU) | (owner >= 0), owner.where(owner >= 0, matches.object)
        negative = (matches.iou < NEGATIVE_IOU) & inside & ~positive
        if len(target.crowd_boxes):  # mining would find exactly their members
            negative &= ~lies_inside(target.crowd_boxes, anchors)
        if len(target.ignored_boxes):
            negative &= ~lies_on(target.ignored_boxes, anchors, NEGATIVE_IOU)
        hardest = objectness.where(negative, -torch.inf).topk(min(slots // 4, len(anchors))).indices
        keys = random_keys(len(anchors), target.seed, "anchors", anchors.device)
        keys = keys.index_add(0, hardest, _KEYS * negative[hardest])
        picks = pick(positive, negative, keys, slots, positive_fraction=0.5)
        return picks, rows(target.boxes, objects[picks.chosen]), _shares(target, objects, positive)[picks.chosen]


class BalancedBoxHead(BoxHead):
    def losses(self, pyramid: Pyramid, rois: Rois, targets: list[Target]) -> Losses:
        """Compute the cross-entropy towards a score that rises with the region's IoU, and GIoU of its refined box."""
        logits, deltas = self(pyramid, rois.boxes)
        overlap, _ = paired_iou(rois.boxes, rois.object_boxes)
        low, high = QUALITY_IOUS
        quality, log_scores = ((overlap - low) / (high - low)).clamp(0, 1), logits.log_softmax(2)
        cross_entropy = -log_scores[:, :, 0].lerp(log_scores.gather(2, rois.things[:, :, None] + 1)[:, :, 0], quality)
        _, generalised = paired_iou(decode(of_class(deltas, rois.things), rois.boxes, DELTA_WEIGHTS), rois.object_boxes)
        weights = [
            rows(_object_weights(target), objects) for target, objects in zip(targets, rois.objects, strict=True)
        ]
        weight, refined = _with_mean_one(torch.stack(weights), rois.foreground), (overlap >= REFINED_IOU) & rois.used
        terms = {
            "cls_loss": sum_of_means(weight * cross_entropy, rois.used, over=rois.used),
            "bbox_loss": BOX_WEIGHT * sum_of_means(weight * (1 - generalised), refined, over=refined),
        }
        return Losses(terms) | accuracy(logits, rois)

    def _from_labels(self, target: Target) -> Tensor:
        boxes = target.boxes.repeat(JITTERED_COPIES, 1)
        noise = normal_noise(boxes.numel(), target, "jitter").view_as(boxes)
        return torch.cat([target.boxes, decode(noise, boxes, (1 / SHIFT_STD, 1 / GROWTH_STD))])

    def _priorities(self, target: Target, objects: Tensor, positive: Tensor) -> Tensor:
        """Draw positive regions by an exponential wait, whose rate is the region's share of its object's weight."""
        rates = _shares(target, objects, positive).where(positive, 1)
        return (uniform_noise(len(objects), target, "rois").log() / rates).argsort(stable=True).argsort()


def paired_iou(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """IoU and generalised IoU of each of [..., 4] boxes with its partner. Finite also for empty ones."""
    (first_low, first_high), (second_low, second_high) = first.chunk(2, -1), second.chunk(2, -1)
    shared = area(torch.cat([first_low.maximum(second_low), first_high.minimum(second_high)], -1))
    hull = area(torch.cat([first_low.minimum(second_low), first_high.maximum(second_high)], -1)).clamp(min=_TINY)
    union = (area(first) + area(second) - shared).clamp(min=_TINY)
    return shared / union, shared / union - (hull - union) / hull


def _owners(boxes: Tensor, anchors: Tensor) -> Tensor:
    """Return int64 [M]: the object that each anchor is given to, or -1. Of several, it goes to the last.

    All anchors that hold a small object overlap it equally, so the distance between the centres counts too.
    """
    owner = torch.full((len(anchors),), -1, device=anchors.device)
    for start in range(0, len(boxes), _OBJECTS_AT_ONCE):
        some = boxes[start : start + _OBJECTS_AT_ONCE]
        overlap, shortlist = iou(some, anchors).topk(min(_SHORTLIST, len(anchors)))
        offset = (centres(anchors[shortlist]) - centres(some)[:, None]) / sides(some).clamp(min=_TINY)[:, None]
        best = (overlap.log() - offset.square().sum(2)).topk(min(OWN_ANCHORS, len(anchors))).indices
        numbers = torch.arange(start, start + len(some), device=anchors.device)[:, None]
        claims = torch.where(overlap.gather(1, best) > 0, numbers, -1)
        owner.scatter_reduce_(0, shortlist.gather(1, best).flatten(), claims.flatten(), "amax")
    return owner


def _object_weights(target: Target) -> Tensor:
    classes = target.object_classes
    return (classes[:, None] == classes).sum(1).rsqrt()


def _shares(target: Target, objects: Tensor, positive: Tensor) -> Tensor:
    """Divide the weight of each match's object by the number of that object's positive matches, giving [M]."""
    counts = objects.new_zeros(len(target.boxes) + 1).index_add(0, objects, positive.long())
    return rows(_object_weights(target), objects) / counts[objects].clamp(min=1)


def _with_mean_one(weights: Tensor, positive: Tensor) -> Tensor:
    """Scale [B, S] weights to a mean of 1 over each image's positives. The rest get 1."""
    total = weights.where(positive, 0).sum(1, keepdim=True).clamp(min=_TINY)
    return torch.where(positive, weights * positive.sum(1, keepdim=True) / total, 1)
