"""Copies of the inputs for a data set, in a form that every tool shows as the model saw it."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from upsnet.data.originals import Content, Originals
from upsnet.errors import InputError
from upsnet.io.channels import is_ordinary, to_rgb
from upsnet.io.images import read_header, read_pixels
from upsnet.io.video import Frames, read_video

_BROWSER_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
_LOSSY_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".avif")


class ImageCopier:
    """Copies a file as it is where it can. Tools differ on EXIF rotation, so a turned photo is written anew.

    It keeps the latest video open for its next frame, until `close`.
    """

    SUFFIXES = (*_BROWSER_SUFFIXES, ".tif", ".tiff")

    def __init__(self) -> None:
        self._open, self._originals = ExitStack(), Originals()
        self._position: tuple[Path, int] | None = None
        self._frames: Frames = iter(())

    def close(self) -> None:
        self._open.close()

    def original(self, image: Path, for_browser: bool) -> Content | None:
        """Return the file that a copy goes back to, unless it has the same bytes. The input may be such a copy."""
        if earlier := self._originals.of(image.absolute()):
            return earlier
        return None if self._keeps_bytes(image, for_browser) else Content.of(image)

    def prepare(self, source: Path, frame: int | None, for_browser: bool) -> tuple[str, Callable[[Path], object]]:
        """Return the suffix of the copy, and a function that writes it to a path."""
        if frame is not None:
            return _encoded(self._frame(source, frame), ".jpg")
        suffix = source.suffix.lower()
        if self._keeps_bytes(source, for_browser):
            return suffix, partial(shutil.copyfile, source)
        pixels = read_pixels(source)
        if for_browser or is_ordinary(pixels):
            return _encoded(to_rgb(pixels), ".jpg" if suffix in _LOSSY_SUFFIXES else ".png")
        return ".tif", partial(_write_tiff, pixels)  # training on the copy must see the full depth

    def _keeps_bytes(self, image: Path, for_browser: bool) -> bool:
        suffixes = _BROWSER_SUFFIXES if for_browser else self.SUFFIXES
        return image.suffix.lower() in suffixes and read_header(image).orientation == 1

    def _frame(self, video: Path, wanted: int) -> np.ndarray:
        if self._position is None or self._position[0] != video or self._position[1] >= wanted:
            self._open.close()
            self._frames = self._open.enter_context(read_video(video)).frames()
        self._position = video, wanted
        for number, _, pixels in self._frames:
            if number == wanted:
                return pixels
        raise InputError(f"{video} no longer has a frame {wanted}. Predict it again.")


def _write_tiff(pixels: np.ndarray, path: Path) -> None:
    if pixels.shape[2] == 1:
        tifffile.imwrite(path, pixels[..., 0], photometric="minisblack")
    else:
        tifffile.imwrite(path, pixels, photometric="minisblack", planarconfig="contig")


def _encoded(rgb: np.ndarray, suffix: str) -> tuple[str, Callable[[Path], object]]:
    options = {"format": "JPEG", "quality": 95, "subsampling": 0} if suffix == ".jpg" else {"format": "PNG"}
    return suffix, partial(Image.fromarray(rgb).save, **options)
