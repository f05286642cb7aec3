"""Image files and id maps, from disk to arrays and back."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from upsnet.data.fields import LFS_POINTER
from upsnet.errors import InputError

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm"})
MAX_SIDE = 32_768
MAX_PIXELS = 128_000_000

_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "PPM")
_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_DEEP_GREY = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")
# What Pillow's and OpenCV's decoders raise on a damaged file.
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, TypeError, OverflowError, struct.error, cv2.error)


class UnreadableImage(InputError):
    """An image or its label is missing or damaged, or they do not fit each other."""


class Header(NamedTuple):
    height: int  # when upright
    width: int
    orientation: int  # as EXIF counts, from 1 to 8; 1 is upright
    file_size: int

    @property
    def turned(self) -> bool:
        """Whether EXIF swaps the stored sides."""
        return self.orientation > 4

    def fits(self, height: int, width: int) -> bool:
        """Whether labels of this size line up with the image, either upright or as stored."""
        return (height, width) == self[:2] or (self.turned and (width, height) == self[:2])


def read_header(path: str | Path) -> Header:
    """An image's size. Only a file that does not end as its format should is decoded, to see if it is cut short."""
    if header := _plain_header(path):
        return header
    with _opened(path) as image:
        assert image.fp is not None
        file_size = image.fp.seek(0, os.SEEK_END)
        image.fp.seek(max(file_size - 8, 0))
        if not image.fp.read().endswith(_ENDINGS.get(image.format or "", b"")):
            image.load()
        orientation = _orientation(image)
        width, height = image.size[::-1] if orientation > 4 else image.size
        return Header(height, width, orientation, file_size)


def read_image(path: str | Path, size: tuple[int, int] | None = None, as_stored: bool = False) -> np.ndarray:
    """uint8 [H, W, 3], RGB and upright.

    `size` is the height and width of the image's labels. Some tools label the pixels as stored, so EXIF rotation is
    left out where only that makes them fit, and always with `as_stored`.
    """
    with _opened(path) as image:
        orientation = 1 if as_stored else _orientation(image)
        stored = _rgb(image, path)
    upright = _upright(stored, orientation)
    if size is None or upright.shape[:2] == size:
        return np.ascontiguousarray(upright)
    if stored.shape[:2] == size:
        return stored
    raise size_mismatch(path, upright.shape[:2], size)


def size_mismatch(path: str | Path, image: tuple[int, ...], labels: tuple[int, ...]) -> UnreadableImage:
    return UnreadableImage(
        f"{path}: the image is {image[1]}x{image[0]}, but its labels are {labels[1]}x{labels[0]}. "
        "Export both at one size."
    )


def read_ids(path: str | Path) -> np.ndarray:
    """int32 [H, W]: `R + 256 G + 65536 B` of a colour PNG, or the values of a grey one."""
    with _opened(path) as image:
        if image.format == "JPEG":
            raise UnreadableImage(f"{path}: JPEG compression has blurred this label's ids. Export labels as PNG.")
        if image.mode in ("1", "L", *_DEEP_GREY):
            return np.asarray(image).astype(np.int32)
        packed = image.tobytes("raw", "RGBX") if image.mode == "RGB" else image.convert("RGBA").tobytes()
        return np.frombuffer(packed, "<i4").reshape(image.height, image.width) & 0xFFFFFF


def encode_ids(ids: np.ndarray) -> bytes:
    """An id map [H, W] as a PNG in COCO's panoptic format."""
    rgba = np.ascontiguousarray(ids, "<u4").view(np.uint8).reshape(*ids.shape, 4)
    return cv2.imencode(".png", cv2.cvtColor(rgba, cv2.COLOR_RGBA2BGR))[1].tobytes()


