"""Judging what the values in a data set's label images stand for, from a spread of them across all the splits."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from upsnet.data.discovery.class_names import ClassNames, find_class_names
from upsnet.data.discovery.label_kinds import are_versions
from upsnet.data.discovery.label_samples import LabelSample, sample_labels
from upsnet.data.discovery.pairing import own_words
from upsnet.data.discovery.tree import CLASS_WORDS, OBJECT_WORDS, Tree
from upsnet.data.filenames import suffix_of
from upsnet.data.formats.class_lists import numbered
from upsnet.data.formats.image_pairs import WHITE, auto_named
from upsnet.data.formats.voc import VOC_CLASSES, VOID_VALUE
from upsnet.data.label_images import (
    JPEG_SUFFIXES,
)
from upsnet.data.records import AUTO, BACKGROUND, IGNORE, UNDECIDED, Encoding, NamedValue, Source

OBJECT = "object"  # the class of objects that nothing names

_VOID_VALUES = (255, 65535)
_MANY_CLASSES = 40  # more values than this in one image are objects
_SCATTERED = 0.25  # if over this fraction of the values lie in several places, they are classes
_RESAVE = "Save label images as PNG or TIFF, and resize them only by nearest neighbour."


def judge_label_images(tree: Tree, sources: Sequence[Source]) -> dict[str, Any]:
    """Return the fields of `Source` that say how these splits' label images are read."""
    labelled = [labels for source in sources for labels in tree.labelled(source)]
    samples = sample_labels([labels[0] for labels in labelled])
    used = {value for sample in samples for value in sample.areas} - {0, *_VOID_VALUES}
    judge = _Judge(tree, samples, find_class_names(tree, sources, used))
    files = [each for source in sources for each in source.files]
    has_classes = any(each.category or "{class}" in each.labels for each in files)
    by_pattern = [tree.pairs(source, each).labels for source in sources for each in source.files]
    is_free = any(each.labels.rpartition("/")[2].startswith("*.") for each in files)
    has_several = any(
        len(labels) > 1 for labels in ([x for p in by_pattern for x in p.values()] if has_classes else labelled)
    )
    if has_several and not has_classes and are_versions(labelled):
        first, second = next(labels for labels in labelled if len(labels) > 1)[:2]
        judge.ask(f"{first} and {second} mark nearly the same pixels. They may be two objects, or two versions of one.")
    is_per_object = is_free or (has_several and not any("{class}" in each.labels for each in files))
    if has_classes or is_per_object:
        # A few further files beside each image's one mask do not make that mask one object.
        are_few = not is_free and not has_classes and 2 * sum(len(labels) > 1 for labels in labelled) < len(labelled)
        reading = judge.masks(is_per_object and not (are_few and "{number}" not in files[0].labels), has_classes)
    else:
        reading = judge.label_images(own_words(*files[0][1::-1]))
    total = max(judge.areas.total(), 1)
    shares = tuple((value, area / total) for value, area in sorted(judge.areas.items()))
    return reading | {"shares": shares, "notes": tuple(judge.notes), "question": judge.question}


def with_shares(tree: Tree, source: Source) -> Source:
    """Add the pixel shares to a split whose values a description gives."""
    samples = sample_labels([labels[0] for labels in tree.labelled(source)], few=True)
    areas = sum(((s.by_color() if source.pixels == "colors" else s).areas for s in samples), Counter[int]())
    return replace(source, shares=tuple((value, area / areas.total()) for value, area in sorted(areas.items())))


