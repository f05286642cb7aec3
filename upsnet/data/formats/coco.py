"""COCO's JSON files: panoptic, instances, or images alone."""

import json
import os
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any

from upsnet.data import shapes
from upsnet.data.annotations import ImageLabels
from upsnet.data.filenames import path_parts, role_of, walk
from upsnet.data.label_images import compare_with_pixels
from upsnet.data.listing import Listing
from upsnet.data.records import IGNORED, NO_BOX, Annotation, Box, ListedCategory, Role, Source, read_each, spread
from upsnet.errors import InputError
from upsnet.io.fields import as_color, as_flag, as_integer, as_key, as_number, read_json
from upsnet.io.images import Header, UnreadableImage, read_header

PANOPTIC, INSTANCES, IMAGES = LAYOUTS = "coco_panoptic", "coco_instances", "coco_images"  # the richest first
COMPARED_IMAGES = 500  # label PNGs of a split that are decoded up front; `check-data` does the rest
MODEL_MADE = "model_made"  # a field with its mask's checksum: until someone changes the mask, only its box is a label
_NO_MASK: tuple[Any, ...] = (None, [], [[]], {}, "")

Json = dict[str, Any]
File = tuple[str | UnreadableImage, Header | UnreadableImage]  # a path and its header, or why there is none


def read(source: Source, listing: Listing) -> None:
    read_document(source, listing, read_json(source.labels, listing.encoding))


def mask_checksum(segmentation: Any) -> int:
    return zlib.crc32(json.dumps(segmentation, sort_keys=True).encode())


def read_document(source: Source, listing: Listing, content: Any, label_folder: Path | None = None) -> None:
    """Read a parsed COCO file. Without a `label_folder`, a panoptic file's PNGs are searched for."""
    if not isinstance(content, dict) or "images" not in content:
        raise InputError(f"{source.labels}: has no `images`, so it is not a COCO file. Export the labels as COCO.")
    _Reader(source, listing, content).read(label_folder)


