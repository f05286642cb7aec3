"""Finding deeper images among 8-bit ones."""

from pathlib import Path

import numpy as np
import tifffile

from upsnet.data.records import spread
from upsnet.data.split import Split
from upsnet.errors import InputError
from upsnet.io.images import read_pixels

_MOST_OPENED = 2000


def check_one_depth(split: Split) -> None:
    """Refuse deeper images in a split that has 8-bit ones, as each would be stretched to 8 bits on its own."""
    for index in spread(range(len(split)), _MOST_OPENED):
        if _is_deeper(path := split.info(index).path):
            raise InputError(
                f"{split.name}: some images have 8 bits, and some have more, such as {path}. To keep their depth and "
                "brightness, store all images alike. To stretch each deeper one to 8 bits on its own, set "
                "`model.pixel_ranges=null`."
            )


def _is_deeper(path: Path) -> bool:
    """Decode only a PNG or a TIFF whose header states more than 8 bits."""
    try:
        with path.open("rb") as file:
            start = file.read(25)
        is_stated = start.startswith(b"\x89PNG") and start[24:] == b"\x10"
        if start.startswith((b"II", b"MM")):
            with tifffile.TiffFile(path) as tiff:
                is_stated = tiff.pages.first.dtype != np.uint8
        # One with other channels is not stretched, but refused when it is met.
        return is_stated and (pixels := read_pixels(path)).dtype != np.uint8 and pixels.shape[2] in (1, 3, 4)
    except (OSError, ValueError, LookupError):  # training names and counts an unreadable image
        return False
