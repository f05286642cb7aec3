"""The box head: which thing is in a region, and where exactly.

Shapes: B images, R regions, S sampled regions an image, T thing classes. `things` count from 0 among the things.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from upsnet.config.model import BoxHeadConfig
from upsnet.model.layers import Derived, initialised, kaiming_uniform, normal
from upsnet.model.upsnet.geometry import Pyramid
from upsnet.model.upsnet.sampling import (
    boxes_at,
    lies_inside,
    lies_on,
    match,
    pick,
    random_keys,
    slots_to_compute,
    sum_of_means,
)
from upsnet.model.upsnet.targets import Targets, padded_rows
from upsnet.nms import padded_nms
from upsnet.operators import Proposals
from upsnet.operators.boxes import area, clip, decode, encode
from upsnet.operators.cpu_layers import quick_linear
from upsnet.structures.batch import Losses

ROI_SIZE = 7
DELTA_WEIGHTS = (10, 5)
FOREGROUND_IOU = 0.5


class Rois(NamedTuple):
    """The sampled regions, [B, S] each: foreground in random order, then background, then unused slots."""

    boxes: Tensor  # [B, S, 4]
    object_boxes: Tensor  # [B, S, 4]: those of the objects that they overlap most
    objects: Tensor
    things: Tensor
    foreground: Tensor
    used: Tensor


class Candidates(NamedTuple):
    """Every (proposal, class) pair. Those of unfilled proposals score 0."""

    boxes: Tensor  # [B, R, T, 4]
    scores: Tensor  # [B, R, T]


class BoxSlots(NamedTuple):
    """The boxes that have passed NMS, in D slots for each image: best first, and then zeros."""

    boxes: Tensor  # [B, D, 4]
    scores: Tensor  # [B, D]
    things: Tensor  # [B, D]
    counts: Tensor  # [B]: of the filled slots


class SharedDeltas(nn.Module):
    """One refinement for all classes: [..., width] -> [..., 4T]."""

    def __init__(self, width: int, num_things: int) -> None:
        super().__init__()
        self.shared, self.num_things = initialised(nn.Linear(width, 4), normal(0.001)), num_things

    def forward(self, hidden: Tensor) -> Tensor:
        return self.shared(hidden).repeat(1, 1, self.num_things)


class BoxHead(nn.Module):
    def __init__(self, config: BoxHeadConfig, channels: int, num_things: int, agnostic: bool) -> None:
        super().__init__()
        self.config = config
        self.fc1 = initialised(nn.Linear(channels * ROI_SIZE**2, config.width), kaiming_uniform)
        self._reordered: Derived[Tensor] = Derived()
        self.fc2 = initialised(nn.Linear(config.width, config.width), kaiming_uniform)
        self.norm1, self.norm2 = (nn.LayerNorm(config.width) if config.layer_norm else nn.Identity() for _ in range(2))
        self.scores = initialised(nn.Linear(config.width, 1 + num_things), normal(0.01))
        self.deltas = (
            SharedDeltas(config.width, num_things)
            if agnostic
            else initialised(nn.Linear(config.width, 4 * num_things), normal(0.001))
        )

    def forward(self, pyramid: Pyramid, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Turn [B, R, 4] boxes into logits [B, R, 1 + T], background first, and deltas [B, R, T, 4]."""
        images, regions = boxes.shape[:2]
        image = torch.arange(images, device=boxes.device)[:, None].expand(-1, regions).flatten()
        features = pyramid.crop(boxes.flatten(0, 1), image, ROI_SIZE)
        with quick_linear(features):
            hidden = self.norm1(self._first_layer(features)).relu_()
            hidden = self.norm2(self.fc2(hidden)).relu_().unflatten(0, (images, regions))
        return self.scores(hidden).float(), self.deltas(hidden).float().unflatten(2, (-1, 4))

    def outputs(self) -> list[nn.Module]:
        return [self.scores, self.deltas]

    def sample(self, proposals: Proposals, targets: Targets, num_stuff: int) -> Rois:
        """Draw each image's regions for the loss from its proposals and its labelled boxes."""
        own = self._from_labels(targets)
        boxes = padded_rows([*lists, proposed] for lists, proposed in zip(own, proposals.boxes, strict=True))
        labelled, before_proposals = targets.on_device([targets.counts, [sum(map(len, lists)) for lists in own]])
        place = torch.arange(boxes.shape[1], device=boxes.device)
        usable = place < (before_proposals + proposals.counts)[:, None]
        if targets.crowd_boxes is not None:  # a labelled object stays, even in a crowd
            usable &= (place < labelled[:, None]) | ~lies_inside(targets.crowd_boxes, boxes)
        matches = match(targets.boxes, boxes)
        positive = matches.iou >= FOREGROUND_IOU
        if targets.ignored_boxes is not None:
            usable &= positive | ~lies_on(targets.ignored_boxes, boxes, FOREGROUND_IOU)
        keys = self._priorities(targets, matches.object, positive)
        slots, fraction = self.config.sampled_rois, self.config.foreground_share
        index, foreground, used = pick(positive & usable, ~positive & usable, keys, slots, fraction)
        objects = matches.object.gather(1, index)
        things = (targets.object_classes.gather(1, objects) - num_stuff).clamp_(min=0)  # padding has no class
        return Rois(boxes_at(boxes, index), boxes_at(targets.boxes, objects), objects, things, foreground, used)

    def losses(self, pyramid: Pyramid, rois: Rois, targets: Targets) -> Losses:
        """Compute the cross-entropy of the sampled regions, and smooth L1 on the foreground's own deltas."""
        logits, deltas = self(pyramid, rois.boxes)
        labels = (rois.things + 1) * rois.foreground
        cross_entropy = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)
        wanted = encode(rois.object_boxes, rois.boxes, DELTA_WEIGHTS)
        distance = F.smooth_l1_loss(of_class(deltas, rois.things), wanted, beta=1, reduction="none").sum(2)
        terms = {
            "cls_loss": sum_of_means(cross_entropy, rois.used, over=rois.used),
            "bbox_loss": sum_of_means(distance, rois.foreground, over=rois.used),
        }
        return Losses(terms) | accuracy(logits, rois)

    def candidates(self, pyramid: Pyramid, proposals: Proposals, sizes: Tensor) -> Candidates:
        """Score and refine the proposals, in images of [B, 2] (height, width)."""
        slots = proposals.boxes.shape[1]
        regions = max(1, *slots_to_compute(proposals.counts, slots))
        starts = proposals.boxes[:, :regions]
        for _ in range(self.config.passes - 1):
            logits, deltas = self(pyramid, starts)
            starts = clip(decode(of_class(deltas, logits[:, :, 1:].argmax(2)), starts, DELTA_WEIGHTS), sizes[:, None])
        logits, deltas = self(pyramid, starts)
        boxes = clip(decode(deltas, starts[:, :, None], DELTA_WEIGHTS), sizes[:, None, None])
        filled = torch.arange(regions, device=sizes.device) < proposals.counts[:, None]
        scores = torch.where(filled[:, :, None], logits.softmax(2)[:, :, 1:], 0)
        return Candidates(F.pad(boxes, (0, 0, 0, 0, 0, slots - regions)), F.pad(scores, (0, 0, 0, slots - regions)))

    def _first_layer(self, crops: Tensor) -> Tensor:
        """Apply `fc1` to [R, C, 7, 7] crops. Those have their channels last, so inference reorders the weights once."""
        if torch.is_grad_enabled():
            return self.fc1(crops.flatten(1))
        weight = self.fc1.weight
        weight = self._reordered.of([weight], lambda: weight.unflatten(1, (-1, ROI_SIZE**2)).transpose(1, 2).flatten(1))
        return F.linear(crops.permute(0, 2, 3, 1).flatten(1), weight, self.fc1.bias)

    def _from_labels(self, targets: Targets) -> list[list[Tensor]]:
        """Return the lists of regions that join each image's proposals, starting with the labelled boxes themselves."""
        return [[target.boxes] for target in targets]

    def _priorities(self, targets: Targets, objects: Tensor, positive: Tensor) -> Tensor:
        """Return int64 [B, R] keys; higher ones are drawn first. Each region overlaps its one of `objects` most."""
        return random_keys(objects.shape[1], targets, "rois")


