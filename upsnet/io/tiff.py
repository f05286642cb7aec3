"""Scientific TIFF files: any depth, and channels that are interleaved, planar or on pages of their own."""

import math
from pathlib import Path
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from upsnet.config.model import MAX_CHANNELS
from upsnet.io.channels import is_alpha

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ORIENTATION, _LUMA_WEIGHTS, _BLACK_AND_WHITE, _NO_DATA = 274, 529, 532, 42113  # tags; the last is GDAL's
_UNNAMED_AXES = "IQ"  # tifffile's letters for pages whose meaning the file does not state
_AXIS_NAMES = {"Z": "depth slices", "T": "time points"}


class StackError(ValueError):
    """The file is sound, but is not one image of a few channels."""


class Layout(NamedTuple):
    height: int  # as stored
    width: int
    orientation: int  # as EXIF counts
    series: list[tifffile.TiffPageSeries]  # that hold the channels
    axes: str  # of each series, with Y and X among them


def is_tiff(path: Path) -> bool:
    """Return whether a file has both the suffix and the signature of a TIFF."""
    if path.suffix.lower() not in (".tif", ".tiff"):
        return False
    with path.open("rb") as file:
        return file.read(4) in SIGNATURES


def open_tiff(file: BinaryIO) -> tifffile.TiffFile:
    return tifffile.TiffFile(file, _multifile=False)  # OME's metadata may name other files, which stay unread


def layout_of(tiff: tifffile.TiffFile) -> Layout | None:
    """Return how the pixels are arranged, without decoding any, or None for colour spaces that are left to Pillow."""
    if _lacks_pages(tiff):
        raise ValueError("the file is cut short")
    first = tiff.series[0]
    page = first.keyframe
    # Thumbnails and overviews have other shapes, and are no part of the image.
    series = [each for each in tiff.series if (each.shape, each.dtype) == (first.shape, first.dtype)]
    axes, shape = first.axes, first.shape
    if axes == "QYX" and shape[2] <= MAX_CHANNELS < shape[0]:  # how tifffile writes an array of [H, W, 5] by default
        axes = "YXS"
    others = [(axis, length) for axis, length in zip(axes, shape, strict=True) if axis not in "YX" and length > 1]
    others += [("I", len(series))] * (len(series) > 1)
    for axis, length in others:
        if axis not in "SC" and (axis not in _UNNAMED_AXES or len(others) > 1):
            what = _AXIS_NAMES.get(axis, "pages")
            raise StackError(f"holds {length} {what}, which are not channels. Save each as a file of its own")
    if (channels := math.prod(length for _, length in others)) > MAX_CHANNELS:
        raise StackError(f"has {channels} channels or pages, and {MAX_CHANNELS} are the most. Save fewer in a file")
    if any(_end(each) > tiff.filehandle.size for each in (first.pages[0], series[-1].pages[-1])):
        raise ValueError("the file is cut short")
    if _is_left_to_pillow(page, channels):
        return None
    orientation = page.tags.valueof(_ORIENTATION, 1)
    orientation = int(orientation) if orientation in range(1, 9) else 1
    return Layout(shape[axes.index("Y")], shape[axes.index("X")], orientation, series, axes)


def read_tiff(layout: Layout) -> np.ndarray:
    """Read [H, W, C] as the photometric tag means it to be shown, without a channel of transparency.

    A stated no-data value becomes NaN, except in 8 bits.
    """
    rows_and_columns, page = (layout.axes.index("Y"), layout.axes.index("X")), layout.series[0].keyframe
    parts = [np.moveaxis(each.asarray(maxworkers=1), rows_and_columns, (0, 1)) for each in layout.series]
    parts = [part.reshape(layout.height, layout.width, -1) for part in parts]
    pixels = parts[0] if len(parts) == 1 else np.dstack(parts)
    # Many writers call any fourth band alpha, so the values must look like it too.
    may_be_alpha = page.extrasamples[-1:] == (EXTRASAMPLE.UNASSALPHA,) or page.photometric == PHOTOMETRIC.RGB
    if may_be_alpha and pixels.shape[2] in (2, 4) and is_alpha(pixels[..., -1]):
        pixels = pixels[..., :-1]
    shown = _as_shown(pixels, page)
    if _NO_DATA in page.tags and shown.dtype != np.uint8:
        with np.errstate(over="ignore"):
            if (missing := pixels == float(page.tags.valueof(_NO_DATA).replace(",", "."))).any():
                return np.where(missing, np.float32("nan"), shown.astype(np.float32))
    return shown


