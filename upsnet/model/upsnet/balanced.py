"""`model.detection_losses=balanced`: a proposal network and a box head that learn from few steps and few examples.

Under the paper's losses an object counts by how many anchors and proposals happen to match it, so small, thin and rare
ones are learnt last. Here every object has matches from the first step on, and the weight

    w = 1 / sqrt(the number of objects of its class in the image)

which its matches share. Boxes learn by generalised IoU, and scores learn how well a box fits, so that NMS keeps the
best one. The layers, and so inference, are the paper's.

Shapes: B images, N objects, M anchors or regions of an image, S sampled ones.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from upsnet.model.upsnet.box_head import DELTA_WEIGHTS, BoxHead, Rois, accuracy, of_class
from upsnet.model.upsnet.geometry import Pyramid
from upsnet.model.upsnet.rpn import NEGATIVE_IOU, RPN, Dense
from upsnet.model.upsnet.sampling import (
    Picks,
    boxes_at,
    lies_inside,
    lies_on,
    match,
    normal_noise,
    pick,
    random_keys,
    sum_of_means,
    uniform_noise,
)
from upsnet.model.upsnet.targets import Targets, padded_rows
from upsnet.operators.boxes import centres, decode, sides
from upsnet.structures.arrays import beside
from upsnet.structures.batch import Losses

POSITIVE_IOU = 0.6
OWN_ANCHORS = 4  # that each object is given whatever their IoU
JITTERED_COPIES = 3  # of each labelled box, which join the proposals
SHIFT_STD, GROWTH_STD = 0.12, 0.22  # of the jitter, as a fraction of the box's side and of its logarithm
QUALITY_IOUS = (0.3, 0.8)  # between these, a region's wanted score rises from 0 to 1
REFINED_IOU = 0.35  # from which a region learns to move onto its object
BOX_WEIGHT = 2

_KEYS = 2**31  # `random_keys` are below this
_SHORTLIST = 32
_TINY = 1e-6


class BalancedRPN(RPN):
    def losses(self, pyramid: Pyramid, targets: Targets, dense: Dense) -> Losses:
        """Binary cross-entropy towards `(1 + IoU) / 2` for positive anchors and 0 for negative ones, and GIoU."""
        levels = pyramid.with_p6()
        anchors = self._anchors(levels)
        objectness = torch.cat([level.permute(0, 2, 3, 1).flatten(1) for level in dense.logits], dim=1)
        (index, positive, used), boxes, weights = self.mine(anchors, targets, objectness)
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

    def mine(self, anchors: Tensor, targets: Targets, objectness: Tensor) -> tuple[Picks, Tensor, Tensor]:
        """Return the anchors in each image's loss, their objects' boxes [B, S, 4], and their weights [B, S].

        A quarter of the slots go to the negatives of the highest [B, M] `objectness`: random ones are nearly all easy.
        """
        inside, slots = self._inside(anchors, targets), self.config.sampled_anchors
        matches = match(targets.boxes, anchors * inside[..., None], shortlist=_SHORTLIST)  # emptied ones match nothing
        owner = _owners(targets.boxes, anchors, *matches.shortlists)
        is_owned = owner >= 0
        positive, objects = (matches.iou >= POSITIVE_IOU) | is_owned, owner.where(is_owned, matches.object)
        negative = (matches.iou < NEGATIVE_IOU) & inside & ~positive
        if targets.crowd_boxes is not None:  # mining would find exactly their members
            negative &= ~lies_inside(targets.crowd_boxes, anchors)
        if targets.ignored_boxes is not None:
            negative &= ~lies_on(targets.ignored_boxes, anchors, NEGATIVE_IOU)
        hardest = objectness.where(negative, -torch.inf).topk(min(slots // 4, len(anchors))).indices
        keys = random_keys(len(anchors), targets, "anchors")
        keys.scatter_add_(1, hardest, _KEYS * negative.gather(1, hardest))
        picks = pick(positive, negative, keys, slots, positive_fraction=0.5)
        chosen = objects.gather(1, picks.chosen)
        return picks, boxes_at(targets.boxes, chosen), _shares(targets, objects, positive).gather(1, chosen)


class BalancedBoxHead(BoxHead):
    def losses(self, pyramid: Pyramid, rois: Rois, targets: Targets) -> Losses:
        """Compute the cross-entropy towards a score that rises with the region's IoU, and GIoU of its refined box."""
        logits, deltas = self(pyramid, rois.boxes)
        overlap, _ = paired_iou(rois.boxes, rois.object_boxes)
        low, high = QUALITY_IOUS
        quality, log_scores = ((overlap - low) / (high - low)).clamp(0, 1), logits.log_softmax(2)
        cross_entropy = -log_scores[:, :, 0].lerp(log_scores.gather(2, rois.things[:, :, None] + 1)[:, :, 0], quality)
        _, generalised = paired_iou(decode(of_class(deltas, rois.things), rois.boxes, DELTA_WEIGHTS), rois.object_boxes)
        weight = _with_mean_one(_object_weights(targets).gather(1, rois.objects), rois.foreground)
        refined = (overlap >= REFINED_IOU) & rois.used
        terms = {
            "cls_loss": sum_of_means(weight * cross_entropy, rois.used, over=rois.used),
            "bbox_loss": BOX_WEIGHT * sum_of_means(weight * (1 - generalised), refined, over=refined),
        }
        return Losses(terms) | accuracy(logits, rois)

    def _from_labels(self, targets: Targets) -> list[list[Tensor]]:
        boxes = padded_rows([target.boxes] * JITTERED_COPIES for target in targets)
        noise = normal_noise(boxes[0].numel(), targets, "jitter").view_as(boxes)
        jittered = decode(noise, boxes, (1 / SHIFT_STD, 1 / GROWTH_STD))
        pairs = zip(targets, jittered, strict=True)
        return [[target.boxes, copies[: JITTERED_COPIES * len(target.boxes)]] for target, copies in pairs]

    def _priorities(self, targets: Targets, objects: Tensor, positive: Tensor) -> Tensor:
        """Draw positive regions by an exponential wait, whose rate is the region's share of its object's weight."""
        rates = _shares(targets, objects, positive).gather(1, objects).where(positive, 1)
        return (uniform_noise(objects.shape[1], targets, "rois").log() / rates).argsort(stable=True).argsort()


