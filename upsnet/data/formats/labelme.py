"""labelme, and the tools that share its files, such as AnyLabeling: a JSON file of shapes for each image.

Shapes with one label and one `group_id` are one object, and later shapes lie on top.
"""

import base64
import math
import os
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from pycocotools import mask as coco_mask

from upsnet.data import shapes
from upsnet.data.annotations import ImageLabels, Name
from upsnet.data.filenames import Pattern, folded, name_below, pair
from upsnet.data.formats import curves
from upsnet.data.formats.class_lists import as_name
from upsnet.data.label_images import read_embedded_mask
from upsnet.data.listing import Listing
from upsnet.data.records import IGNORED, NO_BOX, Role, Source
from upsnet.errors import InputError
from upsnet.io.fields import EncodingError, as_flag, as_integer, as_key, as_number, read_json
from upsnet.io.images import IMAGE_SUFFIXES, UnreadableImage, read_header

LINE_WIDTH = 10  # pixels, as in labelme's own converters

_JSON = (".json",)
_VOID, _ERASER = "__ignore__", "_background_"

Json = dict[str, Any]


@dataclass
class _Shape:
    number: int  # its place in the file, from 1
    label: str
    group: tuple[str, str | int]  # the same for the shapes of one object
    segmentation: Any  # in one of COCO's forms
    flags: set[str]
    is_rectangle: bool


def read(source: Source, listing: Listing) -> None:
    listing.ordered = True
    reader = _Reader(listing)
    is_elsewhere = source.labels not in source.image_folders  # the user has named the images' folder
    nearby, lost = [], []
    for files in source.files:
        images, labels = Pattern(files.images), Pattern(files.labels)
        documents = listing.matching(labels, _JSON)
        pairs = pair(images, labels, listing.matching(images, IMAGE_SUFFIXES), documents)
        paths = {name: os.path.normpath(source.root / name) for name in (*pairs.labels, *documents)}
        namesakes = {name: paths[image] for image, names in pairs.labels.items() for name in names}
        nearby += [paths[image] for image in pairs.labels]
        for name in documents:
            file, namesake = paths[name], namesakes.get(name)
            if not (document := reader.document(file)):
                continue
            if is_elsewhere and namesake:
                reader.add(file, document, namesake)
            elif is_elsewhere or not reader.add_nearby(file, document, namesake):
                lost.append((file, document))
    taken = set(reader.paths)
    found = listing.find_images([_written_name(file, document) for file, document in lost]) if lost else []
    for (file, document), path in zip(lost, found, strict=True):
        is_free = path not in taken  # a namesake in another folder, with its own file, is not this file's image
        reader.add(file, document, path if is_free else UnreadableImage(f"{file}: its image is missing."))
    unlabelled = [name_below(path, source.labels) for path in nearby if path not in reader.paths]
    listing.leave_out(unlabelled, "JSON file")
    reader.settle_rectangles()
    if reader.marks_stuff:
        listing.categories[:] = [c._replace(isthing=not reader.is_stuff(c.name)) for c in listing.categories]


