"""What a format's writer is given: results, whose id maps are read back one at a time."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from upsnet.console import progress
from upsnet.data.classes import BACKGROUND
from upsnet.errors import InputError
from upsnet.inference.coco_format import PANOPTIC_FOLDER, Record
from upsnet.inference.outlines import Polygon, object_rings, trace
from upsnet.inference.overlaps import Runs, whole_box, whole_mask
from upsnet.inference.prediction import Segment
from upsnet.inference.provenance import Provenance
from upsnet.io.georeference import Georeference
from upsnet.io.images import read_ids
from upsnet.io.pixel_size import PixelSize
from upsnet.storage.disk_dict import DiskDict
from upsnet.storage.integrity import file_checksum
from upsnet.structures.categories import Categories, Category
from upsnet.visualization.colors import class_colors


class Entry(NamedTuple):
    """What `panoptic.json` says of one image or frame. With its id map, that is all that any format needs."""

    name: str  # of its files; unique in the folder
    image: Record  # its entry of `images`, without the id
    checksum: int  # of its id map
    segments: str  # its `segments_info`, as text, which takes a fraction of the memory

    @property
    def path(self) -> str:
        """The input's absolute path, or an empty text if that is unknown."""
        return self.image["path"] or ""

    @property
    def source(self) -> tuple[str, int | None]:
        """The input's path, and the number of the frame if it is a video."""
        return self.path, self.image.get("frame")


def no_entries() -> DiskDict[Entry]:
    return DiskDict(lambda fields: Entry(*fields))


class Result:
    """The prediction for one image or video frame. `segments` has stuff and then things, each from large to small.

    A thing's box, area, mask and outlines include the pixels on which other things cover it in `ids`.
    """

    def __init__(self, entry: Entry, root: Path, categories: dict[int, Category], tolerance: float) -> None:
        self.entry, self._tolerance = entry, tolerance
        self.name, self.source, self.frame = entry.name, Path(entry.path), entry.source[1]
        self.time: float | None = entry.image.get("time")  # of a frame, in seconds
        self.georeference = Georeference(**stated) if (stated := entry.image.get("georeference")) else None
        self.pixel_size = PixelSize(**stated) if (stated := entry.image.get("pixel_size")) else None
        self.segments: list[Segment] = []
        self._covered: dict[int, Runs] = {}
        for record in json.loads(entry.segments):
            if category := categories.get(record["category_id"]):
                x, y, width, height = record["bbox"]
                covered = self._covered[record["id"]] = record.get("covered", [])
                area = record["area"] + sum(x2 - x1 for _, x1, x2 in covered)
                measures = record["score"], whole_box((x, y, x + width, y + height), covered), area
                self.segments.append(Segment(record["id"], category.id, category.name, category.isthing, *measures))
        self.segments.sort(key=lambda segment: (segment.isthing, -segment.area))
        self._png = root / PANOPTIC_FOLDER / f"{entry.name}.png"

    @cached_property
    def ids(self) -> np.ndarray:
        """The id map, int32 [H, W]."""
        if file_checksum(self._png) != self.entry.checksum:
            raise InputError(f"{self._png} has changed since upsnet wrote it. Predict {self.source} again.")
        return read_ids(self._png)

    def mask(self, segment: Segment) -> np.ndarray:
        """Return the segment's pixels within its box: bool [y2 - y1, x2 - x1]."""
        return whole_mask(self.ids, segment.id, segment.box, self._covered[segment.id]).mask

    def polygons(self, segment: Segment) -> list[Polygon]:
        """Return the segment's parts, each exactly outlined, with its holes."""
        return trace(self.mask(segment), segment.box[:2])

    def rings(self, segment: Segment, *, join: bool = False) -> list[np.ndarray]:
        """Return a float [N, 2] outline for each part, with its holes joined in, as labelling tools take it.

        With `join`, one outline holds all the parts. Any that would be too long to train on is cut into bands.
        """
        return object_rings(self.mask(segment), segment.box[:2], self.ids.shape, self._tolerance, join)


AddResult = Callable[[Result], None]


@dataclass
class Results:
    """The results of one format so far. Iterating gives each `Result`, and may be repeated."""

    root: Path  # the output folder
    all_categories: Categories
    provenance: Provenance
    tolerance: float  # how many pixels a simplified outline may stray
    check_stop: Callable[[], None]  # raises if the command is to end
    report: Callable[[InputError], None]  # takes a fault that costs one result, so that the others go on
    entries: list[DiskDict[Entry]]  # this command's, and then the earlier ones that the format keeps

    @cached_property
    def categories(self) -> list[Category]:
        """The classes with their colours. Where `background` is the only stuff it is unlabelled, and left out."""
        known = self.all_categories
        colored = [replace(c, color=color) for c, color in zip(known, class_colors(known), strict=True)]
        return colored[1:] if known.num_stuff == 1 and known[0].name == BACKGROUND else colored

    def result(self, entry: Entry) -> Result:
        return Result(entry, self.root, {category.id: category for category in self.categories}, self.tolerance)

    def reading(self, *entries: DiskDict[Entry]) -> Iterator[Result]:
        """Yield the results of these entries, under a progress bar."""
        with progress(sum(map(len, entries)), "Writing formats", visible=any(entries)) as bar:
            for entry in (entry for each in entries for entry in each.values()):
                self.check_stop()
                yield self.result(entry)
                bar.advance()

    def __iter__(self) -> Iterator[Result]:
        return self.reading(*self.entries)

    def __len__(self) -> int:
        return sum(map(len, self.entries))
