"""Decoding every image and label of a data set, to find what the cheap checks at the start of training cannot."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import cv2
import numpy as np

from upsnet.config import DataConfig
from upsnet.data.autoconfig.fitting import measure_pixel_ranges
from upsnet.data.index import Index
from upsnet.data.label_images import compare_with_pixels
from upsnet.data.labels import DROPPED, Interpretation, Segments
from upsnet.data.listing import hidden_text
from upsnet.data.made_masks import can_make_masks, check_few_boxes
from upsnet.data.opening import Opener
from upsnet.data.records import UNREADABLE, Annotation, Entry, Problem, Problems, Role, Source, read_each
from upsnet.data.selection import is_empty
from upsnet.data.split import Split, read_entry
from upsnet.errors import InputError
from upsnet.io.channels import Ranges, UnreadableImage, for_model
from upsnet.structures.categories import VOID, Categories
from upsnet.structures.regions import Regions

FATAL = "cannot_train"
_BATCH = 128  # images between two updates of the progress bar
_OFTEN_IN_PIECES = 0.3  # of a class's objects; occlusion cuts up fewer
_LEAST_PIECE, _LEAST_GAP = 0.2, 0.2  # of the largest piece's area, and of the square root of that


@dataclass
class SplitCounts:
    """What training would see of one split."""

    layout: str
    images: int = 0
    empty_images: int = 0
    ignored: int = 0  # regions
    boxes: int = 0  # segments that have only a box
    segments: Counter[str] = field(default_factory=Counter)  # by class name
    crowds: Counter[str] = field(default_factory=Counter)


class ImageContent(NamedTuple):
    """What one image gives to training or scoring, at its own size."""

    path: str
    file_name: str
    channel_sums: np.ndarray  # [2, C]: the sum of each channel's finite values, and their number
    void_pixels: int
    classes: np.ndarray  # [S], of its segments
    areas: np.ndarray  # [S], in pixels
    is_object: np.ndarray  # bool [S]: a thing, and no crowd
    in_pieces: np.ndarray  # bool [S]: an object that looks like several

    @classmethod
    def of(cls, entry: Entry, pixels: np.ndarray, segments: Segments, num_stuff: int) -> "ImageContent":
        areas = np.bincount(segments.ids.ravel(), minlength=len(segments.classes) + 1)
        sums = []
        for channel in np.moveaxis(pixels, 2, 0):
            values = channel[np.isfinite(channel)] if pixels.dtype.kind == "f" else channel
            sums.append((values.sum(dtype=np.float64), values.size))
        is_object = (segments.classes >= num_stuff) & ~segments.crowd
        regions, in_pieces = Regions(segments.ids), np.zeros(len(is_object), bool)
        for id_, (x1, y1, x2, y2) in zip(regions.values.tolist(), regions.boxes.astype(int).tolist(), strict=True):
            if id_ and is_object[id_ - 1]:
                in_pieces[id_ - 1] = _is_in_pieces(segments.ids[y1:y2, x1:x2] == id_)
        per_segment = segments.classes, areas[1:], is_object, in_pieces
        return cls(entry.path, entry.file_name, np.transpose(sums), int(areas[0]), *per_segment)


class Inspection:
    """Opens the data as training would, but afresh; `run` then reads all of it. Faults are collected, not raised."""

    def __init__(self, config: DataConfig, cache: Path, categories: Categories | None = None) -> None:
        """`categories` are a model's. Without them, the classes come from the labels."""
        self.config, self.cache, self.opener = config, cache, Opener(config, afresh=True, cache=cache)
        self.problems = Problems()
        self.counts: dict[str, SplitCounts] = {}
        self._contents: dict[tuple[Path, int], ImageContent] = {}  # by index and row
        self.train: Split | None = None
        self.val: Split | None = None
        try:
            self.train, self.val = self.opener.training(categories)
            if not can_make_masks():
                self.opener.notes.extend(check_few_boxes(self.train))
        except InputError as error:
            self._note(FATAL, error)
        for image, original in self.opener.unscored:
            self.problems.add("copy_of_training_image", image, None, f"is like {original}, so it is not scored.")
        self.indexes: dict[str, Index] = {}
        for source in self._sources():
            try:
                self._add(self.opener.catalogue.name_of(source), self.opener.index(source))
            except InputError as error:
                self._note("unreadable_labels", error)
        for part in self.val.parts if self.val else ():
            if part.instances:
                self._take_problems(part.instances.index)

    @property
    def trainable(self) -> bool:
        return not self.problems.counts[FATAL]

    def run(self, advance: Callable[[int], None], ranges: Ranges | Literal["auto"] | None = "auto") -> None:
        """Decode everything, telling `advance` how many more images are done. `ranges` is `model.pixel_ranges`."""
        if isinstance(ranges, str):
            ranges = measure_pixel_ranges(self.train) if self.train else None
        # With no training split, nothing tells which images a model would take.
        check_pixels = (lambda pixels, name: for_model(pixels, ranges, name)) if self.train else None
        for name, index in self.indexes.items():
            counts = self.counts[name] = SplitCounts(index.layout, empty_images=int(is_empty(index).sum()))
            reading, names = self._reading(index)
            inspect = partial(_inspect, index, reading, check_pixels)
            for start in range(0, len(index), _BATCH):
                rows = range(start, min(start + _BATCH, len(index)))
                entries = [index.entry(row) for row in rows]
                for row, entry, result in zip(rows, entries, read_each(inspect, entries), strict=True):
                    if isinstance(result, UnreadableImage):
                        self.problems.add(UNREADABLE, entry.file_name, entry.id, str(result))
                    else:
                        self._contents[index.path, row], visible, problems = result
                        self._count(counts, reading, names, visible, problems)
                advance(len(entries))
            self._judge(index, len(index) - counts.images)
        if self.train:
            self._note_joined_objects(self.train)

    def contents(self, split: Split) -> list[ImageContent]:
        """Return what each readable image of `train` or `val` holds. Call `run` first."""
        keys = [(part.index.path, row) for part in split.parts for row in part.rows.tolist()]
        return [self._contents[key] for key in keys if key in self._contents]

    def _note_joined_objects(self, train: Split) -> None:
        """Name the classes whose labels often join several separate objects, such as all the wheels of a car."""
        objects, joined = Counter[int](), Counter[int]()
        for image in self.contents(train):
            objects.update(image.classes[image.is_object].tolist())
            joined.update(image.classes[image.in_pieces].tolist())
        for class_, count in joined.items():
            if count >= max(3, _OFTEN_IN_PIECES * objects[class_]):
                name = train.categories[class_].name
                self.opener.notes.add(
                    f"{count} of the {objects[class_]} labels of `{name}` are in several separate parts. If those are "
                    "separate objects, the model will learn to join them, and counts will fall short. "
                    f"`data.connected_parts=[{name}]` makes each connected part an object."
                )

    def _sources(self) -> list[Source]:
        """List the splits that the config chooses, and all others that were found."""
        catalogue, sources = self.opener.catalogue, dict[str, Source]()
        choices: list[Callable[[], list[Source]]] = [catalogue.training, catalogue.validation]
        choices += [partial(lambda e, n: [e.source(n)], e, name) for e in catalogue.exports for name in e.names]
        for choose in choices:
            try:
                for source in choose():
                    sources.setdefault(ascii(replace(source, name="")), source)
            except InputError as error:
                self._note("unreadable_labels", error)
        return list(sources.values())

    def _reading(self, index: Index) -> tuple[Interpretation, list[str]]:
        """Return how training reads a file, and the classes' names. An unused file keeps its own categories."""
        for split in filter(None, (self.train, self.val)):
            for part in split.parts:
                if part.index.path == index.path:
                    return part.reading, [category.name for category in split.categories]
        order = sorted(range(len(index.categories)), key=lambda i: index.categories[i].isthing is not False)
        num_stuff = sum(category.isthing is False for category in index.categories)
        reading = Interpretation(np.argsort(order), num_stuff, VOID, True, index.ordered)
        return reading, [index.categories[i].name for i in order]

    def _add(self, name: str, index: Index) -> None:
        self.indexes[str(index.labels) if name in self.indexes else name] = index
        self._take_problems(index)

    def _take_problems(self, index: Index) -> None:
        self.problems.counts.update(index.repairs)
        self.problems.listed += index.problems()

    def _note(self, kind: str, error: InputError) -> None:
        if all(problem.message != str(error) for problem in self.problems.listed):
            self.problems.append(Problem(kind, str(self.opener.catalogue.exports[0].root), None, str(error)))

    def _count(
        self,
        counts: SplitCounts,
        reading: Interpretation,
        names: list[str],
        visible: list[Annotation],
        problems: list[Problem],
    ) -> None:
        for problem in problems:
            self.problems.append(problem)
        counts.images += 1
        for annotation in visible:
            class_ = reading.class_of(annotation)
            if class_ == DROPPED or annotation.role == Role.UNLABELLED:
                continue
            if class_ == VOID or annotation.role in (Role.IGNORED, Role.BOX):
                counts.ignored += 1
                continue
            counts.segments[names[class_]] += 1
            counts.boxes += annotation.role == Role.BOXED
            is_thing = class_ >= reading.num_stuff
            meant = reading.keep_crowds if is_thing else annotation.category in reading.crowd_stuff
            counts.crowds[names[class_]] += annotation.crowd and meant

    def _judge(self, index: Index, undecodable: int) -> None:
        """Refuse a training split with more undecodable images than a run would bear when it meets them."""
        trained_on = self.train is not None and any(part.index.path == index.path for part in self.train.parts)
        bearable = min(math.ceil(self.config.max_unreadable * len(index)), len(index) - 1)
        if trained_on and undecodable > bearable:
            text = f"{undecodable} images are damaged or unlike the rest. Replace them, or raise `data.max_unreadable`."
            self.problems.add(FATAL, index.labels, None, text)


