"""Label images: for each image an image whose values are objects or classes, or a mask for each class or object."""

from collections.abc import Callable

from upsnet.data.annotations import ImageLabels, Meaning
from upsnet.data.filenames import name_below, suffix_of
from upsnet.data.formats.class_lists import NearestLists
from upsnet.data.label_images import JPEG_SUFFIXES, LABEL_SUFFIXES, is_soft_mask, pixel_kind
from upsnet.data.listing import LabelFile, Listing
from upsnet.data.records import AUTO, BACKGROUND, IGNORE, IGNORED, UNDECIDED, Encoding, NamedValue, Source, read_each
from upsnet.errors import InputError
from upsnet.io.images import UnreadableImage

WHITE = frozenset({255, 0xFFFFFF})  # as a grey value and as a colour


def auto_named(value: int, pixels: Encoding) -> NamedValue:
    """Return the class of a value or a packed colour that no list names."""
    if pixels != "colors":
        return NamedValue(value, f"class_{value}")
    red, green, blue = (value & 0xFFFFFF).to_bytes(3, "little")
    return NamedValue(value, f"color_{red}_{green}_{blue}" if value else BACKGROUND, (red, green, blue))


def key_of(entry: NamedValue, pixels: Encoding) -> int | None:
    """Return what the pixels of a class decode to."""
    return entry.packed_color if pixels == "colors" else entry.value


def read(source: Source, listing: Listing) -> None:
    paired = listing.paired(LABEL_SUFFIXES)
    names = {path: name_below(path, listing.image_folder) for path in paired}
    listing.leave_out([names[path] for path, labels in paired.items() if not labels], "label image")
    labelled = {path: labels for path, labels in paired.items() if labels}
    reader = _Reader(listing)
    has_several = source.label_values == "parts" and any(len(labels) > 1 for labels in labelled.values())
    if (
        source.label_values == "files"
        or has_several
        or any(label.category for labels in labelled.values() for label in labels)
    ):
        for path, labels in labelled.items():
            reader.add_masks(listing.add_image(path, name=names[path]), labels)
        return
    encodings = read_each(reader.encoding_of, [labels[0].path for labels in labelled.values()])
    for (path, (label, *others)), encoding in zip(labelled.items(), encodings, strict=True):
        image = listing.add_image(path, name=names[path])
        if others:
            image.discard(f"{path}: both {label.path} and {others[0].path} could be its label. Keep one.")
        elif isinstance(encoding, UnreadableImage):
            listing.watch(label.path)
            image.discard(encoding)
        elif image:
            image.entry.ground = min(reader.ground, 1) if encoding == "binary" else reader.ground
            meaning = reader.meanings(label.path, encoding, image.entry.ground)
            image.add_label_image(label.path, meaning, components=source.label_values != "objects", encoding=encoding)
            image.entry.parted = source.label_values == "parts" and not source.stuff


