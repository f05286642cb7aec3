"""The panoptic head in training: a cross-entropy over stuff, one channel per instance, and unknown.

With the channels Z that panoptic_head.py defines, built at stride 4 from labelled boxes and classes,

    loss = mean over pixels p of  logsumexp(Z[:, p]) - Z[label(p), p]

where void pixels count 0. A random fraction of the objects get a channel. The label of a stuff pixel is its class, that
of such an object's pixel its channel, and that of any other thing's pixel, crowds too, is unknown.

An instance's channel is 0 outside its box, so only the (instance, pixel) pairs inside boxes are computed.
Shapes: B images, K classes, and in all of the images N instances, P pixels at stride 4 and Q such pairs.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from upsnet.config.model import ModelConfig, PanopticHeadConfig
from upsnet.model.upsnet.geometry import bilinear
from upsnet.model.upsnet.sampling import host_keys, sum_of_means
from upsnet.model.upsnet.targets import Targets
from upsnet.structures.batch import Losses
from upsnet.structures.categories import VOID, Categories
from upsnet.structures.masks import Footprints
from upsnet.structures.outputs import SEMANTIC_STRIDE, semantic_grid


class Instances(NamedTuple):
    """The objects that get a channel, image after image."""

    counts: list[int]  # in each image
    slots: Tensor  # int64 [N]: their places among the B x R slots that they were chosen from
    images: Tensor  # int64 [N]
    segments: Tensor  # int64 [N]: their places in the flat `Targets.classes`
    footprints: Footprints

    @classmethod
    def of(cls, targets: Targets, objects: np.ndarray, boxes: Tensor, config: ModelConfig, inclusive: bool) -> Self:
        """Choose the first of each image's [B, R] `shuffled_objects`, which have these [B, R, 4] boxes."""
        room, fraction = objects.shape[1], config.panoptic_head.keep_fraction
        counts = [min(count, room, kept_count(count, fraction)) for count in targets.counts]
        image, place = np.nonzero(np.arange(room) < np.array(counts)[:, None])
        slots, images, segments = targets.on_device(
            [image * room + place, image, image * targets.classes.shape[1] + 1 + objects[image, place]]
        )
        grids = np.array([*map(semantic_grid, targets.sizes)])[image]
        covered = Footprints.of(boxes.flatten(0, 1)[slots], grids, SEMANTIC_STRIDE, inclusive)
        return cls(counts, slots, images, segments, covered)


class Drawn(NamedTuple):
    """What a mask head has drawn."""

    instances: Instances
    masks: Tensor  # float32 [N, G, G]
    pairs: int  # Q, the footprints' total area


def shuffled_objects(targets: Targets) -> np.ndarray:
    """Return each image's objects in random order, and then its padding, laid out like `Targets.boxes`."""
    keys = host_keys(targets.boxes.shape[1], targets, "instances")
    return np.lexsort([keys, np.arange(keys.shape[1]) >= np.array(targets.counts)[:, None]])


def kept_count(objects: int, keep_fraction: float) -> int:
    return max(1, int(objects * keep_fraction + 1e-9))  # 0.7 * 90 is a hair under 63