def paired_iou(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """IoU and generalised IoU of each of [..., 4] boxes with its partner. Finite also for empty ones."""
    # With x1 and y1 negated, the minimum of two boxes is what they share, and the maximum is their hull.
    outwards = beside(first, np.array([[-1], [1]], np.float32))
    first, second = (boxes.unflatten(-1, (2, 2)) * outwards for boxes in (first, second))
    width, height = torch.stack([first.minimum(second), first.maximum(second), first, second]).sum(-2).relu().unbind(-1)
    shared, hull, first_area, second_area = width * height
    union = (first_area + second_area - shared).clamp(min=_TINY)
    overlap = shared / union
    return overlap, overlap + union / hull.clamp(min=_TINY) - 1


def _owners(boxes: Tensor, anchors: Tensor, overlap: Tensor, shortlist: Tensor) -> Tensor:
    """Return int64 [B, M]: the object that each anchor is given to, or -1. Of several, it goes to the last.

    Each of the [B, N, 4] `boxes` chooses among its `shortlist` [B, N, K] of anchors, which have that `overlap`. All
    anchors that hold a small object overlap it equally, so the distance between the centres counts too.
    """
    offset = (centres(anchors[shortlist]) - centres(boxes)[:, :, None]) / sides(boxes).clamp(min=_TINY)[:, :, None]
    best = (overlap.log() - offset.square().sum(3)).topk(min(OWN_ANCHORS, len(anchors))).indices
    numbers = torch.arange(boxes.shape[1], device=anchors.device)[:, None]
    claims = torch.where(overlap.gather(2, best) > 0, numbers, -1)
    owner = torch.full((len(boxes), len(anchors)), -1, device=anchors.device)
    return owner.scatter_reduce_(1, shortlist.gather(2, best).flatten(1), claims.flatten(1), "amax")


def _object_weights(targets: Targets) -> Tensor:
    classes = targets.object_classes
    return (classes[:, :, None] == classes[:, None]).sum(2).rsqrt()


def _shares(targets: Targets, objects: Tensor, positive: Tensor) -> Tensor:
    """Divide each object's weight by its number of positive matches, giving [B, N]. Both arguments are [B, M]."""
    counts = torch.zeros_like(targets.object_classes).scatter_add_(1, objects, positive.long())
    return _object_weights(targets) / counts.clamp(min=1)


def _with_mean_one(weights: Tensor, positive: Tensor) -> Tensor:
    """Scale [B, S] weights to a mean of 1 over each image's positives. The rest get 1."""
    total = weights.where(positive, 0).sum(1, keepdim=True).clamp(min=_TINY)
    return torch.where(positive, weights * positive.sum(1, keepdim=True) / total, 1)
