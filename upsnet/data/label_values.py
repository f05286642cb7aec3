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

from upsnet.data.shapes import BadShape
from upsnet.io.images import MAX_PIXELS, UnreadableImage, open_image, read_ids

_TIFF = (".tif", ".tiff")
_FEW_VALUES = 6  # so few cannot be a photo's, nor a blurred edge's


def read_values(path: str | Path) -> np.ndarray:
    """int32 [H, W]: a label image's palette indices or grey values.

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
    """int32 [H, W]: 1 where a black and white mask, whose edges may be blurred, is nearer to white."""
    with open_image(path) as image:
        return (np.asarray(image.convert("L")) >= 128).astype(np.int32)


def read_mask(path: str | Path) -> np.ndarray:
    """bool [H, W]: the marked pixels of a file that holds one object."""
    return (read_binary if is_soft_mask(path) else read_values)(path) != 0


def read_embedded_mask(content: bytes) -> np.ndarray:
    """bool [H, W]: the marked pixels of a PNG file's bytes. Raises `BadShape`."""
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
    """How a label image stores its values. Channels of over 8 bits count as grey, as they must be equal."""
    if Path(path).suffix.lower() in _TIFF:
        with _opened_tiff(path) as file:
            page = file.pages.first
            return "color" if page.samplesperpixel in (3, 4) and page.dtype == np.uint8 else "grey"
    with open_image(path) as image:
        if any(";16" in str(tile[3]) for tile in image.tile):
            return "grey"
        return "palette" if image.mode in ("P", "PA") else "color" if image.mode in ("RGB", "RGBA") else "grey"


def is_flat(values: np.ndarray) -> bool:
    """Whether values [H, W] form regions, as labels do. Most values of a photo or a blurred edge lie pixel by pixel."""
    begins = np.ones(values.shape, bool)
    np.not_equal(values[:, 1:], values[:, :-1], out=begins[:, 1:])
    starts = np.flatnonzero(begins)
    found, owners, runs = np.unique(values.ravel()[starts], return_inverse=True, return_counts=True)
    areas = np.bincount(owners, np.diff(starts, append=values.size))
    return len(found) <= _FEW_VALUES or bool(np.median(areas / runs) >= 2)


def is_soft_mask(path: str | Path) -> bool:
    """Whether a file is a black and white mask with grey edges, as JPEG and smooth resizing leave them."""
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
    """The values of colour pixels [H, W, 3 or 4]."""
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
        shape = series.shape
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
    with np.errstate(invalid="ignore"):
        whole = values.astype(np.int32)
    if not np.array_equal(whole, values):
        raise UnreadableImage(f"{path}: its values must be whole numbers below 2**31. Save it with integer pixels.")
    return whole
