"""The labels of a micro-batch side by side, so that its losses take about as many operations as one image's.

Shapes: B images of at most H x W pixels, N objects, S segments and L layers of covered objects.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from upsnet.structures.arrays import beside
from upsnet.structures.batch import Target
from upsnet.structures.categories import VOID


class Targets(list[Target]):
    """Each image's `Target`, and their fields in one tensor each. Padding is void pixels and empty boxes."""

    @cached_property
    def counts(self) -> list[int]:
        """Each image's number of objects."""
        return [len(target.boxes) for target in self]

    @cached_property
    def sizes(self) -> np.ndarray:
        """int64 [B, 2]: each image's height and width."""
        return np.array([target.ids.shape for target in self], np.int64)

    @cached_property
    def corners(self) -> Tensor:
        """int64 [B, 2]: each image's width and height, on the device."""
        return self.on_device(self.sizes[:, ::-1])

    @cached_property
    def boxes(self) -> Tensor:
        """float32 [B, N, 4]. N is at least 1, as an image with no objects still has slots to fill."""
        return padded_rows(([target.boxes] for target in self), least=1)

    @cached_property
    def crowd_boxes(self) -> Tensor | None:
        return _if_any([target.crowd_boxes for target in self])

    @cached_property
    def ignored_boxes(self) -> Tensor | None:
        return _if_any([target.ignored_boxes for target in self])

    @cached_property
    def classes(self) -> Tensor:
        """int64 [B, 1 + S]: the class of each id."""
        return padded_rows(([target.classes] for target in self), fill=VOID)

    @cached_property
    def object_classes(self) -> Tensor:
        """int64 [B, N]."""
        return padded_rows(([target.object_classes] for target in self), least=1, fill=VOID)

    @cached_property
    def layers(self) -> Tensor:
        """int32 [B, 1 + L, H, W]: the visible ids, and then the covered ones."""
        depth = 1 + max(len(target.covered) for target in self)
        layers = self[0].ids.new_zeros(len(self), depth, *map(int, self.sizes.max(0)))
        for own, target in zip(layers, self, strict=True):
            height, width = target.ids.shape
            own[0, :height, :width] = target.ids
            if len(target.covered):
                own[1 : 1 + len(target.covered), :height, :width] = target.covered
        return layers

    @cached_property
    def labels(self) -> Tensor:
        """int64 [B, H, W]: each pixel's class."""
        ids = self.layers[:, 0]
        return self.classes.gather(1, ids.flatten(1).long()).view(ids.shape)

    def holds(self, objects: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Check whether the whole masks of [B, R] objects hold the grids of x [B, R, 1, G] and y [B, R, G, 1]."""
        last_column, last_row = (self.corners - 1)[:, :, None, None, None].unbind(1)
        columns, rows = x.long().clamp_(min=0).minimum(last_column), y.long().clamp_(min=0).minimum(last_row)
        pixels = columns.add(rows, alpha=self.layers.shape[3])
        layers = self.layers.flatten(2)
        found = layers.gather(2, pixels.flatten(1)[:, None].expand(-1, layers.shape[1], -1))
        return (found.unflatten(2, pixels.shape[1:]) == (objects + 1).int()[:, None, :, None, None]).any(1)

    def on_device(self, values: object, dtype: type = np.int64) -> Tensor:
        """Return the host's numbers as a tensor beside the labels."""
        tensor: Tensor = beside(self[0].boxes, np.array(values, dtype, order="C"))
        return tensor


def padded_rows(rows: Iterable[Sequence[Tensor]], least: int = 0, fill: int = 0) -> Tensor:
    """Join each image's pieces end to end, and pad them to the longest or to `least`, giving [B, length, ...]."""
    rows = list(rows)
    lengths, first = [sum(map(len, row)) for row in rows], rows[0][0]
    longest = max(least, *lengths)
    if min(lengths) < longest:
        filler = first.new_full((longest - min(lengths), *first.shape[1:]), fill)
        rows = [[*row, filler[: longest - length]] for row, length in zip(rows, lengths, strict=True)]
    return torch.cat([piece for row in rows for piece in row]).view(len(rows), longest, *first.shape[1:])


def _if_any(boxes: list[Tensor]) -> Tensor | None:
    return padded_rows([own] for own in boxes) if any(map(len, boxes)) else None
