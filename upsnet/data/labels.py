"""The one form of labels: an id map and a table of segments."""

from typing import NamedTuple

import numpy as np

from upsnet.data import shapes
from upsnet.data.images import UnreadableImage, read_ids
from upsnet.data.records import Entry
from upsnet.data.regions import Regions
from upsnet.structures import VOID


class Labelled(NamedTuple):
    image: np.ndarray  # uint8 [H, W, 3], RGB
    ids: np.ndarray  # int32 [H, W]: 0 is void, and 1..S are the segments
    classes: np.ndarray  # int64 [S]
    crowd: np.ndarray  # bool [S]


class Segments(NamedTuple):
    """Objects come first, then crowds, then one segment for each stuff class. Every segment has pixels."""

    ids: np.ndarray  # int32 [H, W]
    classes: np.ndarray  # int64 [S]
    crowd: np.ndarray  # bool [S]
    thing_regions: np.ndarray  # the region that each object and crowd was


def arrange(regions: Regions, classes: np.ndarray, crowd: np.ndarray, rank: np.ndarray, num_stuff: int) -> Segments:
    """Make segments of regions, given for each its class (or VOID), its crowd flag and its rank among its kind."""
    things = np.flatnonzero(classes >= num_stuff)
    things = things[np.lexsort((rank[things], crowd[things]))]
    is_stuff = (classes != VOID) & (classes < num_stuff)
    stuff_classes, stuff_positions = np.unique(classes[is_stuff], return_inverse=True)
    new_ids = np.zeros(len(classes), np.int32)
    new_ids[things] = 1 + np.arange(len(things))
    new_ids[is_stuff] = 1 + len(things) + stuff_positions
    return Segments(
        regions.relabel(new_ids),
        np.concatenate([classes[things], stuff_classes]),
        np.concatenate([crowd[things], np.zeros(len(stuff_classes), bool)]),
        things,
    )


class Interpretation(NamedTuple):
    """How one file's labels become a model's."""

    classes: np.ndarray  # of each category that the file lists, or VOID
    num_stuff: int
    unlabelled: int  # the class of pixels that no segment covers, or VOID
    keep_crowds: bool

    def segments(self, entry: Entry) -> Segments:
        classes = [int(self.classes[segment.category]) for segment in entry.segments]
        if entry.label_path:
            ids, values = read_label(entry), [segment.id for segment in entry.segments]
        else:
            is_thing = [class_ >= self.num_stuff for class_ in classes]
            ids = shapes.paint([segment.shape for segment in entry.segments], is_thing, entry.height, entry.width)
            values = list(range(1, len(classes) + 1))
        meanings = {0: (self.unlabelled, False, 0)}
        for rank, segment in enumerate(entry.segments):  # the benchmarks tell crowds apart by their order in the file
            meanings[values[rank]] = classes[rank], segment.crowd and self.keep_crowds, rank
        regions = Regions(ids)
        table = np.array([meanings.get(value, (VOID, False, 0)) for value in regions.values.tolist()], np.int64)
        return arrange(regions, table[:, 0], table[:, 1].astype(bool), table[:, 2], self.num_stuff)


def read_label(entry: Entry) -> np.ndarray:
    path = str(entry.label_path)
    ids = read_ids(path)
    if ids.shape != (entry.height, entry.width):
        sizes = f"the label is {ids.shape[1]}x{ids.shape[0]}, but its image is {entry.width}x{entry.height}"
        raise UnreadableImage(f"{path}: {sizes}. Export both at one size.")
    return ids