class _Reader:
    def __init__(self, source: Source, listing: Listing, content: Json) -> None:
        self.source, self.listing, self.file = source, listing, source.labels
        self.images = _images_by_key(self._objects(content, "images"), self.file)
        self.annotations = self._objects(content, "annotations")
        categories = _categories(self._objects(content, "categories"), self.file)
        for category in categories:
            listing.add_category(category.name, category.id, *category[2:])
        has_things = any(category.isthing for category in categories)  # or else the flags mean little
        self.stuff = {i for i, category in enumerate(categories) if has_things and category.isthing is False}
        self.layout = INSTANCES if self.annotations else IMAGES
        if any("segments_info" in annotation for annotation in self.annotations):
            self.layout = PANOPTIC
        listing.coco_flags = True
        if source.format == "coco":
            listing.layout = self.layout
        if isinstance(info := content.get("info"), dict) and info.get("contributor") == "Label Studio":
            listing.frame = listing.frame or "upright"
        self.normalised = self.layout == INSTANCES and _is_normalised(self.annotations)
        if self.normalised:
            listing.assume("coordinates are fractions of the image's sides, as none is over 1")

    def read(self, label_folder: Path | None) -> None:
        by_image = self._annotations_by_image()
        names = [self._original(image) for image in self.images.values()]
        skip = [file.with_suffix("") for file in self.file.parent.glob("*panoptic*.json")]
        skip += [other for folder in self.source.image_folders for other in folder.glob("panoptic_*")]
        skip += [self.file.parent / "overlays"] * self.source.predicted
        labels: dict[str, File] = {}
        if self.layout == PANOPTIC:
            label_names = self._label_names(by_image)
            label_folder = label_folder or _label_folder(self.source, list(label_names.values()), names)
            paths = self.listing.find_files(
                self.listing.finder(label_folder), list(label_names.values()), [self.file.parent]
            )
            self.listing.watch(*(path for path in paths if isinstance(path, str)))
            labels = dict(zip(label_names, _with_headers(paths), strict=True))
            # The folder above may hold the label PNGs of other splits, which must not be taken for images.
            for folder in (label_folder, label_folder.parent):
                skip += [folder] * (not any(other.is_relative_to(folder) for other in self.source.image_folders))
        files = _with_headers(self.listing.find_images(names, skip=skip))
        for (key, info), file in zip(self.images.items(), files, strict=True):
            if key in labels:
                self._read_panoptic(info, file, labels[key], by_image[key])
            else:
                self._read_instances(info, file, by_image[key])
        self._compare_with_pixels()

    def _objects(self, parent: Json, field: str) -> list[Json]:
        values = parent.get(field) or []
        if not isinstance(values, list) or not all(isinstance(value, dict) for value in values):
            raise InputError(f"{self.file}: `{field}` must be a list of objects. Export the labels as COCO.")
        return values

    def _original(self, image: Json) -> str:
        """Return an image's name, or the path at which `predict` found it if it is still there."""
        path = image.get("path") if self.source.predicted else None
        return path if isinstance(path, str) and os.path.isfile(path) else image["file_name"]

    def _annotations_by_image(self) -> defaultdict[str, list[Json]]:
        by_image = defaultdict(list)
        for annotation in self.annotations:
            key = as_key(annotation.get("image_id"))
            if key is not None and key in self.images:
                by_image[key].append(annotation)
            else:
                id_, image_id = _shown(annotation.get("id")), _shown(annotation.get("image_id"))
                text = f"annotation {id_} has `image_id` {image_id}, which `images` does not list. It is dropped."
                self.listing.report("unknown_image", self.file, text, id_)
        return by_image

    def _label_names(self, by_image: dict[str, list[Json]]) -> dict[str, str]:
        names = {}
        for key, annotations in by_image.items():
            default = os.path.splitext(self.images[key]["file_name"])[0] + ".png"
            written = {str(annotation.get("file_name") or default) for annotation in annotations}
            if len(written) > 1:
                raise InputError(f"{self.file}: `annotations` gives image {key} several label PNGs. Keep one.")
            names[key] = written.pop()
        return names

    def _read_instances(self, info: Json, file: File, annotations: list[Json]) -> None:
        height, width = as_integer(info.get("height")), as_integer(info.get("width"))
        size = (height, width) if height and width and self.layout != IMAGES else None
        image = self.listing.add_image(file[0], name=info["file_name"], id=info["id"], size=size, header=file[1])
        for annotation in annotations if image else ():
            id_, box = _shown(annotation.get("id")), _stated_box(annotation)
            segmentation, category = annotation.get("segmentation"), self._category(annotation, image)
            if self.normalised:
                segmentation = shapes.scaled(segmentation, image.width, image.height)
                if box and max(box) <= 1.05:
                    box = box[0] * image.width, box[1] * image.height, box[2] * image.width, box[3] * image.height
            crowd, ignore = self._flag(annotation, "iscrowd"), category is None or self._ignores(annotation)
            is_made = MODEL_MADE in annotation and annotation[MODEL_MADE] == mask_checksum(segmentation)
            if is_made or segmentation in _NO_MASK:
                image.add_box(IGNORED if category is None else category, box, ignore=crowd or ignore, id=id_)
                continue
            used_box = image.add_segmentation(
                IGNORED if category is None else category, segmentation, box=box, crowd=crowd, ignore=ignore, id=id_
            )
            if used_box is not None and used_box is not box:
                self._report_box(annotation, image)

    def _read_panoptic(self, info: Json, file: File, label: File, annotations: list[Json]) -> None:
        (path, header), (label_path, label_header) = file, label
        if isinstance(path, str) and path == label_path:
            path = UnreadableImage(f"{info['file_name']}: no such file; only its label {label_path} was found.")
        image = self.listing.add_image(path, name=info["file_name"], id=info["id"], header=header)
        if not image:
            return
        try:
            if isinstance(label_header, UnreadableImage):
                raise label_header
            image.set_size((label_header.height, label_header.width), of_pixels=True)
        except UnreadableImage as error:
            image.discard(error)
            return
        entry = image.entry
        entry.label_path, entry.label_name = str(label_path), os.path.basename(str(label_path))
        entry.file_size += label_header.file_size
        segments: dict[int, Annotation] = {}
        for segment in (s for annotation in annotations for s in self._objects(annotation, "segments_info")):
            id_, category = as_integer(segment.get("id")), self._category(segment, image)
            if id_ is None:
                text = "has no whole number as its `id`. It is dropped."
                image.report("segment_without_id", _shown(segment.get("id")), text)
            elif id_ in segments:
                image.report("segment_listed_twice", id_, "is listed twice. The first entry is used.")
            elif category is not None:
                segments[id_] = self._segment(id_, category, segment, image)
        entry.annotations = list(segments.values())
        self._report_split_stuff(image)

    def _segment(self, id_: int, category: int, info: Json, image: ImageLabels) -> Annotation:
        box, entry, position = _stated_box(info), image.entry, self.listing.position(category)
        assert position is not None
        if box is None or min(box) < -1.5 or box[2] > entry.width + 1.5 or box[3] > entry.height + 1.5:
            self._report_box(info, image)
            box = NO_BOX
        role = Role.IGNORED if self._ignores(info) else Role.MASK
        return Annotation(id_, position, self._flag(info, "iscrowd"), box, b"", as_number(info.get("area")), role)

    def _report_split_stuff(self, image: ImageLabels) -> None:
        first: dict[int, int] = {}
        for segment in image.entry.annotations:
            if segment.category in self.stuff and first.setdefault(segment.category, segment.id) != segment.id:
                text = f"is the same stuff as segment {first[segment.category]}. The two are merged."
                image.report("stuff_listed_twice", segment.id, text)

    def _category(self, info: Json, image: ImageLabels) -> int | None:
        id_ = as_integer(info.get("category_id"))
        if id_ is not None and self.listing.position(id_) is not None:
            return id_
        text = f"has `category_id` {_shown(info.get('category_id'))}, which `categories` does not list. It is ignored."
        image.report("unknown_category", _shown(info.get("id")), text)
        return None

    def _flag(self, info: Json, field: str) -> bool:
        return field in info and bool(_flag(info, field, self.file))

    def _ignores(self, info: Json) -> bool:
        """Tell whether `ignore` is set. Some converters set it on every crowd too, and those stay crowds."""
        return "ignore" in info and bool(as_flag(info["ignore"])) and not self._flag(info, "iscrowd")

    def _report_box(self, info: Json, image: ImageLabels) -> None:
        text = f"has `bbox` {info.get('bbox')!r:.60}. Its mask's box is used."
        image.report("bad_box", _shown(info.get("id")), text)

    def _compare_with_pixels(self) -> None:
        """Compare a spread of the images, and all that list the id of void, with their labels' pixels."""
        labelled = [image for image in self.listing.images if image and image.entry.label_path]
        sample = set(spread(labelled, COMPARED_IMAGES))
        chosen = [image for image in labelled if image in sample or any(a.id == 0 for a in image.entry.annotations)]
        for image, result in zip(chosen, read_each(compare_with_pixels, [i.entry for i in chosen]), strict=True):
            if isinstance(result, UnreadableImage):
                image.discard(result)
                continue
            image.entry.annotations, image.entry.compared = result[0], True
            for problem in result[1]:
                self.listing.problems.append(problem)


