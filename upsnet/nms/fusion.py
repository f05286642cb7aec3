"""Arrays in and out of the kernel that does the panoptic head's work on each pixel. They may be NumPy's or torch's.

`model/upsnet/panoptic_head.py` states the formula. Shapes: S stuff classes, N instances, H x W pixels.
"""

from types import ModuleType
from typing import NamedTuple, Self

from upsnet.structures.arrays import Array, Size, cast, contiguous, namespace
from upsnet.structures.masks import Footprints
from upsnet.structures.outputs import SEMANTIC_STRIDE, Detections, TopLogits


class Rule(NamedTuple):
    """On which pixels the panoptic head works, and how."""

    stuff: int  # S
    classes: int  # stuff and things; further channels stand for unlabelled pixels
    size: Size  # of the input that the semantic logits span
    shown: Size  # of the final segmentation
    overlap_limit: float
    smooth: bool = False  # work on the shown pixels; else on the input's, by the published rule

    @property
    def pixels(self) -> Size:
        return self.shown if self.smooth else self.size

    @property
    def steps(self) -> list[float]:
        """The semantic cells in one of those pixels, down and across."""
        return [seen / labelled / SEMANTIC_STRIDE for seen, labelled in zip(self.size, self.pixels, strict=True)]

    @property
    def zeros_outside(self) -> bool:
        """Whether an instance's channel is 0 outside its box, and so can win there."""
        return not self.smooth


class Winners(NamedTuple):
    """Each pixel's channel. 0 is void, the stuff classes follow, and then all instances, also the dropped ones."""

    channel: Array  # int32 [H, W]
    semantic: Array  # int16 [H, W]: the semantic head's own class; empty unless asked for
    votes: Array  # int64 [1 + S + N, S + 1]: each channel's pixels by that class, with all things in the last column
    areas: Array  # int64 [1 + S + N]: each channel's pixels once the map is resized to be shown

    @classmethod
    def empty(cls, rule: Rule, found: Detections, with_semantic: bool) -> Self:
        xp, device, channels = namespace(found.scores), found.scores.device, 1 + rule.stuff + len(found)
        return cls(
            xp.empty(rule.pixels, dtype=xp.int32, device=device),
            xp.empty(rule.pixels if with_semantic else (0, 0), dtype=xp.int16, device=device),
            xp.empty((channels, rule.stuff + 1), dtype=xp.int64, device=device),
            xp.empty(channels, dtype=xp.int64, device=device),
        )


def kernel_argmax(
    kernels: ModuleType | None, semantic: Array, found: Detections, covered: Footprints, rule: Rule, with_semantic: bool
) -> Winners:
    """Drop the instances that overlap better ones, and find the winning channel of each pixel.

    `semantic` is [K, h, w] with any strides, or `TopLogits`. The instances lie on the rule's pixels as `covered` says.
    Without `kernels`, array operations do the work.
    """
    if kernels is None:
        from upsnet.nms.array_fusion import array_argmax  # which imports this module

        return array_argmax(semantic, found, covered, rule, with_semantic)
    if isinstance(semantic, TopLogits):
        logits = contiguous(semantic.values), contiguous(semantic.channels), semantic.num_channels
    else:
        is_half = semantic.dtype == namespace(semantic).float16
        logits = semantic if is_half else cast(semantic, "float32"), None, len(semantic)
    masks, origin, extent = (cast(each, "float32") for each in (found.mask_logits, *covered[3:]))
    winners = Winners.empty(rule, found, with_semantic)
    kernels.fuse(logits, list(map(contiguous, (found.classes, masks, *covered[:3], origin, extent))), rule, winners)
    return winners
