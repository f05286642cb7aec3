"""Resizing inside the graph, as the predictor does with OpenCV (`io/resizing.py`).

ONNX's own Resize cannot average areas, and rounds 8-bit pixels otherwise. Sizes are int64 scalars, and positions are
worked out in float64, as Python and OpenCV do.
"""

from upsnet.config import TestConfig
from upsnet.export.graph import DOUBLE, FLOAT, INT64, UINT8, Value
from upsnet.io.resizing import AVERAGED_FROM

Size = tuple[Value, Value]  # height and width

_ONE = 2048  # OpenCV's fixed-point weight of a whole pixel
_SLIVER = 1e-3  # OpenCV leaves a pixel out of an area that covers no more of it


def input_size(size: Size, test: TestConfig) -> Size:
    """Return the size that an image is resized to, by `test.scale` or else by `test.size`."""
    height, width = (side.to(DOUBLE) for side in size)
    factor = test.resize_factor or (test.size / height.minimum(width)).minimum(test.max_size / height.maximum(width))
    height, width = ((side * factor).op("Round").to(INT64).maximum(1) for side in (height, width))
    return height, width


def resize(image: Value, old: Size, new: Size) -> Value:
    """Resize [H, W, C] pixels to float32 [h, w, C], which are whole numbers for an 8-bit image."""
    graph, is_8_bit, pixels = image.graph, image.dtype == UINT8, image.to(FLOAT)
    return graph.branch(
        AVERAGED_FROM * new[0].to(DOUBLE) < old[0].to(DOUBLE),
        lambda: _area_means(pixels, old, new, is_8_bit),
        lambda: _bilinear(pixels, old, new, is_8_bit),
    )


def _bilinear(pixels: Value, old: Size, new: Size, is_8_bit: bool) -> Value:
    def neighbours(axis: int) -> list[tuple[Value, Value]]:
        """Return the index and the weight of the pixel before each new one's centre, and of the pixel after it."""
        step = old[axis].to(DOUBLE) / new[axis].to(DOUBLE)
        position = ((pixels.graph.arange(new[axis]).to(DOUBLE) + 0.5) * step - 0.5).to(FLOAT)
        before, after = position.op("Floor"), position.op("Ceil")
        weights = [1 - (position - before), position - before]
        if is_8_bit:
            weights = [(weight * _ONE).op("Round") for weight in weights]
        indices = (index.to(INT64).maximum(0).minimum(old[axis] - 1) for index in (before, after))
        return list(zip(indices, weights, strict=True))

    left, right = (pixels[:, index] * _along(weight, 1, pixels) for index, weight in neighbours(1))
    if not is_8_bit:
        rows = left + right
        upper, lower = (rows[index] * _along(weight, 0, rows) for index, weight in neighbours(0))
        return upper + lower
    rows = ((left + right) / 16).op("Floor")  # these drop the bits that OpenCV drops
    upper, lower = ((rows[index] * _along(weight / 65536, 0, rows)).op("Floor") for index, weight in neighbours(0))
    return ((upper + lower + 2) / 4).op("Floor")


def _area_means(pixels: Value, old: Size, new: Size, is_8_bit: bool) -> Value:
    means = _area_means_along(_area_means_along(pixels, 0, old[0], new[0]), 1, old[1], new[1])
    if not is_8_bit:
        return means
    is_halved = old[0].equals(2 * new[0]) & old[1].equals(2 * new[1])  # only then does OpenCV round ties up
    return (means + is_halved.to(FLOAT) / 8).op("Round")


def _area_means_along(pixels: Value, axis: int, old: Value, new: Value) -> Value:
    """Shrink one axis by area means. Each step adds one old pixel to every new one, so all arrays are small."""
    graph, step = pixels.graph, old.to(DOUBLE) / new.to(DOUBLE)
    start = graph.arange(new).to(DOUBLE) * step
    stop = start + step
    first, last = (start + _SLIVER).to(INT64), (stop - _SLIVER).to(INT64)

    def term(number: Value | int) -> Value:
        edge = (first + number).to(DOUBLE)
        weight = (((edge + 1).minimum(stop) - edge.maximum(start)) / step).to(FLOAT).where(first + number <= last, 0)
        return pixels.op("Gather", (first + number).minimum(last), axis=axis) * _along(weight, axis, pixels)

    further = (last - first).reduce("Max").maximum(1)
    return graph.loop(further, lambda number, total: [total + term(number + 1)], [(term(0), 3)])[0]


def _along(weights: Value, axis: int, pixels: Value) -> Value:
    """Shape the weights of rows or columns to multiply [H, W, C] pixels. Broadcasting over few channels is slow."""
    if axis == 0:
        return weights[:, None, None]
    return weights[:, None].op("Expand", pixels.graph.vector(1, pixels.size(2)))
