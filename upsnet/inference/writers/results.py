"""What a format's writer is given: the results, one at a time, as the model makes them."""

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from upsnet.data.classes import BACKGROUND
from upsnet.errors import InputError
from upsnet.inference.coco_format import PANOPTIC_FOLDER, Record, category_records
from upsnet.inference.outlines import Polygon, as_ring, is_readable, joined, trace
from upsnet.inference.prediction import Segment
from upsnet.inference.provenance import Provenance
from upsnet.io.georeference import Georeference
from upsnet.io.images import read_ids
from upsnet.storage.integrity import file_checksum
from upsnet.structures.categories import Categories, Category
from upsnet.structures.measures import mask_in_box


@dataclass(frozen=True)
class Entry:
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


class Result:
    """The prediction for one image or video frame. `segments` has stuff and then things, each from large to small."""

    def __init__(self, entry: Entry, root: Path, categories: dict[int, Category], tolerance: float) -> None:
        self.name, self.source, self.frame = entry.name, Path(entry.path), entry.source[1]
        self.time: float | None = entry.image.get("time")  # of a frame, in seconds
        self.georeference = Georeference(**stated) if (stated := entry.image.get("georeference")) else None
        self.segments: list[Segment] = []
        for record in json.loads(entry.segments):
            if category := categories.get(record["category_id"]):
                x, y, width, height = record["bbox"]
                measures = record["score"], (x, y, x + width, y + height), record["area"]
                self.segments.append(Segment(record["id"], category.id, category.name, category.isthing, *measures))
        self.segments.sort(key=lambda segment: (segment.isthing, -segment.area))
        self._png, self._checksum = root / PANOPTIC_FOLDER / f"{entry.name}.png", entry.checksum
        self._tolerance = tolerance

    @cached_property
    def ids(self) -> np.ndarray:
        """The id map, int32 [H, W]."""
        if file_checksum(self._png) != self._checksum:
            raise InputError(f"{self._png} has changed since upsnet wrote it. Predict {self.source} again.")
        return read_ids(self._png)

    def mask(self, segment: Segment) -> np.ndarray:
        """Return the segment's pixels within its box: bool [y2 - y1, x2 - x1]."""
        return mask_in_box(self.ids, segment.id, segment.box)

    def polygons(self, segment: Segment) -> list[Polygon]:
        """Return the segment's parts, each exactly outlined, with its holes."""
        return trace(self.mask(segment), segment.box[:2])

    def rings(self, segment: Segment, *, join: bool = False) -> list[np.ndarray]:
        """Return a float [N, 2] outline for each part, with its holes joined in, as labelling tools take it.

        With `join`, one outline holds all the parts. Any that would be too long to train on is cut into bands.
        """

        def outline(mask: np.ndarray, x: int, y: int) -> list[np.ndarray]:
            rings = [as_ring(part, self._tolerance).clip(0, self.ids.shape[::-1]) for part in trace(mask, (x, y))]
            rings = [joined(rings)] if join and rings else rings
            if all(map(is_readable, rings)) or not (half := len(mask) // 2):
                return rings
            return outline(mask[:half], x, y) + outline(mask[half:], x, y + half)

        return outline(self.mask(segment), *segment.box[:2])


class Results:
    """Iterating gives each `Result`, and waits for the model in between. It may be iterated more than once.

    `fetch(n)` returns entry `n` once it is there, or None after the last. Where `background` is the only stuff it
    stands for unlabelled pixels, so it is left out of `categories` and of the segments.
    """

    def __init__(
        self,
        fetch: Callable[[int], Entry | None],
        root: Path,
        categories: Categories,
        provenance: Provenance,
        tolerance: float,
    ) -> None:
        self._fetch, self._root, self.provenance, self._tolerance = fetch, root, provenance, tolerance
        records = category_records(categories)
        if categories.num_stuff == 1 and categories[0].name == BACKGROUND:
            del records[0]
        self.categories = [Category(r["id"], r["name"], bool(r["isthing"]), tuple(r["color"])) for r in records]

    def __iter__(self) -> Iterator[Result]:
        by_id = {category.id: category for category in self.categories}
        numbers = itertools.count()
        while entry := self._fetch(next(numbers)):
            yield (result := Result(entry, self._root, by_id, self._tolerance))
            vars(result).pop("ids", None)  # or the writer's loop would hold the pixels while the model runs
