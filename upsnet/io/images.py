"""Image files and id maps, from disk to arrays and back. channels.py describes the arrays."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile

from upsnet.config.model import MAX_CHANNELS
from upsnet.errors import InputError, is_out_of_memory
from upsnet.io import tiff
from upsnet.io.channels import UnreadableImage as UnreadableImage
from upsnet.io.channels import in_standard_form, to_rgb
from upsnet.io.fields import LFS_POINTER

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"}
)
UNREAD_SUFFIXES = frozenset({".heic", ".heif", ".jxl", ".jp2", ".gif", ".dng", ".cr2", ".nef", ".exr", ".dcm", ".czi"})
MAX_SIDE = 32_768
MAX_PIXELS = 128_000_000

ImageSource = np.ndarray | Image.Image | bytes | str | os.PathLike[str]

_BAND_PIXELS = 1 << 22
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "AVIF", "PPM", "GIF")
_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_DEEP_GREY = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftypheim", b"ftypheis", b"ftyphevc")


class ImageTooLarge(UnreadableImage):
    """An image has more pixels than the limit."""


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
        """Return whether labels of this size line up with the image, either upright or as stored."""
        return (height, width) == self[:2] or (self.turned and (width, height) == self[:2])


def read_header(path: str | Path) -> Header:
    """Read an image's size. Only a file that does not end as its format should is decoded, to see if it is whole."""
    with _explained(path), open(path, "rb") as file:
        file_size = os.fstat(file.fileno()).st_size
        with _tiff_layout(file, path) as layout:
            if layout:
                height, width = (layout.width, layout.height) if layout.orientation > 4 else layout[:2]
                return Header(height, width, 1, file_size)
        file.seek(max(file_size - 8, 0))
        tail, image = file.read(), _identified(file, path)
        if not tail.endswith(_ENDINGS.get(image.format or "", b"")):
            image.load()
        orientation = _orientation(image)
        width, height = image.size[::-1] if orientation > 4 else image.size
        return Header(height, width, orientation, file_size)


def read_pixels(path: str | Path, size: tuple[int, int] | None = None, as_stored: bool = False) -> np.ndarray:
    """Read an image as [H, W, C], upright and at the file's full depth. Ordinary files give uint8 RGB.

    `size` is the height and width of the image's labels. Some tools label the pixels as stored, so EXIF rotation is
    left out where only that makes them fit, and always with `as_stored`.
    """
    with _explained(path), open(path, "rb") as file:
        stored, orientation = _decoded(file, path)
    upright = _upright(stored, 1 if as_stored else orientation)
    for pixels in (upright, stored):
        if size in (None, pixels.shape[:2]):
            return np.ascontiguousarray(pixels)
    raise size_mismatch(path, upright.shape[:2], size or ())


def decode_pixels(content: bytes, name: object, max_pixels: int = MAX_PIXELS) -> np.ndarray:
    """Decode a file's bytes as `read_pixels` would. The size is checked against `max_pixels` before that."""
    with _explained(name):
        with _tiff_layout(file := io.BytesIO(content), name) as layout:
            height, width = layout[:2] if layout else _identified(file, name).size[::-1]
        _check_size(height, width, name, max_pixels)
        return np.ascontiguousarray(_upright(*_decoded(file, name)))


def read_image(path: str | Path, size: tuple[int, int] | None = None, as_stored: bool = False) -> np.ndarray:
    """Read uint8 [H, W, 3]: the RGB view of `read_pixels`, for pictures."""
    return to_rgb(read_pixels(path, size, as_stored))


def read_preview(path: str | Path, side: int) -> np.ndarray:
    """Return an image's pixels [h, w, C] before EXIF rotation, all finite, for comparing it with others.

    A JPEG is decoded at the smallest size that leaves both sides at least `side` pixels, which is far quicker.
    """
    with _explained(path), open(path, "rb") as file:
        if file.read(2) == b"\xff\xd8":
            image = _identified(file, path)
            image.draft("RGB", (side, side))
            return _values(image)
        pixels = np.ascontiguousarray(_decoded(file, path)[0])
    return np.nan_to_num(pixels, posinf=0, neginf=0).clip(-1e15, 1e15) if pixels.dtype.kind == "f" else pixels