def judge_voc(tree: Tree, sources: Sequence[Source]) -> dict[str, Any]:
    """Return the fields of `Source` that name the classes of Pascal VOC's layout."""
    samples = sample_labels([labels[0] for source in sources for labels in tree.labelled(source)], few=True)
    values = {value for sample in samples for value in sample.areas} - {0}
    names = find_class_names(tree, sources, values - {VOID_VALUE})
    named, notes = list(names.classes), list(names.notes)
    are_maps = all(sample.kind == "grey" for sample in samples) and not any(f.objects for s in sources for f in s.files)
    is_binary = (
        VOID_VALUE in values
        and all(len(sample.areas.keys() - {0}) < 2 for sample in samples)
        and values <= {1, VOID_VALUE}
    )
    has_levels = min(values, default=0) > max(len(named or VOC_CLASSES), 15) and values.isdisjoint(
        entry.value for entry in named
    )
    if are_maps and (is_binary or has_levels):  # only the folders' names are VOC's
        return judge_label_images(tree, sources) | {"format": "label-images"}
    if values == {VOID_VALUE} and len(classes := [entry for entry in named if entry.is_class]) <= 1:
        name = classes[0].name if classes else OBJECT
        named = [NamedValue(0, BACKGROUND), NamedValue(VOID_VALUE, name)]
        notes.append(f"the value 255 is the class `{name}`, as the masks hold no other")
    elif not named:
        named = numbered(VOC_CLASSES)
        notes.append("the classes are Pascal VOC's twenty (a labelmap.txt or `data.class_names` gives others)")
    elif named[0].is_class and [entry.value for entry in named] == list(range(len(named))):
        # Datumaro numbers the background 0 wherever its list has it, and adds one to a list that has none.
        if not any(entry.is_background for entry in named):
            notes.append(
                f"the value 0 is background and 1 is `{named[0].name}`, as the list of classes lacks the first"
            )
            named.append(NamedValue(0, BACKGROUND))
        named = [entry._replace(value=i) for i, entry in enumerate(sorted(named, key=lambda e: not e.is_background))]
    return {
        "classes": tuple(named),
        "notes": tuple(notes),
        "question": names.question
        or (_about_interpolation(samples) if all(s.kind != "color" for s in samples) else ""),
    }


