"""The sheet of labelled samples that `upsnet check-data` draws."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from upsnet.data.split import Split
from upsnet.errors import InputError
from upsnet.io.channels import to_rgb
from upsnet.io.images import UnreadableImage
from upsnet.io.resizing import resize_image
from upsnet.storage import cache_folder
from upsnet.storage.atomic import shortened
from upsnet.storage.ownership import OutputFolder
from upsnet.visualization.drawing import draw

log = logging.getLogger(__name__)

_TILE, _COLUMNS, _SAMPLES = 480, 4, 12


def shown_images(split: Split) -> Split:
    """Return the spread of images that the sheet shows."""
    return split.subset(np.isin(np.arange(len(split)), np.linspace(0, len(split) - 1, _SAMPLES).round()))


def write_sheet(split: Split, roots: Sequence[Path], output: Path | None) -> Path | None:
    """Draw the sheet, and return where it is. A place that cannot be written costs a warning, not the findings."""
    if (sheet := _drawn(split)) is None:
        return None
    for path in _places(roots, output):
        folder = OutputFolder(path.parent)
        names = itertools.chain([path.name], (f"{path.stem}-{n}{path.suffix}" for n in itertools.count(2)))
        name = next(name for name in names if folder.is_free(name))
        try:
            folder.write_bytes(name, cv2.imencode(path.suffix, sheet[..., ::-1])[1].tobytes())
        except (OSError, InputError) as error:
            reason = error.strerror if isinstance(error, OSError) else "a file stands where its folder belongs"
            log.warning("%s cannot be written (%s). `--output` chooses another place.", path, reason)
            continue
        if name != path.name:
            log.warning("%s is not a sheet as upsnet wrote it, so it is kept, and the new one is %s.", path, name)
        return path.with_name(name)
    return None


def is_sheet_name(output: Path) -> bool:
    """Return whether `--output` names the sheet itself, and not a folder for it."""
    return output.suffix.lower() in (".jpg", ".jpeg", ".png")


def _places(roots: Sequence[Path], output: Path | None) -> list[Path]:
    """List the paths to try, in order. Unless asked for, none is among the data."""
    roots = [root.expanduser().resolve() for root in roots]
    name = Path("check-data", f"{shortened(roots[0].name)}.jpg")
    if output:
        first = [output if is_sheet_name(output) else output / "samples.jpg"]
    else:
        first = [] if any(Path.cwd().resolve().is_relative_to(root) for root in roots) else ["runs" / name]
    return [*first, cache_folder() / name]


def _drawn(split: Split) -> np.ndarray | None:
    """Draw a uint8 RGB grid of the images, with their labels."""
    tiles = []
    for i in range(len(split)):
        try:
            labelled = split.read(i)
        except UnreadableImage:  # it is among the problems
            continue
        image = resize_image(to_rgb(labelled.image), _TILE - 8, _TILE - 8)
        ids = cv2.resize(labelled.ids, image.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        tiles.append(draw(image, ids, labelled.classes, split.categories))
    if not tiles:
        return None
    sheet = np.full((-(-len(tiles) // _COLUMNS) * _TILE, min(len(tiles), _COLUMNS) * _TILE, 3), 32, np.uint8)
    for n, tile in enumerate(tiles):
        top, left = np.multiply(divmod(n, _COLUMNS), _TILE) + np.subtract(_TILE, tile.shape[:2]) // 2
        sheet[top : top + tile.shape[0], left : left + tile.shape[1]] = tile
    return sheet
