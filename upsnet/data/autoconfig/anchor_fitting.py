"""How well anchors cover the training objects, and the sizes that cover them best."""

from collections.abc import Sequence

import numpy as np

from upsnet.structures.batch import ANCHOR_STRIDES

_STRIDES = np.array(ANCHOR_STRIDES)


def anchor_overlaps(boxes: np.ndarray, sizes: Sequence[float], ratios: Sequence[float]) -> np.ndarray:
    """[N, 5]: the IoU of each box with its best anchor on each level, which is one of the nearest cell's."""
    extent = (boxes[:, 2:] - boxes[:, :2]).T[:, :, None, None]  # [xy, N, 1, 1]
    centre = (boxes[:, 2:] + boxes[:, :2]).T[:, :, None, None] / 2
    anchor = np.array(sizes)[:, None] * np.array(ratios) ** np.array([-0.5, 0.5]).reshape(2, 1, 1, 1)  # [xy, 1, 5, A]
    offset = np.abs(centre % _STRIDES[:, None] - _STRIDES[:, None] / 2)
    shared = np.clip((extent + anchor) / 2 - offset, 0, np.minimum(extent, anchor)).prod(axis=0)
    return (shared / (extent.prod(axis=0) + anchor.prod(axis=0) - shared)).max(axis=2)


def best_anchor_sizes(boxes: np.ndarray, ratios: Sequence[float]) -> list[int]:
    """The geometric series that covers the objects best. The square root favours those that are covered worst."""
    series = [
        [round(first * growth**level) for level in range(len(_STRIDES))]
        for growth in (2, 1.8, 2.2, 1.6)
        for first in (6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48)
    ]
    return max(series, key=lambda sizes: np.sqrt(anchor_overlaps(boxes, sizes, ratios).max(axis=1)).mean().round(3))
