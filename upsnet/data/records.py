"""The records that describe a split's labels, whatever their format."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from upsnet.io.channels import UnreadableImage

Box = tuple[float, float, float, float]  # continuous x1 y1 x2 y2
NO_BOX: Box = (0, 0, 0, 0)
NO_CATEGORY = -1
BACKGROUND, IGNORE = "background", "ignore"  # as names of classes
AUTO = "auto"  # names a class after its value or colour
UNDECIDED = "undecided"  # stops the reading at a value that nothing has given a meaning
UNSPLIT = "default"  # the name of the split where a data set has no others
UNREADABLE = "unreadable_image"  # the one kind of problem that costs a whole image
MAX_LISTED = 1000  # problems of one kind that are kept word for word; all are counted
_WORTH_THREADS = 5e-4  # seconds a call

T = TypeVar("T")
R = TypeVar("R")


Encoding = Literal["colors", "values", "binary"]  # how a label image's pixels are decoded; see `label_images`
# What one segment is in label images: a value, a class, a connected part of a mask, or a whole mask file.
LabelValues = Literal["objects", "classes", "parts", "files"]
Columns = Literal["outline", "outline+confidence+track", "box+outline", "box+keypoints"]  # of a YOLO line


class Settings(NamedTuple):
    """The keys under `data` that change what a reader gives. Each combination has an index of its own."""

    label_values: Literal["objects", "classes"] | None = None
    class_names: tuple[str, ...] | None = None
    label_frame: Literal["upright", "stored"] | None = None
    encoding: str = "utf-8"
    connected_parts: tuple[str, ...] = ()
    boxes: bool = True  # an object that has only a box is learnt


class Files(NamedTuple):
    """Two file patterns that pair images with their label files; see `filenames.pair`."""

    images: str
    labels: str
    category: str = ""  # the class of these masks, where each class has its own files
    objects: str = ""  # the pattern of Pascal VOC's second PNG


class NamedValue(NamedTuple):
    """A class, with the number or colour by which labels give it."""

    value: int
    name: str
    color: tuple[int, int, int] | None = None

    @property
    def is_background(self) -> bool:
        return self.name.strip("_").lower() == BACKGROUND

    @property
    def is_void(self) -> bool:
        return self.name.strip("_").lower() in ("void", IGNORE, "ignored", "unlabeled", "unlabelled")

    @property
    def is_class(self) -> bool:
        return not self.is_background and not self.is_void

    @property
    def packed_color(self) -> int | None:
        """The colour as a colour image is decoded: `R + 256 G + 65536 B`."""
        return None if self.color is None else int.from_bytes(self.color, "little")


@dataclass(frozen=True)
class Source:
    """Where one split is, and how to read it. A plugin's `detect` gives the first five fields."""

    name: str  # like `train`; `default` where the data set is not split
    labels: Path  # a file or a folder
    image_folders: tuple[Path, ...] = ()  # to try, in this order
    details: tuple[Any, ...] = ()  # whatever else a plugin's `read` needs, as plain values such as texts and paths
    layout: str = ""  # as shown to the user; the format's name unless the format has several layouts
    format: str = ""
    settings: Settings = field(default_factory=Settings)
    predicted: bool = False  # `upsnet predict` wrote these labels, though a user may have corrected them
    export: int = 0  # its folder's position in `data.root`
    root: Path = Path()  # where `files` start
    files: tuple[Files, ...] = ()  # for the formats that have a label file for each image
    only: Path | None = None  # a split list, which names the images to take
    list_name: str = ""  # which list in that file, if it has several
    without: tuple[Path, ...] = ()  # split lists that name images to leave to other splits
    labelled_only: bool = False  # leave out the images with no label file, which to YOLO show nothing
    classes: tuple[NamedValue, ...] = ()
    class_list: str = ""  # in place of `classes`, the name of the list that lies nearest above each label file
    other_values: str = IGNORE  # the class of the values that `classes` lacks, AUTO or UNDECIDED
    stuff: tuple[str, ...] | None = None
    label_values: LabelValues | None = None
    pixels: Encoding = "values"
    columns: Columns = "outline"
    question: str = ""  # what the user must decide before this split can be read
    # These tell what discovery saw, and do not change the reading.
    joins: str = field(default="", repr=False, compare=False)  # the split that this one is more of
    kind: str = field(default="", repr=False, compare=False)  # names labels that are not the first choice
    notes: tuple[str, ...] = field(default=(), repr=False, compare=False)  # what was assumed
    shares: tuple[tuple[int, float], ...] = field(default=(), repr=False, compare=False)  # of the pixels, by value