@contextmanager
def _opened(path: str | Path) -> Iterator[ImageFile.ImageFile]:
    too_large = f"{path}: images may have {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} a side. Cut this one into tiles."
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if not _within_limits(image.height, image.width):
                raise UnreadableImage(too_large)
            yield image
    except UnreadableImage:
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImage(too_large) from error
    except FileNotFoundError as error:
        raise UnreadableImage(f"{path}: no such file.") from error
    except UnidentifiedImageError as error:
        with open(path, "rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise UnreadableImage(f"{path}: is a Git LFS pointer, not the image. Run `git lfs pull`.") from error
        raise UnreadableImage(f"{path}: not an image in a known format ({', '.join(_FORMATS)}). Replace it.") from error
    except _DECODING_ERRORS as error:
        raise UnreadableImage(f"{path}: cannot be decoded ({str(error).strip()}). Replace it.") from error


def _plain_header(path: str | Path) -> Header | None:
    """The header of a whole JPEG or PNG file with no EXIF, in a fifth of Pillow's time. None for anything else."""
    try:
        with open(path, "rb", buffering=0) as file:
            head = file.read(8192)
            file_size = file.seek(-8, os.SEEK_END) + 8
            tail = file.read(8)
        height = width = 0
        if head.startswith(b"\x89PNG") and tail == _ENDINGS["PNG"] and b"IDAT" in head and b"eXIf" not in head:
            width, height = struct.unpack_from(">II", head, 16)
        elif head.startswith(b"\xff\xd8") and tail.endswith(_ENDINGS["JPEG"]) and b"Exif" not in head:
            position, marker, length = 0, 0xFFD8, 0
            while marker > 0xFFC2 and marker != 0xFFDA:  # up to the frame's header, and not into the pixels
                position += 2 + length
                marker, length = struct.unpack_from(">HH", head, position)
            if marker in (0xFFC0, 0xFFC2):
                height, width = struct.unpack_from(">HH", head, position + 5)
    except (OSError, struct.error):  # Pillow will tell what is wrong, if anything is
        return None
    return Header(height, width, 1, file_size) if height and width and _within_limits(height, width) else None


def _within_limits(height: int, width: int) -> bool:
    return max(height, width) <= MAX_SIDE and height * width <= MAX_PIXELS


def _orientation(image: Image.Image) -> int:
    """The EXIF orientation, 1 to 8, that is left to apply. Pillow itself applies a TIFF's."""
    if image.format == "TIFF" or "exif" not in image.info:
        return 1
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _rgb(image: ImageFile.ImageFile, path: str | Path) -> np.ndarray:
    if image.mode in _DEEP_GREY:
        return cv2.cvtColor(_to_8_bits(np.asarray(image)), cv2.COLOR_GRAY2RGB)
    if image.format in ("PNG", "TIFF") and any(";16" in str(tile[3]) for tile in image.tile):
        image.load()  # finds damage, but keeps only the high bytes of 16-bit colour
        flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
        bgr = cv2.imdecode(np.fromfile(path, np.uint8), flags)
        if bgr is None:
            raise ValueError("unsupported 16-bit layout")
        return cv2.cvtColor(_to_8_bits(bgr), cv2.COLOR_BGR2RGB)
    if image.mode == "RGB":
        return np.array(image)
    return np.array((image.convert("RGBA") if image.mode == "P" else image).convert("RGB"))


def _to_8_bits(pixels: np.ndarray) -> np.ndarray:
    """Stretch the range in use over 0-255, as sensors often fill a small part of 16 bits."""
    if pixels.dtype.kind != "f" and pixels.min() >= 0 and pixels.max() <= 0xFFFF:
        high_byte, low_byte = pixels >> 8, pixels & 0xFF
        if not low_byte.any() or np.array_equal(high_byte, low_byte):  # an 8-bit image, widened
            return high_byte.astype(np.uint8)
    values = pixels.astype(np.float32)
    finite = values[np.isfinite(values)]
    if not finite.size:
        raise ValueError("no pixel is finite")
    low, high = np.percentile(finite, [0.05, 99.95])  # a few hot pixels must not set the range
    if high <= low:
        low, high = finite.min(), finite.max()
    share = (np.nan_to_num(values, nan=low).clip(low, high) - low) / (high - low or 1)
    return np.rint(share * 255).astype(np.uint8)
