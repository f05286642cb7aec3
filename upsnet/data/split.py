"""A split: images and their labels, under a model's classes."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from upsnet.data import shapes
from upsnet.data.index import Index
from upsnet.data.labels import Interpretation, Labelled, may_be_an_object
from upsnet.data.records import Entry, Role, Source, read_each, spread
from upsnet.io.channels import UnreadableImage
from upsnet.io.fields import as_key
from upsnet.io.images import read_pixels
from upsnet.structures.categories import VOID, Categories

# `unlabelled_fraction` is measured at every start, on this many pixels, but within these numbers of images.
_SAMPLED_PIXELS, _SAMPLED_IMAGES = 30_000_000, (8, 48)


class ImageInfo(NamedTuple):
    id: int | str  # as the user wrote it; with a prefix where several exports are joined
    file_name: str  # as the user wrote it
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
    """The images that a split takes from one source."""

    source: Source
    index: Index
    rows: np.ndarray  # ascending
    reading: Interpretation
    instances: "Part | None" = None  # a second file, with the truth for AP

    @cached_property
    def rows_by_id(self) -> dict[str | None, int]:
        return {as_key(self.index.entry(row, with_annotations=False).id): row for row in self.rows.tolist()}

    def segment_classes(self) -> np.ndarray:
        """Return the class of each segment in the index, or a negative number if it is not learnt."""
        classes = np.append(self.reading.classes, VOID).astype(np.int32)[self.index.segments["category"]]
        return np.where(np.isin(self.index.roles, (Role.MASK, Role.BOXED)), classes, VOID)

    def boxed(self, with_mask: bool) -> np.ndarray:
        """Return bool [S]: this part's objects that were labelled with a box, and have a model-made mask or none."""
        chosen = self.index.boxed(with_mask)
        return chosen & self.is_learnt() if chosen.any() else chosen

    def is_learnt(self) -> np.ndarray:
        """Return bool [S]: the segments of the index that have a class, and lie in this part's images."""
        return (self.segment_classes() >= 0) & np.isin(self.index.segment_rows(), self.rows)


