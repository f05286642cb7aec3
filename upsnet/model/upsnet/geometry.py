"""The one owner of strides, of padding, and of how a map is read in boxes and at continuous positions.

Shapes: B images, C channels, H x W padded pixels, R boxes. Boxes are `x1 y1 x2 y2` in image pixels.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from upsnet.operators.roi_pooling import pyramid_roi_align, roi_align
from upsnet.structures.arrays import Taps, padded_size
from upsnet.structures.batch import ANCHOR_STRIDES as ANCHOR_STRIDES
from upsnet.structures.outputs import SEMANTIC_STRIDE

LEVEL_STRIDES = ANCHOR_STRIDES[:-1]  # of P2 to P5


@dataclass(frozen=True)
class Geometry:
    """What differs between models: the multiple that images are padded to, and where a box ends."""

    size_multiple: int = LEVEL_STRIDES[-1]
    inclusive_boxes: bool = False  # boxes end at `x2 - 1`, as in published checkpoints

    @classmethod
    def for_backbone(cls, strides: Sequence[int], size_multiple: int, inclusive_boxes: bool) -> Self:
        return cls(math.lcm(*LEVEL_STRIDES, *strides, size_multiple), inclusive_boxes)

    def pad(self, pixels: Tensor) -> Tensor:
        """Extend [B, h, w, C] images at the bottom and right to the size multiple."""
        height, width = padded_size(pixels.shape[1:3], self.size_multiple)
        return F.pad(pixels, (0, 0, 0, width - pixels.shape[2], 0, height - pixels.shape[1]))

    def crop_logits(self, logits: Tensor, boxes: Tensor, size: int) -> Tensor:
        """Apply RoIAlign to one image's semantic logits [K, H / 4, W / 4], giving [R, K, size, size]."""
        image = torch.zeros(len(boxes), dtype=torch.long, device=boxes.device)
        return roi_align(logits[None], boxes, image, size, SEMANTIC_STRIDE, self.inclusive_boxes)


class Pyramid(NamedTuple):
    """The features that all heads read."""

    levels: list[Tensor]  # P2 to P5, each [B, C, H / stride, W / stride]
    geometry: Geometry

    def with_p6(self) -> list[Tensor]:
        """Return the levels at `ANCHOR_STRIDES`. P6 is every second pixel of P5."""
        return [*self.levels, self.levels[-1][:, :, ::2, ::2]]

    def crop(self, boxes: Tensor, image_index: Tensor, size: int) -> Tensor:
        """Crop [R, C, size, size] from the [R, 4] boxes of the images [R], each on the level that suits its area."""
        return pyramid_roi_align(self.levels, boxes, image_index, size, self.geometry.inclusive_boxes)


def bilinear(read: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor, height: int, width: int) -> Tensor:
    """Interpolate at positions of equal rank that broadcast together, so that the map need not exist whole.

    `read(rows, columns)` is called once, with indices [2, 1, ...] and [1, 2, ...] of the four neighbours.
    """
    *columns, across = Taps.at(x, width)
    *rows, down = Taps.at(y, height)
    left, right = read(torch.stack(rows)[:, None], torch.stack(columns)[None]).unbind(1)
    top, bottom = left.lerp(right, across)
    return top.lerp(bottom, down)


def nearest(values: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Return the pixels of an [H, W] map that hold positions that broadcast together."""
    return values[y.long().clamp(0, values.shape[0] - 1), x.long().clamp(0, values.shape[1] - 1)]
