"""The reader of COCO's JSON files: panoptic, instances, or images alone."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from upsnet.data import shapes
from upsnet.data.audit import audit
from upsnet.data.fields import as_color, as_flag, as_integer, as_key, as_number, read_json
from upsnet.data.filenames import Finder
from upsnet.data.images import Header, UnreadableImage, read_header, size_mismatch
from upsnet.data.records import (
    NO_BOX,
    UNREADABLE,
    Box,
    Entry,
    Layout,
    ListedCategory,
    Listing,
    Segment,
    Source,
    read_each,
)
from upsnet.errors import InputError

AUDITED_IMAGES = 500  # label PNGs of a split that are decoded up front; `check-data` does the rest

Json = dict[str, Any]


def read_coco(source: Source) -> Listing:
    content = read_json(source.labels)
    if not isinstance(content, dict) or "images" not in content:
        raise InputError(f"{source.labels}: has no `images`, so it is not a COCO file. Export the labels as COCO.")
    return _Reader(source, content).read()


class _Reader:
    def __init__(self, source: Source, content: Json) -> None:
        self.file = source.labels
        self.images = _images_by_key(self._objects(content, "images"), self.file)
        self.annotations = self._objects(content, "annotations")
        categories = _categories(self._objects(content, "categories"), self.file)
        self.positions = {category.id: position for position, category in enumerate(categories)}
        has_things = any(category.isthing for category in categories)  # or else the flags mean little
        self.stuff = {i for i, category in enumerate(categories) if has_things and category.isthing is False}
        layout: Layout = "coco_instances" if self.annotations else "coco_images"
        if any("segments_info" in annotation for annotation in self.annotations):
            layout = "coco_panoptic"
        self.finder = _best_finder(source, [image["file_name"] for image in self.images.values()])
        self.listing = Listing(layout, categories, self.finder.top, watched=set(self.finder.folders))
        self.problems = self.listing.problems

    def read(self) -> Listing:
        by_image = self._annotations_by_image()
        files = self._open([image["file_name"] for image in self.images.values()], self.finder)
        labels = self._open_labels(by_image) if self.listing.layout == "coco_panoptic" else {}
        for (key, image), file in zip(self.images.items(), files, strict=True):
            try:
                entry = self._entry(image, file, labels.get(key))
            except UnreadableImage as error:
                self.problems.add(UNREADABLE, image["file_name"], image["id"], str(error))
                self.listing.watched.update(f[0] for f in (file, labels.get(key)) if isinstance(f, tuple))
                continue
            if entry.label_path:
                entry.segments = self._panoptic_segments(by_image[key], entry)
            else:
                entry.segments = [s for annotation in by_image[key] if (s := self._instance(annotation, entry))]
            self.listing.entries.append(entry)
        if labels:
            self._audit()
        return self.listing

    def _objects(self, parent: Json, field: str) -> list[Json]:
        values = parent.get(field) or []
        if not isinstance(values, list) or not all(isinstance(value, dict) for value in values):
            raise InputError(f"{self.file}: `{field}` must be a list of objects. Export the labels as COCO.")
        return values

    def _annotations_by_image(self) -> defaultdict[str, list[Json]]:
        by_image = defaultdict(list)
        for annotation in self.annotations:
            key = as_key(annotation.get("image_id"))
            if key is not None and key in self.images:
                by_image[key].append(annotation)
            else:
                id_, image_id = _shown(annotation.get("id")), _shown(annotation.get("image_id"))
                text = f"annotation {id_} has `image_id` {image_id}, which `images` does not list. It is dropped."
                self.problems.add("unknown_image", self.file, id_, text)
        return by_image

    def _open(self, names: list[str], finder: Finder) -> list[tuple[str, Header] | UnreadableImage]:
        def with_header(path: str | UnreadableImage) -> tuple[str, Header]:
            if isinstance(path, UnreadableImage):
                raise path
            return path, read_header(path)

        paths = finder.find_all(names, self.file.parent)
        files = read_each(with_header, paths)
        failed = (path for path, file in zip(paths, files, strict=True) if isinstance(file, UnreadableImage))
        self.listing.watched.update(path for path in failed if isinstance(path, str))
        return files

    def _open_labels(self, by_image: dict[str, list[Json]]) -> dict[str, tuple[str, Header] | UnreadableImage]:
        names = {}
        for key, annotations in by_image.items():
            default = os.path.splitext(self.images[key]["file_name"])[0] + ".png"
            written = {str(annotation.get("file_name") or default) for annotation in annotations}
            if len(written) > 1:
                raise InputError(f"{self.file}: `annotations` gives image {key} several label PNGs. Keep one.")
            names[key] = written.pop()
        finder = Finder(_label_folder(self.file))
        self.listing.watched.update([str(finder.top), *finder.folders])
        return dict(zip(names, self._open(list(names.values()), finder), strict=True))

    def _entry(
        self,
        image: Json,
        file: tuple[str, Header] | UnreadableImage,
        label: tuple[str, Header] | UnreadableImage | None,
    ) -> Entry:
        if isinstance(file, UnreadableImage):
            raise file
        if isinstance(label, UnreadableImage):
            raise label
        path, header = file
        height, width = as_integer(image.get("height")), as_integer(image.get("width"))
        if label:
            height, width = label[1].height, label[1].width
        elif not height or not width or self.listing.layout == "coco_images":
            height, width = header.height, header.width
        if not header.fits(height, width):
            raise size_mismatch(path, header[:2], (height, width))
        entry = Entry(image["id"], image["file_name"], path, height, width, header.file_size)
        if label:
            entry.label_path, entry.label_name = label[0], os.path.basename(label[0])
            entry.file_size += label[1].file_size
        return entry

    def _panoptic_segments(self, annotations: list[Json], entry: Entry) -> list[Segment]:
        segments: dict[int, Segment] = {}
        for info in (info for annotation in annotations for info in self._objects(annotation, "segments_info")):
            id_, category = as_integer(info.get("id")), self._category(info, entry)
            if id_ is None:
                self._report("segment_without_id", info, entry, "has no whole number as its `id`. It is dropped.")
            elif id_ in segments:
                self._report("segment_listed_twice", info, entry, "is listed twice. The first entry is used.")
            elif category is not None:
                box = _stated_box(info)
                if box is None or min(box) < -1.5 or box[2] > entry.width + 1.5 or box[3] > entry.height + 1.5:
                    self._report_box(info, entry)
                    box = NO_BOX
                segments[id_] = Segment(id_, category, self._crowd(info), box, b"", as_number(info.get("area")))
        self._report_split_stuff(list(segments.values()), entry)
        return list(segments.values())

    def _report_split_stuff(self, segments: list[Segment], entry: Entry) -> None:
        first: dict[int, int] = {}
        for segment in segments:
            if segment.category in self.stuff and first.setdefault(segment.category, segment.id) != segment.id:
                text = f"is the same stuff as segment {first[segment.category]}. The two are merged."
                self._report("stuff_listed_twice", {"id": segment.id}, entry, text)

    def _instance(self, annotation: Json, entry: Entry) -> Segment | None:
        category = self._category(annotation, entry)
        if category is None:
            return None
        if annotation.get("segmentation") in (None, [], [[]]):
            self._report("no_mask", annotation, entry, "has no `segmentation`; a box is not enough. It is dropped.")
            return None
        box = _stated_box(annotation)
        try:
            packed = shapes.pack(annotation["segmentation"], box, entry.height, entry.width)
        except shapes.ShapeTooLarge as error:
            place = f"annotation {_shown(annotation.get('id'))} of {entry.file_name}"
            raise InputError(f"{self.file}: {place} {error}. Simplify it, or export it as an RLE mask.") from error
        for fault in packed.faults:
            outcome = "That polygon is dropped." if packed.shape else "It is dropped."
            self._report("bad_shape", annotation, entry, f"{fault}. {outcome}")
        if not packed.shape:
            return None
        if box is None or not shapes.boxes_agree(box, packed.box):
            self._report_box(annotation, entry)
            box = packed.box
        return Segment(0, category, self._crowd(annotation), box, packed.shape)

    def _category(self, info: Json, entry: Entry) -> int | None:
        id_ = as_integer(info.get("category_id"))
        if id_ is not None and id_ in self.positions:
            return self.positions[id_]
        text = f"has `category_id` {_shown(info.get('category_id'))}, which `categories` does not list. It is dropped."
        self._report("unknown_category", info, entry, text)
        return None

    def _crowd(self, info: Json) -> bool:
        return _flag(info, "iscrowd", self.file) or False

    def _report_box(self, info: Json, entry: Entry) -> None:
        self._report("bad_box", info, entry, f"has `bbox` {info.get('bbox')!r:.60}. Its mask's box is used.")

    def _report(self, kind: str, info: Json, entry: Entry, text: str) -> None:
        id_, what = _shown(info.get("id")), "segment" if entry.label_path else "annotation"
        self.problems.add(kind, self.file, id_, f"{what} {id_} of {entry.file_name} {text}")

    def _audit(self) -> None:
        """Compare a spread of the images, and all that list the id of void, with their labels' pixels."""
        labelled = [entry for entry in self.listing.entries if entry.label_path]
        step = -(-len(labelled) // AUDITED_IMAGES)
        chosen = [e for i, e in enumerate(labelled) if i % step == 0 or any(s.id == 0 for s in e.segments)]
        for entry, result in zip(chosen, read_each(audit, chosen), strict=True):
            if isinstance(result, UnreadableImage):
                self.problems.add(UNREADABLE, entry.file_name, entry.id, str(result))
                self.listing.watched.add(str(entry.label_path))
                continue
            entry.segments, entry.audited = result[0], True
            for problem in result[1]:
                self.problems.append(problem)
        lost = {id(entry) for entry in chosen if not entry.audited}
        self.listing.entries = [entry for entry in self.listing.entries if id(entry) not in lost]


def _shown(value: Any) -> int | str:
    return value if isinstance(value, int) else f"{value!s:.60}"


def _flag(info: Json, field: str, file: Path) -> bool | None:
    value = info.get(field)
    flag = as_flag(value)
    if flag is None and value is not None:
        raise InputError(f"{file}: `{field}` is {value!r:.40} where `id` is {_shown(info.get('id'))}. Write 0 or 1.")
    return flag


def _stated_box(info: Json) -> Box | None:
    """The `bbox` as corners, if it is four finite numbers with a positive size."""
    try:
        x, y, width, height = map(float, info["bbox"])
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    return (x, y, x + width, y + height) if width > 0 and height > 0 and abs(x + y + width + height) < 1e9 else None


def _images_by_key(images: list[Json], file: Path) -> dict[str, Json]:
    by_key: dict[str, Json] = {}
    for position, image in enumerate(images):
        key = as_key(image.get("id"))
        if key is None or not isinstance(image.get("file_name"), str):
            raise InputError(f"{file}: entry {position + 1} of `images` needs an `id` and a `file_name`.")
        first = by_key.setdefault(key, image)["file_name"]
        if first != image["file_name"]:
            raise InputError(f"{file}: `images` gives the id {key} to {first} and {image['file_name']}. Renumber one.")
    if not by_key:
        raise InputError(f"{file}: `images` is empty. Export the split again, or choose another.")
    return by_key


def _categories(listed: list[Json], file: Path) -> list[ListedCategory]:
    parents = {str(c.get("supercategory")) for c in listed if c.get("supercategory") != c.get("name")}
    by_id: dict[int, ListedCategory] = {}
    for position, category in enumerate(listed):
        id_ = as_integer(category.get("id"))
        if id_ is None:
            raise InputError(f"{file}: entry {position + 1} of `categories` needs a whole number as its `id`.")
        name = str(id_ if category.get("name") in (None, "") else category["name"]).strip()
        parsed = ListedCategory(
            id_, name, _flag(category, "isthing", file), as_color(category.get("color")), name in parents
        )
        if (first := by_id.setdefault(id_, parsed).name) != name:
            raise InputError(f"{file}: `categories` gives the id {id_} to `{first}` and `{name}`. Renumber one.")
    return sorted(by_id.values(), key=lambda category: category.id)


def _label_folder(file: Path) -> Path:
    """The PNGs lie in a folder named after the JSON file: beside it, or one level up as Detectron2 has them."""
    candidates = [file.with_suffix(""), file.parent.parent / file.stem]
    folder = next((folder for folder in candidates if folder.is_dir()), None)
    if folder is None:
        raise InputError(f"{file}: its label PNGs belong in {candidates[0]}, which is missing. Unpack them there.")
    return folder


def _best_finder(source: Source, names: list[str]) -> Finder:
    """The first folder that holds most of the images, or else the one that holds the most."""
    labels = [p.with_suffix("") for p in source.labels.parent.glob("*panoptic*.json")]
    sample = names[:: -(-len(names) // 200)]
    tried = []
    for folder in source.image_folders:
        finder = Finder(folder, skip=[*labels, *folder.glob("panoptic_*")])
        tried.append((sum(finder.knows(name) for name in sample), finder))
        if 2 * tried[-1][0] > len(sample):
            break
    return max(tried, key=lambda pair: pair[0])[1]
