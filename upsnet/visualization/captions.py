"""The text of an overlay: a label on each segment that has room for one, circles round specks, and the legend.

The font is `UPSNET_FONT`, a usual one, or whichever installed font has the letters of a class's name.
"""

import logging
import math
import os
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from upsnet.console import printable
from upsnet.structures.categories import Category
from upsnet.structures.measures import Measure, PixelBox
from upsnet.visualization.colors import Color

log = logging.getLogger(__name__)

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

FONT_VARIABLE = "UPSNET_FONT"
# Pillow finds these by name, also where there is no fontconfig, as on macOS and in slim containers.
USUAL_FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf", "NotoSansCJK-Regular.ttc")
_PROBE_SIZE = 16
_NO_LETTER = "\U0010ffff"  # no font has it, so each draws its sign for a missing letter
LONGEST_NAME = 32
_INK, _PAPER = (17, 20, 28), (255, 255, 255)
_MOST_CIRCLED = 0.05  # of a picture's area
_SEARCH_SIDE = 256  # a larger segment is searched for its middle on a coarser grid


class Caption(NamedTuple):
    segment: Measure
    category: Category
    color: Color
    score: float | None


def write_captions(
    picture: np.ndarray,
    ids: np.ndarray,
    captions: list[Caption],
    scale: float,
    *,
    labels: bool,
    legend: bool,
    steady: bool,
) -> None:
    """Write on a uint8 RGB picture, in letters `scale` times the usual size. With `steady`, the legend stays put."""
    page = _Page(picture, max(10, round(10.5 * scale)))
    if labels:
        _circle_specks(picture, captions, scale)
    if legend and captions:
        page.write_legend(captions, steady)
    if labels:
        page.write_labels(ids, captions)


def _circle_specks(picture: np.ndarray, captions: list[Caption], scale: float) -> None:
    """Circle the objects that are too small to see in a view of the whole picture, unless they are all over it."""
    radius = round(4 * scale)
    specks = [
        c for c in captions if c.category.isthing and math.dist(c.segment.box[:2], c.segment.box[2:]) < 1.5 * radius
    ]
    if len(specks) * math.pi * radius**2 < _MOST_CIRCLED * picture[..., 0].size:
        for caption in specks:
            x1, y1, x2, y2 = caption.segment.box
            centre = (x1 + x2) // 2, (y1 + y2) // 2
            cv2.circle(picture, centre, radius, caption.color, max(1, round(scale)), cv2.LINE_AA)


