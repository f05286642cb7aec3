"""How an instance's mask is represented: a square grid of logits that spans its box.

The paper's head gives 28x28 logits. The dynamic head gives a finer grid, and a box with a margin around the object.

The mask head makes such masks, and everything else reads them through this module. The panoptic head's kernels and its
ONNX form are compiled versions of `paste` on `Footprints`.

Shapes: N instances, G x G logits. Boxes are continuous `x1 y1 x2 y2` in pixels.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from upsnet.structures.arrays import Array, Size, beside, cast, namespace

OUTSIDE = -5.0  # the logit beyond a mask's box


def paste(masks: np.ndarray, boxes: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Read N masks bilinearly on grids with the columns `x` [N, w] and the rows `y` [N, h], giving [N, h, w] logits."""

    def weights(points: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        position = ((points - low) * grid / np.maximum(high - low, 1e-6) - 0.5).clip(0, grid - 1)
        nearness = 1 - np.abs(position[..., None] - np.arange(grid))
        return nearness.clip(min=0).astype(np.float32), (points >= low) & (points <= high)

    grid, (x1, y1, x2, y2) = masks.shape[-1], boxes.T[..., None]
    (across, has_column), (down, has_row) = weights(x, x1, x2), weights(y, y1, y2)
    return np.where(has_row[:, :, None] & has_column[:, None], down @ masks @ across.mT, OUTSIDE)


def binary_mask(mask: np.ndarray, box: np.ndarray, size: Size) -> tuple[np.ndarray, int, int]:
    """Return one instance's pixels in an image of `size`: a bool crop, and the crop's left and top.

    As in Mask R-CNN, it is the probabilities that are resized and cut at one half.
    """
    box = box.astype(np.float64)
    (left, top), (right, bottom) = np.ceil(box.reshape(2, 2) - 0.5).clip(0, size[::-1]).astype(int).tolist()
    x, y = np.arange(left, right) + 0.5, np.arange(top, bottom) + 0.5
    return paste(np.tanh(mask / 2)[None], box[None], x[None], y[None])[0] > 0, left, top


def mask_from(logits_at: Callable[[np.ndarray, np.ndarray], np.ndarray], box: np.ndarray, grid: int) -> np.ndarray:
    """Build the mask of a box from a function that gives [h, w] logits at the columns `x` [w] and the rows `y` [h]."""
    x, y = grid_in(box[None], grid)
    return logits_at(x[0], y[0])


def grid_in(boxes: np.ndarray, bins: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the centres x [N, bins] and y [N, bins] of an even grid over each box."""
    x1, y1, x2, y2 = boxes.T[..., None]
    steps = (np.arange(bins, dtype=np.float32) + 0.5) / bins
    return x1 + (x2 - x1) * steps, y1 + (y2 - y1) * steps


class Footprints(NamedTuple):
    """The whole pixels that instances cover in the panoptic head, and how their masks lie on them.

    Each field is [N, 2], x then y, in pixels of the map.
    """

    start: Array  # int64: the first pixel
    stop: Array  # int64: one past the last pixel of the semantic term
    mask_stop: Array  # int64: the same for the mask term; never past `stop`
    mask_origin: Array  # float32: where the mask's corner lies
    mask_extent: Array  # float32: and how far it reaches

    @classmethod
    def of(cls, boxes: Array, size: Size | np.ndarray, stride: int, inclusive: bool) -> Self:
        """Lay [N, 4] boxes on a map of `size`, or each on its own of [N, 2] sizes, at `stride`.

        A box covers the pixels whose centres it holds, and at least one. The `inclusive` boxes of published checkpoints
        snap to whole pixels instead.
        """
        xp, scaled = namespace(boxes), boxes / stride
        low, high = scaled[:, :2], scaled[:, 2:]
        if inclusive:
            last = (boxes[:, 2:] - 1) / stride
            start, stop, mask_stop = xp.floor(low), last.round() + 1, xp.floor(last) + 1
        else:
            start = xp.minimum(xp.ceil(low - 0.5), xp.floor((low + high) / 2))
            stop = mask_stop = xp.ceil(high - 0.5)
        limit = beside(boxes, np.array(size, np.int64)[..., ::-1].copy())
        start = xp.minimum(cast(start, "int64").clip(min=0), limit - 1)
        stop, mask_stop = cast(xp.stack([stop, mask_stop]), "int64").clip(start + 1, limit)
        if inclusive:
            low, high = cast(start, "float32"), cast(mask_stop, "float32")
        return cls(start, stop, mask_stop, low, (high - low).clip(min=1e-3))

    @property
    def areas(self) -> Array:
        sides = self.stop - self.start
        return sides[:, 0] * sides[:, 1]
