"""Which whole pixels an instance's box covers in the panoptic head, and how its mask is laid over them."""

from typing import NamedTuple

from torch import Tensor

from upsnet.model.outputs import MASK_SIZE
from upsnet.model.resampling import bilinear


class Footprints(NamedTuple):
    """For N instances; each field is [N, 2], x then y, in pixels of the map."""

    start: Tensor  # int64: the first pixel
    stop: Tensor  # int64: one past the last pixel of the semantic term
    mask_stop: Tensor  # int64: the same for the mask term; never past `stop`
    mask_origin: Tensor  # float32: where the mask's corner lies
    mask_extent: Tensor  # float32: and how far it reaches

    @property
    def areas(self) -> Tensor:
        width, height = (self.stop - self.start).unbind(1)
        return width * height

    def in_mask(self, instance: Tensor, pixel: Tensor, axis: int) -> Tensor:
        """Where the centres of pixels along x (0) or y (1) lie in the mask of `instance`, from 0 to 28."""
        origin, scale = self.mask_origin[:, axis], MASK_SIZE / self.mask_extent[:, axis]
        return (pixel + 0.5 - origin.take(instance)) * scale.take(instance)

    def mask_term(self, masks: Tensor, instance: Tensor, pixels: Tensor) -> Tensor:
        """[Q]: the [N, 28, 28] mask logits of each `instance` [Q] at one of `pixels` [Q, 2] of its footprint."""

        def read(rows: Tensor, columns: Tensor) -> Tensor:
            index = columns.add(rows.add(instance, alpha=MASK_SIZE), alpha=MASK_SIZE)
            return masks.flatten().index_select(0, index.flatten()).view_as(index)

        x, y = ((pixels + 0.5 - self.mask_origin[instance]) * (MASK_SIZE / self.mask_extent)[instance]).unbind(1)
        return bilinear(read, x, y, MASK_SIZE, MASK_SIZE) * (pixels < self.mask_stop[instance]).all(1)
