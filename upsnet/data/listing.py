"""What a format's `read` fills in. The checks and repairs here are shared by every format."""

import hashlib
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from upsnet.data import shapes
from upsnet.data.annotations import Id, ImageLabels, SplitRecord
from upsnet.data.filenames import Finder, Pattern, files_matching, folded, pair, role_of, split_name, suffix_of, walk
from upsnet.data.label_images import compare_with_pixels, connected_parts, decode_label, number_components, read_label
from upsnet.data.records import Annotation, Box, Entry, Role, Source, read_each, spread
from upsnet.data.split_lists import ListedImages, read_split_lists
from upsnet.errors import InputError
from upsnet.io.channels import UnreadableImage
from upsnet.io.images import IMAGE_SUFFIXES, Header, read_header
from upsnet.storage.atomic import replacing
from upsnet.structures.regions import Regions

PAINTED_IMAGES = 500  # of a split, that are painted up front to find hidden objects; `check-data` does the rest
_PAINTED_PIXELS = 500_000_000  # or fewer images, if they are large


class LabelFile(NamedTuple):
    path: str
    category: str  # empty unless its pattern gives its class


class Listing(SplitRecord):
    """One split's categories, images and annotations.

    A faulty image or shape is reported and left out, so a reader raises only for a file that it cannot read at all.
    """

    def __init__(self, source: Source, scratch: Path) -> None:
        """`scratch` is the folder that embedded images are written to."""
        super().__init__(source.settings.label_frame, source.settings.boxes)
        self.source, self.layout, self.encoding = source, source.layout, source.settings.encoding
        self.image_folder = source.image_folders[0] if source.image_folders else source.labels.parent
        self.ordered = False
        """Set it if later shapes lie on top. Otherwise stuff is painted first, then things, from large to small."""
        self.coco_flags = False
        """`isthing` and `iscrowd` were read from fields that tools fill in without meaning them."""
        self.images: list[ImageLabels] = []
        self._scratch = scratch
        self._lists_applied = False
        self.watch(source.labels)

    @property
    def entries(self) -> list[Entry]:
        return [image.entry for image in self.images if image]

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
        entry = Entry(name if id is None else id, name, "", 0, 0, 0, has_label_file=label_file is not None)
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
        """Return the file of each name, or why there is none.

        Names are matched leniently under the first of the source's image folders that holds most of them, but not in
        `skip`. They may also be paths from `base`, which defaults to the labels' folder.
        """
        labels, sample, finders = self.source.labels, spread(names, 200), []
        for folder in self.source.image_folders or (self.image_folder,):
            finders.append(self.finder(folder, skip))
            if 2 * sum(map(finders[-1].knows, sample)) > len(sample):
                break
        finder = max(finders, key=lambda f: (sum(map(f.knows, sample)), sum(map(f.nearly_knows, sample))))
        self.image_folder = finder.top
        bases = [base or (labels if labels.is_dir() else labels.parent)]
        if self.source.predicted:  # `predict` names its inputs as it was given them
            bases += [Path.cwd(), *bases[0].parents]
        found = self.find_files(finder, names, bases)
        return [self._of_own_split(name, path) for name, path in zip(names, found, strict=True)]

    def finder(self, top: Path, skip: Collection[Path] = ()) -> Finder:
        """Return a finder of the files under a folder, which is watched from now on."""
        return Finder(top, (f"{folder}{os.sep}{name}" for folder, names in self.walk(top, skip) for name in names))

    def find_files(self, finder: Finder, names: Sequence[str], bases: Sequence[Path]) -> list[str | UnreadableImage]:
        """Call `Finder.find_all`, and report the names that only nearly fit their files."""
        paths = finder.find_all(names, bases)
        for name, path in zip(names, paths, strict=True) if finder.guessed else ():
            is_upload = self.source.format == "label-studio" and "/upload/" in name  # which renames every file
            if name in finder.guessed and isinstance(path, str) and suffix_of(name) in IMAGE_SUFFIXES and not is_upload:
                self.report("other_file_name", self.source.labels, f"{name} is missing, so {path} is used.", name)
        return paths

    def paired(self, suffixes: Collection[str], objects: bool = False) -> dict[str, list[LabelFile]]:
        """Return each image that the source's patterns and split lists give, with its label files, which may be none.

        Label files have one of `suffixes`. With `objects`, they are those of each pattern's `objects`.
        """
        root = os.path.join(self.source.root, "")
        found: dict[str, dict[LabelFile, None]] = {}
        is_label = set()
        for files in self.source.files:
            images, labels = Pattern(files.images), Pattern(files.objects if objects else files.labels)
            label_paths = self.matching(labels, suffixes) if labels.text else []
            pairs = pair(images, labels, self.matching(images, IMAGE_SUFFIXES), label_paths)
            is_label.update(pairs.matches.keys() - pairs.labels.keys())
            for image, paths in pairs.labels.items():
                for path in paths:
                    category = files.category or pairs.matches[path].groupdict().get("class", "")
                    found.setdefault(image, {})[LabelFile(_joined(root, path), category)] = None
                found.setdefault(image, {})
        order = sorted(found, key=lambda image: (image.split("/")[:-1], image))
        by_path = {_joined(root, image): list(found[image]) for image in order if found[image] or image not in is_label}
        return (
            by_path
            if objects
            else {
                path: by_path[path]
                for path in self._listed({image: [file.path for file in files] for image, files in by_path.items()})
            }
        )

    def matching(self, pattern: Pattern, suffixes: Collection[str]) -> list[str]:
        """Return the files with these suffixes that fit a pattern, spelt from the source's root as it is."""
        return files_matching(self.source.root, pattern, suffixes, self.walk)

    def walk(self, top: Path, skip: Collection[Path] = (), depth: int = 16) -> Iterator[tuple[str, list[str]]]:
        """Yield each folder under `top` with its files' names. They are watched, so that a new file is noticed."""
        self.watch(top)
        for folder, names in walk(top, skip, depth):
            self.watch(folder)
            yield folder, names

    def leave_out(self, names: Sequence[str], lacking: str) -> None:
        """Say that images are left out for want of labels. Keeping them would teach their objects as background."""
        if names:
            count = "1 image" if len(names) == 1 else f"{len(names)} images"
            self.assume(f"{count} with no {lacking}, such as {names[0]}, are not labelled yet, so they are left out")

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
        if not self._lists_applied:
            listed = set(self._listed({image.entry.path: [] for image in self.images}))
            self.images = [image for image in self.images if image.entry.path in listed]
        self.read_label_images()
        self._split_into_parts()
        self.images = [image for image in self.images if image]
        if (stuff := self.source.stuff) is not None:
            names = set(map(folded, stuff))
            self.categories[:] = [c._replace(isthing=folded(c.name) not in names) for c in self.categories]
        self._drop_boxes_around_masks()
        self._number_categories()
        self._choose_frame()
        self._report_repeated_files()
        self._find_hidden_objects()

    def _listed(self, labels: dict[str, list[str]]) -> list[str]:
        """Return the images that the source's split lists leave it, in the order of its own list."""
        source, paths, self._lists_applied = self.source, list(labels), True
        if not source.only and not source.without:
            return paths
        images = ListedImages(source.root, labels)
        self.watch(*filter(None, [source.only, *source.without]))
        if source.only:
            lists = read_split_lists(source.only, self.encoding)
            if len(lists) != 1 and source.list_name not in lists:
                raise InputError(
                    f"{source.only}: has no list called `{source.list_name}`. Set `list_name` to one of its own."
                )
            found = images.find(lists[source.list_name] if len(lists) > 1 else next(iter(lists.values())))
            for name in (name for name, fitting in found.items() if not fitting):
                self.skip_image(name, f"{source.only}: {name} names no one image of {source.labels}.")
            paths = list(dict.fromkeys(path for fitting in found.values() for path in fitting))
        others = [lines for file in source.without for lines in read_split_lists(file, self.encoding).values()]
        taken = {path for lines in others for fitting in images.find(lines).values() for path in fitting}
        return [path for path in paths if path not in taken]

    def _of_own_split(self, name: str, path: str | UnreadableImage) -> str | UnreadableImage:
        """Refuse `train/1.jpg` for a missing `val/1.jpg`, unless the labels or the user name that folder."""
        source, own = self.source, role_of(self.source.name)
        if not isinstance(path, str) or not own or source.format not in ("labelme", "label-studio"):
            return path
        split = split_name(os.path.dirname(path)[len(os.path.commonpath([path, source.labels])) :])
        is_named = len(source.image_folders) == 1 and source.image_folders[0] not in source.labels.parents
        if role_of(split) in (None, own) or is_named or split in name:
            return path
        return UnreadableImage(f"{name}: no such file under {self.image_folder}, but for one in `{split}`.")

    def _split_into_parts(self) -> None:
        """Make an object of each connected part of the labels of the classes in `connected_parts`."""
        names = set(map(folded, self.source.settings.connected_parts))
        chosen = {i for i, category in enumerate(self.categories) if folded(category.name) in names}
        for image in filter(None, self.images) if chosen else ():
            try:
                if any(annotation.category in chosen for annotation in image.entry.annotations):
                    _split_into_parts(image.entry, chosen)
            except UnreadableImage as error:
                image.discard(error)

    def _drop_boxes_around_masks(self) -> None:
        """A box around a mask of its class is the same object again, and so is a box that was drawn twice."""
        for entry in self.entries:
            if boxes := [a for a in entry.annotations if a.is_bare_box]:
                masks = [a for a in entry.annotations if a.role == Role.MASK]
                twins = {
                    b for b in boxes for m in masks if m.category == b.category and shapes.box_iou(b.box, m.box) > 0.7
                }
                kept = {a if a.role == Role.BOXED else i: a for i, a in enumerate(entry.annotations) if a not in twins}
                entry.annotations = list(kept.values())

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


