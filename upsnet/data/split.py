"""A split: images and their labels, under a model's classes."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from upsnet.data import shapes
from upsnet.data.fields import as_key
from upsnet.data.images import read_image
from upsnet.data.index import Index
from upsnet.data.labels import Interpretation, Labelled
from upsnet.data.records import Entry
from upsnet.structures import VOID, Categories


class ImageInfo(NamedTuple):
    id: int | str  # as the user wrote it
    file_name: str  # likewise
    path: Path
    label_name: str  # a safe and unique name for a PNG of results; the truth's own where it has one
    height: int
    width: int


class SegmentTable(NamedTuple):
    """What the index knows of a split's S segments, with no image decoded."""

    image: np.ndarray  # [S], a position in the split
    classes: np.ndarray  # [S]
    is_object: np.ndarray  # bool [S]: a thing, and no crowd
    boxes: np.ndarray  # float32 [S, 4] in the original image; all 0 where unknown


@dataclass(frozen=True, eq=False)
class Part:
    """The images that a split takes from one file."""

    index: Index
    rows: np.ndarray  # ascending
    reading: Interpretation
    instances: "Part | None" = None  # a second file, with the truth for AP

    @cached_property
    def rows_by_id(self) -> dict[str | None, int]:
        return {as_key(self.index.entry(row, with_segments=False).id): row for row in self.rows.tolist()}


@dataclass(frozen=True, eq=False)
class Split:
    name: str
    categories: Categories  # in the model's order, under the ids of this split's own file
    parts: tuple[Part, ...]
    repairs: dict[str, int]  # how many problems of each kind were met on indexing

    def __len__(self) -> int:
        return sum(len(part.rows) for part in self.parts)

    @property
    def layout(self) -> str:
        return self.parts[0].index.layout

    @property
    def labelled(self) -> bool:
        return any(len(part.index.segments) for part in self.parts)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the labels, the images' names and sizes, and how they are read. It holds no paths."""
        digest = hashlib.sha256(ascii(self.categories.members).encode())
        for part in self.parts:
            digest.update(f"{part.index.fingerprint} {part.reading[1:]}".encode() + part.rows.astype("<i8").tobytes())
        return digest.hexdigest()[:32]

    def info(self, i: int) -> ImageInfo:
        part, row = self.locate(i)
        entry = part.index.entry(row, with_segments=False)
        prefix = f"{self.parts.index(part)}_" if len(self.parts) > 1 else ""
        name = f"{prefix}{entry.label_name}"
        return ImageInfo(entry.id, entry.file_name, Path(entry.path), name, entry.height, entry.width)

    def read(self, i: int) -> Labelled:
        """At the original size. Raises `UnreadableImage`."""
        part, row = self.locate(i)
        entry = part.index.entry(row)
        image = read_image(entry.path, (entry.height, entry.width))
        segments = part.reading.segments(entry)
        return Labelled(image, segments.ids, segments.classes, segments.crowd)

    def instances(self, i: int) -> list[dict[str, Any]] | None:
        """The whole, overlapping masks of the things, or None where the id map is the only truth.

        Each is a COCO annotation whose `category_id` is a class and whose `segmentation` is a compressed RLE mask.
        """
        part, row = self.locate(i)
        entry = part.index.entry(row)
        if part.index.layout == "coco_instances":
            return _instances(entry, part.reading)
        if part.instances and as_key(entry.id) in part.instances.rows_by_id:
            other = part.instances.index.entry(part.instances.rows_by_id[as_key(entry.id)])
            if (other.path, other.height, other.width) == (entry.path, entry.height, entry.width):
                return _instances(other, part.instances.reading)
        return None

    def locate(self, i: int) -> tuple[Part, int]:
        """The part that holds an image, and its row in that part's index."""
        for part in self.parts:
            if 0 <= i < len(part.rows):
                return part, int(part.rows[i])
            i -= len(part.rows)
        raise IndexError(f"the split has {len(self)} images")

    def image_sizes(self) -> np.ndarray:
        """[N, 2]: heights and widths."""
        images = np.concatenate([part.index.images[part.rows] for part in self.parts])
        return np.stack([images["height"], images["width"]], axis=1)

    def segment_table(self) -> SegmentTable:
        tables, first = [], 0
        for part in self.parts:
            positions = np.full(len(part.index), -1, np.int32)
            positions[part.rows] = first + np.arange(len(part.rows))
            image, segments = positions[part.index.segment_rows()], part.index.segments
            classes = part.reading.classes.astype(np.int32)[segments["category"]]
            is_object = (classes >= self.categories.num_stuff) & ~(segments["crowd"] & part.reading.keep_crowds)
            chosen = (image >= 0) & (classes != VOID)
            tables.append([column[chosen] for column in (image, classes, is_object, segments["box"])])
            first += len(part.rows)
        return SegmentTable(*(np.concatenate(columns) for columns in zip(*tables, strict=True)))


def _instances(entry: Entry, reading: Interpretation) -> list[dict[str, Any]]:
    instances = []
    for segment in entry.segments:
        class_ = int(reading.classes[segment.category])
        if class_ >= reading.num_stuff:
            rle = shapes.to_rle(segment.shape, entry.height, entry.width)
            x1, y1, x2, y2 = segment.box
            instances.append(
                {
                    "category_id": class_,
                    "segmentation": rle,
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "area": int(coco_mask.area(rle)),
                    "iscrowd": int(segment.crowd and reading.keep_crowds),
                }
            )
    return instances
