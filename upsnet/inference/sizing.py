"""How large the network sees an image, and in which tiles. It needs no torch. Sizes are (height, width)."""

from upsnet.config import TestConfig
from upsnet.io.resizing import resized_shape, scaled_shape

Size = tuple[int, int]

_WHOLE_AREA = 2  # in tiles: up to this, an image is quicker to run whole than with overlaps


def input_size(size: Size, test: TestConfig) -> Size:
    """The size that an image is resized to, by `test.scale` or else by `test.size`."""
    return view_sizes(size, test)[0]


def view_sizes(size: Size, test: TestConfig) -> list[Size]:
    """`input_size`, and then the sizes of the further views in `test.extra_sizes`."""
    if (factor := test.resize_factor) is not None:
        return scaled_view_sizes(size, test, factor)
    return [resized_shape(*size, side, max(1, round(test.max_size * side / test.size))) for side in _sides(test)]


def scaled_view_sizes(size: Size, test: TestConfig, factor: float = 1) -> list[Size]:
    """`size` times `factor`, and then times the ratio of each of `test.extra_sizes` to `test.size` as well."""
    return [scaled_shape(*size, factor * (side / test.size)) for side in _sides(test)]


def tile_side(resized: Size, test: TestConfig) -> int | None:
    """The side of the tiles for an input of this size, or None if it runs whole."""
    if test.tile is not None:
        return test.tile if max(resized) > test.tile else None
    is_large = resized[0] * resized[1] > _WHOLE_AREA * test.size**2
    return test.size if test.scale is not None and is_large else None


def _sides(test: TestConfig) -> list[int]:
    return list(dict.fromkeys([test.size, *test.extra_sizes]))