class _Reader:
    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self.paths: set[str | UnreadableImage] = set()  # of the images so far
        self.votes: Counter[tuple[str, bool]] = Counter()  # objects, by label and by whether they are flagged as stuff
        self.marks_stuff = False  # some shape has the flag `stuff`, set or not
        self.kinds: set[bool] = set()  # whether each shape so far is a rectangle that may be an object's box

    def document(self, file: str) -> Json | None:
        """Parse a file. Return None for one of another kind, and for a damaged one, which costs its image."""
        self.listing.watch(file)
        try:
            document = read_json(Path(file), self.listing.encoding)
            if not isinstance(document, dict) or not document.keys() & {"shapes", "imagePath"}:
                return None
            listed = document.get("shapes")
            if not isinstance(listed, list) or not all(isinstance(shape, dict) for shape in listed):
                raise InputError(f"{file}: `shapes` must be a list of objects. Save it again in labelme.")
        except EncodingError:
            raise
        except InputError as error:
            self.listing.skip_image(os.path.basename(file), str(error))
            return None
        return document

    def add_nearby(self, file: str, document: Json, namesake: str | None) -> bool:
        """Add the image if it is beside the file, at its `imagePath`, or embedded. Returns whether it is."""
        written = os.path.normpath(os.path.join(os.path.dirname(file), _written_name(file, document)))
        path = written if os.path.isfile(written) else None
        if namesake and (path is None or _stem(path) != _stem(namesake)):  # the two were renamed or copied together
            if path:
                text = f"`imagePath` names {os.path.basename(path)}, but the image of this file's own name is used."
                self.listing.report("other_image_named", file, text)
            path = namesake
        embedded = _decoded(document.get("imageData"))
        if embedded and not (path and _fits(path, _size(document))):
            self.add(file, document, os.path.splitext(file)[0] + os.path.splitext(path or written)[1], embedded)
        elif path:
            self.add(file, document, path)
        return bool(path or embedded)

    def add(self, file: str, document: Json, path: str | UnreadableImage, content: bytes | None = None) -> None:
        top = self.listing.source.labels
        name = name_below(os.path.splitext(file)[0], top) + (os.path.splitext(path)[1] if isinstance(path, str) else "")
        self.paths.add(path)
        image = self.listing.add_image(path, name=name, size=_size(document), label_file=file, content=content)
        drawn = [self._shape(image, number, shape) for number, shape in enumerate(document["shapes"], 1) if image]
        if image:
            usable = self._without_boxes([shape for shape in drawn if shape], image)
            flagged = {shape.group for shape in usable if "stuff" in shape.flags}
            self.votes.update((group[0], group in flagged) for group in {shape.group for shape in usable})
            _add_shapes(image, usable)

    def _without_boxes(self, drawn: list[_Shape], image: ImageLabels) -> list[_Shape]:
        """Leave out each rectangle that is the box around other shapes of its label, and so no region itself."""
        outlines = defaultdict(list)
        for shape in drawn if any(shape.is_rectangle for shape in drawn) else ():
            if not shape.is_rectangle and (packed := _packed(shape, image)).shape:
                outlines[shape.group].append(packed.box)
        extents = {group: (*np.min(boxes, 0)[:2], *np.max(boxes, 0)[2:]) for group, boxes in outlines.items()}

        def is_box(shape: _Shape) -> bool:
            box = _packed(shape, image).box
            return any(
                group[0] == shape.label and shapes.box_iou(box, extent) > (0.3 if group == shape.group else 0.6)
                for group, extent in extents.items()
            )

        kept = [shape for shape in drawn if not (shape.is_rectangle and is_box(shape))]
        if len(kept) < len(drawn):
            self.listing.assume("a rectangle around a shape of its own label is that object's box, and is left out")
        self.kinds.update(shape.is_rectangle for shape in kept if shape.label not in (_VOID, _ERASER))
        return kept

    def settle_rectangles(self) -> None:
        """Take rectangles as boxes around objects if the split has no other shapes."""
        if self.kinds == {True} and self.listing.takes_boxes:
            self.listing.assume(
                "rectangles are boxes around objects, as there are no other shapes (`data.masks_from_boxes=null` "
                "fills them)"
            )
            for entry in self.listing.entries:
                entry.annotations = [
                    a._replace(shape=b"", role=Role.BOXED) if a.role == Role.MASK and not a.crowd else a
                    for a in entry.annotations
                ]
            self.listing.ordered = False  # the order of boxes does not say which object is in front
        elif True in self.kinds:
            self.listing.assume("rectangles are filled regions, as labelme reads them, and not boxes around objects")

    def is_stuff(self, label: str) -> bool:
        """Decide by the majority, since a shape keeps its flags when it is given another label."""
        stuff, things = self.votes[label, True], self.votes[label, False]
        if stuff and things:
            self.listing.assume(
                f"`{label}` is {'stuff' if stuff > things else 'a thing'}, as {stuff} of its {stuff + things} objects "
                "have the flag `stuff` (`data.stuff=[a,b]` overrules the flags)"
            )
        return stuff > things

    def _shape(self, image: ImageLabels, number: int, shape: Json) -> _Shape | None:
        kind = as_name(shape.get("shape_type")).lower() or "polygon"
        if kind in ("point", "points"):
            image.report("no_mask", number, "is a point, which has no area. It is dropped.")
            return None
        if shape.get("points") == []:
            image.report("bad_shape", number, "has no `points`, so it draws nothing. It is dropped.")
            return None
        try:
            segmentation = self._segmentation(kind, shape, image.height, image.width)
        except shapes.BadShape as error:  # its place is unknown, so it cannot be ignored
            image.discard(f"{image.file}: shape {number} {error}. Draw it again.")
            return None
        label = as_name(shape.get("label"))
        if not label:
            image.report("unknown_category", number, "has no `label`. It is ignored.")
        written = shape["flags"] if isinstance(shape.get("flags"), dict) else {}
        flags = {flag.lower() for flag, value in written.items() if as_flag(value)}
        self.marks_stuff |= "stuff" in written
        group = label, as_key(shape.get("group_id")) or number
        return _Shape(number, label or _VOID, group, segmentation, flags, kind == "rectangle")

    def _segmentation(self, kind: str, shape: Json, height: int, width: int) -> Any:
        points: Any = shape.get("points")
        if kind in ("polygon", "oriented_rectangle", "rotation") or (kind == "rectangle" and _count(points) == 4):
            if not _count(points):
                raise shapes.BadShape("has no `points`")
            return [[n for point in points for n in (point if _count(point) == 2 else (None, None))]]
        corners = _corners(points)
        (x1, y1), (x2, y2) = corners[0], corners[-1]
        if kind == "rectangle":
            return [[x1, y1, x2, y1, x2, y2, x1, y2]]
        if kind == "circle":
            return [curves.ellipse((x1, y1), (math.dist(corners[0], corners[-1]),) * 2)]
        if kind == "mask":
            mask, origin = read_embedded_mask(_decoded(shape.get("mask"))), (int(min(x1, x2)), int(min(y1, y2)))
        elif kind in ("line", "linestrip"):
            self.listing.assume(f"lines are {LINE_WIDTH} pixels wide, as labelme reads them")
            mask, origin = _stroke(corners, height, width)
        else:
            raise shapes.BadShape(f"has the `shape_type` {kind!r:.40}, which is not read")
        return {"size": [height, width], "counts": shapes.mask_runs(mask, origin, height, width)}