@dataclass(frozen=True, eq=False)
class Split:
    name: str
    categories: Categories  # in the model's order, under the ids of this split's own file
    parts: tuple[Part, ...]
    repairs: dict[str, int]  # how many problems of each kind were met on indexing
    notes: tuple[str, ...] = ()  # the warnings given on opening the data: what was assumed, and what looks wrong
    is_partial: bool = False  # not every object is labelled

    def __len__(self) -> int:
        return sum(len(part.rows) for part in self.parts)

    @property
    def layout(self) -> str:
        return "+".join(dict.fromkeys(part.index.layout for part in self.parts))

    @property
    def labelled(self) -> bool:
        return any(part.index.num_masks for part in self.parts)

    def num_boxes(self, with_mask: bool = False) -> int:
        """Count the objects that have only a box, or `with_mask` those whose mask a model has made from one."""
        return sum(int(part.boxed(with_mask).sum()) for part in self.parts)

    @cached_property
    def boxed_classes(self) -> frozenset[int]:
        """The classes that have boxes in place of masks throughout."""
        if not self.num_boxes():
            return frozenset()
        boxed, masked = set(), set()
        for part in self.parts:
            classes, is_box = part.segment_classes(), part.boxed(with_mask=False)
            boxed.update(np.unique(classes[is_box]).tolist())
            masked.update(np.unique(classes[part.is_learnt() & ~is_box]).tolist())
        return self._without_masks(boxed, masked)

    @property
    def has_only_boxes(self) -> bool:
        """Whether the things have boxes and none has a mask, so that box AP is all that can be said of them."""
        return bool(self._things) and self._things <= self.boxed_classes

    @property
    def _things(self) -> frozenset[int]:
        return frozenset(range(self.categories.num_stuff, len(self.categories)))

    def _without_masks(self, boxed: set[int], masked: set[int]) -> frozenset[int]:
        """Return the classes that have boxes and no masks. Where that holds for the things, absent ones count too."""
        return frozenset(boxed - masked) | (
            self._things if boxed & self._things and not masked & self._things else set()
        )

    @cached_property
    def identity(self) -> str:
        """A hash of the truth: every byte of the labels, the images' names and sizes, and how they are read.

        It holds no paths, and no class that these files do not use, so it tells whether two scores are comparable.
        """

        def meaning(class_: int) -> tuple[str, bool] | int:
            return (self.categories[class_].name, self.categories[class_].isthing) if class_ >= 0 else class_

        digest = hashlib.sha256(b"partial" * self.is_partial)
        for part in (*self.parts, *(part.instances for part in self.parts if part.instances)):
            reading, used = part.reading, [usage.segments > 0 for usage in part.index.usage]
            meanings = [meaning(class_) for class_ in (*reading.classes[used].tolist(), reading.unlabelled)]
            how = part.index.identity, meanings, reading.keep_crowds, sorted(reading.crowd_stuff)
            digest.update(ascii(how).encode() + part.rows.astype("<i8").tobytes())
        return digest.hexdigest()[:32]

    @cached_property
    def unlabelled_fraction(self) -> float:
        """The fraction of the pixels that no label covers, in a spread of the images. Ignored regions do not count.

        It is 0 where the class `background` takes those pixels.
        """

        def measure(i: int) -> float:
            part, row = self.locate(i)
            return float(np.mean(part.reading.segments(part.index.entry(row), mark_ignored=True).ids == 0))

        if all(part.reading.unlabelled != VOID for part in self.parts):
            return 0.0
        count = np.clip(_SAMPLED_PIXELS / self.image_sizes().prod(axis=1).mean(), *_SAMPLED_IMAGES)
        results = read_each(measure, spread(range(len(self)), int(count)))
        fractions = [result for result in results if not isinstance(result, UnreadableImage)]
        return float(np.mean(fractions)) if fractions else 0.0

    def info(self, i: int) -> ImageInfo:
        """Return an image's names and size, without reading it."""
        part, row = self.locate(i)
        entry = part.index.entry(row, with_annotations=False)
        prefix = f"{self.parts.index(part)}_" if len(self.parts) > 1 else ""
        id_ = f"{prefix}{entry.id}" if self.parts[0].source.export != self.parts[-1].source.export else entry.id
        name = f"{prefix}{entry.label_name}"
        return ImageInfo(id_, entry.file_name, Path(entry.path), name, entry.height, entry.width)

    def read(self, i: int, mark_ignored: bool = False, with_covered: bool = False) -> Labelled:
        """Read an image and its labels, at the original size. Raises `UnreadableImage`.

        With `mark_ignored`, the id 0 is left to unlabelled pixels. Ignored regions are then the last segments, with
        the class VOID, and `crowd` marks those of them that are objects. `with_covered` adds the objects' hidden parts.
        """
        part, row = self.locate(i)
        entry = part.index.entry(row)
        image = read_entry(entry)
        segments = part.reading.segments(entry, mark_ignored, with_covered)
        boxes = {part.reading.class_of(a) for a in entry.annotations if a.role == Role.BOXED and not a.shape}
        boxed = self.boxed_classes | self._without_masks({c for c in boxes if c >= 0}, set(segments.classes.tolist()))
        labels = segments.ids, segments.classes, segments.crowd, segments.covered
        return Labelled(image, *labels, tuple(sorted(boxed)), self.is_partial)

    def instances(self, i: int) -> list[dict[str, Any]] | None:
        """Return the whole, overlapping masks of an image's things, or None where the id map is the only truth.

        Each is a COCO annotation whose `category_id` is a class and whose `segmentation` is a compressed RLE mask.
        An ignored object is a crowd, and of every class if it has none. Objects that the id map lacks are left
        out, unless they come from a second file. One that has only a box is marked `boxed`.
        """
        part, row = self.locate(i)
        entry = part.index.entry(row)
        if part.index.num_masks and not part.index.has_label_images:
            visible = set(part.reading.regions(entry)[1])
            entry.annotations = [a for n, a in enumerate(entry.annotations) if n in visible or a.role == Role.BOXED]
            return _instances(entry, part.reading, len(self.categories))
        if part.instances and as_key(entry.id) in part.instances.rows_by_id:
            other = part.instances.index.entry(part.instances.rows_by_id[as_key(entry.id)])
            if (other.path, other.height, other.width) == (entry.path, entry.height, entry.width):
                return _instances(other, part.instances.reading, len(self.categories))
        return None

    def locate(self, i: int) -> tuple[Part, int]:
        """Return the part that holds an image, and its row in that part's index."""
        for part in self.parts:
            if 0 <= i < len(part.rows):
                return part, int(part.rows[i])
            i -= len(part.rows)
        raise IndexError(f"the split has {len(self)} images")

    def subset(self, chosen: np.ndarray) -> "Split":
        """Return the split with only the images that are marked in `chosen`, which is bool [N]."""
        flags = np.split(chosen, np.cumsum([len(part.rows) for part in self.parts])[:-1])
        parts = (replace(part, rows=part.rows[own]) for part, own in zip(self.parts, flags, strict=True))
        return replace(self, parts=tuple(parts))

    def paths(self) -> list[str]:
        """Return each image's file."""
        return [part.index.entry(row, with_annotations=False).path for part in self.parts for row in part.rows.tolist()]

    def image_sizes(self) -> np.ndarray:
        """Return [N, 2]: each image's height and width."""
        images = np.concatenate([part.index.images[part.rows] for part in self.parts])
        return np.stack([images["height"], images["width"]], axis=1)

    def segment_table(self) -> SegmentTable:
        tables, first = [], 0
        for part in self.parts:
            positions = np.full(len(part.index), -1, np.int32)
            positions[part.rows] = first + np.arange(len(part.rows))
            image, segments, classes = positions[part.index.segment_rows()], part.index.segments, part.segment_classes()
            is_object = (classes >= self.categories.num_stuff) & ~(segments["crowd"] & part.reading.keep_crowds)
            chosen = (image >= 0) & (classes >= 0)
            tables.append([column[chosen] for column in (image, classes, is_object, segments["box"])])
            first += len(part.rows)
        return SegmentTable(*(np.concatenate(columns) for columns in zip(*tables, strict=True)))


def read_entry(entry: Entry) -> np.ndarray:
    """Read an entry's image [H, W, C], in the frame of its labels."""
    return read_pixels(entry.path, (entry.height, entry.width), as_stored=entry.as_stored)


def _instances(entry: Entry, reading: Interpretation, num_classes: int) -> list[dict[str, Any]]:
    instances = []
    for annotation in entry.annotations:
        class_ = reading.class_of(annotation)
        if class_ >= reading.num_stuff or (class_ == VOID and may_be_an_object(entry, annotation)):
            x1, y1, x2, y2 = annotation.box
            rle = shapes.to_rle(annotation.shape or shapes.rectangle(annotation.box), entry.height, entry.width)
            ignored = class_ == VOID or annotation.role in (Role.IGNORED, Role.BOX)
            instance = {
                "segmentation": rle,
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": int(coco_mask.area(rle)),
                "iscrowd": int(ignored or (annotation.crowd and reading.keep_crowds)),
            } | ({"boxed": True} if annotation.role == Role.BOXED else {})
            classes = range(reading.num_stuff, num_classes) if class_ == VOID else [class_]
            instances += [{"category_id": each, **instance} for each in classes]
    return instances
