"""The one owner of strides, of padding, and of how boxes lie on a map.

Shapes: B images, C channels, H x W padded pixels, R boxes. Boxes are `x1 y1 x2 y2` in image pixels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from upsnet.model.footprints import Footprints
from upsnet.operators.roi_pooling import pyramid_roi_align, roi_align
from upsnet.structures.batch import ANCHOR_STRIDES as ANCHOR_STRIDES

LEVEL_STRIDES = ANCHOR_STRIDES[:-1]  # of P2 to P5
SEMANTIC_STRIDE = LEVEL_STRIDES[0]


def semantic_grid(size: Sequence[int]) -> tuple[int, int]:
    """The rows and columns of semantic logits that cover an image of (height, width)."""
    return -(-size[0] // SEMANTIC_STRIDE), -(-size[1] // SEMANTIC_STRIDE)


@dataclass(frozen=True)
class Geometry:
    """What differs between models: the multiple that images are padded to, and where a box ends."""

    size_multiple: int = LEVEL_STRIDES[-1]
    inclusive_boxes: bool = False  # boxes end at `x2 - 1`, as in published checkpoints

    @classmethod
    def for_backbone(cls, strides: Sequence[int], size_multiple: int, inclusive_boxes: bool) -> Self:
        return cls(math.lcm(*LEVEL_STRIDES, *strides, size_multiple), inclusive_boxes)

    def padded_size(self, size: Sequence[int]) -> tuple[int, int]:
        return size[0] + -size[0] % self.size_multiple, size[1] + -size[1] % self.size_multiple

    def pad(self, pixels: Tensor) -> Tensor:
        """Extend [B, h, w, C] images at the bottom and right to the size multiple."""
        height, width = self.padded_size(pixels.shape[1:3])
        return F.pad(pixels, (0, 0, 0, width - pixels.shape[2], 0, height - pixels.shape[1]))

    def crop_logits(self, logits: Tensor, boxes: Tensor, size: int) -> Tensor:
        """RoIAlign on one image's semantic logits [K, H / 4, W / 4], giving [R, K, size, size]."""
        image = torch.zeros(len(boxes), dtype=torch.long, device=boxes.device)
        return roi_align(logits[None], boxes, image, size, SEMANTIC_STRIDE, self.inclusive_boxes)

    def footprints(self, boxes: Tensor, size: tuple[int, int], stride: int) -> Footprints:
        """Lay [R, 4] boxes on a map of (height, width) at `stride`.

        A box covers the pixels whose centres it holds, and at least one. Inclusive boxes snap to whole pixels instead.
        """
        low, high = (boxes / stride).chunk(2, dim=1)
        if self.inclusive_boxes:
            last = (boxes[:, 2:] - 1) / stride
            start, stop, mask_stop = low.floor(), last.round() + 1, last.floor() + 1
        else:
            start = torch.minimum((low - 0.5).ceil(), ((low + high) / 2).floor())
            stop = mask_stop = (high - 0.5).ceil()
        limit = torch.tensor(size[::-1]).to(boxes.device, non_blocking=True)
        start = start.long().clamp(min=0).minimum(limit - 1)
        stop, mask_stop = torch.stack([stop, mask_stop]).long().clamp(start + 1, limit)
        if self.inclusive_boxes:
            low, high = start.float(), mask_stop.float()
        return Footprints(start, stop, mask_stop, low, (high - low).clamp(min=1e-3))


class Pyramid(NamedTuple):
    """The features that all heads read."""

    levels: list[Tensor]  # P2 to P5, each [B, C, H / stride, W / stride]
    geometry: Geometry

    def with_p6(self) -> list[Tensor]:
        """The levels at `ANCHOR_STRIDES`. P6 is every second pixel of P5."""
        return [*self.levels, self.levels[-1][:, :, ::2, ::2]]

    def crop(self, boxes: Tensor, image_index: Tensor, size: int) -> Tensor:
        """RoIAlign of [R, 4] boxes in the images [R], each on the level that suits its area: [R, C, size, size]."""
        return pyramid_roi_align(self.levels, boxes, image_index, size, self.geometry.inclusive_boxes)
