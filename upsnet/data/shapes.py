"""Polygons and run-length masks: checked once, packed as bytes, and rasterised on demand.

pycocotools trusts its input, and bad geometry corrupts its heap. Only what `pack` has accepted ever reaches it.
"""

import math
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from pycocotools import mask as coco_mask

from upsnet.data.records import NO_BOX, Box
from upsnet.io.fields import as_integer, as_number

MAX_POINTS = 100_000  # of one polygon
MAX_PERIMETER = 2_000_000  # pixels; pycocotools allocates about 100 bytes for each

_SPARSE = 8  # pixels from a shape's first to its last, for each that it covers
_RLE, _POLYGONS = b"R", b"P"
_END = array("d", [math.nan]).tobytes()  # of one polygon


class BadShape(ValueError):
    """Says what is wrong with a mask or a polygon."""


class ShapeTooLarge(Exception):
    """A polygon is past the limits."""


class Packed(NamedTuple):
    shape: bytes  # empty if nothing was usable
    box: Box
    faults: list[str]  # one for each part that was dropped


def pack(segmentation: Any, stated_box: Box | None, height: int, width: int) -> Packed:
    """Check and pack the `segmentation` of a COCO annotation."""
    masks = segmentation if isinstance(segmentation, list) else [segmentation]
    if masks and isinstance(masks[0], dict) and all(isinstance(mask, dict) for mask in masks):
        try:
            rle = coco_mask.merge([_checked_rle(mask, height, width) for mask in masks])
        except BadShape as error:
            return Packed(b"", NO_BOX, [str(error)])
        x, y, w, h = coco_mask.toBbox(rle).tolist()
        return Packed(_RLE + rle["counts"], (x, y, x + w, y + h), [])
    if not isinstance(segmentation, list):
        return Packed(b"", NO_BOX, ["is neither polygons nor an RLE mask"])
    parts, boxes, faults = [], [], []
    for polygon in _as_polygons(segmentation):
        try:
            points, box = _check_polygon(polygon, stated_box, height, width)
        except BadShape as error:
            faults.append(str(error))
        else:
            parts.append(points.tobytes() + _END)
            boxes.append(box)
    if not parts:
        return Packed(b"", NO_BOX, faults)
    if len(boxes) > 1:
        x1, y1, x2, y2 = zip(*boxes, strict=True)
        box = min(x1), min(y1), max(x2), max(y2)
    return Packed(_POLYGONS + b"".join(parts), box, faults)


def to_rle(shape: bytes, height: int, width: int) -> dict[str, Any]:
    """Return a packed shape as a compressed COCO mask."""
    if shape[:1] == _RLE:
        return {"size": [height, width], "counts": shape[1:]}
    return coco_mask.merge(coco_mask.frPyObjects([polygon.tolist() for polygon in _unpacked(shape)], height, width))


def outlines(shapes: Sequence[bytes], height: int, width: int) -> np.ndarray:
    """Return bool [H, W]: the pixels within about one of these polygons' edges."""
    canvas = np.zeros((height, width), np.uint8)
    corners = [np.floor(polygon).astype(np.int32).reshape(-1, 2) for shape in shapes for polygon in _unpacked(shape)]
    return cv2.polylines(canvas, corners, isClosed=True, color=(1,), thickness=2).astype(bool)


def rectangle(box: Box) -> bytes:
    """Return a box that lies in its image, as a packed shape."""
    x1, y1, x2, y2 = box
    return _POLYGONS + array("d", [x1, y1, x2, y1, x2, y2, x1, y2]).tobytes() + _END