def _joined(root: str, path: str) -> str:
    return os.path.normpath(os.path.join(root, path)) if path.startswith((".", "/")) else root + path


def _split_into_parts(entry: Entry, categories: set[int]) -> None:
    """Replace the masks of these categories that have several parts by a shape for each part."""
    if entry.label_path and not entry.compared:
        entry.annotations, entry.compared = compare_with_pixels(entry)[0], True
    ids, annotations, size = read_label(entry) if entry.label_path else 0, [], (entry.height, entry.width)
    for annotation in entry.annotations:
        parts = []
        if annotation.category in categories and annotation.role == Role.MASK and not annotation.crowd:
            mask = shapes.paint([annotation.shape], None, *size) if annotation.shape else np.equal(ids, annotation.id)
            parts = list(connected_parts(mask))
        for origin, crop in parts if len(parts) > 1 else ():
            packed = shapes.pack({"size": list(size), "counts": shapes.mask_runs(crop, origin, *size)}, None, *size)
            annotations.append(Annotation(0, annotation.category, False, packed.box, packed.shape))
        annotations += [annotation] * (len(parts) < 2)
    entry.annotations = annotations


def hidden_text(entry: Entry, annotation: Annotation, name: str) -> str:
    """Say why painting leaves an annotation without a pixel, and what becomes of it."""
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
    """Return the size of an entry's label image, and the id, value, box and area of each region in it."""
    values = decode_label(entry)
    regions = Regions(number_components(values, entry.parted) if entry.components else values)
    columns = regions.values.tolist(), regions.sample(values).tolist(), regions.boxes.tolist(), regions.areas.tolist()
    return values.shape, [(id_, value, tuple(box), area) for id_, value, box, area in zip(*columns, strict=True)]
