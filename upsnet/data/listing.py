"""What a format's `read` fills in. The checks and repairs here are shared by every format."""

import hashlib
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from upsnet.data import shapes
from upsnet.data.filenames import Finder, best_finder, stamp, walk
from upsnet.data.image_labels import Id, ImageLabels, Meaning, Name
from upsnet.data.label_images import decode_label, number_components
from upsnet.data.records import (
    UNREADABLE,
    Annotation,
    Box,
    Entry,
    ListedCategory,
    Problems,
    Role,
    Source,
    read_each,
    spread,
)
from upsnet.io.channels import UnreadableImage
from upsnet.io.images import IMAGE_SUFFIXES, Header, read_header
from upsnet.storage.atomic import replacing
from upsnet.structures.regions import Regions

__all__ = ["ImageLabels", "Listing", "Meaning", "Name", "hidden_text"]

PAINTED_IMAGES = 500  # of a split, that are painted up front to find hidden objects; `check-data` does the rest
_PAINTED_PIXELS = 500_000_000  # or fewer images, if they are large


class Listing:
    """One split's categories, images and annotations.

    A faulty image or shape is reported and left out, so a reader raises only for a file that it cannot read at all.
    """

    def __init__(self, source: Source, scratch: Path) -> None:
        """`scratch` is the folder that embedded images are written to."""
        self.source, self.layout = source, source.layout
        self.image_folder = source.image_folders[0] if source.image_folders else source.labels.parent
        self.ordered = False
        """Set it if later shapes lie on top. Otherwise stuff is painted first, then things, from large to small."""
        self.coco_flags = False
        """`isthing` and `iscrowd` were read from fields that tools fill in without meaning them."""
        self.frame = source.settings.label_frame
        """Whether labels were drawn on photos turned `upright` by their EXIF tag, or as `stored`, if that is known."""
        self.categories: list[ListedCategory] = []
        self.problems = Problems()
        self.assumptions: list[str] = []
        self.stamps: dict[str, str] = {}  # of the files and folders whose change makes this listing stale
        self.images: list[ImageLabels] = []
        self._scratch = scratch
        self._positions: dict[str | int, int] = {}  # of the categories, by name and by id
        self._without_id: list[int] = []
        self.watch(source.labels)

    @property
    def entries(self) -> list[Entry]:
        return [image.entry for image in self.images if image]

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
        """Where a category is in `categories`. A new name is declared, and an unknown id gives None."""
        if isinstance(category, str):
            self.add_category(category)
        return self._positions.get(category)

    def add_image(
        self,
        path: str | Path | UnreadableImage,
        *,
        name: str | None = None,
        id: Id = None,
        size: tuple[int, int] | None = None,
        label_file: str | Path | None = None,
        content: bytes | None = None,
        header: Header | UnreadableImage | None = None,
    ) -> ImageLabels:
        """Add an image, and return the object that takes its labels.

        `size` is the height and width that the labels state. `label_file` is this image's own file of labels, which is
        then watched and named in messages. `content` is an embedded image, which `path` then only names. `header`
        saves reading it again. `name` and `id` go into results, and default to the path below the image folder.
        """
        if label_file is not None:
            self.watch(label_file)
        if name is None:
            name = str(label_file or self.source.labels) if isinstance(path, UnreadableImage) else self._name(path)
        entry = Entry(name if id is None else id, name, "", 0, 0, 0)
        image = ImageLabels(self, entry, label_file or self.source.labels)
        try:
            if isinstance(path, UnreadableImage):
                raise path
            entry.path = str(path) if content is None else self._extract(str(path), content)
            header = header or read_header(entry.path)
            if isinstance(header, UnreadableImage):
                raise header
            entry.file_size, image.header = header.file_size, header
            image.set_size(size)
        except UnreadableImage as error:
            image.discard(error)
        else:
            self.images.append(image)
        return image

    def find_images(
        self, names: Sequence[str], base: Path | None = None, skip: Collection[Path] = ()
    ) -> list[str | UnreadableImage]:
        """The file of each name, or why there is none.

        Names are matched leniently under the source's image folders, but for those in `skip`. They may also be paths
        from `base`, which defaults to the labels' folder.
        """
        labels = self.source.labels
        finder = best_finder(self.source.image_folders or (self.image_folder,), names, skip)
        self.image_folder = finder.top
        bases = [base or (labels if labels.is_dir() else labels.parent)]
        if self.source.predicted:  # `predict` names its inputs as it was given them
            return self.find_files(finder, names, [*bases, Path.cwd(), *bases[0].parents])
        return self.find_files(finder, names, bases)

    def find_files(self, finder: Finder, names: Sequence[str], bases: Sequence[Path]) -> list[str | UnreadableImage]:
        """As `Finder.find_all`, and watch the folders that were searched."""
        self.watch(finder.top, *finder.folders)
        paths = finder.find_all(names, bases)
        for name, path in zip(names, paths, strict=True) if finder.guessed else ():
            if name in finder.guessed and isinstance(path, str) and Path(name).suffix.lower() in IMAGE_SUFFIXES:
                self.report("other_file_name", self.source.labels, f"{name} is missing, so {path} is used.", name)
        return paths

    def walk(self, top: Path) -> Iterator[tuple[str, list[str]]]:
        """Each folder under `top` with its files' names. The folders are watched, so that a new file is noticed."""
        self.watch(top)
        for folder, names in walk(top):
            self.watch(folder)
            yield folder, names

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

    def read_label_images(self) -> None:
        """Decode the label images added so far, in threads. A reader need only call this if it wants the outcome."""
        waiting = [image for image in self.images if image and image.meaning and not image.entry.compared]
        measured = read_each(_measure, [image.entry for image in waiting])
        for image, result in zip(waiting, measured, strict=True):
            try:
                if isinstance(result, UnreadableImage):
                    raise result
                image.take_regions(*result)
            except UnreadableImage as error:
                image.discard(error)

    def finish(self) -> None:
        """Do what has to wait until the reader is done."""
        self.read_label_images()
        self.images = [image for image in self.images if image]
        self._number_categories()
        self._choose_frame()
        self._report_repeated_files()
        self._find_hidden_objects()

    def _name(self, path: str | Path) -> str:
        inside = Path(path).is_relative_to(self.image_folder)
        return Path(path).relative_to(self.image_folder).as_posix() if inside else Path(path).name

    def _extract(self, name: str, content: bytes) -> str:
        """Write an embedded image to a file, so that everything after the reader sees a plain image."""
        last = os.fsencode(name.replace("\\", "/").rpartition("/")[2].encode(errors="replace").decode())
        safe = last.replace(b"\0", b"").lstrip(b".")[-150:].decode(errors="ignore") or "image"
        path = self._scratch / hashlib.sha256(content).hexdigest()[:24] / safe
        if not path.is_file() or path.read_bytes() != content:
            with replacing(path) as partial:
                partial.write_bytes(content)
        self.watch(path)
        return str(path)

    def _number_categories(self) -> None:
        first = max((category.id for category in self.categories), default=0) + 1
        for id_, position in enumerate(sorted(self._without_id, key=lambda p: self.categories[p].name), first):
            self.categories[position] = self.categories[position]._replace(id=id_)

    def _choose_frame(self) -> None:
        """Line up the labels of photos with an EXIF rotation, by one rule for the whole split.

        Where the rotation swaps unequal sides, the labels' size shows their frame. The other photos follow those.
        """
        rotated = [image for image in self.images if image.header.orientation > 1]
        telling = [i for i in rotated if i.size_is_stated and i.header.turned and i.header.height != i.header.width]
        stored = sum((image.height, image.width) != image.header[:2] for image in telling)
        frame = self.frame or ("stored" if 2 * stored > len(telling) else "upright")
        doubtful = [image for image in {*rotated} - {*telling} if image.entry.annotations]
        for image in doubtful:
            stored_size = image.header[1::-1] if image.header.turned else image.header[:2]
            image.entry.as_stored = frame == "stored" and (image.height, image.width) == stored_size
        if self.frame is None and (doubtful or stored):
            other = "upright" if frame == "stored" else "stored"
            seen = (
                "as stored, before their EXIF rotation" if frame == "stored" else "upright, after their EXIF rotation"
            )
            self.assume(f"labels were drawn on the turned photos {seen} (`data.label_frame={other}` if masks miss)")

    def _report_repeated_files(self) -> None:
        first: dict[str, Entry] = {}
        for image in self.images:
            entry = image.entry
            if (other := first.setdefault(entry.path, entry)) is not entry:
                text = f"{entry.file_name} is listed as image {other.id} and as image {entry.id}. Both are used."
                self.report("image_listed_twice", image.file, text, entry.id)

    def _find_hidden_objects(self) -> None:
        """Paint a spread of the images, and all that have a shape twice, to find objects that are left no pixel."""
        drawn = [image for image in self.images if any(a.shape for a in image.entry.annotations)]
        pixels = sum(image.height * image.width for image in drawn) / max(len(drawn), 1)
        chosen = set(spread(drawn, min(PAINTED_IMAGES, int(_PAINTED_PIXELS / max(pixels, 1)))))
        has_things = any(category.isthing for category in self.categories)
        stuff = {i for i, category in enumerate(self.categories) if has_things and category.isthing is False}
        for image in drawn:
            entry = image.entry
            positions = [i for i, annotation in enumerate(entry.annotations) if annotation.shape]
            packed = [entry.annotations[i].shape for i in positions]
            if image not in chosen and len(set(packed)) == len(packed):
                continue
            is_thing = [entry.annotations[i].category not in stuff for i in positions]
            painted = shapes.paint(packed, None if self.ordered else is_thing, entry.height, entry.width)
            seen = set(Regions(painted).values.tolist())
            for number, i in enumerate(positions, 1):
                annotation = entry.annotations[i]
                if number not in seen and annotation.role == Role.MASK:
                    text = hidden_text(entry, annotation, self.categories[annotation.category].name)
                    entry.annotations[i] = annotation._replace(role=Role.HIDDEN)
                    self.report("hidden_object", image.file, text, entry.id)


