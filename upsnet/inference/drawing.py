"""Overlays: segments tinted by class, instances outlined, and names where they fit."""

import colorsys
import math
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image, ImageDraw

from upsnet.console import printable
from upsnet.inference.fonts import Font, font_for
from upsnet.inference.measures import PixelBox, measure
from upsnet.structures import Categories

Color = tuple[int, int, int]
Box = tuple[float, float, float, float]

TINT = 0.5  # the colour's fraction of a pixel
GOLDEN = (math.sqrt(5) - 1) / 2  # multiples of it, modulo 1, stay far apart
LONGEST_NAME = 32


@dataclass(frozen=True)
class _Label:
    text: str
    font: Font
    group: int  # the class
    segment: int
    box: PixelBox  # the segment's
    color: Color


def draw(
    image: np.ndarray,
    ids: np.ndarray,
    classes: np.ndarray,
    categories: Categories,
    scores: np.ndarray | None = None,
    *,
    steady: bool = False,
) -> np.ndarray:
    """Draw `ids` ([H, W]; 0 is void, and 1..S have `classes` and `scores`) over a copy of `image` (uint8 RGB).

    Instances of one class differ in shade unless `steady`, which keeps a video from flickering.
    """
    things = [categories[index].isthing for index in classes]
    colors = [class_color(categories, int(index)) for index in classes]
    if not steady:
        colors = [_shade(color, n) if things[n] else color for n, color in enumerate(colors)]
    scale = math.sqrt(ids.size) / 512
    picture = _paint(image, ids, np.array([(0, 0, 0), *colors], np.uint8), np.array([False, *things]), scale)

    labels, size = [], max(10, round(11 * scale))
    for id_, _, box in sorted(measure(ids), key=lambda segment: -segment[1]):
        n = id_ - 1
        name = printable(" ".join(categories[classes[n]].name.split()))
        font, is_legible = font_for(name, size)
        if not is_legible:
            name = f"class {categories[classes[n]].id}"
        text = name if len(name) <= LONGEST_NAME else f"{name[: LONGEST_NAME - 3]}..."
        if scores is not None and things[n]:
            text += f" {scores[n]:.0%}"
        labels.append(_Label(text, font, int(classes[n]), id_, box, colors[n]))
    return _write_labels(picture, ids, labels, size)


def class_color(categories: Categories, index: int) -> Color:
    """The data set's own colour for a class, or else one that stands apart from its neighbours'."""
    category = categories[index]
    if category.color is not None:
        return category.color
    saturation, value = (0.8, 1.0) if category.isthing else (0.6, 0.85)
    return _rgb(0.58 + index * GOLDEN, saturation, value)


def _rgb(hue: float, saturation: float, value: float) -> Color:
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(hue % 1, saturation, value))
    return red, green, blue


def _shade(color: Color, number: int) -> Color:
    hue, saturation, value = colorsys.rgb_to_hsv(*(part / 255 for part in color))
    turn, dim = number * GOLDEN % 1 - 0.5, number * math.sqrt(2) % 1
    return _rgb(hue + 0.07 * turn, saturation, value * (1 - 0.25 * dim))


def _paint(image: np.ndarray, ids: np.ndarray, palette: np.ndarray, is_thing: np.ndarray, scale: float) -> np.ndarray:
    """Tint and outline the segments. `palette` and `is_thing` are indexed by id. Void is black, so it is dimmed."""
    # The photo's own colours are muted, so that one class looks alike everywhere.
    grey = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    picture = cv2.addWeighted(cv2.addWeighted(image, 0.5, grey, 0.5, 12), 1 - TINT, palette[ids], TINT, 0)

    reach = max(1, round(scale))
    kernel = np.ones((2 * reach + 1, 2 * reach + 1), np.uint8)
    edge = cv2.morphologyEx(ids.astype(np.float32), cv2.MORPH_GRADIENT, kernel) > 0
    outlines = np.where(is_thing[:, None], 255 - (255 - palette) // 3, palette * 0.6).astype(np.uint8)
    edge &= ids > 0
    picture[edge] = outlines[ids[edge]]
    return picture


def _write_labels(picture: np.ndarray, ids: np.ndarray, labels: list[_Label], size: int) -> np.ndarray:
    """Name the largest segment of each class, then each other that its label would not hide. No two labels overlap."""
    canvas = Image.fromarray(picture)
    pen = ImageDraw.Draw(canvas, "RGBA")
    largest = {label.group: label for label in reversed(labels)}
    height = 1.45 * size
    taken: list[Box] = []
    for label in sorted(labels, key=lambda label: largest[label.group] is not label):
        x1, y1, x2, y2 = label.box
        width = height + label.font.getlength(label.text)
        crowded = (x2 - x1) * (y2 - y1) < 3 * width * height
        if (crowded and largest[label.group] is not label) or width > canvas.width or 3 * height > canvas.height:
            continue
        x, y = _innermost(ids[y1:y2, x1:x2] == label.segment)
        beside = [y1 - height - 1, y2 + 1]
        inside = [y1 + y - height / 2]
        left = min(max(x1 + x - width / 2, 0), canvas.width - width)
        for top in beside + inside if crowded else inside + beside:
            top = min(max(top, 0), canvas.height - height)
            place = (left, top, left + width, top + height)
            if not any(_overlap(place, other) for other in taken):
                taken.append(place)
                _draw_label(pen, label, place)
                break
    return np.array(canvas)


def _draw_label(pen: ImageDraw.ImageDraw, label: _Label, place: Box) -> None:
    """Draw a dark tag. Its dot ties the name to a colour where the tag lies beside its segment."""
    left, top, _, bottom = place
    height, middle = bottom - top, (top + bottom) / 2
    pen.rounded_rectangle(place, height / 4, fill=(16, 18, 24, 200))
    pen.ellipse((left + 0.2 * height, middle - 0.2 * height, left + 0.6 * height, middle + 0.2 * height), label.color)
    pen.text((left + 0.78 * height, middle), label.text, fill="white", font=label.font, anchor="lm")


def _innermost(mask: np.ndarray) -> tuple[int, int]:
    """The (x, y) farthest from a mask's edge; among equals, the middle one."""
    depth = cv2.distanceTransform(np.pad(mask, 1).astype(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
    rows, columns = np.nonzero(depth >= 0.98 * depth.max())
    middle = np.argmin((rows - rows.mean()) ** 2 + (columns - columns.mean()) ** 2)
    return int(columns[middle]), int(rows[middle])


def _overlap(a: Box, b: Box) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]
