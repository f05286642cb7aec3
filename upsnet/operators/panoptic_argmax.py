"""The panoptic head's work on each pixel, as one operator. `model/upsnet/panoptic_head.py` states the formula.

The kernels never make a GPU wait. The torch path waits for each instance.
"""

import torch
from torch import Tensor

from upsnet.nms import backends
from upsnet.nms.array_fusion import array_argmax
from upsnet.nms.choice import Choice, Inputs, Trial
from upsnet.nms.fusion import Rule, Winners, kernel_argmax
from upsnet.structures.arrays import Size
from upsnet.structures.masks import Footprints
from upsnet.structures.outputs import SEMANTIC_STRIDE, Detections


def panoptic_argmax(
    semantic: Tensor, found: Detections, covered: Footprints, rule: Rule, with_semantic: bool
) -> Winners:
    """Run `kernel_argmax` on the tensors' device, or its equal in torch."""
    if not CHOICE.takes_kernel(semantic.device, torch.float32):
        return array_argmax(semantic, found, covered, rule, with_semantic)
    kernels = backends.gpu_kernels(semantic.device) or backends.cpu
    return kernel_argmax(kernels, semantic, found, covered, rule, with_semantic)


def _trial(inputs: Inputs, large: bool) -> Trial:
    """Make a trial. The small one has more instances than a block has threads, and sides at which nothing rounds."""
    stuff, things, count, size, side = (53, 80, 20, (800, 1333), 56) if large else (2, 3, 300, (45, 70), 7)
    semantic = inputs.maps(1, stuff + things, *(length // SEMANTIC_STRIDE + 1 for length in size))[0].float()
    corners = torch.stack([inputs.integers(length, count) for length in size[::-1]], 1)
    boxes = torch.cat([corners, corners + side * 2 ** inputs.integers(3, count, 2)], 1).float()
    masks = inputs.floats(count, 4, 4).float().repeat_interleave(7, 1).repeat_interleave(7, 2)
    found = Detections(boxes, boxes.new_ones(count), stuff + inputs.integers(things, count), masks)
    shown: Size = (size[0] // 2, size[1] + 9)
    work = semantic, found, Footprints.of(boxes, size, 1, False), Rule(stuff, stuff + things, size, shown, 0.3), True
    return Trial(lambda kernels: kernel_argmax(kernels, *work), lambda: array_argmax(*work))


CHOICE = Choice("fusion", _trial)