def box_iou(first: Box, second: Box) -> float:
    width, height = (max(min(first[i + 2], second[i + 2]) - max(first[i], second[i]), 0) for i in range(2))
    total = sum((x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in (first, second))
    return width * height / (total - width * height) if total else 0.0


def area(shape: bytes, height: int, width: int) -> int:
    return int(coco_mask.area(to_rle(shape, height, width)))


def paint(shapes: Sequence[bytes], is_thing: Sequence[bool] | None, height: int, width: int) -> np.ndarray:
    """Return int32 [H, W] with `i + 1` on shape i.

    Stuff goes first and then things, each from large to small. Without `is_thing`, shapes go in their own order.
    """
    runs = [_run_lengths(to_rle(shape, height, width)["counts"]) for shape in shapes]
    areas = [int(lengths[1::2].sum()) for lengths in runs]
    order = range(len(runs)) if is_thing is None else sorted(range(len(runs)), key=lambda i: (is_thing[i], -areas[i]))
    canvas = np.zeros(width * height, np.int32)  # column by column, as the runs go
    for i in order:
        span = runs[i][1 : len(runs[i]) // 2 * 2]  # from the shape's first pixel to its last
        if _SPARSE * areas[i] < span.sum():  # a small object in a tall image: address its pixels one by one
            gaps = np.cumsum(runs[i][: len(span) : 2])
            canvas[np.repeat(gaps, span[::2]) + np.arange(areas[i])] = i + 1
        else:
            covered = np.repeat(np.arange(len(span)) % 2 == 0, span)
            np.copyto(canvas[runs[i][0] :][: len(covered)], i + 1, where=covered)
    return cv2.transpose(canvas.reshape(width, height))


def pixels(shape: bytes, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and the columns of a shape's pixels."""
    runs = _run_lengths(to_rle(shape, height, width)["counts"])
    lengths = runs[1::2]
    columns, rows = np.divmod(np.repeat(runs[::2].cumsum()[: len(lengths)], lengths) + np.arange(lengths.sum()), height)
    return rows, columns


def mask_runs(mask: np.ndarray, origin: tuple[int, int], height: int, width: int) -> np.ndarray:
    """Return COCO's `counts` for a crop [h, w] with its top left pixel at `origin`, (x, y), cut to the image."""
    x, y = origin
    inside = mask[max(-y, 0) : max(height - y, 0), max(-x, 0) : max(width - x, 0)] != 0
    columns, rows = np.nonzero(np.diff(inside.T, axis=1, prepend=False, append=False))
    edges = (columns + max(x, 0)) * height + rows + max(y, 0) if inside.size else columns[:0]
    return np.diff(edges, prepend=0, append=height * width)


def scaled(segmentation: Any, x: float, y: float) -> Any:
    """Multiply the coordinates of polygons. Anything else is left for `pack` to judge."""
    if not isinstance(segmentation, list) or not segmentation or isinstance(segmentation[0], dict):
        return segmentation

    def scale(polygon: list[Any]) -> list[float | None]:
        return [None if (n := as_number(value)) is None else n * (x, y)[i % 2] for i, value in enumerate(polygon)]

    return [scale(polygon) if isinstance(polygon, list) else polygon for polygon in _as_polygons(segmentation)]


def coordinates(segmentation: Any) -> Iterator[tuple[float, float]]:
    """Yield the points of a `segmentation` that are pairs of finite numbers."""
    for polygon in _as_polygons(segmentation) if isinstance(segmentation, list) else ():
        numbers = [as_number(value) for value in polygon] if isinstance(polygon, list) else []
        for x, y in zip(numbers[::2], numbers[1::2], strict=False):
            if x is not None and y is not None:
                yield x, y


def extent(segmentation: Any, height: int, width: int) -> Box | None:
    """Return the box around those points of unusable polygons that lie in the image."""
    points = [(x, y) for x, y in coordinates(segmentation) if 0 <= x <= width and 0 <= y <= height]
    if not points:
        return None
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def _unpacked(shape: bytes) -> list[np.ndarray]:
    numbers = np.frombuffer(shape[1:])
    return [polygon[:-1] for polygon in np.split(numbers, np.flatnonzero(np.isnan(numbers)) + 1)[:-1]]


def _as_polygons(segmentation: list[Any]) -> list[Any]:
    """Besides COCO's list of flat polygons, take one flat polygon, and points written as pairs."""
    first = segmentation[0] if segmentation else []
    if not isinstance(first, list):
        return [segmentation]
    if _is_pairs(segmentation):
        segmentation = [segmentation]
    return [[n for point in polygon for n in point] if _is_pairs(polygon) else polygon for polygon in segmentation]


def _is_pairs(values: Any) -> bool:
    if not isinstance(values, list) or not values or not isinstance(values[0], list) or len(values[0]) != 2:
        return False
    return all(isinstance(pair, list) and len(pair) == 2 for pair in values)


def _check_polygon(polygon: Any, stated_box: Box | None, height: int, width: int) -> tuple[array, Box]:
    if not isinstance(polygon, list):
        raise BadShape("has a polygon that is not a list of numbers")
    if len(polygon) > 2 * MAX_POINTS:
        raise ShapeTooLarge(f"has a polygon of over {MAX_POINTS:,} points")
    try:
        points = array("d", polygon)
    except (TypeError, OverflowError):
        polygon = [math.nan if (number := as_number(value)) is None else number for value in polygon]
        points = array("d", polygon)
    if not math.isfinite(sum(polygon, 0.0)):
        raise BadShape("has a polygon with a coordinate that is not a finite number")
    if len(polygon) == 4 and stated_box and _describes(polygon, stated_box):
        x1, y1, x2, y2 = stated_box
        return _check_polygon([x1, y1, x2, y1, x2, y2, x1, y2], None, height, width)
    if len(polygon) % 2:
        raise BadShape("has a polygon with an odd count of coordinates")
    if len(polygon) < 6:
        raise BadShape("has a polygon with under three points")
    xs, ys = polygon[::2], polygon[1::2]
    x1, y1, x2, y2 = min(xs), min(ys), max(xs), max(ys)
    if len(xs) * (x2 - x1 + y2 - y1) > MAX_PERIMETER or x1 < 0 or y1 < 0 or x2 > width or y2 > height:
        _check_reach(points, height, width)
        x1, y1, x2, y2 = max(x1, 0), max(y1, 0), min(x2, width), min(y2, height)
    if x2 <= x1 or y2 <= y1 or (x2 - x1 < 0.9 and y2 - y1 < 0.9):
        raise BadShape("has a polygon that covers less than a pixel of the image")
    return points, (x1, y1, x2, y2)


def _describes(numbers: list[float], box: Box) -> bool:
    """Whether four numbers are this box, as two corners or as `x y width height`."""
    a, b, c, d = numbers
    readings = (min(a, c), min(b, d), max(a, c), max(b, d)), (a, b, a + c, b + d)
    return any(boxes_agree(reading, box) for reading in readings)


def boxes_agree(first: Box, second: Box) -> bool:
    """Within a pixel and a half, since tools round boxes and differ on whether the last pixel counts."""
    (a, b, c, d), (e, f, g, h) = first, second
    return abs(a - e) <= 1.5 and abs(b - f) <= 1.5 and abs(c - g) <= 1.5 and abs(d - h) <= 1.5


def _check_reach(points: array, height: int, width: int) -> None:
    corners = np.frombuffer(points).reshape(-1, 2)
    if np.abs(corners).max() > 4 * max(height, width):
        raise BadShape("has a polygon with coordinates far outside the image")
    if np.abs(corners - np.roll(corners, 1, axis=0)).max(axis=1).sum() > MAX_PERIMETER:
        raise ShapeTooLarge(f"has a polygon over {MAX_PERIMETER:,} pixels long")


def _checked_rle(mask: dict[str, Any], height: int, width: int) -> dict[str, Any]:
    size, counts = mask.get("size", [height, width]), mask.get("counts")
    if not isinstance(size, list) or [as_integer(side) for side in size] != [height, width]:
        raise BadShape(f"has a mask of `size` {size!r:.40} on an image of [{height}, {width}]")
    if isinstance(counts, str) and counts and counts.isascii():
        runs = _run_lengths(_without_quotes(counts).encode())
    elif isinstance(counts, np.ndarray):
        runs = counts
    elif isinstance(counts, list) and None not in (numbers := [as_integer(count) for count in counts]):
        runs = np.array(numbers, np.int64)
    else:
        raise BadShape("has a mask whose `counts` are neither a string nor whole numbers")
    fits = len(runs) and runs.min() >= 0 and runs.max() <= height * width
    if fits and len(runs) % 2 == 0 and runs.sum() < height * width:  # some encoders stop at the mask's last pixel
        runs = np.append(runs, height * width - runs.sum())
    if not fits or runs.sum() != height * width:
        raise BadShape("has a mask whose `counts` do not add up to its size")
    if not runs[1::2].any():
        raise BadShape("has an empty mask")
    return coco_mask.frPyObjects({"size": [height, width], "counts": _without_empty_runs(runs)}, height, width)


def _without_quotes(counts: str) -> str:
    """Undo `str(bytes)`, which scripts apply to pycocotools' output. No COCO string holds a quote."""
    quoted = len(counts) > 3 and counts.startswith("b'") and counts.endswith("'")
    return counts[2:-1].replace("\\\\", "\\") if quoted else counts


def _without_empty_runs(runs: np.ndarray) -> list[int]:
    """Return the mask with no run of 0 but the first. pycocotools sizes its buffers for at most a run a pixel."""
    if runs[1:].all():
        return runs.tolist()
    edges, repeats = np.unique(np.cumsum(runs), return_counts=True)
    return np.diff([0, *edges[:-1][repeats[:-1] % 2 == 1], edges[-1]]).tolist()


def _run_lengths(compressed: bytes) -> np.ndarray:
    """Decode COCO's string: five bits a character, and from the fourth run on a difference to the last but one."""
    codes = np.frombuffer(compressed, np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(codes & 32 == 0)
    lengths = np.diff(ends, prepend=-1)
    if codes.min() < 0 or codes.max() > 63 or codes[-1] & 32 or lengths.max() > 7:
        raise BadShape("has a mask whose `counts` are not a COCO string")
    starts = ends - lengths + 1
    runs = np.add.reduceat((codes & 31) << 5 * (np.arange(len(codes)) - np.repeat(starts, lengths)), starts)
    runs -= (codes[ends] >> 4 & 1) << 5 * lengths
    runs[1::2], runs[2::2] = np.cumsum(runs[1::2]), np.cumsum(runs[2::2])
    return runs
