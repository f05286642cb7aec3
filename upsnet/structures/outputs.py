"""What a model finds, as tensors on its device or as NumPy arrays. Classes index the model's `Categories`.

Shapes: B images of H x W padded pixels, K semantic channels, D slots, N instances, S segments.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from upsnet.structures.arrays import Array, Size, beside, to_numpy

SEMANTIC_STRIDE = 4  # input pixels along each side of a cell of the semantic logits


def semantic_grid(size: Sequence[int]) -> Size:
    """Return the rows and columns of semantic logits that cover an image of (height, width)."""
    return -(-size[0] // SEMANTIC_STRIDE), -(-size[1] // SEMANTIC_STRIDE)


@dataclass(frozen=True)
class Detections:
    """The [N] instances of one image, best first, or the [B, D] slots of a batch, where the empty slots score 0.

    Indexing applies to all four columns, so `slots[image][:count]` gives the first instances of one image.
    """

    boxes: Array  # float32 [..., 4]
    scores: Array  # float32 [...]
    classes: Array  # int64 [...]
    mask_logits: Array  # float32, as masks.py describes them
    _: KW_ONLY
    has_margins: bool = False  # the boxes leave room around the objects, so only the masks say where those end

    @classmethod
    def none(cls, *shape: int) -> Self:
        """Return NumPy detections of a `shape` that ends in 0."""
        scores = np.zeros(shape, np.float32)
        return cls(scores.reshape(*shape, 4), scores, scores.astype(np.int64), scores.reshape(*shape, 1, 1))

    @property
    def columns(self) -> tuple[Array, ...]:
        return self.boxes, self.scores, self.classes, self.mask_logits

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: Any) -> Self:
        return self.map(lambda column: column[index])

    def map(self, change: Callable[[Array], Array]) -> Self:
        return type(self)(*map(change, self.columns), has_margins=self.has_margins)

    def above(self, min_score: float = 0) -> Self:
        """Return those of one image's instances that score higher. The host waits for their number."""
        return self[: int((self.scores > min_score).sum())]

    def resized(self, old: Size, new: Size) -> Self:
        """Return the same instances once their image has gone from one size to another."""
        scale = np.array([new[1] / old[1], new[0] / old[0]] * 2, np.float32)
        return replace(self, boxes=self.boxes * beside(self.boxes, scale))


class TopLogits(NamedTuple):
    """One image's semantic logits, thinned to the k strongest channels of each cell so that they fit in memory.

    A channel that was left out counts as the weakest value that was kept.
    """

    values: Array  # float16 [k, H / 4, W / 4], the strongest first
    channels: Array  # int16, of the same shape
    num_channels: int  # K


class ModelOutput(NamedTuple):
    """The heads' outputs for a batch, before the panoptic head joins them."""

    # float32 [B, K, H / 4, W / 4] logits; `model.learn_unlabelled` adds a last channel. An image that was stitched from
    # tiles has a list of one map instead, which may be in float16 or `TopLogits`.
    semantic: Array
    sizes: Array  # int64 [B, 2]: each input's height and width before padding
    instances: Detections  # [B, D], in input pixels, for the panoptic head
    for_ap: Detections | None = None  # the longer list, with NMS for each class, that box and mask AP are scored on
    tile: int | None = None  # the side of the tiles, if the batch is one image that was stitched from them


@dataclass(frozen=True)
class Segmentation:
    """The segments of one image of h x w pixels: stuff by class, and then the instances, best first."""

    ids: Array  # int32 [h, w]: 0 is void, and id i has row i - 1 below
    classes: Array  # int64 [S]
    scores: Array  # float32 [S]; 1 for stuff
    semantic: Array = None  # int16 [h, w]: the semantic head's own class for each pixel, if it was asked for
    detections: Detections | None = None  # `ModelOutput.for_ap`, in the pixels of `ids`
    stuff_areas: Array = None  # int64 for each stuff class: what `test.stuff_area_limit` was compared with
    things: Detections | None = None  # the segments that are things, in the pixels of `ids`, under `test.keep_overlaps`

    def numpy(self) -> Self:
        """Return the same in the host's memory."""
        parts: dict[str, Any] = {
            name: part.map(to_numpy) if isinstance(part, Detections) else to_numpy(part)
            for name, part in vars(self).items()
            if part is not None
        }
        return type(self)(**parts)