def _add_shapes(image: ImageLabels, drawn: list[_Shape]) -> None:
    """Add each object in the place of its last shape, and whole, so that it shows if `data.drop` takes one above it."""
    if len({shape.group for shape in drawn}) == len(drawn) and all(shape.label != _ERASER for shape in drawn):
        for shape in drawn:
            _add_object(image, [shape], shape.segmentation)
        return
    layers: list[tuple[_Shape, shapes.Packed]] = []
    objects: defaultdict[Any, list[int]] = defaultdict(list)  # the positions of each one's parts in `layers`
    for shape in drawn:
        if (packed := _packed(shape, image)).shape:
            objects[shape.group].append(len(layers))
            layers.append((shape, packed))
        elif shape.label != _ERASER:
            _add_object(image, [shape], shape.segmentation)  # which reports its fault
    boxes = np.reshape([packed.box for _, packed in layers], (-1, 4))
    is_eraser, positions = np.array([shape.label == _ERASER for shape, _ in layers]), np.arange(len(layers))
    for own in sorted(objects.values(), key=max):
        if is_eraser[own[0]]:
            continue
        # Order cannot show an eraser, nor a shape that lies between two parts, so those are cut out.
        is_near = ((boxes[:, :2] <= boxes[own, 2:].max(0)) & (boxes[:, 2:] >= boxes[own, :2].min(0))).all(1)
        involved = np.union1d(own, positions[is_near & (positions > own[0]) & (is_eraser | (positions < own[-1]))])
        parts = [layers[i][0] for i in own]
        if len(involved) == 1:
            _add_object(image, parts, parts[0].segmentation)
        elif rle := _visible([layers[i][1].shape for i in involved], np.isin(involved, own), image.height, image.width):
            _add_object(image, parts, rle)
        else:
            text = "is wholly covered by other shapes. It is neither learnt nor scored."
            image.report("hidden_object", parts[0].number, text)