def as_pixels(source: ImageSource, float_arrays: bool = True) -> np.ndarray:
    """Convert a path, a file's bytes, a Pillow image or an array to a new array, as `read_pixels` gives it.

    An array's type says little about its scale. So whole numbers within 0-255 are 8-bit, unless they are uint16, and
    a model that has no ranges to read floats by refuses them with `float_arrays=False`.
    """
    if isinstance(source, str | os.PathLike):
        return read_pixels(Path(source))
    if isinstance(source, bytes | bytearray | memoryview):
        return decode_pixels(bytes(source), "The bytes given as an image")
    if isinstance(source, Image.Image):
        with _explained(name := getattr(source, "filename", "") or "The Pillow image"):
            return np.ascontiguousarray(_upright(*_of_pillow_image(source, name)))
    array = np.array(source, order="C")
    channels = array.shape[2] if array.ndim == 3 else 1
    if array.dtype.kind not in "uif" or array.ndim not in (2, 3) or not array.size or channels > MAX_CHANNELS:
        raise InputError(
            f"The image is {array.dtype} of shape {list(array.shape)}. Give a path, or numbers of shape [height, "
            f"width, channels] with up to {MAX_CHANNELS} channels, such as a uint8 array in RGB order."
        )
    if array.dtype.kind == "f":
        if not float_arrays:
            raise InputError(
                f"The image is {array.dtype} of shape {list(array.shape)}, and the model takes 8 bits. Give a path, or "
                "a uint8 array in RGB order: `array.round().astype('uint8')`, after `array * 255` if it spans 0 to 1."
            )
    elif array.dtype.name != "uint16" and array.min() >= 0 and array.max() <= 255:
        array = array.astype(np.uint8, copy=False)
    return in_standard_form(array)


def size_mismatch(path: str | Path, image: tuple[int, ...], labels: tuple[int, ...]) -> UnreadableImage:
    return UnreadableImage(
        f"{path}: the image is {image[1]}x{image[0]}, but its labels are {labels[1]}x{labels[0]}. "
        "Export both at one size."
    )


def read_ids(path: str | Path) -> np.ndarray:
    """Read int32 [H, W]: `R + 256 G + 65536 B` of a colour PNG, or the values of a grey one."""
    with open_image(path) as image:
        if image.format == "JPEG":
            raise UnreadableImage(f"{path}: JPEG compression has blurred this label's ids. Export labels as PNG.")
        return _in_bands(image, _ids)


def _ids(image: Image.Image) -> np.ndarray:
    if image.mode in ("1", "L", *_DEEP_GREY):
        return np.asarray(image).astype(np.int32)
    packed = image.tobytes("raw", "RGBX") if image.mode == "RGB" else image.convert("RGBA").tobytes()
    return np.frombuffer(packed, "<i4").reshape(image.height, image.width) & 0xFFFFFF


def _in_bands(image: Image.Image, convert: Callable[[Image.Image], np.ndarray]) -> np.ndarray:
    """Apply `convert` to a band of rows at a time, as Pillow makes two copies on the way to an array."""
    image.load()
    rows = _BAND_PIXELS // image.width
    if image.height <= rows:
        return convert(image)
    for top in range(0, image.height, rows):
        band = convert(image.crop((0, top, image.width, min(top + rows, image.height))))
        if not top:
            whole = np.empty((image.height, *band.shape[1:]), band.dtype)
        whole[top : top + rows] = band
    return whole


def encode_ids(ids: np.ndarray) -> bytes:
    """Encode an id map [H, W] as a PNG in COCO's panoptic format."""
    rgba = np.ascontiguousarray(ids, "<i4").view(np.uint8).reshape(*ids.shape, 4)
    return cv2.imencode(".png", cv2.cvtColor(rgba, cv2.COLOR_RGBA2BGR))[1].tobytes()


@contextmanager
def open_image(path: str | Path) -> Iterator[ImageFile.ImageFile]:
    """Open a file with Pillow, within our limits. A failure to decode it in the block raises `UnreadableImage`."""
    with _explained(path), open(path, "rb") as file:
        yield _identified(file, path)


