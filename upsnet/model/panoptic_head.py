"""The panoptic head at inference: semantic logits and instances in, one id map out. It has no parameters.

From semantic logits X, and instances i with class c, box B and mask logits M, each pixel takes the argmax of

    Z[s]       = X[s]                                    for each stuff class s
    Z[i]       = S[i] + Y[i]                             in B, S[i] is X[c] and Y[i] is M resized; outside, both are 0
    Z[unknown] = max(X[things]) - max(S[i] over all i)   the second term is 0 with no instances

and unknown becomes void. So does one more channel, Z[unlabelled] = X[unlabelled], in a model that has learnt it.

The argmax is kept as a running maximum, so no instances x H x W tensor exists.
Shapes: K classes, H x W input pixels.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from upsnet.config import TestConfig
from upsnet.model.geometry import SEMANTIC_STRIDE, Geometry
from upsnet.model.outputs import Detections, Segmentation
from upsnet.structures import VOID, Categories

_BAND_VALUES = 1 << 22  # logits upsampled at a time


class _Peak(NamedTuple):
    """The strongest of some channels at each pixel."""

    logit: Tensor  # float32 [H, W]
    channel: Tensor  # int64 [H, W]


class _Instance(NamedTuple):
    detection: int
    window: tuple[slice, slice]
    semantic_term: Tensor
    mask_term: Tensor


def fuse(
    semantic: Tensor,
    found: Detections,
    size: tuple[int, int],
    original: tuple[int, int],
    categories: Categories,
    test: TestConfig,
    geometry: Geometry,
) -> Segmentation:
    """Fuse stride-4 logits [K, ., .] with detections on an input of `size`, and return to the `original` size."""
    num_stuff = categories.num_stuff
    parts = semantic.tensor_split([num_stuff, len(categories)])
    stuff, things, unlabelled = (_upsampled_peak(part, size) for part in parts)
    classes = torch.where(stuff.logit >= things.logit, stuff.channel, things.channel + num_stuff)
    instances = _place(semantic, found, size, test.overlap_limit, geometry)
    channel = _argmax(stuff, things.logit, unlabelled.logit, instances, num_stuff)
    channel = _yield_to_stuff(channel, classes, num_stuff, len(instances))

    channel, classes = _resize(channel, original), _resize(classes, original)
    kept = torch.tensor([instance.detection for instance in instances], dtype=torch.long, device=channel.device)
    channel_classes = torch.cat([torch.arange(num_stuff, device=kept.device), found.classes[kept]])
    channel_scores = F.pad(found.scores[kept], (num_stuff, 0), value=1)
    areas = torch.bincount(channel.flatten() + 1, minlength=1 + len(channel_classes))[1:]
    present = (areas > 0) & ((channel_classes >= num_stuff) | (areas >= test.stuff_area_limit))
    numbers = F.pad(present.cumsum(0) * present, (1, 0)).int()
    return Segmentation(numbers[channel + 1], channel_classes[present], channel_scores[present], classes)


def _upsample(logits: Tensor) -> Tensor:
    return F.interpolate(logits[None], scale_factor=float(SEMANTIC_STRIDE), mode="bilinear")[0]


def _upsampled_peak(logits: Tensor, size: tuple[int, int]) -> _Peak:
    """The maximum over upsampled channels, a band of rows at a time; minus infinity over no channels."""
    channels, height, width = logits.shape
    if not channels:
        return _Peak(
            logits.new_full((), -torch.inf).expand(size), logits.new_full((), VOID, dtype=torch.long).expand(size)
        )
    rows = max(8, _BAND_VALUES // (channels * width * SEMANTIC_STRIDE**2))
    bands = []
    for top in range(0, height, rows):
        margin = min(top, 1)
        band = logits[None, :, top - margin : top + rows + 1].contiguous(memory_format=torch.channels_last)
        band = F.interpolate(band, scale_factor=float(SEMANTIC_STRIDE), mode="bilinear")[0].permute(1, 2, 0)
        bands.append(band[margin * SEMANTIC_STRIDE : (margin + rows) * SEMANTIC_STRIDE].max(2))
    return _Peak(*(torch.cat(parts)[: size[0], : size[1]] for parts in zip(*bands, strict=True)))


def _place(
    semantic: Tensor, found: Detections, size: tuple[int, int], overlap_limit: float, geometry: Geometry
) -> list[_Instance]:
    """Best first, the instances whose masks are neither empty nor too far covered by kept ones of their class."""
    class_logits = cache(lambda index: _upsample(semantic[index, None].contiguous())[0])
    taken = cache(lambda index: semantic.new_zeros(size, dtype=torch.bool))
    covered = geometry.footprints(found.boxes, size, stride=1)
    count = torch.arange(max(*size, len(found.boxes)), device=semantic.device)
    windows = zip(found.classes.tolist(), covered.start.tolist(), covered.stop.tolist(), strict=True)
    instances = []
    for detection, (index, (left, top), (right, bottom)) in enumerate(windows):
        window = (slice(top, bottom), slice(left, right))
        mask_term = covered.mask_term(found.mask_logits, count[detection], count[left:right], count[top:bottom, None])
        mask = mask_term > 0
        area, overlap = torch.stack([mask.sum(), (mask & taken(index)[window]).sum()]).tolist()
        if area and overlap / area <= overlap_limit:
            taken(index)[window] |= mask
            instances.append(_Instance(detection, window, class_logits(index)[window], mask_term))
    return instances


def _argmax(
    stuff: _Peak, strongest_thing: Tensor, unlabelled: Tensor, instances: list[_Instance], num_stuff: int
) -> Tensor:
    """int64 [H, W]: the winning channel, counting stuff and then instances, or VOID where another wins."""
    best, channel = stuff.logit.clone(), stuff.channel.clone()
    strongest_instance = torch.full_like(best, -torch.inf if instances else 0.0)
    first_outside = torch.zeros_like(channel)  # the first instance whose channel is 0 here, for lying elsewhere
    for number, (_, window, semantic_term, mask_term) in enumerate(instances):
        logit = semantic_term + mask_term
        channel[window].masked_fill_(logit > best[window], num_stuff + number)
        best[window].clamp_(min=logit)
        strongest_instance[window].clamp_(min=semantic_term)
        first_outside[window] += first_outside[window] == number
    zero_channel = torch.where(first_outside < len(instances), 0.0, -torch.inf)
    channel = torch.where(zero_channel > best, num_stuff + first_outside, channel)
    unknown = strongest_thing - torch.maximum(strongest_instance, zero_channel)
    return channel.masked_fill_(unknown.clamp_(min=unlabelled) > torch.maximum(best, zero_channel), VOID)


def _yield_to_stuff(channel: Tensor, classes: Tensor, num_stuff: int, num_instances: int) -> Tensor:
    """Turn an instance into stuff if the semantic head gives one stuff class at least half of its pixels."""
    if not (num_stuff and num_instances):
        return channel
    rows, columns = 1 + num_stuff + num_instances, num_stuff + 1  # void first; all things in the last column
    cells = (channel + 1) * columns + classes.clamp(max=num_stuff)
    votes = torch.bincount(cells.flatten(), minlength=rows * columns).view(rows, columns)
    most, favourite = votes[:, :num_stuff].max(1)
    own = torch.arange(VOID, rows - 1, device=channel.device)
    return torch.where((own >= num_stuff) & (2 * most >= votes.sum(1)), favourite, own)[channel + 1]


def _resize(values: Tensor, size: tuple[int, int]) -> Tensor:
    """Nearest-neighbour resizing of an integer [H, W] map."""
    for axis, (old, new) in enumerate(zip(values.shape, size, strict=True)):
        if old != new:
            values = values.index_select(axis, (2 * torch.arange(new, device=values.device) + 1) * old // (2 * new))
    return values
