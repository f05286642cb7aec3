"""Decoding label images, however they were saved: grey, with a palette, in colour, in alpha, or blurred."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import cv2
import numpy as np
import tifffile
from PIL import Image

from upsnet.data.records import NO_BOX, Annotation, Entry, Problem, Problems
from upsnet.data.shapes import BadShape, boxes_agree
from upsnet.io.channels import UnreadableImage
from upsnet.io.images import IMAGE_SUFFIXES, MAX_PIXELS, open_image, read_ids
from upsnet.structures.regions import Regions

LABEL_SUFFIXES = IMAGE_SUFFIXES | {".gif"}
JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif")

_TIFF = (".tif", ".tiff")
_FEW_VALUES = 6  # so few cannot be a photo's, nor a blurred edge's


def read_label(entry: Entry) -> np.ndarray:
    """Return int32 [H, W]: an entry's label image, in which each annotation's pixels hold its id."""
    path = str(entry.label_path)
    ids = decode_label(entry)
    if ids.shape != (entry.height, entry.width):
        sizes = f"the label is {ids.shape[1]}x{ids.shape[0]}, but its image is {entry.width}x{entry.height}"
        raise UnreadableImage(f"{path}: {sizes}. Export both at one size.")
    return number_components(ids, entry.parted) if entry.components else ids


def decode_label(entry: Entry) -> np.ndarray:
    """Return int32 [H, W]: the values of an entry's label image, by its encoding."""
    values = {"colors": read_ids, "values": read_values, "binary": read_binary}[entry.encoding](str(entry.label_path))
    if entry.ground:
        values = np.where(values == entry.ground, 0, np.where(values == 0, entry.ground, values))
    return values


def number_components(values: np.ndarray, parted: bool = False) -> np.ndarray:
    """Return int32 [H, W] with a number from 1 on each connected part of each value. The value 0 stays 0.

    Pixels that meet at a corner are connected. With `parted`, two bodies that meet only along a slanting line are not.
    """
    regions, numbers, count = Regions(values), np.zeros(values.shape, np.int32), 0
    for value, (x1, y1, x2, y2) in zip(regions.values.tolist(), regions.boxes.astype(int).tolist(), strict=True):
        if value:
            inside = values[y1:y2, x1:x2] == value
            found, parts = _components(inside, 8)
            if parted:
                found, parts = _parted(inside, found, parts)
            np.copyto(numbers[y1:y2, x1:x2], parts + count, where=inside)
            count += found - 1
    return numbers


def connected_parts(mask: np.ndarray) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
    """Yield each connected part of a mask [H, W], as its top left pixel (x, y) and a crop [h, w]."""
    numbers = number_components(mask.astype(np.int32), parted=True)
    regions = Regions(numbers)
    for number, (x1, y1, x2, y2) in zip(regions.values.tolist(), regions.boxes.astype(int).tolist(), strict=True):
        if number:
            yield (x1, y1), numbers[y1:y2, x1:x2] == number


def _components(mask: np.ndarray, neighbours: int) -> tuple[int, np.ndarray]:
    # This algorithm numbers parts in reading order, whatever the number of threads.
    return cv2.connectedComponentsWithAlgorithm(mask.view(np.uint8), neighbours, cv2.CV_32S, cv2.CCL_SAUF)


def _parted(mask: np.ndarray, found: int, parts: np.ndarray) -> tuple[int, np.ndarray]:
    """Number a mask's `parts` anew, so that thick pieces which touch at several corners are separate."""
    count, pieces = _components(mask, 4)
    if count == found:
        return found, parts
    is_thick = np.zeros(count, bool)
    is_thick[pieces[cv2.erode(mask.view(np.uint8), np.ones((3, 3), np.uint8), borderValue=(0,)) != 0]] = True
    corners = (pieces[:-1, :-1], pieces[1:, 1:]), (pieces[:-1, 1:], pieces[1:, :-1])
    touches = np.concatenate([np.stack([a, b], -1)[(a != b) & (a != 0) & (b != 0)] for a, b in corners])
    owners = list(range(count))

    def owner(piece: int) -> int:
        while owners[piece] != piece:
            owners[piece] = owners[owners[piece]]
            piece = owners[piece]
        return piece

    touching, times = np.unique(np.sort(touches), axis=0, return_counts=True)
    is_line = is_thick[touching].all(axis=1) & (times > 1)
    if not is_line.any():
        return found, parts
    apart = set(touching[is_line].ravel().tolist())  # nor may a loose pixel beside the line join its two sides
    for first, second in touching[~is_line].tolist():
        low, high = sorted((owner(first), owner(second)))
        if not {low, high} <= apart:
            owners[high] = low
            apart |= {low} if high in apart else set()
    distinct, numbers = np.unique([owner(piece) for piece in range(count)], return_inverse=True)
    return len(distinct), numbers.astype(np.int32)[pieces]