def _is_in_pieces(mask: np.ndarray) -> bool:
    """Return whether a mask [H, W] has several large pieces, further apart than a pole in front would leave them."""
    count, pieces = cv2.connectedComponents(mask.view(np.uint8))
    if count < 3:
        return False
    areas = np.bincount(pieces.ravel())[1:]
    large = np.append(False, areas >= _LEAST_PIECE * areas.max())[np.asarray(pieces, np.intp)]
    distances = cv2.distanceTransform((~large).view(np.uint8), cv2.DIST_L2, 3)
    grown = distances <= _LEAST_GAP / 2 * math.sqrt(areas.max())
    return cv2.connectedComponents(grown.view(np.uint8))[0] > 2


def _inspect(
    index: Index,
    reading: Interpretation,
    check_pixels: Callable[[np.ndarray, str], object] | None,
    entry: Entry,
) -> tuple[ImageContent, list[Annotation], list[Problem]]:
    """Return an image's content, its annotations that painting leaves visible, and problems that indexing missed."""
    pixels = read_entry(entry)
    if check_pixels:
        check_pixels(pixels, entry.path)
    problems = Problems()
    content = ImageContent.of(entry, pixels, reading.segments(entry), reading.num_stuff)
    if entry.label_path and not entry.compared:
        entry.annotations, problems.listed = compare_with_pixels(entry)
        return content, entry.annotations, problems.listed
    seen = set(reading.regions(entry)[1])
    for i, annotation in enumerate(entry.annotations):
        if i not in seen and annotation.shape and annotation.role == Role.MASK and reading.class_of(annotation) >= 0:
            text = hidden_text(entry, annotation, index.categories[annotation.category].name)
            problems.add("hidden_object", index.labels, entry.id, text)
    return content, [a for i, a in enumerate(entry.annotations) if i in seen or a.role == Role.BOXED], problems.listed
