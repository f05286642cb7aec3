"""Scientific TIFF files: any depth, and channels that are interleaved, planar or on pages of their own."""

import math
from typing import BinaryIO, NamedTuple

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from upsnet.config.model import MAX_CHANNELS
from upsnet.io.channels import is_alpha

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ORIENTATION, _NO_DATA = 274, 42113  # tags; the second is GDAL's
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


def open_tiff(file: BinaryIO) -> tifffile.TiffFile:
    return tifffile.TiffFile(file, _multifile=False)  # OME's metadata may name other files, which stay unread


def layout_of(tiff: tifffile.TiffFile) -> Layout | None:
    """How the pixels are arranged, without decoding any. None for colour spaces that are left to Pillow."""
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
    if not _holds_plain_values(page):
        return None
    orientation = page.tags.valueof(_ORIENTATION, 1)
    orientation = int(orientation) if orientation in range(1, 9) else 1
    return Layout(shape[axes.index("Y")], shape[axes.index("X")], orientation, series, axes)


def read_tiff(layout: Layout) -> np.ndarray:
    """[H, W, C] as stored, without a channel of transparency. A stated no-data value becomes NaN, but in 8 bits."""
    rows_and_columns, page = (layout.axes.index("Y"), layout.axes.index("X")), layout.series[0].keyframe
    parts = [np.moveaxis(each.asarray(maxworkers=1), rows_and_columns, (0, 1)) for each in layout.series]
    parts = [part.reshape(layout.height, layout.width, -1) for part in parts]
    pixels = parts[0] if len(parts) == 1 else np.dstack(parts)
    # Many writers call any fourth band alpha, so the values must look like it too.
    may_be_alpha = page.extrasamples[-1:] == (EXTRASAMPLE.UNASSALPHA,) or page.photometric == PHOTOMETRIC.RGB
    if may_be_alpha and pixels.shape[2] in (2, 4) and is_alpha(pixels[..., -1]):
        pixels = pixels[..., :-1]
    if _NO_DATA in page.tags and pixels.dtype != np.uint8:
        with np.errstate(over="ignore"):
            if (missing := pixels == float(page.tags.valueof(_NO_DATA).replace(",", "."))).any():
                return np.where(missing, np.float32("nan"), pixels.astype(np.float32))
    return pixels


def _holds_plain_values(page: tifffile.TiffPage) -> bool:
    if page.dtype is None or page.dtype.kind not in "uif" or page.bitspersample < 8:
        return False
    if page.dtype.itemsize > 1:
        return page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
    if page.photometric == PHOTOMETRIC.YCBCR:
        return page.compression == COMPRESSION.JPEG  # whose decoder gives RGB
    is_premultiplied = EXTRASAMPLE.ASSOCALPHA in page.extrasamples
    return page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB) and not is_premultiplied


def _lacks_pages(tiff: tifffile.TiffFile) -> bool:
    """Whether the last page points on to another. tifffile only logs that, and gives the pages that it found."""
    if not len(tiff.pages) or (pointer := tiff.pages.next_page_offset) is None:
        return True
    tiff.filehandle.seek(pointer)
    return any(tiff.filehandle.read(tiff.tiff.offsetsize))


def _end(page: tifffile.TiffPage | tifffile.TiffFrame | None) -> float:
    """Where a page's pixels end in the file. A page that the metadata promises and the file lacks is None."""
    return math.inf if page is None else max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