def hidden_text(entry: Entry, annotation: Annotation, name: str) -> str:
    """Why painting leaves an annotation without a pixel, and what becomes of it."""
    twins = [other for other in entry.annotations if other.shape == annotation.shape and other is not annotation]
    if not shapes.area(annotation.shape, entry.height, entry.width):
        fate = "is thinner than a pixel. The pixels along it are ignored"
    elif any(twin.category == annotation.category for twin in twins):
        fate = "is drawn twice. It counts once"
    elif twins:
        fate = "has the very shape of another class's label. Only that one counts"
    else:
        fate = "is wholly covered by other shapes. It is neither learnt nor scored"
    x, y = (round(side) for side in annotation.box[:2])
    return f"a `{name}` at x={x}, y={y} of {entry.file_name} {fate}."


def _measure(entry: Entry) -> tuple[tuple[int, int], list[tuple[int, int, Box, int]]]:
    """The size of an entry's label image, and the id, value, box and area of each region in it."""
    values = decode_label(entry)
    regions = Regions(number_components(values) if entry.components else values)
    columns = regions.values.tolist(), regions.sample(values).tolist(), regions.boxes.tolist(), regions.areas.tolist()
    return values.shape, [(id_, value, tuple(box), area) for id_, value, box, area in zip(*columns, strict=True)]
