"""The panoptic head in training: a cross-entropy over stuff, one channel per instance, and unknown.

With the channels Z that panoptic_head.py defines, built at stride 4 from labelled boxes and classes,

    loss = mean over pixels p of  logsumexp(Z[:, p]) - Z[label(p), p]

where void pixels count 0. A random fraction of the objects get a channel. The label of a stuff pixel is its class, that
of such an object's pixel its channel, and that of any other thing's pixel, crowds too, is unknown.

An instance's channel is 0 outside its box, so only the (instance, pixel) pairs inside boxes are computed.
Shapes: K classes, N instances, P pixels at stride 4, Q such pairs.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from upsnet.config.model import PanopticHeadConfig
from upsnet.model.upsnet.geometry import bilinear
from upsnet.model.upsnet.sampling import random_keys
from upsnet.structures.batch import Losses, Target
from upsnet.structures.categories import VOID, Categories
from upsnet.structures.masks import Footprints
from upsnet.structures.outputs import SEMANTIC_STRIDE, semantic_grid


class Instances(NamedTuple):
    """The objects of one image that get a channel."""

    objects: Tensor  # int64 [N]
    boxes: Tensor  # float32 [N, 4]
    classes: Tensor  # int64 [N]
    footprints: Footprints

    @classmethod
    def of(cls, target: Target, objects: Tensor, boxes: Tensor, inclusive_boxes: bool) -> Self:
        covered = Footprints.of(boxes, semantic_grid(target.ids.shape), SEMANTIC_STRIDE, inclusive_boxes)
        return cls(objects, boxes, target.object_classes[objects], covered)


class Drawn(NamedTuple):
    """What a mask head has drawn for one image."""

    instances: Instances
    masks: Tensor  # float32 [N, G, G]
    pairs: int  # Q, the footprints' total area


def shuffled_objects(target: Target) -> Tensor:
    """Return an image's objects in random order. The first `kept_count` get a channel."""
    return random_keys(len(target.boxes), target.seed, "instances", target.boxes.device).argsort()


def kept_count(objects: int, keep_fraction: float) -> int:
    return max(1, int(objects * keep_fraction + 1e-9))  # 0.7 * 90 is a hair under 63


def panoptic_losses(
    semantic: Sequence[Tensor],
    drawn: Sequence[Drawn],
    targets: Sequence[Target],
    categories: Categories,
    config: PanopticHeadConfig,
) -> Losses:
    """Sum the weighted loss and the accuracy over the images. Each sequence has an entry for each image."""
    images = zip(semantic, drawn, targets, strict=True)
    losses, accuracies = map(torch.stack, zip(*(_image_loss(*image, categories) for image in images), strict=True))
    return Losses({"panoptic_loss": (config.loss_weight * losses).sum()}, {"panoptic_accuracy": accuracies.sum()})


def _image_loss(semantic: Tensor, drawn: Drawn, target: Target, categories: Categories) -> tuple[Tensor, Tensor]:
    """Return the loss and the accuracy of one image, whose `semantic` logits are [K, H / 4, W / 4]."""
    instances, masks, pairs = drawn
    (height, width), num_stuff = semantic_grid(target.ids.shape), categories.num_stuff
    logits = semantic.permute(1, 2, 0)[:height, :width].flatten(0, 1)  # [P, K]
    y, x = (_centres(side, logits.device) for side in target.ids.shape)
    ids = target.ids[y[:, None], x].flatten().long()
    classes = target.classes[ids]

    instance, places = _enumerate(instances.footprints, pairs)
    pixel = places[:, 0].add(places[:, 1], alpha=width)
    semantic_term = logits.flatten().index_select(0, instances.classes[instance].add(pixel, alpha=logits.shape[1]))
    inside = semantic_term + _logits_at(masks, instances.footprints, instance, places)  # [Q]

    zeros = logits.new_zeros(len(logits))
    outside = (zeros + len(masks)).index_add_(0, pixel, torch.ones_like(inside), alpha=-1)  # channels that are 0 here
    zero_channel = torch.where(outside > 0, 0.0, -torch.inf)
    strongest = zero_channel.scatter_reduce(0, pixel, semantic_term, "amax") if len(masks) else zeros
    stuff, things, unlabelled = logits.split([num_stuff, categories.num_things, logits.shape[1] - len(categories)], 1)
    unknown = things.amax(1) - strongest if things.shape[1] else zeros - torch.inf
    dense = torch.cat([stuff, unknown[:, None], unlabelled], dim=1)  # the channels that span the whole image

    with torch.no_grad():
        peak = torch.maximum(dense.amax(1), zero_channel).scatter_reduce(0, pixel, inside, "amax")
    total = (dense - peak[:, None]).exp().sum(1) + outside * (zero_channel - peak).exp()
    total = total.index_add(0, pixel, (inside - peak[pixel]).exp())

    has_channel = torch.zeros_like(target.classes, dtype=torch.bool).index_fill(0, instances.objects + 1, True)
    own = zeros.index_add(0, pixel, torch.where(ids[pixel] == instances.objects[instance] + 1, inside, 0))
    column = classes.clamp(0, num_stuff) + (classes == len(categories))
    right = torch.where(has_channel[ids], own, dense.gather(1, column[:, None])[:, 0])
    labelled = classes != VOID
    loss = torch.where(labelled, total.log() + peak - right, 0).mean()
    return loss, ((right >= peak) & labelled).sum() / labelled.sum().clamp(min=1)


def _logits_at(masks: Tensor, covered: Footprints, instance: Tensor, pixels: Tensor) -> Tensor:
    """Read [N, G, G] masks differentiably: the logit [Q] of each `instance` [Q] at its one of `pixels` [Q, 2]."""
    grid = masks.shape[1]

    def read(rows: Tensor, columns: Tensor) -> Tensor:
        index = columns.add(rows.add(instance, alpha=grid), alpha=grid)
        return masks.flatten().index_select(0, index.flatten()).view_as(index)

    x, y = ((pixels + 0.5 - covered.mask_origin[instance]) * (grid / covered.mask_extent)[instance]).unbind(1)
    return bilinear(read, x, y, grid, grid) * (pixels < covered.mask_stop[instance]).all(1)


def _centres(side: int, device: torch.device) -> Tensor:
    """Return the pixel at the centre of each cell along one side of an image, or else its last."""
    half = SEMANTIC_STRIDE // 2
    return torch.arange(half, side + half, SEMANTIC_STRIDE, device=device).clamp_(max=side - 1)


def _enumerate(covered: Footprints, pairs: int) -> tuple[Tensor, Tensor]:
    """Return the instance [Q] of every pair, and its pixel [Q, 2] as x and y."""
    widths, heights = (covered.stop - covered.start).unbind(1)
    areas = widths * heights
    ends = areas.cumsum(0)
    pair = torch.arange(pairs, device=ends.device)
    instance = torch.searchsorted(ends, pair, right=True)
    place, width = pair - (ends - areas)[instance], widths[instance]
    return instance, covered.start[instance] + torch.stack([place % width, place // width], 1)