class _Judge:
    def __init__(self, tree: Tree, samples: list[LabelSample], names: ClassNames) -> None:
        self.names, self.named, self.settings = names, list(names.classes), tree.settings
        self.notes, self.question = list(names.notes), names.question
        self.pixels = _encoding(samples, self.named)
        self.samples = [sample.by_color() for sample in samples] if self.pixels == "colors" else samples
        self.areas = self._total("areas")
        self.ground = 0

    def ask(self, question: str) -> None:
        self.question = self.question or question

    def masks(self, is_per_object: bool, has_classes: bool) -> dict[str, Any]:
        """Judge files that each hold the mask of one object or of one class."""
        self.pixels = "values"
        if self.areas.keys() <= {0, 1, *WHITE}:
            self._find_ground(set())
        unit = "each of an image's mask files" if is_per_object else "each connected part of a mask"
        is_stuff = has_classes and self.settings.label_values == "classes"
        self.notes += [f"{unit} is one object" + " (`data.stuff=[a,b]` names stuff)" * has_classes] * (not is_stuff)
        self.areas = Counter()
        return {
            "label_values": "classes" if is_stuff else "files" if is_per_object else "parts",
            "classes": (NamedValue(self.ground, BACKGROUND),),
            "other_values": IGNORE if has_classes else self._object_class(),
        }

    def label_images(self, name_words: list[str]) -> dict[str, Any]:
        """Judge files that each hold all the labels of an image."""
        samples, asked = self.samples, self.settings.label_values
        classes = [entry for entry in self.named if entry.is_class]
        soft = [sample for sample in samples if sample.is_soft]
        if soft and 0 < max(sample.brightest for sample in samples) < 32:
            self.ask(f"{soft[0].file}: JPEG compression has damaged these small class numbers. {_RESAVE}")
        if soft and all(sample.is_soft or sample.areas.keys() <= {0, *WHITE} for sample in samples):
            self.notes.append("the masks are black and white, with edges that compression or resizing has blurred")
            self.pixels = "binary"
            self._find_ground(set())
            return self._parts({0, 255} - {self.ground}, set())
        if 2 * len(rough := [sample for sample in samples if not sample.is_flat]) > len(samples):
            is_jpeg = suffix_of(rough[0].file) in JPEG_SUFFIXES
            cause = "as JPEG compression leaves them" if is_jpeg else "as a photo's do"
            self.ask(
                f"{rough[0].file}: its values change from pixel to pixel, {cause}, so they are no labels. {_RESAVE}"
            )
        declared = {sample.no_data for sample in samples if sample.no_data is not None} - {e.value for e in classes}
        self._find_ground(declared - {0})
        if declared & {0} and self.ground == 0 and (len(self.areas) < 3 or 2 * self._border_share(0) > 1):
            declared.remove(0)  # tools that burn polygons into a raster declare its background as no data
        marks = {value for value in self.areas if value >= 0} - {self.ground} - declared
        declared, marks = (declared, marks) if marks else (set(), declared & self.areas.keys())
        if declared & self.areas.keys():
            self.notes.append(f"the value {max(declared)} marks pixels to ignore, as the files declare it as no data")
        void = declared | (self._void(marks, classes) if self.pixels == "values" else set())
        images = [sample.areas.keys() & marks for sample in samples]
        is_binary = len(marks) <= 1 or (marks <= {1, *_VOID_VALUES} and all(len(image) < 2 for image in images))
        is_trimmed = len(marks - void) == 1 and max(marks - void) == 255  # a mask with a rim to ignore
        if (
            (is_binary or is_trimmed)
            and len(classes) <= 1
            and not self.names.file_name
            and (asked != "classes" or marks != {1})
        ):
            return self._parts((marks if is_binary else marks - void) or {1, 255}, declared if is_binary else void)
        holds_objects, reason = self._hold_objects([image - void for image in images], len(classes), name_words)
        if asked is None:
            unit, other = ("object", "classes") if holds_objects else ("class", "objects")
            self.notes.append(
                f"each value of a label image is one {unit}, as {reason} (`data.label_values={other}` if not)"
            )
        if asked == "objects" or (asked is None and holds_objects):
            return self._objects(marks, declared)
        return self._classes(marks - void, void)

    def _total(self, name: str) -> Counter[int]:
        total = Counter[int]()
        for sample in self.samples:
            total.update(getattr(sample, name))
        return total

    def _border_share(self, value: int, without: set[int] | None = None) -> float:
        border = self._total("border")
        return border[value] / max(border.total() - sum(border[other] for other in without or ()), 1)

    def _find_ground(self, void: set[int]) -> None:
        """Find the value that surrounds the others: it holds the images' borders, in fewer pieces than the rest."""
        border, parts = self._total("border"), self._total("parts")
        ground = max(border.keys() - void, key=lambda value: (border[value], -value), default=0)
        listed = {
            entry.packed_color if self.pixels == "colors" else entry.value for entry in self.named if entry.is_class
        }
        share, rest = (
            self._border_share(ground, void),
            parts.total() - parts[ground] - sum(parts[value] for value in void),
        )
        is_large = ground in WHITE or ground == 65535 or self.pixels == "colors"
        if (
            ground <= 0
            or not rest
            or (ground in listed and (len(listed) > 1 or any(e.is_background for e in self.named)))
        ):
            return
        if not is_large and len(self.areas.keys() - void) > 2 and 0 in self.areas:
            return  # among class numbers, one that surrounds the others is a class like the rest
        if share >= (0.9 if 0 in self.areas else 0.6) and rest >= parts[ground]:
            self.ground = ground
            if len(self.areas) == 2 or is_large:
                self.notes.append(f"{self._shown(ground)} is the background, as it surrounds the other values")
        elif share > 0.6 and rest > 2 * parts[ground] and len(self.areas) == 2 and 0 in self.areas:
            self.ask(
                f"The masks may be inverted, with black on white: {self._shown(ground)} holds {share:.0%} of their "
                "borders, and 0 lies in many small parts. Under `classes`, call the right one `background`."
            )

    def _void(self, marks: set[int], classes: list[NamedValue]) -> set[int]:
        """Return the values that mark pixels to ignore. 255 does among class numbers, but not among grey levels."""
        rims, others = self._total("rims"), sorted(marks.difference(_VOID_VALUES))
        is_rim = {value: rims[value] > 0.7 * self.areas[value] for value in marks}
        void = set(_VOID_VALUES) - {entry.value for entry in self.named} - {self.ground}
        levels = sorted(marks)
        if len(levels) > 1 and levels[-1] == 65535 and min(b - a for a, b in pairwise([0, *levels])) >= 4096:
            return void - marks
        if marks == {255}:
            return void - marks
        if 255 not in marks & void or not others or is_rim[255]:
            return void
        if (
            min(b - a for a, b in pairwise([0, *others, 255])) >= 16
            and max(others) < 255
            and not {e.value for e in classes} & marks
        ):
            is_band = len(others) == 1 and is_rim[others[0]] and len(classes) < 2
            self.notes += [f"the value {others[0]} marks pixels to ignore, as it lies only on rims"] * is_band
            return void - {255} | (set(others) if is_band else set())
        share = self.areas[255] / self.areas.total()
        is_missing = (
            len(classes) == len(others) + 1 and len(self.samples) > 2 and others == list(range(1, len(classes)))
        )
        is_together = any(255 in sample.areas and sample.areas.keys() & others for sample in self.samples)
        # Void lies between regions or along the image's border. What stands alone may well be a class.
        is_inside = len(self.samples) > 2 and self._border_share(255) < share / 2
        stands_alone = 20 * rims[255] < self.areas[255] > 0.15 * sum(self.areas[value] for value in others)
        is_second = len(others) == 1 and is_together and (is_inside or self.areas[255] > self.areas[others[0]])
        if is_missing or is_second or (is_together and is_inside and stands_alone):
            self.ask(
                f"The value 255 covers {share:.0%} of the pixels, in whole regions. It may be a class, or "
                "mark pixels to "
                "ignore. Under `classes`, give it a name or `ignore`."
            )
        return void

    def _parts(self, marks: set[int], void: set[int]) -> dict[str, Any]:
        asked, name = self.settings.label_values, self._object_class()
        shares = {s.file: s.border[self.ground] / s.border.total() for s in self.samples if len(s.areas) == 2}
        inverted = [file for file, share in shares.items() if share < 0.1]
        if all(abs(share - 0.5) > 0.4 for share in shares.values()) and 0.15 * len(shares) < len(inverted) < len(
            shares
        ):
            self.ask(
                f"{inverted[0]} looks inverted beside {max(shares, key=shares.__getitem__)}: another value "
                "surrounds its "
                "regions. Save all the masks with one background."
            )
        if asked != "classes":
            self.notes.append(
                "each connected part of a mask is one object, as the masks have one value besides the background "
                "(`data.label_values=classes` makes them stuff)"
            )
        if asked == "objects" and self.pixels != "colors":
            void = void | set(_VOID_VALUES) - marks - {self.ground}
        return self._reading("parts", dict.fromkeys(marks, name), void, name if asked == "objects" else UNDECIDED) | {
            "stuff": (name, BACKGROUND) if asked == "classes" else None
        }

    def _objects(self, marks: set[int], void: set[int]) -> dict[str, Any]:
        # 255 is also an object's number, where there are that many or where they are spread over the grey levels.
        others = marks.difference(_VOID_VALUES)
        if self.pixels == "values" and 1 in others and max(others) < 200:
            void = void | set(_VOID_VALUES) - {self.ground}
            self.notes += [f"the value {value} marks pixels to ignore, and no object" for value in void & marks]
        if not self.ground and not all(s.colors.get(0, 0) == 0 or 0 in s.colors.values() for s in self.samples):
            self.pixels = "values"  # a palette without black, whose index 0 is the background
        is_in_pieces = self._total("parts").total() > 2 * sum(len(sample.areas) for sample in self.samples)
        self.ask(_about_interpolation(self.samples) if self.pixels == "values" and is_in_pieces else "")
        name = self._object_class()
        return self._reading("objects", {0: name} if self.ground and 0 in marks else {}, void, name)

    def _classes(self, marks: set[int], void: set[int]) -> dict[str, Any]:
        named, origin = self.named, self.names.origin
        self.notes.append(
            "all classes are stuff (`data.stuff=[a,b]` names the stuff, and each connected part of another "
            "class is then "
            "an object)"
        )
        self.ask(_about_interpolation(self.samples) if self.pixels == "values" else "")
        if self.pixels == "values" and self.ground and self.ground < 255:
            marks, self.ground = marks - {0} | {self.ground}, 0
        coded = [value for value in marks if value >= 1000] if self.pixels == "values" and not named else []
        if (
            len({value // 1000 for value in coded}) < len(coded)
            and all(value % 1000 < 100 for value in coded)
            and not self.settings.label_values
        ):
            self.ask(
                f"Values like {min(coded)} may be 1000 x class + object. Under `classes`, give each its class's name, "
                "and set `label_values: objects`; or set `data.label_values=classes` if each is a class."
            )
        if self.pixels == "colors" and named and not any(entry.color for entry in named):
            self.ask(
                f"The label images hold colours, but {origin} gives none. Put a labelmap.txt beside their folder, with "
                "a line `name:R,G,B` for each class."
            )
        if share := sum(self.areas[value] for value in void.intersection(_VOID_VALUES)) / max(self.areas.total(), 1):
            self.notes.append(
                f"the value {min(void.intersection(_VOID_VALUES, self.areas))} marks pixels to ignore, "
                f"{share:.1%} of them"
            )
        if self.names.file_name:
            return self._reading("classes", {}, void, IGNORE) | {"classes": (), "class_list": self.names.file_name}
        if not named:
            self.notes.append(
                "the classes are called by their colours (a labelmap.txt names them)"
                if self.pixels == "colors"
                else "the classes are called class_1 and so on (`data.class_names` names them)"
            )
            return self._reading(
                "classes",
                {value: auto_named(value, self.pixels).name if value else "class_0" for value in marks},
                void,
                AUTO,
            )
        if self.pixels == "colors":
            ground = [auto_named(self.ground, "colors")._replace(value=len(named), name=BACKGROUND)]
            is_listed = not self.ground or any(e.packed_color == self.ground or e.is_background for e in named)
            return {"label_values": "classes", "pixels": "colors", "classes": (*named, *ground * (not is_listed))}
        named = self._renumbered(named, marks)
        table = {self.ground: NamedValue(self.ground, BACKGROUND)} | {entry.value: entry for entry in named}
        table |= {value: NamedValue(value, IGNORE) for value in sorted(void)}
        is_guessed = named != self.named or all(entry.is_class for entry in named)  # so another value may shift them
        other = UNDECIDED if is_guessed else IGNORE
        return {"label_values": "classes", "classes": tuple(table.values()), "other_values": other}

    def _renumbered(self, named: list[NamedValue], marks: set[int]) -> list[NamedValue]:
        """Give a plain list of names the values in the files: those from 1, or the grey levels in order."""
        classes, origin = [entry for entry in named if entry.is_class], self.names.origin
        if [entry.value for entry in named] != list(range(len(named))):
            return named
        if len(marks) == len(classes) and max(marks, default=0) > len(named) and min(marks) >= 16:
            self.notes.append(
                f"the values {', '.join(map(str, sorted(marks)))} are the classes of {origin}, in its order"
            )
            return [entry._replace(value=value) for entry, value in zip(classes, sorted(marks), strict=True)]
        if self.ground:
            self.ask(f"The value {self.ground} surrounds the others, but {origin} lacks it. Name each under `classes`.")
        if len(classes) == len(named):
            named = [entry._replace(value=entry.value + (max(marks, default=0) == len(named))) for entry in named]
            first = f"{named[0].value} is `{named[0].name}`"
            self.notes.append(f"the value {first}, by {origin} (a list that begins with `background` counts from 0)")
        if marks and marks.isdisjoint(entry.value for entry in named):
            self.ask(f"The label images hold {sorted(marks)[:8]}, which {origin} lacks. Name each under `classes`.")
        return named

    def _reading(self, label_values: str, names: dict[int, str], void: set[int], other: str) -> dict[str, Any]:
        table = {self.ground: BACKGROUND} | dict(sorted(names.items())) | dict.fromkeys(sorted(void - {-1}), IGNORE)
        classes = [NamedValue(value, name) for value, name in table.items()]
        if self.pixels == "colors":
            classes = [NamedValue(i, c.name, auto_named(c.value, "colors").color) for i, c in enumerate(classes)]
        return {"label_values": label_values, "pixels": self.pixels, "classes": tuple(classes), "other_values": other}

    def _object_class(self) -> str:
        for entries in self.named, numbered(self.settings.class_names or ()):  # a list of several is of other labels
            if len(names := [entry.name for entry in entries if entry.is_class]) == 1:
                return names[0]
        if len(self.settings.class_names or ()) > 2:
            self.ask("`data.class_names` names several classes, but these labels are objects of one. Give one name.")
        self.notes.append(f"there is one class, called `{OBJECT}` (`data.class_names=NAME` names it)")
        return OBJECT

    def _shown(self, value: int) -> str:
        is_color = self.pixels == "colors"
        return f"the colour #{value.to_bytes(3, 'little').hex()}" if is_color else f"the value {value}"

    def _hold_objects(self, images: list[set[int]], listed: int, name_words: list[str]) -> tuple[bool, str]:
        """Return whether the values are objects, and the reason. `images` has each sample's marked values."""
        filled = [image for image in images if image]
        most, first = max(map(len, filled), default=0), int(not any(0 in image for image in filled))
        if not OBJECT_WORDS.isdisjoint(name_words) or not CLASS_WORDS.isdisjoint(name_words):
            return CLASS_WORDS.isdisjoint(name_words), "their names say so"
        if self.names.file_name or 1 < listed >= len(set().union(*filled)) - 1:
            return False, "a list names the classes"
        if self.ground not in self.areas:
            return False, "none has a background"
        scattered = sum(s.places[value] != 1 for s, image in zip(self.samples, images, strict=True) for value in image)
        if most > _MANY_CLASSES and scattered < most:
            return True, f"one image has {most} values"
        if scattered > _SCATTERED * sum(map(len, filled)):
            return False, "many values lie in several places"
        if self.pixels == "colors" and self.ground and not scattered and len(set().union(*filled)) > most:
            return True, "the colours change from image to image, each in one place"
        if len(filled) > 2 and all(image == filled[0] for image in filled):
            return False, "all images have the same values"
        if 10 * sum(image == set(range(first, len(image) + first)) for image in filled) >= 9 * len(filled):
            return True, "they count up from 1, each in one place"
        commonest = max(Counter(value for image in filled for value in image).values())
        if commonest <= max(len(filled) / 4, 1) or sum(map(len, filled)) > 5 * len(filled):
            return True, "there are many, each in one place"
        return False, "the same few recur from image to image"


def _about_interpolation(samples: list[LabelSample]) -> str:
    """Return a question if class maps seem to have been resized smoothly, and else nothing."""
    is_rough = 2 * sum(not sample.is_flat for sample in samples) > len(samples)
    if not is_rough and sum(s.ramps for s in samples) <= max(2 * sum(s.steps for s in samples), 20):
        return ""
    return (
        f"{samples[0].file}: the edges of its regions pass through the values in between, as if it was interpolated "
        f"on resizing. Those rims would be learnt as other classes or objects. {_RESAVE}"
    )


def _encoding(samples: list[LabelSample], named: list[NamedValue]) -> Encoding:
    """Colours count where images have true colours, or their palettes disagree, are listed, or are black and white."""
    pairs = {pair for sample in samples for pair in sample.colors.items()}
    colors = {color for _, color in pairs}
    if any(s.kind == "color" and any(c != (c & 0xFF) * 0x010101 for c in s.colors.values()) for s in samples):
        return "colors"
    is_explained = len(colors) > 1 and colors <= {0, *(entry.packed_color for entry in named)}
    is_explained |= colors == {0, 0xFFFFFF} and len(named) < 2
    palettes_disagree = len({value for value, _ in pairs}) < len(pairs)
    return "colors" if all(s.colors for s in samples) and (is_explained or palettes_disagree) else "values"