def _visible(packed: list[bytes], is_part: np.ndarray, height: int, width: int) -> Json | None:
    """Return the RLE of what the parts show when these shapes are painted in order, or None if they are covered."""
    if is_part.all():
        merged = coco_mask.merge([shapes.to_rle(shape, height, width) for shape in packed])
        return {"size": [height, width], "counts": merged["counts"].decode()}
    mask = np.append(False, is_part)[shapes.paint(packed, None, height, width)]
    return {"size": [height, width], "counts": shapes.mask_runs(mask, (0, 0), height, width)} if mask.any() else None


def _add_object(image: ImageLabels, parts: list[_Shape], segmentation: Any) -> None:
    category: Name = IGNORED if parts[0].label == _VOID else parts[0].label
    flags = set().union(*(shape.flags for shape in parts))
    crowd = not flags.isdisjoint({"crowd", "iscrowd"})
    image.add_segmentation(category, segmentation, crowd=crowd, ignore="ignore" in flags, id=parts[0].number)


def _packed(shape: _Shape, image: ImageLabels) -> shapes.Packed:
    """Pack a shape. The result's `shape` is empty if it is faulty."""
    try:
        return shapes.pack(shape.segmentation, None, image.height, image.width)
    except shapes.ShapeTooLarge as error:
        image.discard(f"{image.file}: shape {shape.number} {error}. Simplify it.")
        return shapes.Packed(b"", NO_BOX, [])


def _stroke(corners: list[tuple[float, float]], height: int, width: int) -> tuple[np.ndarray, tuple[int, int]]:
    """Return a line as the crop of a mask, and the crop's top left pixel."""
    points = np.floor(corners).astype(np.int32)
    low = np.clip(points.min(axis=0) - LINE_WIDTH, 0, (width - 1, height - 1))
    high = np.clip(points.max(axis=0) + LINE_WIDTH, low + 1, (width, height))
    mask = np.zeros((high - low)[::-1], np.uint8)
    cv2.polylines(mask, [(points - low).astype(np.int32)], False, (1,), LINE_WIDTH - 1)
    return mask, (int(low[0]), int(low[1]))


def _count(points: Any) -> int:
    return len(points) if isinstance(points, list) else 0


def _corners(points: Any) -> list[tuple[float, float]]:
    corners = []
    point: Any
    for point in points if 2 <= _count(points) <= shapes.MAX_POINTS else [None]:
        x, y = map(as_number, point) if _count(point) == 2 else (None, None)
        if x is None or y is None or max(abs(x), abs(y)) > 1e6:
            raise shapes.BadShape("needs two or more `points` that are pairs of numbers")
        corners.append((x, y))
    return corners


def _written_name(file: str, document: Json) -> str:
    written = document.get("imagePath")
    return written.replace("\\", "/") if isinstance(written, str) and written else f"{Path(file).stem}.jpg"


def _stem(path: str) -> str:
    return folded(Path(path).stem)


def _size(document: Json) -> tuple[int, int] | None:
    height, width = as_integer(document.get("imageHeight")), as_integer(document.get("imageWidth"))
    return (height, width) if height and width else None


def _fits(path: str, size: tuple[int, int] | None) -> bool:
    """Tell whether a file is still the image that was labelled, as far as its size shows."""
    try:
        header = read_header(path)
    except UnreadableImage:
        return False
    return size is None or header.fits(*size)


def _decoded(text: Any) -> bytes:
    """Return the bytes of a base64 field, which are empty if it holds none."""
    try:
        return base64.b64decode(text) if isinstance(text, str) else b""
    except ValueError:
        return b""
