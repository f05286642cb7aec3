"""Pascal VOC: for each image a PNG of classes and, where objects are told apart, a PNG of objects."""

import numpy as np

from upsnet.data.annotations import ImageLabels, Meaning
from upsnet.data.filenames import name_below
from upsnet.data.label_images import pixel_kind, read_values
from upsnet.data.listing import Listing
from upsnet.data.records import BACKGROUND, IGNORED, Encoding, NamedValue, Source
from upsnet.io.images import UnreadableImage, read_ids, size_mismatch
from upsnet.structures.regions import Regions

VOC_CLASSES = (
    *(BACKGROUND, "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable"),
    *("dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
VOID_VALUE = 255

_PNG = (".png",)


def voc_color(value: int) -> tuple[int, int, int]:
    """Return a value's colour in VOC's palette, which deals its bits out to red, green and blue."""
    red, green, blue = (sum((value >> 3 * i + shift & 1) << 7 - i for i in range(8)) for shift in range(3))
    return red, green, blue


def read(source: Source, listing: Listing) -> None:
    paired, objects = listing.paired(_PNG), listing.paired(_PNG, objects=True)
    is_labelled = any(paired.values())  # VOC's test split is not
    names = {path: name_below(path, listing.image_folder) for path in paired}
    if not source.only:
        listing.leave_out([names[path] for path, labels in paired.items() if not labels], "PNG of classes")
    reader = _Reader(listing)
    for path, labels in paired.items():
        if not labels and is_labelled and source.only:
            listing.skip_image(names[path], f"{source.only}: {names[path]} has no PNG in {source.labels}.")
        elif (labels or not is_labelled) and (image := listing.add_image(path, name=names[path])) and labels:
            try:
                reader.add_labels(image, labels[0].path, next((file.path for file in objects.get(path, ())), None))
            except UnreadableImage as error:
                image.discard(error)
    reader.finish()


class _Reader:
    def __init__(self, listing: Listing) -> None:
        self.listing, named = listing, list(listing.source.classes)
        self.has_own_colors = any(entry.color for entry in named)
        named = [entry._replace(color=entry.color or voc_color(entry.value % 256)) for entry in named]
        void = NamedValue(VOID_VALUE, "void", voc_color(VOID_VALUE))
        self.tables: dict[Encoding, dict[int | None, NamedValue]] = {
            "values": {entry.value: entry for entry in (void, *named)},
            "colors": {entry.packed_color: entry for entry in (void, *reversed(named))},
        }
        for entry in named:
            if not entry.is_void and not entry.is_background:
                listing.add_category(entry.name, entry.value, color=entry.color)
        self.things: set[int] = set()  # the classes that have objects
        self.present: set[int] = set()
        self.class_maps = 0  # images with no PNG of objects

    def add_labels(self, image: ImageLabels, class_file: str, object_file: str | None) -> None:
        self.listing.watch(class_file, *filter(None, [object_file]))
        encoding, values = self._read_classes(class_file)
        image.set_size((values.shape[0], values.shape[1]), of_pixels=True)
        regions, table = Regions(values), self.tables[encoding]
        entries = [table.get(value) for value in regions.values.tolist()]
        for value, entry in zip(regions.values.tolist(), entries, strict=True):
            if entry is None:
                shown = value if encoding == "values" else ",".join(map(str, value.to_bytes(3, "little")))
                text = f"holds {shown}, which the list of classes lacks. Those pixels are ignored."
                self.listing.report("unknown_category", class_file, text, shown)
        ids = [entry.value if entry and not entry.is_void and not entry.is_background else None for entry in entries]
        self.present.update(id_ for id_ in ids if id_ is not None)
        covered: set[int] = set()  # the classes whose pixels all lie under this image's masks
        if object_file:
            positions = regions.relabel(np.array([0 if id_ is None else i for i, id_ in enumerate(ids, 1)]))
            covered = self._add_objects(image, object_file, positions, ids)
        else:
            self.class_maps += 1

        def meaning(value: int) -> Meaning:  # asked once every image has been added
            entry = table.get(value)
            if entry and entry.value in covered:
                return None  # which shows where `data.drop` takes the objects away
            if entry is None or entry.is_void or (object_file and entry.value in self.things):
                return IGNORED  # a thing's pixels here are of no known object
            if entry.is_background:
                return BACKGROUND if self.present - self.things else None
            return entry.value

        image.add_label_image(class_file, meaning, components=not object_file, encoding=encoding)

    def finish(self) -> None:
        listing, stuff = self.listing, self.present - self.things
        listing.categories[:] = [
            category._replace(isthing=bool(self.things) and category.id not in stuff) for category in listing.categories
        ]
        if stuff:
            background = next((e.value for e in self.tables["values"].values() if e.is_background), None)
            if background is not None:
                listing.add_category(BACKGROUND, background, isthing=False)
            listing.assume(
                "classes with no objects in SegmentationObject are stuff "
                "(`data.stuff=[a,b]` names the stuff, and each connected part of another class is then an object)"
            )
        if self.things and self.class_maps:
            listing.assume(f"in the {self.class_maps} images with no PNG of objects, each connected part is an object")

    def _read_classes(self, file: str) -> tuple[Encoding, np.ndarray]:
        """A palette's indices are the classes, unless the list of classes has colours that explain all of it."""
        kind = pixel_kind(file)
        if kind == "color" or (kind == "palette" and self.has_own_colors):
            colors = read_ids(file)
            found = Regions(colors).values
            if all(color in self.tables["colors"] for color in found.tolist()):
                return "colors", colors
            if kind == "color" and not np.array_equal(found, (found & 0xFF) * 0x010101):  # not grey saved as colour
                return "colors", colors
        return "values", read_values(file)

    def _add_objects(self, image: ImageLabels, file: str, positions: np.ndarray, ids: list[int | None]) -> set[int]:
        """Add the objects, ignore the other pixels of their classes, and return those classes.

        `positions` [H, W] holds `i + 1` on the pixels of the class `ids[i]`, and 0 on background and void.
        """
        numbers = read_values(file)
        if numbers.shape != positions.shape:
            raise size_mismatch(file, positions.shape, numbers.shape)
        is_object = (numbers != 0) & (positions != 0)
        if pixel_kind(file) != "color":
            is_object &= numbers != VOID_VALUE
        pairs = np.where(is_object, numbers.astype(np.int64) << 32 | positions, 0)  # some tools number within a class
        regions, found = Regions(pairs), set()
        for pair, (x1, y1, x2, y2) in zip(regions.values.tolist(), regions.boxes.astype(int).tolist(), strict=True):
            if pair and (id_ := ids[(pair & 0xFFFFFFFF) - 1]) is not None:
                found.add(id_)
                image.add_mask(id_, pairs[y1:y2, x1:x2] == pair, origin=(x1, y1), id=pair >> 32)
        left = np.array([False, *(id_ in found for id_ in ids)])[positions] & ~is_object
        if left.any():
            image.add_mask(IGNORED, left)
        self.things |= found
        return found
