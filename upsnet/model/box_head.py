"""The box head: which thing is in a region, and where exactly.

Shapes: B images, R regions, S sampled regions an image, T thing classes. `things` count from 0 among the things.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from upsnet.config.model import BoxHeadConfig
from upsnet.model.layers import initialised, kaiming_uniform, normal
from upsnet.model.sampling import match, pick, random_keys, rows, sum_of_means
from upsnet.nms import nms
from upsnet.operators import Proposals, pyramid_roi_align
from upsnet.operators.boxes import area, clip, decode, encode, intersection
from upsnet.structures import Target

ROI_SIZE = 7
DELTA_WEIGHTS = (10, 5)
FOREGROUND_IOU = 0.5
CROWD_SHARE = 0.7


class Rois(NamedTuple):
    """The sampled regions, [B, S] each: foreground in random order, then background, then unused slots."""

    boxes: Tensor  # [B, S, 4]
    deltas: Tensor  # [B, S, 4], to their objects
    objects: Tensor
    things: Tensor
    foreground: Tensor
    used: Tensor


class BoxHead(nn.Module):
    def __init__(self, config: BoxHeadConfig, channels: int, num_things: int, inclusive: bool) -> None:
        super().__init__()
        self.config, self.inclusive = config, inclusive
        self.fc1 = initialised(nn.Linear(channels * ROI_SIZE**2, config.width), kaiming_uniform)
        self.fc2 = initialised(nn.Linear(config.width, config.width), kaiming_uniform)
        self.scores = initialised(nn.Linear(config.width, 1 + num_things), normal(0.01))
        self.deltas = initialised(nn.Linear(config.width, 4 * num_things), normal(0.001))

    def forward(self, pyramid: list[Tensor], boxes: Tensor) -> tuple[Tensor, Tensor]:
        """[B, R, 4] boxes -> logits [B, R, 1 + T], background first, and deltas [B, R, T, 4]."""
        images, regions = boxes.shape[:2]
        image = torch.arange(images, device=boxes.device)[:, None].expand(-1, regions).flatten()
        features = pyramid_roi_align(pyramid, boxes.flatten(0, 1), image, ROI_SIZE, self.inclusive)
        hidden = self.fc2(self.fc1(features.flatten(1)).relu_()).relu_().unflatten(0, (images, regions))
        return self.scores(hidden).float(), self.deltas(hidden).float().unflatten(2, (-1, 4))

    def sample(self, proposals: Proposals, targets: list[Target], num_stuff: int) -> Rois:
        images = []
        for proposed, count, target in zip(proposals.boxes, proposals.counts, targets, strict=True):
            boxes = torch.cat([target.boxes, proposed])
            usable = torch.arange(len(boxes), device=boxes.device) < len(target.boxes) + count
            in_crowd = (intersection(target.crowd_boxes, boxes) > CROWD_SHARE * area(boxes)).any(0)
            usable[len(target.boxes) :] &= ~in_crowd[len(target.boxes) :]  # a labelled object stays, even in a crowd
            matches = match(target.boxes, boxes)
            positive = matches.iou >= FOREGROUND_IOU
            keys = random_keys(len(boxes), target.seed, "rois", boxes.device)
            slots, share = self.config.sampled_rois, self.config.foreground_share
            index, foreground, used = pick(positive & usable, ~positive & usable, keys, slots, share)
            boxes, objects = boxes[index], matches.object[index]
            deltas = encode(rows(target.boxes, objects), boxes, DELTA_WEIGHTS)
            images.append((boxes, deltas, objects, rows(target.object_classes - num_stuff, objects), foreground, used))
        return Rois(*map(torch.stack, zip(*images, strict=True)))

    def losses(self, pyramid: list[Tensor], rois: Rois) -> tuple[dict[str, Tensor], Tensor]:
        """The losses, and the accuracy."""
        logits, deltas = self(pyramid, rois.boxes)
        labels = (rois.things + 1) * rois.foreground
        cross_entropy = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)
        own_deltas = deltas.gather(2, rois.things[:, :, None, None].expand(-1, -1, 1, 4))[:, :, 0]
        distance = F.smooth_l1_loss(own_deltas, rois.deltas, beta=1, reduction="none").sum(2)
        losses = {
            "cls_loss": sum_of_means(cross_entropy, rois.used, over=rois.used),
            "bbox_loss": sum_of_means(distance, rois.foreground, over=rois.used),
        }
        return losses, sum_of_means((logits.argmax(2) == labels).float(), rois.used, over=rois.used)

    def candidates(self, pyramid: list[Tensor], proposals: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """One image's [R, 4] proposals -> boxes [R, T, 4] and scores [R, T] of every (region, class) pair."""
        logits, deltas = self(pyramid, proposals[None])
        return clip(decode(deltas[0], proposals[:, None], DELTA_WEIGHTS), size), logits[0].softmax(1)[:, 1:]


def best_candidates(
    boxes: Tensor, scores: Tensor, min_score: float, iou_threshold: float, limit: int, *, per_class: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Threshold and NMS over `BoxHead.candidates`: the boxes, scores and things that remain, best first."""
    region, things = ((scores > min_score) & (area(boxes) > 0)).nonzero(as_tuple=True)
    boxes, scores = boxes[region, things], scores[region, things]
    # Boxes of different classes cannot overlap once each class has a plane of its own.
    apart = boxes + things[:, None] * (boxes.max() + 1) if per_class and len(boxes) else boxes
    kept = nms(apart, scores, iou_threshold)[:limit]
    return boxes[kept], scores[kept], things[kept]
