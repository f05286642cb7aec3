"""The per-pixel work of the panoptic head, as one operator that never makes a GPU wait.

`panoptic_head.py` states its formula. Shapes: K channels of h x w cells, S stuff classes, N instances, H x W pixels.
"""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from upsnet.model.footprints import Footprints
from upsnet.model.outputs import MASK_SIZE, Detections, Size, TopLogits
from upsnet.model.panoptic_blocks import Rule, Winners, argmax_by_blocks
from upsnet.model.upsnet.geometry import SEMANTIC_STRIDE, Geometry
from upsnet.nms import backends
from upsnet.nms.choice import Choice, Inputs, Trial


def panoptic_argmax(
    semantic: Tensor | TopLogits, found: Detections, covered: Footprints, rule: Rule, with_semantic: bool
) -> Winners:
    """Drop the instances that overlap better ones, and find the winning channel of each pixel.

    The instances have the footprints `covered` on the rule's pixels.
    """
    if not CHOICE.takes_kernel(semantic.device, torch.float32):
        return argmax_by_blocks(semantic, found, covered, rule, with_semantic)
    kernels = backends.gpu_kernels(semantic.device) or backends.cpu
    return _by_kernels(kernels, semantic, found, covered, rule, with_semantic)


class _Logits(NamedTuple):
    """What the kernels take of either form of the semantic logits."""

    values: Tensor  # float32 or float16 [K or fewer, h, w], with any strides
    numbers: Tensor | None  # the channel of each value, where only the strongest are kept
    channels: int  # K


def _by_kernels(
    kernels: ModuleType,
    semantic: Tensor | TopLogits,
    found: Detections,
    covered: Footprints,
    rule: Rule,
    with_semantic: bool,
) -> Winners:
    if isinstance(semantic, TopLogits):
        logits = _Logits(semantic.values.contiguous(), semantic.channels.contiguous(), semantic.num_channels)
    else:
        logits = _Logits(semantic if semantic.dtype == torch.float16 else semantic.float(), None, len(semantic))
    instances = [found.classes, found.mask_logits.float(), *covered[:3], *(each.float() for each in covered[3:])]
    winners = Winners.empty(rule, len(found), with_semantic, semantic.device)
    kernels.fuse(logits, [each.contiguous() for each in instances], rule, winners)
    return winners


def _trial(inputs: Inputs, large: bool) -> Trial:
    """The small one has more instances than a block has threads. Sides are 7 times a power of 2, so nothing rounds."""
    stuff, things, count, size, side = (53, 80, 20, (800, 1333), 56) if large else (2, 3, 300, (45, 70), 7)
    semantic = inputs.maps(1, stuff + things, *(length // SEMANTIC_STRIDE + 1 for length in size))[0].float()
    corners = torch.stack([inputs.integers(length, count) for length in size[::-1]], 1)
    boxes = torch.cat([corners, corners + side * 2 ** inputs.integers(3, count, 2)], 1).float()
    masks = inputs.floats(count, 4, 4).float().repeat_interleave(MASK_SIZE // 4, 1).repeat_interleave(MASK_SIZE // 4, 2)
    found = Detections(boxes, boxes.new_ones(count), stuff + inputs.integers(things, count), masks)
    shown: Size = (size[0] // 2, size[1] + 9)
    work = semantic, found, Geometry().footprints(boxes, size, 1), Rule(stuff, stuff + things, size, shown, 0.3), True
    return Trial(lambda kernels: _by_kernels(kernels, *work), lambda: argmax_by_blocks(*work))


CHOICE = Choice("fusion", _trial)