def of_class(deltas: Tensor, things: Tensor) -> Tensor:
    """Pick each region's [B, R, 4] deltas out of [B, R, T, 4], for its class among the [B, R] `things`."""
    return deltas.gather(2, things[:, :, None, None].expand(-1, -1, 1, 4))[:, :, 0]


def accuracy(logits: Tensor, rois: Rois) -> Losses:
    """Measure how many of each image's regions get their class, or background, from [B, S, 1 + T] logits."""
    is_right = logits.argmax(2) == (rois.things + 1) * rois.foreground
    return Losses(stats={"rcnn_accuracy": sum_of_means(is_right.float(), rois.used, over=rois.used)})


def best_candidates(
    candidates: Candidates, min_score: float, iou_threshold: float, limit: int, per_class: bool
) -> BoxSlots:
    """Apply a threshold and NMS, and put what remains into at most `limit` slots."""
    # A region's scores sum to 1, so only a few of its classes can pass the threshold.
    classes = candidates.scores.shape[2]
    passing = classes if min_score * classes <= 1 else int(1 / min_score + 1e-3)
    things = candidates.scores.topk(passing, dim=2).indices.sort(2).values
    boxes = candidates.boxes.gather(2, things[..., None].expand(-1, -1, -1, 4)).flatten(1, 2)
    scores, things = candidates.scores.gather(2, things).flatten(1), things.flatten(1)
    usable = (scores > min_score) & (area(boxes) > 0)

    apart = boxes
    if per_class:  # boxes of different classes cannot overlap once each class has a plane of its own
        apart = boxes + things[..., None] * (boxes.where(usable[..., None], 0).amax((1, 2), keepdim=True) + 1)
    slots = min(limit, scores.shape[1])
    images = zip(apart, scores.where(usable, torch.nan), strict=True)  # NMS never keeps a NaN
    kept, counts = map(torch.stack, zip(*(padded_nms(*image, iou_threshold, slots) for image in images), strict=True))
    filled = torch.arange(slots, device=kept.device) < counts[:, None]
    boxes = boxes.gather(1, kept[..., None].expand(-1, -1, 4)).where(filled[..., None], 0)
    return BoxSlots(boxes, scores.gather(1, kept).where(filled, 0), things.gather(1, kept) * filled, counts)