class _Page:
    """A picture, and the parts of it that text has taken."""

    def __init__(self, picture: np.ndarray, size: int) -> None:
        self._picture, self._size, self._line = picture, size, round(1.5 * size)
        self._height, self._width = picture.shape[:2]
        self._taken = np.zeros((0, 4), int)

    def write_labels(self, ids: np.ndarray, captions: list[Caption]) -> None:
        """Name the largest segment of each class, then each other that its label would not hide. None overlap."""
        captions, line = sorted(captions, key=lambda caption: -caption.segment.area), self._line
        is_object = np.zeros(max((caption.segment.id for caption in captions), default=0) + 2, bool)
        is_object[[caption.segment.id for caption in captions if caption.category.isthing]] = True
        largest = {caption.category: caption for caption in reversed(captions)}
        for caption in sorted(captions, key=lambda caption: largest[caption.category] is not caption):
            is_first, (x1, y1, x2, y2) = largest[caption.category] is caption, caption.segment.box
            if 3 * line > self._height or not (is_first or caption.segment.area > 4 * line * line):
                continue
            text, font = self._name(caption.category)
            if caption.score is not None and caption.category.isthing:
                text += f" {caption.score:.0%}"
            width = math.ceil(font.getlength(text) + 0.9 * self._size)
            has_room = caption.segment.area >= 3 * width * line and x2 - x1 >= width
            if width > self._width or not (has_room or is_first):
                continue
            x, y, depth = _innermost(ids, caption.segment)
            has_room &= depth >= 0.7 * line
            if not (has_room or is_first):
                continue
            # A label that does not fit inside goes where the segment reaches highest or lowest, and hides least.
            high, low = (
                x1 + int(np.median(np.flatnonzero(ids[row, x1:x2] == caption.segment.id))) for row in (y1, y2 - 1)
            )
            places = [(x, min(max(y - line // 2, 0), self._height - line)), (high, y1 - line - 2), (low, y2 + 2)]
            lefts = [min(max(middle - width // 2, 0), self._width - width) for middle, _ in places]
            inside, *beside = (
                (left, top, left + width, top + line) for left, (_, top) in zip(lefts, places, strict=True)
            )
            beside = [box for box in beside if is_first and box[1] >= 0 and box[3] <= self._height]
            beside.sort(key=lambda box: is_object.take(ids[box[1] : box[3], box[0] : box[2]], mode="clip").sum())
            for box in [inside, *beside] if has_room else [*beside, inside]:
                if self._take(box):
                    with self._panel(box, (*caption.color, 240), 0.3 * line) as pen:
                        ink = _INK if np.dot(caption.color, (0.299, 0.587, 0.114)) > 135 else _PAPER
                        pen.text((width / 2, line / 2), text, fill=ink, font=font, anchor="mm")
                    break

    def write_legend(self, captions: list[Caption], steady: bool) -> None:
        """List the classes in a corner, things first and with their counts, as far as half the picture holds them."""
        counts, colors = Counter(c.category for c in captions), {c.category: c.color for c in captions}
        size, line, pad = self._size, self._line, round(0.6 * self._size)
        listed = sorted(counts, key=lambda category: (not category.isthing, category.name))
        rows = [(colors[c], *self._name(c), str(counts[c]) if c.isthing else "") for c in listed]
        plain, most = _font_for("0", size)[0], max(2, (self._height * 3 // 4 - 4 * pad) // line)
        if len(rows) > most:
            rows[most - 1 :] = [(_INK, f"{len(rows) - most + 1} more", plain, "")]
        text = max(font.getlength(name) + size * bool(count) + plain.getlength(count) for _, name, font, count in rows)
        width = min(math.ceil(2 * pad + 1.4 * size + text), self._width - 2 * pad)
        height = min(2 * pad + line * len(rows), self._height - 2 * pad)
        if min(width, height) < line:
            return
        corners = [
            (x, y, x + width, y + height)
            for y in (pad, self._height - pad - height)
            for x in (pad, self._width - pad - width)
        ]
        objects = _object_boxes([] if steady else captions)
        self._take(box := min(corners, key=lambda corner: _overlaps(objects, corner).sum()))
        with self._panel(box, (*_INK, 215), 0.5 * size) as pen:
            for number, (color, name, font, count) in enumerate(rows):
                middle = pad + (number + 0.5) * line
                pen.rounded_rectangle(
                    (pad, middle - 0.42 * size, pad + 0.84 * size, middle + 0.42 * size), size / 6, color
                )
                pen.text((pad + 1.4 * size, middle), name, fill=_PAPER, font=font, anchor="lm")
                pen.text((width - pad, middle), count, fill=(190, 196, 208), font=plain, anchor="rm")

    def _name(self, category: Category) -> tuple[str, Font]:
        name = printable(" ".join(category.name.split()))
        font, is_legible = _font_for(name, self._size)
        if not is_legible:
            name = f"class {category.id}"
        return name if len(name) <= LONGEST_NAME else f"{name[: LONGEST_NAME - 3]}...", font

    def _take(self, box: PixelBox) -> bool:
        if is_free := not _overlaps(self._taken, box).any():
            self._taken = np.vstack([self._taken, box])
        return is_free

    @contextmanager
    def _panel(self, box: PixelBox, rgba: tuple[int, ...], radius: float) -> Iterator[ImageDraw.ImageDraw]:
        """Lay a rounded panel on the picture, and yield a pen whose origin is the panel's corner."""
        part = self._picture[box[1] : box[3], box[0] : box[2]]
        canvas = Image.fromarray(part)
        fine = 4 if radius < 16 else 1  # Pillow draws no smooth corners, so small ones are drawn large and shrunk
        shape = Image.new("L", (fine * canvas.width, fine * canvas.height))
        ImageDraw.Draw(shape).rounded_rectangle((0, 0, shape.width - 1, shape.height - 1), fine * radius, rgba[3])
        canvas.paste(rgba[:3], mask=shape.reduce(fine))
        yield ImageDraw.Draw(canvas)
        part[:] = canvas


def _innermost(ids: np.ndarray, segment: Measure) -> tuple[int, int, float]:
    """Return the (x, y) farthest from a segment's edge, and how far it is. Among equals, it is the middle one."""
    x1, y1, x2, y2 = segment.box
    step = -(-max(x2 - x1, y2 - y1) // _SEARCH_SIDE)
    mask = np.pad(ids[y1:y2:step, x1:x2:step] == segment.id, 1)
    depth = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
    rows, columns = np.nonzero(depth >= 0.98 * depth.max())
    middle = np.argmin((rows - rows.mean()) ** 2 + (columns - columns.mean()) ** 2)
    return x1 + step * int(columns[middle]), y1 + step * int(rows[middle]), step * float(depth.max())


def _object_boxes(captions: list[Caption]) -> np.ndarray:
    return np.array([caption.segment.box for caption in captions if caption.category.isthing]).reshape(-1, 4)


def _overlaps(boxes: np.ndarray, box: PixelBox) -> np.ndarray:
    """Return the area that each of [N, 4] boxes shares with another."""
    return (np.minimum(boxes[:, 2:], box[2:]) - np.maximum(boxes[:, :2], box[:2])).clip(min=0).prod(1)


def _font_for(text: str, size: int) -> tuple[Font, bool]:
    """Return a font of `size` pixels, and whether it can show the text. If none can, it is one for plain ASCII."""
    chosen = os.environ.get(FONT_VARIABLE)
    file = _font_file(text, chosen)
    font = _load_font(file or _font_file("class 0123456789", chosen), size) or ImageFont.load_default(size)
    return font, file is not None or text.isascii()


@cache
def _font_file(text: str, chosen: str | None) -> str | None:
    letters = {*text, *"0%"} - {" "}  # a score follows the name
    for file in _font_candidates(letters, chosen):
        if (font := _load_font(file, _PROBE_SIZE)) and _look(font, _NO_LETTER) not in (_look(font, x) for x in letters):
            return file
    if not text.isascii():  # Pillow's own font has little else
        log.warning(
            "No installed font has the letters of `%s`, so pictures show the class's id. "
            "Install fontconfig and a font such as Noto Sans CJK, or set %s to a font file.",
            *(text, FONT_VARIABLE),
        )
    return None


def _font_candidates(letters: set[str], chosen: str | None) -> Iterator[str]:
    if chosen and _is_usable(chosen):
        yield chosen
    yield from USUAL_FONTS
    if shutil.which("fc-match"):
        pattern = "sans-serif:scalable=true:charset=" + " ".join(f"{ord(letter):x}" for letter in letters)
        yield os.fsdecode(subprocess.run(["fc-match", "--format=%{file}", pattern], stdout=subprocess.PIPE).stdout)


@cache
def _is_usable(chosen: str) -> bool:
    if not (font := _load_font(chosen, _PROBE_SIZE)):
        log.warning("%s is `%s`, which is not a TrueType or OpenType font. It is ignored.", FONT_VARIABLE, chosen)
    return font is not None


def _look(font: Font, letter: str) -> tuple[float, bytes]:
    return font.getlength(letter), bytes(font.getmask(letter))


@lru_cache(maxsize=32)
def _load_font(file: str | None, size: int) -> Font | None:
    try:
        return ImageFont.truetype(os.path.expanduser(file), size) if file else None
    except OSError:  # not installed, or not a font that scales
        return None
