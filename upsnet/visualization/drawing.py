"""Overlays: segments tinted and outlined in their class's colour, with names where they fit."""

import difflib
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from upsnet.data.classes import is_background
from upsnet.errors import InputError, UpsnetError
from upsnet.structures.categories import Categories
from upsnet.structures.measures import Measure, measure
from upsnet.visualization.captions import Caption, write_captions
from upsnet.visualization.colors import class_colors, shade

_BAND_PIXELS = 1 << 20  # painted at a time, so that a huge image needs little more memory
_USUAL_SIDE = 512  # pixels; lines and letters grow with an image beyond it
_USUAL_LINE = 1.6  # pixels wide, at that side
_THIN = 3.5  # lines wide: an object that is narrower on average has no room for an outline inside
_STUFF, _OBJECT, _THIN_OBJECT = 1, 2, 3


@dataclass(frozen=True)
class Style:
    """How an overlay looks."""

    opacity: float = 0.45  # of the tint
    outlines_only: bool = False
    hide: Collection[str] = ()  # names of classes; a text may hold several, with commas between
    labels: bool = True
    legend: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.opacity <= 1:
            raise InputError(f"The opacity cannot be {self.opacity}. Give a number from 0 to 1, such as 0.45.")

    def shown(self, categories: Categories) -> np.ndarray:
        """Return bool [C]: which classes are drawn. `background` never is."""
        names, hidden = [c.name for c in categories], set[str]()
        for text in [self.hide] if isinstance(self.hide, str) else map(str, self.hide):
            hidden |= {text} if text in names else {name.strip() for name in text.split(",")}
        for name in sorted(hidden - set(names)):
            (nearest,) = difflib.get_close_matches(name, names, n=1, cutoff=0)
            raise InputError(f"The model has no class {name!r} to hide. Did you mean {nearest!r}?")
        return np.array([c.name not in hidden and (c.isthing or not is_background(c.name)) for c in categories])


def draw(
    image: np.ndarray,
    ids: np.ndarray,
    classes: np.ndarray,
    categories: Categories,
    scores: np.ndarray | None = None,
    style: Style = Style(),
    *,
    steady: bool = False,
    in_place: bool = False,
) -> np.ndarray:
    """Draw `ids` ([H, W]; 0 is void, and 1..S have `classes` and `scores`) over `image` (uint8 RGB), or a copy of it.

    Neighbours of one class differ in shade and the legend takes the emptiest corner, unless `steady`, which keeps a
    video from flickering.
    """
    shown, of_class = style.shown(categories), class_colors(categories)
    segments = [segment for segment in measure(ids) if shown[classes[segment.id - 1]]]
    objects = [segment for segment in segments if classes[segment.id - 1] >= categories.num_stuff]
    colors = {segment.id: of_class[classes[segment.id - 1]] for segment in segments}
    scale = math.sqrt(ids.size) / _USUAL_SIDE
    width = _line_width(scale, [] if steady else objects)
    borders = _borders(ids, 1)
    if not steady:
        shades = _shades(objects, classes, borders, _borders(ids, 1 + math.ceil(width)))
        colors |= {id_: shade(colors[id_], number) for id_, number in shades.items()}
    # An outline of n pixel edges is about 0.8 n long, and a ribbon's area is half of that times its width.
    thin = {s.id for s in objects if s.area < 0.4 * borders[s.id].total() * _THIN * width}
    stuff = colors.keys() - {segment.id for segment in objects}
    picture = np.array(image, order="C", copy=None if in_place and image.flags.writeable else True)
    paint(picture, ids, colors, 0 if style.outlines_only else style.opacity, width, stuff, thin)
    captions = [
        Caption(segment, categories[index], of_class[index], None if scores is None else float(scores[segment.id - 1]))
        for segment in segments
        for index in [classes[segment.id - 1]]
    ]
    write_captions(picture, ids, captions, scale, labels=style.labels, legend=style.legend, steady=steady)
    return picture


def resized(image: np.ndarray, side: int) -> np.ndarray:
    """Resize a uint8 RGB image so that its longer side has `side` pixels."""
    factor = side / max(image.shape[:2])
    size = [max(1, round(length * factor)) for length in image.shape[1::-1]]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if factor < 1 else cv2.INTER_CUBIC)


