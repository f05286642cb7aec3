"""Taking the labels of one image from a reader: polygons, masks, boxes and label images."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from upsnet.data import shapes
from upsnet.data.filenames import stamp
from upsnet.data.label_images import connected_parts, read_mask
from upsnet.data.records import (
    IGNORED,
    NO_BOX,
    NO_CATEGORY,
    UNREADABLE,
    Annotation,
    Box,
    Crowd,
    Encoding,
    Entry,
    Ignored,
    ListedCategory,
    Problems,
    Role,
)
from upsnet.io.channels import UnreadableImage
from upsnet.io.images import Header, size_mismatch

Id = int | str | None
Name = str | int | Ignored  # of a category: its name, the id that `add_category` gave it, or IGNORED
Meaning = Name | Crowd | None  # of a value in a label image; None is unlabelled


class SplitRecord:
    """What the images of a split share: the categories, the faults found, the guesses made and the files watched."""

    def __init__(self, frame: str | None, takes_boxes: bool) -> None:
        self.takes_boxes = takes_boxes
        self.frame = frame
        """Whether labels were drawn on photos turned `upright` by their EXIF tag, or as `stored`, if that is known."""
        self.categories: list[ListedCategory] = []
        self.problems = Problems()
        self.assumptions: list[str] = []
        self.stamps: dict[str, str] = {}  # of the files and folders whose change makes the index stale
        self._positions: dict[str | int, int] = {}  # of the categories, by name and by id
        self._without_id: list[int] = []

    def add_category(
        self,
        name: str,
        id: int | None = None,
        isthing: bool | None = None,
        color: tuple[int, int, int] | None = None,
        is_parent: bool = False,
    ) -> None:
        """Declare a category. Results carry its `id`; those without one are numbered in the order of their names."""
        if (name if id is None else id) in self._positions:
            return
        position = len(self.categories)
        self.categories.append(ListedCategory(id or 0, name, isthing, color, is_parent))
        self._positions.setdefault(name, position)
        if id is None:
            self._without_id.append(position)
        else:
            self._positions[id] = position

    def position(self, category: str | int) -> int | None:
        """Return where a category is in `categories`. A new name is declared, and an unknown id gives None."""
        if isinstance(category, str):
            self.add_category(category)
        return self._positions.get(category)

    def watch(self, *paths: str | Path) -> None:
        """Have the split read again when one of these files or folders changes, appears or goes."""
        for path in map(str, paths):
            if path not in self.stamps:
                self.stamps[path] = stamp(path)

    def assume(self, text: str) -> None:
        """State a guess at every start, after the words "Assuming that". It should name the key that changes it."""
        if text not in self.assumptions:
            self.assumptions.append(text)

    def report(self, kind: str, file: str | Path, text: str, id: Id = None) -> None:
        """Record a fault that was repaired. Faults are counted by `kind`, and `text` follows the file's name."""
        self.problems.add(kind, file, id, text)

    def skip_image(self, name: str, message: str | UnreadableImage, id: Id = None) -> None:
        """Record an image that cannot be used. It counts against `data.max_unreadable`."""
        self.problems.add(UNREADABLE, name, name if id is None else id, str(message))


