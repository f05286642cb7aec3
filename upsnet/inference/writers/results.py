"""What a writer is given: the predictions of a folder, read back one image at a time."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from upsnet.console import progress
from upsnet.data.classes import BACKGROUND
from upsnet.errors import InputError
from upsnet.inference.coco_format import Record, category_records
from upsnet.inference.listing import Entry
from upsnet.inference.outlines import Polygon, trace
from upsnet.inference.prediction import Segment
from upsnet.inference.provenance import Provenance
from upsnet.inference.rings import as_ring
from upsnet.io.georeference import Georeference
from upsnet.io.images import read_ids
from upsnet.storage.integrity import file_checksum
from upsnet.structures.categories import Categories, Category
from upsnet.structures.measures import mask_in_box


@dataclass(frozen=True, eq=False)
class Result:
    """The prediction for one image or video frame."""

    name: str  # for its files; unique in the folder
    source: Path  # the image or video
    frame: int | None
    ids: np.ndarray  # int32 [H, W]
    segments: list[Segment]  # stuff first and then things, each from large to small
    georeference: Georeference | None
    tolerance: float  # in pixels, for `rings`

    def mask(self, segment: Segment) -> np.ndarray:
        """The segment's pixels within its box: bool [y2 - y1, x2 - x1]."""
        return mask_in_box(self.ids, segment.id, segment.box)

    def polygons(self, segment: Segment) -> list[Polygon]:
        """The segment's parts, each exactly outlined, with its holes."""
        return trace(self.mask(segment), segment.box[:2])

    def rings(self, segment: Segment) -> list[np.ndarray]:
        """A float [N, 2] outline for each part, with its holes joined in, as labelling tools take it."""
        return [as_ring(polygon, self.tolerance).clip(0, self.ids.shape[::-1]) for polygon in self.polygons(segment)]


class Results:
    """Iterating gives each `Result`.

    Where `background` is the only stuff it stands for unlabelled pixels, so it is left out of classes and segments.
    """

    def __init__(
        self,
        root: Path,
        entries: list[Entry],
        categories: Categories,
        origin: Provenance,
        title: str,
        tolerance: float,
        check_stop: Callable[[], None],
    ) -> None:
        self._root, self._entries = root, entries
        self._title, self._tolerance, self._check_stop = title, tolerance, check_stop
        self.origin = origin
        records = category_records(categories)
        if categories.num_stuff == 1 and categories[0].name == BACKGROUND:
            del records[0]
        self.categories = [Category(r["id"], r["name"], bool(r["isthing"]), tuple(r["color"])) for r in records]
        self._by_id = {category.id: category for category in self.categories}

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Result]:
        with progress(len(self), self._title) as bar:
            for entry in self._entries:
                self._check_stop()
                yield self._read(entry)
                bar.advance()

    def _read(self, entry: Entry) -> Result:
        (source, frame), png = entry.source, self._root / entry.png
        if file_checksum(png) != entry.checksum:
            raise InputError(f"{png} has changed since upsnet wrote it. Predict {source} again.")
        records = [record for record in json.loads(entry.segments_json) if record["category_id"] in self._by_id]
        segments = sorted(map(self._segment, records), key=lambda segment: (segment.isthing, -segment.area))
        georeference = Georeference(**stated) if (stated := entry.image.get("georeference")) else None
        return Result(entry.name, Path(source), frame, read_ids(png), segments, georeference, self._tolerance)

    def _segment(self, record: Record) -> Segment:
        category, (x, y, width, height) = self._by_id[record["category_id"]], record["bbox"]
        box = (x, y, x + width, y + height)
        return Segment(record["id"], category.id, category.name, category.isthing, record["score"], box, record["area"])
