"""NMS, proposals and resizing in standard ONNX operators, for one image.

They give what `upsnet/operators/`, `upsnet/nms/` and `io/resizing.py` give, whose docstrings state the rules.
Shapes: L levels, A anchors a cell, H x W cells, C channels, R or N boxes.
"""

from collections.abc import Callable, Sequence

import numpy as np

from upsnet.config import TestConfig
from upsnet.export.crops import read_frames, roi_align
from upsnet.export.graph import DOUBLE, FLOAT, INT64, UINT8, Value
from upsnet.io.resizing import AVERAGED_FROM
from upsnet.operators.boxes import MAX_LOG_GROWTH

DOMAIN = "upsnet"
MAX_TOP_K, MAX_NMS_BOXES = 3839, 5000  # TensorRT's limits
_UNUSED = -1e30  # a score below all real ones
_ONE = 2048  # OpenCV's fixed-point weight of a whole pixel
_SLIVER = 1e-3  # OpenCV leaves a pixel out of an area that covers no more of it

Size = tuple[Value, Value]  # height and width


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
    operator.__name__: operator for operator in (roi_align, read_frames, nms, pyramid_proposal)
}


def input_size(size: Size, test: TestConfig) -> Size:
    """Return the size that an image is resized to, by `test.scale` or else by `test.size`."""
    height, width = (side.to(DOUBLE) for side in size)
    factor = test.resize_factor or (test.size / height.minimum(width)).minimum(test.max_size / height.maximum(width))
    height, width = ((side * factor).op("Round").to(INT64).maximum(1) for side in (height, width))
    return height, width


def resize(image: Value, old: Size, new: Size) -> Value:
    """Resize [H, W, C] pixels to float32 [h, w, C], which are whole numbers for an 8-bit image.

    ONNX's own Resize cannot average areas, and rounds 8-bit pixels otherwise. Sizes are int64 scalars. Positions are in
    float64, as in OpenCV, and stay whole numbers until one last division, because OpenVINO runs float64 as float32.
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
        centres = (2 * pixels.graph.arange(new[axis]) + 1) * old[axis] - new[axis]
        position = (centres.to(DOUBLE) / (2 * new[axis]).to(DOUBLE)).to(FLOAT)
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
    graph, old, new = pixels.graph, old.to(DOUBLE), new.to(DOUBLE)  # the widths of a new pixel and of an old one
    start = graph.arange(new.to(INT64)).to(DOUBLE) * old
    stop = start + old
    first, last = (start / new + _SLIVER).to(INT64), (stop / new - _SLIVER).to(INT64)

    def term(number: Value | int) -> Value:
        edge = (first + number).to(DOUBLE) * new
        weight = (((edge + new).minimum(stop) - edge.maximum(start)) / old).to(FLOAT).where(first + number <= last, 0)
        return pixels.op("Gather", (first + number).minimum(last), axis=axis) * _along(weight, axis, pixels)

    further = (last - first).reduce("Max").maximum(1)
    return graph.loop(further, lambda number, total: [total + term(number + 1)], [(term(0), 3)])[0]


def _along(weights: Value, axis: int, pixels: Value) -> Value:
    """Shape the weights of rows or columns to multiply [H, W, C] pixels. Broadcasting over few channels is slow."""
    if axis == 0:
        return weights[:, None, None]
    return weights[:, None].op("Expand", pixels.graph.vector(1, pixels.size(2)))