class ImageLabels:
    """Takes the labels of one image. It is false if the image cannot be used, and then discards them.

    Coordinates are continuous, in pixels: the top left pixel spans 0 to 1.
    """

    header: Header

    def __init__(self, listing: SplitRecord, entry: Entry, file: str | Path) -> None:
        self.listing, self.entry, self.file = listing, entry, file
        self.meaning: Callable[[int], Meaning] | None = None  # of the values in its label image
        self.size_is_stated = False
        self._usable, self._stretch = True, (1.0, 1.0)

    def __bool__(self) -> bool:
        return self._usable

    @property
    def height(self) -> int:
        """In the frame that coordinates are given in."""
        return round(self.entry.height / self._stretch[1])

    @property
    def width(self) -> int:
        return round(self.entry.width / self._stretch[0])

    def add_polygons(
        self, category: Name, polygons: Sequence[Any], *, crowd: bool = False, ignore: bool = False, id: Id = None
    ) -> None:
        """Add one object or region. Each of its polygons is `[x, y, x, y, ...]` or `[[x, y], ...]`."""
        self.add_segmentation(category, _as_lists(polygons), crowd=crowd, ignore=ignore, id=id)

    def add_mask(
        self,
        category: Name,
        mask: np.ndarray,
        *,
        origin: tuple[int, int] | None = None,
        crowd: bool = False,
        ignore: bool = False,
        id: Id = None,
    ) -> None:
        """Add the nonzero pixels of a mask [H, W], or of a crop [h, w] whose top left pixel is at `origin`, (x, y)."""
        if not self:
            return
        size = [self.entry.height, self.entry.width]
        if origin is None and list(mask.shape) != size:
            rle: dict[str, Any] = {"size": list(mask.shape)}
        else:
            rle = {"size": size, "counts": shapes.mask_runs(mask, origin or (0, 0), *size)}
        self.add_segmentation(category, rle, crowd=crowd, ignore=ignore, id=id)

    def add_mask_file(
        self,
        category: Name,
        path: str | Path,
        *,
        crowd: bool = False,
        ignore: bool = False,
        ground: int = 0,
        parts: bool = False,
    ) -> None:
        """Add the pixels of an image file that differ from `ground`, as one object or with `parts` as one for each
        connected part. If the file is unreadable, the image is left out."""
        if not self:
            return
        self.listing.watch(path)
        try:
            mask = read_mask(path, ground)
            if mask.shape != (self.entry.height, self.entry.width):
                if self.entry.annotations:
                    raise size_mismatch(path, (self.entry.height, self.entry.width), mask.shape)
                self.set_size((mask.shape[0], mask.shape[1]), of_pixels=True)
        except UnreadableImage as error:
            self.discard(error)
        else:
            for origin, crop in connected_parts(mask) if parts else [(None, mask)]:
                self.add_mask(category, crop, origin=origin, crowd=crowd, ignore=ignore, id=Path(path).name)

    def add_box(self, category: Name, box: Box | None, *, ignore: bool = False, id: Id = None) -> None:
        """Add an object that has only a box, `x1 y1 x2 y2`. A model makes the mask that it is trained with."""
        if not self:
            return
        position = self._position(category, id)
        if not self.listing.takes_boxes:
            outcome = self._ignore_box(position, box)
            self.report("no_mask", id, f"has only a box, and `data.masks_from_boxes` is null. {outcome}")
        elif inside := self._inside(box):
            role = Role.BOX if ignore or position == NO_CATEGORY else Role.BOXED
            self.entry.annotations.append(Annotation(0, position, False, inside, role=role))
        else:
            self.report("no_mask", id, "has no mask, and no box that lies in the image. It is dropped.")

    def add_label_image(
        self,
        path: str | Path,
        meaning: str | Mapping[int, Meaning] | Callable[[int], Meaning],
        *,
        components: bool = False,
        encoding: Encoding = "values",
    ) -> None:
        """Take the labels from an image of values, which stays on disk and is decoded for each sample.

        `meaning` gives each value's category, or `Crowd(category)`, IGNORED, or None for unlabelled. A plain name
        makes every value but 0 an object of that class. With `components`, each connected part of a value is a
        segment. `encoding="colors"` reads a palette's colours, not its indices. Shapes lie on top of the label image.
        """
        if isinstance(meaning, str):
            self.meaning = lambda value: meaning if value else None
        else:
            self.meaning = meaning.get if isinstance(meaning, Mapping) else meaning
        self.listing.watch(path)
        self.entry.label_path, self.entry.encoding, self.entry.components = str(path), encoding, components

    def add_segmentation(
        self,
        category: Name,
        segmentation: Any,
        *,
        box: Box | None = None,
        crowd: bool = False,
        ignore: bool = False,
        id: Id = None,
    ) -> Box | None:
        """Add one object or region in any of COCO's forms, and return its mask's box, or None if it has no mask.

        `box` is the one that the file states. It is kept if it fits the mask, and is ignored if the mask is unusable.
        """
        if not self._usable:
            return None
        entry, position = self.entry, self._position(category, id)
        if self._stretch != (1, 1):
            segmentation = shapes.scaled(segmentation, *self._stretch)
        try:
            packed = shapes.pack(segmentation, box and self._stretched(box), entry.height, entry.width)
        except shapes.ShapeTooLarge as error:
            remedy = "Simplify it, or export it as an RLE mask."
            self.discard(f"{self.file}: {self._subject(id)} {error}. {remedy}")
            return None
        if not packed.shape:
            extent = shapes.extent(segmentation, entry.height, entry.width)
            outcome = self._ignore_box(position, box or (extent and self._stretched(extent, undo=True)))
            self.report("bad_shape", id, f"{(packed.faults or ['has no polygon'])[0]}. {outcome}")
            return None
        for fault in packed.faults:
            self.report("bad_shape", id, f"{fault}. That polygon is dropped.")
        agrees = box is not None and shapes.boxes_agree(stated := self._stretched(box), packed.box)
        role = Role.IGNORED if ignore or position == NO_CATEGORY else Role.MASK
        if position == NO_CATEGORY:
            crowd = ignore or category is not IGNORED
        entry.annotations.append(
            Annotation(0, position, crowd, stated if agrees else packed.box, packed.shape, None, role)
        )
        return box if agrees else self._stretched(packed.box, undo=True)

    def report(self, kind: str, id: Id, text: str) -> None:
        """Record a fault of one annotation. `text` follows the words "annotation ID of IMAGE"."""
        self.listing.report(kind, self.file, f"{self._subject(id)} {text}", id)

    def discard(self, reason: str | UnreadableImage) -> None:
        """Leave this image out. `reason` is a whole message that names the file."""
        if self._usable:
            self._usable = False
            self.listing.skip_image(self.entry.file_name, reason, self.entry.id)
            self.listing.watch(*filter(None, [self.entry.path, self.entry.label_path]))

    def set_size(self, size: tuple[int, int] | None, of_pixels: bool = False) -> None:
        """Take the height and width of the labels, if they state one. Raises `UnreadableImage` if it does not fit."""
        header, entry, frame = self.header, self.entry, self.listing.frame
        height, width = upright = header.height, header.width
        if size is None:
            entry.height, entry.width = upright[::-1] if header.turned and frame == "stored" else upright
            return
        if not header.fits(*size):
            raise size_mismatch(entry.path, upright, size)
        self.size_is_stated = True
        if size != upright and frame == "upright" and not of_pixels:
            # Label Studio keeps percentages of the upright photo, and its export multiplies them by the stored sides.
            size, self._stretch = upright, (width / height, height / width)
        entry.height, entry.width = size

    def take_regions(self, size: tuple[int, int], regions: list[tuple[int, int, Box, int]]) -> None:
        """Make annotations of the label image's regions, each given as its id, its value, its box and its area."""
        assert self.meaning is not None
        entry = self.entry
        if size != (entry.height, entry.width) and entry.annotations:
            raise size_mismatch(entry.path, (entry.height, entry.width), size)
        self.set_size(size, of_pixels=True)
        entry.compared, annotations = True, []
        for id_, value, box, area in regions:
            meaning = self.meaning(value)
            crowd = isinstance(meaning, Crowd)
            category = meaning.category if isinstance(meaning, Crowd) else meaning
            position = NO_CATEGORY if category is None else self._position(category, value)
            if position != NO_CATEGORY:
                annotations.append(Annotation(id_, position, crowd, box, area=area))
            elif (category is None) != (id_ == 0):  # unlisted, 0 is unlabelled and any other id is void
                role = Role.UNLABELLED if category is None else Role.IGNORED
                annotations.append(Annotation(id_, NO_CATEGORY, False, box, area=area, role=role))
        entry.annotations[:0] = annotations

    def _position(self, category: Name, id_: Id) -> int:
        if category is IGNORED:
            return NO_CATEGORY
        position = self.listing.position(category)
        if position is None:
            self.report("unknown_category", id_, f"is of category {category}, which is not listed. It is ignored.")
        return NO_CATEGORY if position is None else position

    def _ignore_box(self, position: int, box: Box | None) -> str:
        """Keep an object that has no usable mask from being learnt as background. Returns what became of it."""
        if inside := self._inside(box):
            self.entry.annotations.append(Annotation(0, position, False, inside, role=Role.BOX))
            return "Its box is ignored in training and scoring."
        return "It is dropped."

    def _inside(self, box: Box | None) -> Box | None:
        """Return the part of a box that lies in the image, if any does."""
        x1, y1, x2, y2 = self._stretched(box or NO_BOX)
        x1, y1, x2, y2 = max(x1, 0), max(y1, 0), min(x2, self.entry.width), min(y2, self.entry.height)
        return (x1, y1, x2, y2) if x1 < x2 and y1 < y2 else None

    def _stretched(self, box: Box, undo: bool = False) -> Box:
        if self._stretch == (1, 1):
            return box
        x, y = self._stretch[::-1] if undo else self._stretch  # each factor is the other's inverse
        return box[0] * x, box[1] * y, box[2] * x, box[3] * y

    def _subject(self, id_: Id) -> str:
        what = "segment" if self.entry.label_path else "annotation"
        return f"{'an object' if id_ is None else f'{what} {id_}'} of {self.entry.file_name}"


def _as_lists(values: Any) -> Any:
    if isinstance(values, np.ndarray):
        return values.tolist()
    if isinstance(values, list | tuple):
        nested = values and isinstance(values[0], list | tuple | np.ndarray)
        return [_as_lists(value) for value in values] if nested else list(values)
    return values