@contextmanager
def _explained(name: object) -> Iterator[None]:
    try:
        yield
    except UnreadableImage:
        raise
    except FileNotFoundError as error:
        raise UnreadableImage(f"{name}: no such file.") from error
    except tiff.StackError as error:
        raise UnreadableImage(f"{name}: {error}.") from error
    except Exception as error:  # on a damaged file, the decoders raise errors of nearly every type
        if is_out_of_memory(error):
            raise
        if "imagecodecs" in str(error):  # tifffile's words, where a deployment lacks that package
            raise UnreadableImage(f"{name}: this TIFF's compression needs `pip install imagecodecs`.") from error
        reason = str(error).strip() or type(error).__name__
        raise UnreadableImage(f"{name}: cannot be decoded ({reason}). Replace it.") from error


def _identified(file: BinaryIO, name: object) -> ImageFile.ImageFile:
    """`Image.open` under our limit on the size. Pillow's own is a global, and would warn of images that we allow."""
    file.seek(0)
    head = file.read(64)
    for register_formats in (Image.preinit, Image.init):  # the common ones, and then all
        register_formats()
        for factory, accepts in (Image.OPEN[format] for format in _FORMATS if format in Image.OPEN):
            if accepts and accepts(head[:16]) is True and head[4:12] not in _HEIC_BRANDS:
                file.seek(0)
                image = factory(file, "")
                _check_size(image.height, image.width, name)
                return image
    if head.startswith(LFS_POINTER):
        raise UnreadableImage(f"{name}: is a Git LFS pointer, not the image. Run `git lfs pull`.")
    if head[4:12] in _HEIC_BRANDS:
        raise UnreadableImage(f"{name}: HEIC images are not read. Convert it to JPEG or PNG.")
    raise UnreadableImage(f"{name}: not an image in a known format ({', '.join(_FORMATS)}). Replace it.")


@contextmanager
def _tiff_layout(file: BinaryIO, name: object) -> Iterator[tiff.Layout | None]:
    """Yield the layout of a TIFF file within our limits, or None for a file that Pillow is to read."""
    file.seek(0)
    if file.read(4) not in tiff.SIGNATURES:
        yield None
        return
    file.seek(0)
    with tiff.open_tiff(file) as content:
        if layout := tiff.layout_of(content):
            _check_size(layout.height, layout.width, name)
        yield layout


def _decoded(file: BinaryIO, name: object) -> tuple[np.ndarray, int]:
    """Return the pixels of a file, and the EXIF orientation that is left to apply."""
    with _tiff_layout(file, name) as layout:
        if layout:
            pixels = in_standard_form(tiff.read_tiff(layout))
            if pixels.dtype == np.float32 and not np.isfinite(pixels).any():
                raise ValueError("no pixel is finite")
            return _upright(pixels, layout.orientation), 1
    image = _identified(file, name)
    if image.format == "PNG" and image.mode not in _DEEP_GREY and any(";16" in str(tile[3]) for tile in image.tile):
        image.load()  # finds damage, but keeps only the high bytes of 16-bit colour
        file.seek(0)
        flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
        bgr = cv2.imdecode(np.frombuffer(file.read(), np.uint8), flags)
        if bgr is None:
            raise ValueError("unsupported 16-bit layout")
        return bgr[..., ::-1], _orientation(image)
    orientation = _orientation(image)
    return _values(image), orientation


def _of_pillow_image(image: Image.Image, name: object) -> tuple[np.ndarray, int]:
    """As `_decoded`. An image that is not loaded yet is read from its file, as Pillow would drop bits and channels."""
    file = getattr(image, "fp", None)
    if file and getattr(image, "tile", None) and image.format in ("PNG", "TIFF") and not image.tell():
        file.seek(0)
        return _decoded(io.BytesIO(file.read()), name)
    return _values(image), _orientation(image)


def _values(image: Image.Image) -> np.ndarray:
    if image.mode == "RGB" or image.mode in _DEEP_GREY:
        return in_standard_form(_in_bands(image, np.array))
    return _in_bands(image, lambda band: np.array((band.convert("RGBA") if band.mode == "P" else band).convert("RGB")))


def _check_size(height: int, width: int, name: object, max_pixels: int = MAX_PIXELS) -> None:
    if max(height, width) > MAX_SIDE or height * width > max_pixels:
        raise ImageTooLarge(
            f"{name}: images may have {max_pixels:,} pixels, and {MAX_SIDE:,} a side. Cut this one into tiles."
        )
    if not height * width:
        raise ValueError("it has no pixels")


def _orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, 1 to 8, that is left to apply. Pillow itself applies a TIFF's."""
    if image.format == "TIFF" or "exif" not in image.info:
        return 1
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
