"""Painting an image's annotations into the form that training and scoring take: an id map and its segments."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from upsnet.data import shapes
from upsnet.data.label_images import read_label
from upsnet.data.records import NO_CATEGORY, Annotation, Entry, Role
from upsnet.structures.categories import VOID
from upsnet.structures.regions import Regions

DROPPED = -2  # in place of a class, for a category that counts as never drawn
_MOST_COVERED = 4  # objects beneath one pixel
_PAINTED = 1 << 32  # above every value of a label image


class Labelled(NamedTuple):
    image: np.ndarray  # [H, W, C], as `images` reads it
    ids: np.ndarray  # int32 [H, W]: 0 is void, and 1..S are the segments
    classes: np.ndarray  # int64 [S]
    crowd: np.ndarray  # bool [S]
    covered: tuple[np.ndarray, ...] = ()  # further id maps, with the parts of objects that lie beneath those in `ids`
    boxed: tuple[int, ...] = ()  # the classes that have boxes in place of masks here, so that no mask can be scored
    is_partial: bool = False  # objects may lie where there is no label, or only one of stuff

    def with_ids(self, change: Callable[[np.ndarray], np.ndarray]) -> Self:
        """Apply one change to all id maps."""
        return self._replace(ids=change(self.ids), covered=tuple(map(change, self.covered)))


class Segments(NamedTuple):
    """Objects come first, then crowds, then one segment for each stuff class. Every segment has pixels."""

    ids: np.ndarray  # int32 [H, W]
    classes: np.ndarray  # int64 [S]
    crowd: np.ndarray  # bool [S]
    thing_regions: np.ndarray  # the region that each object and crowd was
    covered: tuple[np.ndarray, ...] = ()  # as in `Labelled`


def arrange(
    regions: Regions,
    classes: np.ndarray,
    crowd: np.ndarray,
    rank: np.ndarray,
    num_stuff: int,
    apart: np.ndarray | None = None,
) -> Segments:
    """Make segments of regions, given for each its class (or VOID), its crowd flag and its rank among its kind.

    Regions of stuff or void that are marked in `apart` are not merged with their like, and come last.
    """
    apart = np.zeros(len(classes), bool) if apart is None else apart
    things = np.flatnonzero(classes >= num_stuff)
    things, last = things[np.lexsort((rank[things], crowd[things]))], np.flatnonzero(apart)
    last = last[np.lexsort((rank[last], classes[last] == VOID))]
    is_stuff = (classes != VOID) & (classes < num_stuff) & ~apart
    stuff_classes, stuff_positions = np.unique(classes[is_stuff], return_inverse=True)
    new_ids = np.zeros(len(classes), np.int32)
    new_ids[things] = 1 + np.arange(len(things))
    new_ids[is_stuff] = 1 + len(things) + stuff_positions
    new_ids[last] = 1 + len(things) + len(stuff_classes) + np.arange(len(last))
    return Segments(
        regions.relabel(new_ids),
        np.concatenate([classes[things], stuff_classes, classes[last]]),
        np.concatenate([crowd[things], np.zeros(len(stuff_classes), bool), crowd[last]]),
        things,
    )


class Interpretation(NamedTuple):
    """How one file's labels become a model's."""

    classes: np.ndarray  # of each category that the file lists; VOID to ignore it, or DROPPED
    num_stuff: int
    unlabelled: int  # the class of pixels that no segment covers, or VOID
    keep_crowds: bool
    ordered: bool = False  # later shapes lie on top
    crowd_stuff: frozenset[int] = frozenset()  # the categories of stuff on which `iscrowd` is meant

    def class_of(self, annotation: Annotation) -> int:
        return VOID if annotation.category == NO_CATEGORY else int(self.classes[annotation.category])

    def segments(self, entry: Entry, mark_ignored: bool = False, with_covered: bool = False) -> Segments:
        """Return the segments of one image; see `Split.read` for the flags."""
        regions, owners = self.regions(entry)
        unlisted = (VOID, False, mark_ignored)
        rows = []
        for value, owner in zip(regions.values.tolist(), owners, strict=True):
            if owner is not None:
                rows.append((*self._meaning(entry, entry.annotations[owner], mark_ignored), owner))
            else:
                rows.append((*(unlisted if value else (self.unlabelled, False, False)), 0))
        classes, crowd, apart, rank = np.array(rows, np.int64).T  # the benchmarks rank crowds by their file's order
        segments = arrange(regions, classes, crowd.astype(bool), rank, self.num_stuff, apart.astype(bool))
        if not with_covered:
            return segments
        objects = [region for region in segments.thing_regions if not crowd[region]]
        whole = [entry.annotations[rank[region]].shape for region in objects]
        return segments._replace(covered=_covered(segments.ids, whole, regions.areas[objects]))

    def regions(self, entry: Entry) -> tuple[Regions, list[int | None]]:
        """Return the image's regions after painting, and the position of each one's annotation, if it has one."""
        annotations, first = entry.annotations, _PAINTED if entry.label_path else 1
        classes = [self.class_of(annotation) for annotation in annotations]
        drawn = [i for i, a in enumerate(annotations) if a.shape and classes[i] != DROPPED]
        boxes = [i for i, a in enumerate(annotations) if a.is_bare_box and classes[i] != DROPPED]
        owners = dict(enumerate(drawn + boxes, first))  # by the value in `ids`
        if entry.label_path:
            owners |= {a.id: i for i, a in enumerate(annotations) if not a.shape and not a.is_bare_box}
        ids = self._painted(entry, drawn, wide=bool(drawn or boxes))

        def cover(area: np.ndarray, where: np.ndarray | bool, value: int, class_: int) -> None:
            """A thing that has no mask covers stuff, as its mask would. Such stuff covers only what has no label."""
            lowest = 0 if 0 <= class_ < self.num_stuff else self.num_stuff
            spared = [v for v, i in owners.items() if classes[i] >= lowest and not annotations[i].is_bare_box]
            area[where & ~np.isin(area, spared)] = value

        for value, i in enumerate(boxes, first + len(drawn)):
            x1, y1, x2, y2 = annotations[i].box
            cover(ids[math.floor(y1) : math.ceil(y2), math.floor(x1) : math.ceil(x2)], True, value, classes[i])
        regions = Regions(ids)
        seen = set(regions.values.tolist())
        lost = [annotations[i].shape for value, i in enumerate(drawn, first) if value not in seen]
        if thin := [shape for shape in lost if not shapes.area(shape, entry.height, entry.width)]:
            cover(ids, shapes.outlines(thin, entry.height, entry.width), first + len(drawn + boxes), VOID)
            regions = Regions(ids)
        return regions, [owners.get(value) for value in regions.values.tolist()]

    def _painted(self, entry: Entry, drawn: list[int], wide: bool) -> np.ndarray:
        """Return [H, W]: the drawn annotations, numbered from 1, or from `_PAINTED` where they lie on a label image."""
        if entry.label_path and not wide:
            return read_label(entry)
        annotations = [entry.annotations[i] for i in drawn]
        on_top = [self.class_of(a) >= self.num_stuff or a.category == NO_CATEGORY for a in annotations]
        ids = shapes.paint([a.shape for a in annotations], None if self.ordered else on_top, entry.height, entry.width)
        return np.where(ids, ids.astype(np.int64) + (_PAINTED - 1), read_label(entry)) if entry.label_path else ids

    def _meaning(self, entry: Entry, annotation: Annotation, mark_ignored: bool) -> tuple[int, bool, bool]:
        """Return an annotation's class, its crowd flag, and whether it stays apart from its like."""
        class_ = self.class_of(annotation)
        if class_ == DROPPED or annotation.role == Role.UNLABELLED:
            return self.unlabelled, False, False
        if class_ == VOID or annotation.role == Role.IGNORED or annotation.is_bare_box:
            is_object = class_ >= self.num_stuff or (class_ == VOID and may_be_an_object(entry, annotation))
            return VOID, is_object, mark_ignored
        if class_ >= self.num_stuff:
            return class_, annotation.crowd and self.keep_crowds, False
        crowd = annotation.crowd and annotation.category in self.crowd_stuff
        return class_, crowd, crowd