class _Reader:
    def __init__(self, listing: Listing) -> None:
        self.listing, self.source, self.lists = listing, listing.source, NearestLists(listing)
        source = self.source
        self.has_classes = source.label_values == "classes"
        self.table = {key_of(entry, source.pixels): entry for entry in reversed(source.classes)}
        grounds = [key or 0 for key, entry in self.table.items() if entry.is_background]
        self.ground = min(grounds, default=0)
        self.ids = {entry.name: entry.value for entry in reversed(source.classes)}  # values of one name are one class
        if self.has_classes:
            for entry in source.classes:
                if not entry.is_void and not self._is_made_up(entry) and self.ids[entry.name] == entry.value:
                    listing.add_category(
                        BACKGROUND if entry.is_background else entry.name, entry.value, False, entry.color
                    )
            return
        names = [entry.name for entry in source.classes if entry.is_class] + [files.category for files in source.files]
        names += [source.other_values] * (source.other_values not in (IGNORE, AUTO, UNDECIDED))
        for id_, name in enumerate(dict.fromkeys(filter(None, names)), 1):
            listing.add_category(name, id_, isthing=True)
        if BACKGROUND in (source.stuff or ()):
            listing.add_category(BACKGROUND, 0, isthing=False)

    def encoding_of(self, file: str) -> Encoding:
        """Return how to decode a file. Among black and white masks, one with blurred edges is cut at mid-grey."""
        pixels = self.source.pixels
        if pixels == "binary":
            is_cut = suffix_of(file) in JPEG_SUFFIXES or pixel_kind(file) == "palette" or is_soft_mask(file)
            return "binary" if is_cut else "values"
        is_binary = self.source.label_values == "parts" and not WHITE.isdisjoint(self.table)
        return "binary" if is_binary and is_soft_mask(file) else pixels

    def add_masks(self, image: ImageLabels, labels: list[LabelFile]) -> None:
        source = self.source
        default = next((entry.name for entry in source.classes if entry.is_class), source.other_values)
        for label in labels:
            entry = NamedValue(0, label.category or default)
            if entry.is_class:
                self.listing.add_category(entry.name, isthing=not self.has_classes)
            if not entry.is_background:
                category = IGNORED if entry.is_void else entry.name
                image.add_mask_file(category, label.path, ground=self.ground, parts=source.label_values != "files")

    def meanings(self, file: str, encoding: Encoding, ground: int) -> Callable[[int], Meaning]:
        """Return the function that gives the meaning of each value in a file, where `ground` and 0 are swapped."""
        source, table, is_reported, previous = self.source, self.table, False, 0
        if source.class_list:
            own = self.lists.of(file)
            first = int(source.pixels != "colors" and all(entry.is_class and entry.value < len(own) for entry in own))
            table = table | {key_of(entry._replace(value=entry.value + first), source.pixels): entry for entry in own}

        def meaning(value: int) -> Meaning:
            nonlocal is_reported, previous
            value = {0: ground, ground: 0}.get(value, value)
            if encoding == "binary" and value:
                value = next((white for white in WHITE if white in table), 255)
            entry, counts_on, previous = (
                table.get(value),
                value == previous + 1,
                value,
            )  # values come in ascending order
            if entry and entry.is_void and value in (255, 65535) and source.label_values == "objects":
                if counts_on:  # this image has that many objects
                    return source.other_values
                self.listing.assume(f"the value {value} marks pixels to ignore, and no object")
            if entry is None and value > 0 and source.other_values in (IGNORE, UNDECIDED) and not is_reported:
                is_reported = True
                shown = f'"#{value.to_bytes(3, "little").hex()}"' if encoding == "colors" else value
                text = (
                    f"holds the value {shown}, which is no known class. Add the line `{shown}: NAME` or `{shown}: "
                    "ignore` under `classes` in the description, which `upsnet check-data --describe` writes. If "
                    "the values are objects, set `data.label_values=objects`."
                )
                if source.other_values == UNDECIDED:
                    raise InputError(f"{file}: {text}")
                self.listing.report("unknown_category", file, f"{text} Until then those pixels are ignored.", value)
            if entry is None and value >= 0:
                is_auto = source.other_values == AUTO or (not value and source.pixels == "colors")
                name = source.other_values if value else BACKGROUND
                entry = auto_named(value, source.pixels) if is_auto else NamedValue(value, name)
            return IGNORED if entry is None or entry.is_void else self._category(entry)

        return meaning

    def _category(self, entry: NamedValue) -> Meaning:
        source, name = self.source, BACKGROUND if entry.is_background else entry.name
        if not self.has_classes:
            return None if entry.is_background and BACKGROUND not in (source.stuff or ()) else name
        is_listed = entry in source.classes and not self._is_made_up(entry)
        has_id = is_listed or (source.pixels != "colors" and not source.class_list)
        id_ = self.ids[entry.name] if is_listed else entry.value
        self.listing.add_category(name, id_ if has_id else None, False, entry.color)
        return id_ if has_id else name

    def _is_made_up(self, entry: NamedValue) -> bool:
        """Tell whether a class is named after its value. Such a class is declared only where it occurs."""
        pixels = self.source.pixels
        is_ground = entry.is_background and pixels == "colors" and self.source.other_values == AUTO
        return is_ground or entry.name == auto_named(key_of(entry, pixels) or 0, pixels).name != BACKGROUND