def _with_headers(paths: list[str | UnreadableImage]) -> list[File]:
    def header(path: str | UnreadableImage) -> Header:
        if isinstance(path, UnreadableImage):
            raise path
        return read_header(path)

    return list(zip(paths, read_each(header, paths), strict=True))


def _is_normalised(annotations: list[Json]) -> bool:
    """Tell whether all polygons lie within the first pixel, or all boxes where there are no masks."""
    points = (point for annotation in annotations for point in shapes.coordinates(annotation.get("segmentation")))
    if all(annotation.get("segmentation") in _NO_MASK for annotation in annotations):
        points = (box[2:] for box in map(_stated_box, annotations) if box)
    largest = 0.0
    for point in points:
        if (largest := max(largest, *point)) > 1.05:  # a converter's points may lie just outside the image
            return False
    return largest > 0


def _shown(value: Any) -> int | str:
    return value if isinstance(value, int) else f"{value!s:.60}"


def _flag(info: Json, field: str, file: Path) -> bool | None:
    value = info.get(field)
    flag = as_flag(value)
    if flag is None and value is not None:
        raise InputError(f"{file}: `{field}` is {value!r:.40} where `id` is {_shown(info.get('id'))}. Write 0 or 1.")
    return flag


def _stated_box(info: Json) -> Box | None:
    """Return the `bbox` as corners, if it is four finite numbers with a positive size."""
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


def home_of(file: Path) -> Path:
    """Return the folder of the data set that a JSON file belongs to."""
    is_apart = file.parent.name.lower() in ("annotations", "annotation", "labels", "gtfine")
    return file.parent.parent if is_apart else file.parent


def _label_folder(source: Source, label_names: list[str], image_names: list[str]) -> Path:
    """Return the folder of a panoptic file's PNGs.

    COCO names it after the file and puts it beside it, and Detectron2 a level up. Failing those, it is the one folder
    of the data set that holds most of them.
    """
    file = source.labels
    usual = [file.with_suffix(""), file.parent.parent / file.stem]
    if named := next((folder for folder in usual if folder.is_dir()), None):
        return named
    wanted = {path_parts(name)[-1] for name in spread(label_names, 200)}
    found = [
        Path(folder)
        for folder, names in walk(home_of(file), depth=4)
        if 2 * len(wanted & {path_parts(name)[-1] for name in names}) > len(wanted)
    ]
    if wanted & {path_parts(name)[-1] for name in image_names}:  # the images have the same names
        found = [folder for folder in found if folder not in source.image_folders]
    if len(found) > 1:
        role, home = role_of(source.name), os.path.commonpath(found)
        found = [folder for folder in found if role_of(str(folder.relative_to(home))) == role]
    if len(found) != 1:
        raise InputError(f"{file}: its label PNGs belong in {usual[0]}, which is missing. Put them there.")
    return found[0]
