"""The sizes (height, width) and tiles in which the network sees an image, and merging several such views."""

from collections.abc import Iterable, Sequence

import numpy as np

from upsnet.config import TestConfig
from upsnet.io.resizing import resized_shape, scaled_shape
from upsnet.structures.arrays import Array, Size, Taps, namespace
from upsnet.structures.outputs import SEMANTIC_STRIDE

_WHOLE_AREA = 2  # in tiles: up to this, an image is quicker to run whole than with overlaps


def input_size(size: Size, test: TestConfig) -> Size:
    """Return the size that an image is resized to, by `test.scale` or else by `test.size`."""
    return view_sizes(size, test)[0]


def view_sizes(size: Size, test: TestConfig) -> list[Size]:
    """Return `input_size`, and then the sizes of the further views in `test.extra_sizes`."""
    if (factor := test.resize_factor) is not None:
        return scaled_view_sizes(size, test, factor)
    return [resized_shape(*size, side, max(1, round(test.max_size * side / test.size))) for side in _sides(test)]


def scaled_view_sizes(size: Size, test: TestConfig, factor: float = 1) -> list[Size]:
    """Scale `size` by `factor`, and then also by the ratio of each of `test.extra_sizes` to `test.size`."""
    return [scaled_shape(*size, factor * (side / test.size)) for side in _sides(test)]


def tile_side(resized: Size, test: TestConfig) -> int | None:
    """Return the side of the tiles for an input of this size, or None if it runs whole."""
    if test.tile is not None:
        return test.tile if max(resized) > test.tile else None
    is_large = resized[0] * resized[1] > _WHOLE_AREA * test.size**2
    return test.size if test.scale is not None and is_large else None


def merge_views(first: Array, sizes: Sequence[Size], others: Iterable[tuple[Array, Sequence[Size], bool]]) -> Array:
    """Average the [B, K, h, w] semantic logits of views of the same images, on the grid of the `first`.

    Each other view comes with its images' sizes, and whether it is mirrored. They are taken one at a time.
    """
    mean = first
    for count, (logits, own_sizes, mirrored) in enumerate(others, start=2):
        resampled = []
        for image, size, own in zip(logits, sizes, own_sizes, strict=True):
            y, x = (((np.arange(first.shape[2 + a]) + 0.5) * SEMANTIC_STRIDE / size[a]).clip(max=1) for a in (0, 1))
            down = Taps.at(y * own[0] / SEMANTIC_STRIDE, image.shape[1]).beside(image)
            across = Taps.at((1 - x if mirrored else x) * own[1] / SEMANTIC_STRIDE, image.shape[2]).beside(image)
            resampled.append(down.down(across.across(image)))
        mean = mean + (namespace(first).stack(resampled) - mean) / count
    return mean


def _sides(test: TestConfig) -> list[int]:
    return list(dict.fromkeys([test.size, *test.extra_sizes]))