def _as_shown(pixels: np.ndarray, page: tifffile.TiffPage) -> np.ndarray:
    """Apply the photometric tag to stored values [H, W, C]. A palette colours only a single channel."""
    top = 2**page.bitspersample - 1 if pixels.dtype.kind in "ub" else 1 if pixels.dtype.kind == "f" else -1
    if page.bitspersample < 8:
        pixels, top = (pixels * (255 / top)).round().astype(np.uint8), 255
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        return top - pixels
    if page.photometric == PHOTOMETRIC.PALETTE and pixels.shape[2] == 1 and page.colormap is not None:
        return np.asarray(page.colormap.T[pixels[..., 0]])
    if page.photometric == PHOTOMETRIC.YCBCR and not _decodes_to_rgb(page):
        return _ycbcr_to_rgb(pixels, page, top)
    return pixels


def _ycbcr_to_rgb(pixels: np.ndarray, page: tifffile.TiffPage, top: int) -> np.ndarray:
    """Convert the first three channels as section 21 of TIFF 6.0 says. `top` is the value of white."""

    def rationals(tag: int, default: list[float]) -> np.ndarray:
        return np.divide(*np.reshape(page.tags.valueof(tag), (-1, 2)).T) if tag in page.tags else np.array(default)

    middle = (top + 1) // 2
    black, white = rationals(_BLACK_AND_WHITE, [0, top, middle, top, middle, top]).reshape(3, 2).T
    red, green, blue = rationals(_LUMA_WEIGHTS, [0.299, 0.587, 0.114])
    luma, cb, cr = np.eye(3) * [top, middle - 1, middle - 1] / (white - black)
    r, b = luma + (2 - 2 * red) * cr, luma + (2 - 2 * blue) * cb
    matrix = np.array([r, (luma - red * r - blue * b) / green, b])
    rgb = cv2.transform(np.ascontiguousarray(pixels[..., :3]), np.c_[matrix, -matrix @ black])  # which rounds and clips
    return np.dstack([rgb, pixels[..., 3:]])


def _decodes_to_rgb(page: tifffile.TiffPage) -> bool:
    """Return whether the decoder converts YCbCr itself, as JPEG's does where it sees all three bands together."""
    return page.compression == COMPRESSION.JPEG and page.planarconfig == PLANARCONFIG.CONTIG


def _is_left_to_pillow(page: tifffile.TiffPage, channels: int) -> bool:
    """Return whether a file is a picture in a form that only Pillow converts: bilevel, palette, CMYK and the like."""
    if page.dtype is None or page.dtype.kind not in "uifb":
        return True
    if page.photometric == PHOTOMETRIC.YCBCR:
        is_plain = page.compression != COMPRESSION.OJPEG and not page.is_subsampled
        return channels < 3 or not (_decodes_to_rgb(page) or is_plain)
    if page.photometric == PHOTOMETRIC.PALETTE:
        return page.bitspersample <= 8 and channels == page.samplesperpixel  # ImageJ gives each channel a page
    if page.bitspersample <= 8 and EXTRASAMPLE.ASSOCALPHA in page.extrasamples:
        return True
    is_plain = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
    return not is_plain or (page.bitspersample < 8 and channels == 1)


def _lacks_pages(tiff: tifffile.TiffFile) -> bool:
    """Return whether the last page points on to another. tifffile only logs that, and gives those it found."""
    if not len(tiff.pages) or (pointer := tiff.pages.next_page_offset) is None:
        return True
    tiff.filehandle.seek(pointer)
    return any(tiff.filehandle.read(tiff.tiff.offsetsize))


def _end(page: tifffile.TiffPage | tifffile.TiffFrame | None) -> float:
    """Return where a page's pixels end in the file. A page that is promised but missing is given as None."""
    return math.inf if page is None else max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