class Ignored(Enum):
    IGNORED = "ignored"


IGNORED = Ignored.IGNORED
"""Stands in for a category, to mark a region that is neither learnt nor scored."""


class Crowd(NamedTuple):
    """The meaning of a label image's value that covers several objects of a category."""

    category: str | int


class ListedCategory(NamedTuple):
    id: int
    name: str
    isthing: bool | None  # None where the file does not say
    color: tuple[int, int, int] | None = None
    is_parent: bool = False  # other categories name it as their supercategory


class Role(IntEnum):
    """What an annotation's pixels are."""

    MASK = 0  # of its category
    HIDDEN = 1  # a mask that painting was seen to leave without a pixel; it is still painted, but not counted
    IGNORED = 2  # void
    BOX = 3  # void wherever no thing lies in its box; it has no shape
    UNLABELLED = 4  # as if nothing were drawn there
    BOXED = 5  # an object of which only the box was labelled; like BOX, until `made_masks` gives it a shape


class Annotation(NamedTuple):
    id: int  # its value in the label image, if that holds its pixels
    category: int  # a position in `Listing.categories`, or NO_CATEGORY
    crowd: bool  # with NO_CATEGORY, this tells an object of an unknown class from a void region
    box: Box  # for statistics and box AP; training takes boxes from the pixels
    shape: bytes = b""  # see `shapes`; empty where the label image holds the pixels
    area: float | None = None  # as stated, to be checked
    role: int = Role.MASK

    @property
    def is_bare_box(self) -> bool:
        return self.role in (Role.BOX, Role.BOXED) and not self.shape


@dataclass
class Entry:
    """One readable image."""

    id: int | str
    file_name: str
    path: str
    height: int
    width: int
    file_size: int
    label_path: str | None = None  # of its label image
    label_name: str | None = None
    has_label_file: bool = False  # a text or JSON file of its own
    annotations: list[Annotation] = field(default_factory=list)
    compared: bool = False  # its annotations are known to agree with its label image
    encoding: Encoding = "colors"  # of the label image; see `label_images`
    components: bool = False  # the label image is a class map, whose connected parts are numbered on reading
    parted: bool = False  # with `components`, a slanting line one pixel wide parts two objects
    ground: int = 0  # this value of the label image and 0 change places on decoding
    as_stored: bool = False  # the labels fit the pixels before their EXIF rotation, though sizes cannot show it


class Problem(NamedTuple):
    kind: str
    file: str
    id: int | str | None  # of the annotation or segment, else of the image
    message: str  # whole: it names the file and the id too


class Problems:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.listed: list[Problem] = []

    def add(self, kind: str, file: str | Path, id_: int | str | None, text: str) -> None:
        self.append(Problem(kind, str(file), id_, text if kind == UNREADABLE else f"{file}: {text}"))

    def append(self, problem: Problem) -> None:
        self.counts[problem.kind] += 1
        if self.counts[problem.kind] <= MAX_LISTED:
            self.listed.append(problem)


def spread(items: Sequence[T], count: int) -> Sequence[T]:
    """Return at most `count` of the items, evenly spaced."""
    return items[:: max(-(-len(items) // count), 1)]


def read_each(read: Callable[[T], R], items: Sequence[T]) -> list[R | UnreadableImage]:
    """Apply `read` to each item. Failures are returned, in place.

    Threads hide decoding and a network disk's delays, but slow down quick calls, so the first few are timed.
    """

    def attempt(item: T) -> R | UnreadableImage:
        try:
            return read(item)
        except UnreadableImage as error:
            return UnreadableImage(str(error))  # without the traceback, which holds decoded pixels

    results, quickest = [], math.inf
    for item in items[:3]:
        began = time.perf_counter()
        results.append(attempt(item))
        quickest = min(quickest, time.perf_counter() - began)
    if quickest < _WORTH_THREADS:
        return results + [attempt(item) for item in items[3:]]
    with ThreadPoolExecutor(min(max(os.cpu_count() or 1, 4), 16)) as pool:
        return results + list(pool.map(attempt, items[3:]))