def _covered(ids: np.ndarray, whole: list[bytes], visible: np.ndarray) -> tuple[np.ndarray, ...]:
    """Paint what an id map hides of the objects 1 to N, given their shapes and visible areas, on as few maps as do."""
    layers: list[np.ndarray] = []
    for id_, (shape, area) in enumerate(zip(whole, visible, strict=True), 1):
        if not shape or shapes.area(shape, *ids.shape) == area:
            continue
        left = np.ravel_multi_index(shapes.pixels(shape, *ids.shape), ids.shape)
        left = left[ids.take(left) != id_]
        for depth in range(_MOST_COVERED):
            if not len(left):
                break
            if depth == len(layers):
                layers.append(np.zeros(ids.shape, np.min_scalar_type(len(whole))))
            is_free = layers[depth].take(left) == 0
            layers[depth].put(left[is_free], id_)
            left = left[~is_free]
    return tuple(layers)


def may_be_an_object(entry: Entry, annotation: Annotation) -> bool:
    """Tell whether the detector too must ignore an annotation that has no class. A large one is taken for stuff."""
    x1, y1, x2, y2 = annotation.box
    is_small = 4 * (x2 - x1) * (y2 - y1) < entry.height * entry.width
    return annotation.is_bare_box or (is_small and (annotation.crowd or annotation.category != NO_CATEGORY))
