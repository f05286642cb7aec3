"""The table of label formats."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from upsnet.data.formats import cityscapes, coco, image_pairs, label_studio, labelme, mapillary, voc, voc_boxes, yolo
from upsnet.data.label_images import LABEL_SUFFIXES
from upsnet.data.listing import Listing
from upsnet.data.records import Source
from upsnet.errors import InputError
from upsnet.plugins import ADVICE, load_plugins


class Format(NamedTuple):
    name: str  # as `data.format` takes it
    read: Callable[[Source, Listing], None]
    detect: Callable[[Path], list[Source]] | None = None  # a plugin's; `discovery` finds the built-in formats
    suffixes: Collection[str] = ()  # of its label files, if it has one for each image


# Where a folder holds several, a labelling tool's own files go before those that are usually converted from them.
BUILT_IN = (
    Format("mapillary", mapillary.read, suffixes=(".png",)),  # COCO would claim its JSON files
    Format("cityscapes", cityscapes.read, suffixes=(".png",)),
    Format("coco", coco.read),
    Format("labelme", labelme.read, suffixes=(".json",)),
    Format("label-studio", label_studio.read),
    Format("voc", voc.read, suffixes=(".png",)),
    Format("yolo", yolo.read, suffixes=(".txt",)),
    Format("label-images", image_pairs.read, suffixes=LABEL_SUFFIXES),  # late, as the others have such images too
    Format("voc-boxes", voc_boxes.read, suffixes=(".xml",)),
)
_registered: dict[str, Format] = {}


def register_format(name: str, detect: Callable[[Path], list[Source]], read: Callable[[Source, Listing], None]) -> None:
    """Add a label format, which is tried before the built-in ones. Registering a name again replaces it.

    `detect(root)` gives a `Source` for each split under a folder, or none. It runs at every start, so it should be
    quick. `read(source, listing)` fills in one split, and runs only when that split's files have changed.
    """
    _registered[name] = Format(name, read, detect)


def all_formats() -> list[Format]:
    """Return the formats, in the order in which they are tried."""
    load_plugins()
    return [*_registered.values(), *(row for row in BUILT_IN if row.name not in _registered)]


def find_format(name: str) -> Format:
    by_name = {row.name: row for row in all_formats()}
    if name not in by_name:
        raise InputError(f"`data.format` is `{name}`, but the formats are: {', '.join(by_name)}. {ADVICE}")
    return by_name[name]