def compare_with_pixels(entry: Entry) -> tuple[list[Annotation], list[Problem]]:
    """Return the annotations of a panoptic JSON file as its label image has them, and each disagreement."""
    file = str(entry.label_path)
    regions = Regions(read_label(entry))
    found = dict(
        zip(regions.values.tolist(), zip(regions.areas.tolist(), regions.boxes.tolist(), strict=True), strict=True)
    )
    listed = {annotation.id for annotation in entry.annotations}
    if listed and found.keys() - {0} and not listed & found.keys():
        raise UnreadableImage(
            f"{file}: holds the id {max(found)}, and none of those in its `segments_info`, such as {max(listed)}. "
            "A pixel's id must be R + 256 G + 65536 B."
        )
    annotations, problems = [], Problems()
    for annotation in entry.annotations:
        id_ = annotation.id
        if id_ not in found:
            text = f"segment {id_} is in the JSON but not here. It is dropped."
            problems.add("segment_without_pixels", file, id_, text)
            continue
        area, box = found[id_]
        wrong_area = annotation.area is not None and abs(annotation.area - area) >= 1
        wrong_box = annotation.box != NO_BOX and not boxes_agree(annotation.box, box)
        if id_ == 0 and (wrong_area or wrong_box):
            problems.add("segment_with_void_id", file, 0, "segment 0 cannot be told from void. It is dropped.")
            continue
        if wrong_area:
            text = f"segment {id_} has {area} pixels, not the `area` of {annotation.area:g}. The pixels are used."
            problems.add("wrong_area", file, id_, text)
        if wrong_box:
            problems.add("bad_box", file, id_, f"segment {id_} does not fit its `bbox`. Its mask's box is used.")
        annotations.append(annotation._replace(box=tuple(box), area=area))
    for id_ in sorted(found.keys() - listed - {0}):
        problems.add("unlisted_segment", file, id_, f"segment {id_} is not in the JSON. Its pixels become void.")
    return annotations, problems.listed


def read_values(path: str | Path) -> np.ndarray:
    """Return int32 [H, W]: a label image's palette indices or grey values.

    A colour image gives `R + 256 G + 65536 B`, unless all its pixels are grey. Transparent pixels are 0.
    """
    if Path(path).suffix.lower() in _TIFF:
        return _tiff_values(path)
    with open_image(path) as image:
        if image.mode in ("P", "PA"):
            return np.asarray(image.getchannel(0)).astype(np.int32)
        is_deep = any(";16" in str(tile[3]) for tile in image.tile)  # Pillow would keep only the high bytes
        if image.format != "JPEG" and image.mode in ("LA", "RGB", "RGBA"):
            pixels = np.asarray(image.convert("RGBA") if image.mode == "LA" else image)
            if is_deep:
                pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)  # type: ignore[assignment]
            return _from_channels(pixels, path)
    return read_ids(path)


def read_binary(path: str | Path) -> np.ndarray:
    """Return int32 [H, W]: 1 where a black and white mask, whose edges may be blurred, is nearer to white."""
    with open_image(path) as image:
        return (np.asarray(image.convert("L")) >= 128).astype(np.int32)


def read_mask(path: str | Path, ground: int = 0) -> np.ndarray:
    """Return bool [H, W]: the pixels of a mask file that do not have the value `ground`."""
    return read_binary(path) != bool(ground) if is_soft_mask(path) else read_values(path) != ground


def no_data_value(path: str | Path) -> int | None:
    """Return the value that a GeoTIFF declares as no data, as `read_values` gives it."""
    if Path(path).suffix.lower() not in _TIFF:
        return None
    with _opened_tiff(path) as file:
        value = _declared_no_data(file)
    return None if value is None else int(value) if _is_int32(value) else -1


def _declared_no_data(file: tifffile.TiffFile) -> float | None:
    text = file.pages.first.tags.valueof("GDAL_NODATA")
    return float(text.replace(",", ".")) if text and text.strip() else None


def _is_int32(value: float) -> bool:
    return abs(value) < 2**31 and value.is_integer()


def read_embedded_mask(content: bytes) -> np.ndarray:
    """Return bool [H, W]: the marked pixels of a PNG file's bytes. Raises `BadShape`."""
    width, height = int.from_bytes(content[16:20]), int.from_bytes(content[20:24])
    try:
        if not content.startswith(b"\x89PNG") or height * width > MAX_PIXELS:
            raise ValueError("not a PNG of a possible size")
        with Image.open(io.BytesIO(content), formats=["PNG"]) as image:
            pixels = np.atleast_3d(np.asarray(image))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise BadShape("has a mask that is not a PNG in base64") from error
    alpha = pixels[..., -1] if pixels.shape[2] in (2, 4) else None
    if alpha is not None and alpha.min() < 255:
        return alpha >= max(int(alpha.max()) / 2, 1)
    return np.asarray(pixels[..., : 1 if pixels.shape[2] < 3 else 3].any(axis=2))