def panoptic_losses(
    semantic: Tensor, drawn: Drawn, targets: Targets, categories: Categories, config: PanopticHeadConfig
) -> Losses:
    """Sum the weighted loss and the accuracy over the images, whose `semantic` logits are [B, K, H / 4, W / 4]."""
    instances, masks, pairs = drawn
    (height, width), num_stuff = semantic_grid(targets.layers.shape[2:]), categories.num_stuff
    logits = semantic.permute(0, 2, 3, 1)[:, :height, :width].flatten(0, 2)  # [P, K]
    segments = _segments_of_cells(targets)
    classes = targets.classes.take(segments)

    instance, places = _enumerate(instances.footprints, pairs)
    pixel = places[:, 0].add(places[:, 1], alpha=width).add_(instances.images[instance], alpha=height * width)
    own_segment = instances.segments[instance]
    semantic_term = logits.flatten().index_select(
        0, targets.classes.take(own_segment).add(pixel, alpha=logits.shape[1])
    )
    inside = semantic_term + _logits_at(masks, instances.footprints, instance, places)  # [Q]

    channels = targets.on_device(instances.counts, np.float32)[:, None].expand(-1, height * width).flatten()
    outside = channels.index_add(0, pixel, torch.ones_like(inside), alpha=-1)  # channels that are 0 here
    zero_channel = torch.where(outside > 0, 0.0, -torch.inf)
    strongest = zero_channel.masked_fill(channels == 0, 0).scatter_reduce(0, pixel, semantic_term, "amax")
    stuff, things, unlabelled = logits.split([num_stuff, categories.num_things, logits.shape[1] - len(categories)], 1)
    unknown = things.amax(1) - strongest if things.shape[1] else torch.full_like(outside, -torch.inf)
    dense = torch.cat([stuff, unknown[:, None], unlabelled], dim=1)  # the channels that span the whole image

    with torch.no_grad():
        peak = torch.maximum(dense.amax(1), zero_channel).scatter_reduce(0, pixel, inside, "amax")
    total = (dense - peak[:, None]).exp().sum(1).addcmul(outside, (zero_channel - peak).exp())
    total = total.index_add(0, pixel, (inside - peak[pixel]).exp())

    has_channel = torch.zeros_like(targets.classes, dtype=torch.bool).flatten().index_fill_(0, instances.segments, True)
    own = torch.zeros_like(outside).index_add(0, pixel, torch.where(segments[pixel] == own_segment, inside, 0))
    column = classes.clamp(0, num_stuff) + (classes == len(categories))
    right = torch.where(has_channel[segments], own, dense.gather(1, column[:, None])[:, 0])
    labelled = (classes != VOID).view(len(targets), -1)
    losses = torch.where(labelled, (total.log() + peak - right).view_as(labelled), 0).sum(1)
    weights = targets.on_device([config.loss_weight / np.prod(semantic_grid(s)) for s in targets.sizes], np.float32)
    accuracy = sum_of_means((right >= peak).view_as(labelled).float(), labelled, over=labelled)
    return Losses({"panoptic_loss": (losses * weights).sum()}, {"panoptic_accuracy": accuracy})


def _logits_at(masks: Tensor, covered: Footprints, instance: Tensor, pixels: Tensor) -> Tensor:
    """Read [N, G, G] masks differentiably: the logit [Q] of each `instance` [Q] at its one of `pixels` [Q, 2]."""
    grid = masks.shape[1]

    def read(rows: Tensor, columns: Tensor) -> Tensor:
        index = columns.add(rows.add(instance, alpha=grid), alpha=grid)
        return masks.flatten().index_select(0, index.flatten()).view_as(index)

    x, y = ((pixels + 0.5 - covered.mask_origin[instance]) * (grid / covered.mask_extent)[instance]).unbind(1)
    return bilinear(read, x, y, grid, grid) * (pixels < covered.mask_stop[instance]).all(1)


def _segments_of_cells(targets: Targets) -> Tensor:
    """Return int64 [P]: the segment at the centre of each cell, or else at its last pixel, as `Instances` number it."""

    def centres(sides: np.ndarray, padded: int) -> np.ndarray:
        starts = np.arange(0, padded, SEMANTIC_STRIDE)
        return np.where(starts < sides, np.minimum(starts + SEMANTIC_STRIDE // 2, sides - 1), starts)

    (count, depth, height, width), images = targets.layers.shape, np.arange(len(targets))[:, None]
    rows = images * depth * height + centres(targets.sizes[:, :1], height)
    pixels = (rows[:, :, None] * width + centres(targets.sizes[:, 1:], width)[:, None]).reshape(count, -1)
    ids = targets.layers.take(targets.on_device(pixels))
    return (ids + targets.on_device(images * targets.classes.shape[1])).flatten()


def _enumerate(covered: Footprints, pairs: int) -> tuple[Tensor, Tensor]:
    """Return the instance [Q] of every pair, and its pixel [Q, 2] as x and y."""
    widths, heights = (covered.stop - covered.start).unbind(1)
    areas = widths * heights
    ends = areas.cumsum(0)
    pair = torch.arange(pairs, device=ends.device)
    instance = torch.searchsorted(ends, pair, right=True)
    place, width = pair - (ends - areas)[instance], widths[instance]
    return instance, covered.start[instance] + torch.stack([place % width, place // width], 1)
