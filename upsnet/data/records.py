"""What every reader yields, whatever the format of the labels."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from upsnet.data.images import UnreadableImage

Layout = Literal["coco_panoptic", "coco_instances", "coco_images", "cityscapes"]
Box = tuple[float, float, float, float]  # continuous x1 y1 x2 y2
NO_BOX: Box = (0, 0, 0, 0)
UNREADABLE = "unreadable_image"  # the one kind of problem that costs a whole image
MAX_LISTED = 1000  # problems of one kind that are kept word for word; all are counted
_WORTH_THREADS = 5e-4  # seconds a call

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Source:
    """Where one split is."""

    name: str
    layout: Layout
    labels: Path  # a JSON file, or Cityscapes' folder of this split
    image_folders: tuple[Path, ...]  # to try, in this order


class ListedCategory(NamedTuple):
    id: int
    name: str
    isthing: bool | None  # None where the file does not say
    color: tuple[int, int, int] | None = None
    is_parent: bool = False  # other categories name it as their supercategory


class Segment(NamedTuple):
    id: int  # its value in the label PNG, if there is one
    category: int  # a position in `Listing.categories`
    crowd: bool
    box: Box  # for statistics and box AP; training takes boxes from the pixels
    shape: bytes = b""  # see `shapes`; empty where a PNG holds the pixels
    area: float | None = None  # as stated, to be checked


@dataclass
class Entry:
    """One readable image."""

    id: int | str
    file_name: str
    path: str
    height: int
    width: int
    file_size: int
    label_path: str | None = None
    label_name: str | None = None
    segments: list[Segment] = field(default_factory=list)
    audited: bool = False  # its segments have been compared with its label's pixels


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


@dataclass
class Listing:
    layout: Layout
    categories: list[ListedCategory]
    image_folder: Path
    entries: list[Entry] = field(default_factory=list)
    problems: Problems = field(default_factory=Problems)
    watched: set[str] = field(default_factory=set)  # files and folders whose change makes this listing stale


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