def resized_ids(ids: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Resize an id map to the size of an image. Drawing after resizing keeps lines and letters sharp."""
    return cv2.resize(ids.astype(np.int32, copy=False), image.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)


def paint(
    picture: np.ndarray,
    ids: np.ndarray,
    colors: Mapping[int, Sequence[int]],
    opacity: float,
    line_width: float = _USUAL_LINE,
    stuff: Collection[int] = (),
    thin: Collection[int] = (),
) -> None:
    """Tint the segments in `colors` on a contiguous picture, and outline them on the inside.

    The segments in `stuff` stand back: their tint is lighter, and beside an object they have no line of their own.
    Those in `thin` would vanish under such a line, so theirs lies just outside. No other pixel changes.
    """
    fills = np.zeros((max(colors, default=0) + 2, 4), np.uint8)  # R, G, B and the kind, by id; higher ids take the last
    rows = [
        (*color, _STUFF if id_ in stuff else _THIN_OBJECT if id_ in thin else _OBJECT) for id_, color in colors.items()
    ]
    fills[list(colors)] = np.reshape(rows, (-1, 4))
    # Against a tint a line must be lighter to show. Against the bare photo the full colour shows best.
    lines = 255 - (255 - fills[:, :3].astype(np.float32)) * (1 - 0.7 * opacity)
    lines[list(thin)] = fills[list(thin), :3]
    margin = math.ceil(line_width) + 3
    height = max(4 * margin, _BAND_PIXELS // ids.shape[1])
    for top in range(0, len(ids), height):
        band, above = picture[top : top + height], min(top, margin)
        around, own = ids[top - above : top + height + margin], slice(above, above + height)
        fill = fills.view(np.uint32)[:, 0].take(around, mode="clip").view(np.uint8).reshape(*around.shape, 4)
        kinds = cv2.extractChannel(fill, 3)
        is_stuff, is_object = kinds == _STUFF, kinds >= _OBJECT
        for where, strength in ((is_stuff[own], opacity**1.4), (is_object[own], opacity)):
            if strength and where.any():
                cv2.copyTo(_tinted(band, fill[own], strength), where.view(np.uint8), band)
        reach = np.ones((2 * math.ceil(line_width) + 1,) * 2, np.uint8)
        is_lone_stuff = is_stuff & ~cv2.dilate(is_object.view(np.uint8), reach).view(bool)
        cover = _line_cover(around, line_width)
        cover = cover * (kinds == _OBJECT) + cover // 3 * 2 * is_lone_stuff
        if (is_thin := kinds == _THIN_OBJECT).any():
            disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * max(1, round(line_width / 2)) + 1,) * 2)
            nearby = cv2.dilate(around.astype(np.float32) * is_thin, disc).astype(around.dtype)
            is_beside = (nearby > 0) & ~is_object
            around, cover[is_beside] = np.where(is_beside, nearby, around), 220
        on_line = np.flatnonzero(cover[own])
        pixels, weights = band.reshape(-1, 3), cover[own].reshape(-1, 1)[on_line] / np.float32(255)
        pixels[on_line] = np.rint(pixels[on_line] * (1 - weights) + lines[around[own].ravel()[on_line]] * weights)


def encode(overlay: np.ndarray, suffix: str) -> bytes:
    """Encode a uint8 RGB picture as a JPEG or PNG file. The array is spoilt, which saves a copy of it."""
    full_color = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]  # keeps thin lines sharp
    settings = [] if suffix == ".png" else [cv2.IMWRITE_JPEG_QUALITY, 92, *full_color]
    for band in np.array_split(overlay, -(-overlay[..., 0].size // _BAND_PIXELS)):
        band[:] = cv2.cvtColor(band, cv2.COLOR_RGB2BGR)
    worked, content = cv2.imencode(suffix, overlay, settings)
    if not worked:
        raise UpsnetError(f"OpenCV cannot encode {overlay.shape[1]}x{overlay.shape[0]} pixels as {suffix}.")
    return content.tobytes()


def _tinted(photo: np.ndarray, fill: np.ndarray, opacity: float) -> np.ndarray:
    """Tint a photo with a fill. Its colours fade faster than its detail, so that a class looks alike everywhere."""
    grey = cv2.cvtColor(cv2.cvtColor(photo, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    muted = cv2.addWeighted(photo, 1 - math.sqrt(opacity), grey, math.sqrt(opacity), 0)
    return cv2.addWeighted(muted, 1 - opacity, cv2.cvtColor(fill, cv2.COLOR_RGBA2RGB), opacity, 0)


def _line_cover(ids: np.ndarray, width: float) -> np.ndarray:
    """Return uint8 [H, W]: how much of each pixel lies under smooth lines that reach `width` from each border."""
    across, down = ids[:, 1:] != ids[:, :-1], ids[1:] != ids[:-1]
    inner = np.ones(ids.shape, bool)
    for side, differs in ((inner[:, 1:], across), (inner[:, :-1], across), (inner[1:], down), (inner[:-1], down)):
        side &= ~differs
    depth = cv2.distanceTransform(inner.view(np.uint8), cv2.DIST_L2, 3)
    depth = cv2.GaussianBlur(np.minimum(depth, width + 2), (3, 3), 0.7)
    return cv2.convertScaleAbs(np.clip(width + 0.1 - depth, 0, 1), alpha=255)


def _borders(ids: np.ndarray, distance: int) -> defaultdict[int, Counter[int]]:
    """Count for each segment the pixels of each other that lie `distance` above, below or beside one of its own."""
    borders, height = defaultdict[int, Counter[int]](Counter), max(1, _BAND_PIXELS // ids.shape[1])
    for top in range(0, len(ids), height):
        band, below = ids[top : top + height], ids[top + distance : top + distance + height]
        for first, second in ((band[:, :-distance], band[:, distance:]), (band[: len(below)], below)):
            differs = first != second
            pairs, counts = np.unique(first[differs].astype(np.int64) << 32 | second[differs], return_counts=True)
            for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
                one, other = divmod(pair, 1 << 32)
                borders[one][other] += count
                borders[other][one] += count
    return borders


def _shades(objects: list[Measure], classes: np.ndarray, *borders: Mapping[int, Counter[int]]) -> dict[int, int]:
    """Give each object the lowest number that no neighbour of its class has. The largest choose first."""
    shades: dict[int, int] = {}
    for id_, _, _ in sorted(objects, key=lambda segment: -segment.area):
        near = (other for each in borders for other in each[id_] if other in shades)
        taken = {shades[other] for other in near if classes[other - 1] == classes[id_ - 1]}
        shades[id_] = next(number for number in itertools.count() if number not in taken)
    return shades


def _line_width(scale: float, objects: list[Measure]) -> float:
    """Return the lines' width in pixels. It grows with the image, but never fills a typical object."""
    typical_side = math.sqrt(np.median([segment.area for segment in objects])) if objects else math.inf
    return max(1.2, min(_USUAL_LINE * scale, typical_side / 10))