def pixel_kind(path: str | Path) -> Literal["grey", "palette", "color"]:
    """Return how a label image stores its values. Channels of over 8 bits count as grey, as they must be equal."""
    if Path(path).suffix.lower() in _TIFF:
        with _opened_tiff(path) as file:
            page = file.pages.first
            return "color" if page.samplesperpixel in (3, 4) and page.dtype == np.uint8 else "grey"
    with open_image(path) as image:
        if any(";16" in str(tile[3]) for tile in image.tile):
            return "grey"
        return "palette" if image.mode in ("P", "PA") else "color" if image.mode in ("RGB", "RGBA") else "grey"


def is_flat(values: np.ndarray) -> bool:
    """Tell whether values [H, W] form regions, as labels do. Most of a photo's values lie pixel by pixel."""
    begins = np.ones(values.shape, bool)
    np.not_equal(values[:, 1:], values[:, :-1], out=begins[:, 1:])
    starts = np.flatnonzero(begins)
    found, owners, runs = np.unique(values.ravel()[starts], return_inverse=True, return_counts=True)
    areas = np.bincount(owners, np.diff(starts, append=values.size))
    return len(found) <= _FEW_VALUES or bool(np.median(areas / runs) >= 2)


def is_soft_mask(path: str | Path) -> bool:
    """Tell whether a file is a black and white mask with grey edges, as JPEG and smooth resizing leave them."""
    if Path(path).suffix.lower() in _TIFF:
        return False
    with open_image(path) as image:
        if image.mode not in ("L", "RGB"):
            return False
        pixels, is_jpeg = np.atleast_3d(np.asarray(image)), image.format == "JPEG"
    grey = pixels[..., 0]
    if pixels.shape[2] == 3 and max(cv2.absdiff(grey, pixels[..., i]).max() for i in (1, 2)) > 32:
        return False
    is_middle = ((grey >= 32) & (grey < 224)).astype(np.uint8)
    white, middle = int(np.count_nonzero(grey >= 224)), int(np.count_nonzero(is_middle))
    is_thin = 20 * int(np.count_nonzero(cv2.erode(is_middle, np.ones((5, 5), np.uint8)))) <= middle  # so no region
    return middle <= 2 * white and is_thin and (is_jpeg or (white > 0 and not is_flat(grey)))


def _from_channels(pixels: np.ndarray, path: str | Path) -> np.ndarray:
    """Return the values of colour pixels [H, W, 3 or 4]."""
    red, green, blue = (pixels[..., i].astype(np.int32) for i in range(3))
    if np.array_equal(red, green) and np.array_equal(red, blue):
        values = red
    elif pixels.dtype == np.uint8:
        values = red | green << 8 | blue << 16
    else:
        raise UnreadableImage(f"{path}: has colours of over 8 bits. Save it with one channel, or with 8 bits each.")
    if pixels.shape[2] == 3 or pixels[..., 3].all():
        return values
    opaque = pixels[..., 3] != 0
    return np.where(opaque, values if values[opaque].any() else 1, 0).astype(np.int32)  # black on clear is a mask


@contextmanager
def _opened_tiff(path: str | Path) -> Iterator[tifffile.TiffFile]:
    try:
        with tifffile.TiffFile(path) as file:
            yield file
    except Exception as error:  # tifffile and its codecs raise errors of many types on a damaged file
        raise UnreadableImage(f"{path}: cannot be decoded ({error}). Replace it.") from error


def _tiff_values(path: str | Path) -> np.ndarray:
    with _opened_tiff(path) as file:
        series, page = file.series[0], file.pages.first
        shape, no_data = series.shape, _declared_no_data(file)
        is_plane = math.prod(shape) <= 4 * page.imagelength * page.imagewidth <= 4 * MAX_PIXELS
        values = file.asarray() if is_plane else np.empty(0)
        values = np.moveaxis(values, 0, -1) if is_plane and series.axes == "SYX" else values
    values = values if values.ndim == 2 else values.squeeze()
    if values.ndim == 3 and values.shape[2] in (3, 4) and values.dtype.kind == "u":
        return _from_channels(values, path)
    if values.ndim != 2 or not values.size or values.dtype.kind not in "biuf":
        raise UnreadableImage(
            f"{path}: has the shape {shape}. Save each label image as one plane of at most {MAX_PIXELS:,} numbers."
        )
    with np.errstate(invalid="ignore", over="ignore"):
        if no_data is not None and not _is_int32(no_data):
            is_missing = np.isnan(values) | np.isclose(values, no_data, rtol=1e-6)  # the tag is rounded text
            values = np.where(is_missing, -1, values.astype(np.float64))
        whole = values.astype(np.int32)
    if not np.array_equal(whole, values):
        raise UnreadableImage(f"{path}: its values must be whole numbers below 2**31. Save it with integer pixels.")
    return whole
