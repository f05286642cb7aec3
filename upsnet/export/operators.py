"""RoIAlign on a pyramid, NMS, proposals and resizing in standard ONNX operators, for one image.

They give what `upsnet/operators/`, `upsnet/nms/` and `io/resizing.py` give, whose docstrings state the rules.
Shapes: L levels, A anchors a cell, H x W cells, C channels, R or N boxes.
"""

from collections.abc import Callable, Sequence

import numpy as np

from upsnet.config import TestConfig
from upsnet.export.graph import DOUBLE, FLOAT, INT32, INT64, UINT8, Value
from upsnet.io.resizing import AVERAGED_FROM
from upsnet.operators.boxes import MAX_LOG_GROWTH
from upsnet.operators.roi_pooling import SIDE_IN_CELLS

DOMAIN = "upsnet"
MAX_TOP_K, MAX_NMS_BOXES = 3839, 5000  # TensorRT's limits
_GATHERED_AT_ONCE = 1 << 18  # values, so that they stay in the cache
_UNUSED = -1e30  # a score below all real ones
_ONE = 2048  # OpenCV's fixed-point weight of a whole pixel
_SLIVER = 1e-3  # OpenCV leaves a pixel out of an area that covers no more of it

Size = tuple[Value, Value]  # height and width


def roi_align(
    boxes: Value, *levels: Value, strides: Sequence[int], channels: int, size: int, inclusive: bool
) -> list[Value]:
    """Crop [R, 4] boxes to [R, C, size, size], each from the one of the [1, C, H, W] levels that suits its area.

    A bin is a weighted sum of 16 cells. Gathering those from one table of all levels, all channels at once, takes a
    third of the time of ONNX Runtime's RoiAlign.
    """
    graph, sides = boxes.graph, boxes[:, 2:] - boxes[:, :2]
    least_areas = [-np.inf] + [(SIDE_IN_CELLS * stride) ** 2 for stride in strides[1:]]
    level = ((sides[:, :1] * sides[:, 1:]) >= least_areas).to(INT64).reduce("Sum", 1).maximum(1) - 1
    table = graph.concat([features.reshape(channels, -1).permute(1, 0) for features in levels])
    heights, widths = (graph.vector(*(features.size(axis) for features in levels)) for axis in (2, 3))
    first_cell = (heights * widths).op("CumSum", 0, exclusive=1)[level][:, None, None]
    height, width, stride = heights[level], widths[level], graph.constant(strides, FLOAT)[level][:, None]
    boxes = (boxes - [0, 0, 1, 1]) / stride if inclusive else boxes / stride - 0.5
    rows, row_weights = _taps(boxes[:, 1], boxes[:, 3], height, size, inclusive, np.repeat(range(4), 4))
    columns, column_weights = _taps(boxes[:, 0], boxes[:, 2], width, size, inclusive, np.tile(range(4), 4))
    cells = (first_cell + rows * width[:, None, None]).to(INT32)[:, :, None] + columns.to(INT32)[:, None]
    weights = row_weights[:, :, None] * column_weights[:, None]

    bins, at_once = boxes.size(0) * size**2, max(1, _GATHERED_AT_ONCE // (16 * channels))
    steps = (bins + (at_once - 1)) / at_once
    cells, weights = (
        each.reshape(-1).padded(16 * (steps * at_once - bins)).reshape(-1, at_once, 16) for each in (cells, weights)
    )
    (crops,) = graph.loop(steps, lambda step: [weights[step][:, None] @ table[cells[step]]])
    return [crops.reshape(-1, channels)[:bins].reshape(-1, size, size, channels).permute(0, 3, 1, 2)]


def _taps(low: Value, high: Value, length: Value, size: int, inclusive: bool, order: np.ndarray) -> tuple[Value, Value]:
    """Return the cells that each bin of [R] boxes reads along one axis, and their weights: [R, size, len(order)]."""
    graph, last = low.graph, (length - 1).to(FLOAT)[:, None]
    extent = (high - low).maximum(1) if inclusive else high - low
    position = low[:, None] + (extent / size)[:, None] * ((np.arange(2 * size) + 0.5) / 2)  # two samples a bin
    share = ((position >= -1) & (position <= last + 1)).to(FLOAT) / 2
    position = position.where(position > 0, 0).minimum(last)
    before = position.op("Floor")
    pairs = (before, (before + 1).minimum(last)), ((1 - (position - before)) * share, (position - before) * share)
    cells, weights = (graph.concat([each.reshape(0, size, 2) for each in pair], 2)[:, :, order] for pair in pairs)
    return cells.to(INT64), weights


def nms(
    boxes: Value, scores: Value, min_score: Value, *, candidates: int, iou_threshold: float, limit: int
) -> list[Value]:
    """Suppress [candidates, 4] boxes above `min_score`. Return the kept indices [limit], zero-padded, and their count.

    Of more candidates than TensorRT takes, only the best `MAX_TOP_K` are looked at, unless `limit` asks for more.
    """
    usable = (scores > min_score) & _is_finite(scores) & _is_finite(boxes, axis=1)
    scores, order = scores.where(usable, _UNUSED), None
    if candidates > MAX_NMS_BOXES and limit <= MAX_TOP_K:
        scores, order = scores.top(MAX_TOP_K)
        boxes, candidates = boxes[order], MAX_TOP_K
    settings = [limit], [iou_threshold], [_UNUSED / 2]
    kept = boxes.reshape(1, candidates, 4).op("NonMaxSuppression", scores[None, None], *settings)[:, 2]
    count = kept.size(0)
    return [(kept if order is None else order[kept]).padded(limit - count), count]


def pyramid_proposal(
    anchor_shapes: Value,
    image_sizes: Value,
    *maps: Value,
    strides: Sequence[int],
    anchors: int,
    pre_nms: int,
    post_nms: int,
    iou_threshold: float,
    min_size: float,
) -> list[Value]:
    """Return boxes [1, post_nms, 4], their logits and their count [1]. `maps` are the levels' logits, then deltas."""
    graph, levels = anchor_shapes.graph, len(strides)
    found = [
        _candidates(maps[level], maps[levels + level], anchor_shapes[level], stride, anchors, pre_nms)
        for level, stride in enumerate(strides)
    ]
    boxes, scores, finite = (graph.concat(column) for column in zip(*found, strict=True))
    boxes = boxes.maximum(0).minimum(image_sizes[0][[1, 0, 1, 0]])
    usable = finite & ((boxes[:, 2:] - boxes[:, :2]).reduce("Min", 1) > min_size)
    # Each level is one of NMS's images. It ranks by place, not by logit, so that every runtime breaks ties alike.
    ranks = usable.to(FLOAT).reshape(levels, 1, pre_nms) * np.linspace(1, 0.5, pre_nms)
    kept = boxes.reshape(levels, pre_nms, 4).op("NonMaxSuppression", ranks, [pre_nms], [iou_threshold], [0.25])
    kept = kept[:, 0] * pre_nms + kept[:, 2]
    scores, order = scores[kept].padded(post_nms, _UNUSED).top(post_nms)
    filled = scores > _UNUSED
    boxes = boxes[kept.padded(post_nms)[order]].where(filled[:, None], 0)
    return [boxes[None], scores.where(filled, 0)[None], filled.to(INT64).reduce("Sum")[None]]


def _candidates(
    logits: Value, deltas: Value, shapes: Value, stride: int, anchors: int, count: int
) -> tuple[Value, Value, Value]:
    """Decode a level's best anchors into unclipped boxes [count, 4], logits, and whether each is real and finite."""
    graph, width = logits.graph, logits.size(3)
    flat = logits.permute(0, 2, 3, 1).reshape(-1)
    scores, order = flat.padded(count, _UNUSED).top(count)  # padded, as a small level has fewer anchors
    order = order.minimum(flat.size(0) - 1)
    deltas = deltas.permute(0, 2, 3, 1).reshape(-1, 4)[order]
    cell, sides = (order / anchors)[:, None], shapes[order % anchors]
    centres = (graph.concat([cell % width, cell / width], 1).to(FLOAT) + 0.5) * stride + deltas[:, :2] * sides
    half = 0.5 * deltas[:, 2:].minimum(MAX_LOG_GROWTH).op("Exp") * sides
    boxes = graph.concat([centres - half, centres + half], 1)
    return boxes, scores, (scores > _UNUSED) & _is_finite(graph.concat([scores[:, None], deltas, boxes], 1), axis=1)


def _is_finite(values: Value, axis: int | None = None) -> Value:
    """Test whether each value is finite, or whether all along an axis are."""
    finite = values.op("Abs") < np.inf
    return finite if axis is None else finite.to(FLOAT).reduce("Min", axis) > 0


OPERATORS: dict[str, Callable[..., list[Value]]] = {
    operator.__name__: operator for operator in (roi_align, nms, pyramid_proposal)
}


def input_size(size: Size, test: TestConfig) -> Size:
    """Return the size that an image is resized to, by `test.scale` or else by `test.size`."""
    height, width = (side.to(DOUBLE) for side in size)
    factor = test.resize_factor or (test.size / height.minimum(width)).minimum(test.max_size / height.maximum(width))
    height, width = ((side * factor).op("Round").to(INT64).maximum(1) for side in (height, width))
    return height, width


def resize(image: Value, old: Size, new: Size) -> Value:
    """Resize [H, W, C] pixels to float32 [h, w, C], which are whole numbers for an 8-bit image.

    ONNX's own Resize cannot average areas, and rounds 8-bit pixels otherwise. Sizes are int64 scalars, and positions
    are worked out in float64, as Python and OpenCV do.
    """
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
