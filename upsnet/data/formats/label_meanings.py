"""Judging what the values of a data set's label images stand for: objects or classes."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from upsnet.data.classes import BACKGROUND
from upsnet.data.formats.class_lists import NamedValue, find_class_list, numbered
from upsnet.data.formats.pairing import CLASS_WORDS, OBJECT_WORDS
from upsnet.data.label_images import number_components
from upsnet.data.label_values import is_flat, is_soft_mask, pixel_kind, read_values
from upsnet.data.listing import Listing, Meaning
from upsnet.data.records import IGNORED, Encoding, read_each
from upsnet.errors import InputError
from upsnet.io.images import UnreadableImage, read_ids
from upsnet.structures.regions import Regions

OBJECT = "object"  # the class of objects that nothing names
JUDGED_IMAGES = 40  # label images, from all the splits, that show what the values stand for

_VOID_VALUES = (255, 65535, -1)
_WHITE = frozenset({255, 0xFFFFFF})  # as a grey value and as a colour
_MANY_CLASSES = 40  # more values than this in one image are objects
_SCATTERED = 0.25  # if over this fraction of the values lie in several places, they are classes
_SPECK = 0.1  # a part smaller than this fraction of its value's pixels is no second place


class Reading(NamedTuple):
    """How to read a label image."""

    meaning: Callable[[int], Meaning]
    parts: bool  # each connected part of a value is a segment
    encoding: Encoding


Readings = Callable[[str], Reading]  # for each file of a data set; it may raise `UnreadableImage`


class _Sample(NamedTuple):
    """One label image."""

    file: str
    kind: str  # see `pixel_kind`
    is_soft: bool
    is_flat: bool
    colors: dict[int, int]  # of each value in it; empty for a grey image
    values: frozenset[int]
    scattered: frozenset[int]  # the values that lie in several places


def judge(listing: Listing, files: Sequence[str], name_words: list[str], homes: list[Path]) -> Readings:
    """Declare the classes of a data set, judging by some of its label images and by the words in their names.

    A list of classes is looked for in `homes`.
    """
    samples = _samples(listing, files)
    named, origin = find_class_list(listing, homes)
    asked = listing.source.settings.label_values
    if any(sample.is_soft for sample in samples) and all(s.is_soft or s.values <= {0, 255} for s in samples):
        listing.assume("the masks are black and white, with edges that compression or resizing has blurred")
        return _binary(listing, named, _WHITE, "binary")
    if 2 * len(blurred := [sample for sample in samples if not sample.is_flat]) > len(samples):
        raise InputError(
            f"{blurred[0].file}: its values change from pixel to pixel, as a photo's do, so they cannot be labels. "
            "Save label images as PNG or TIFF, and resize them only by nearest neighbour."
        )
    encoding = _encoding(samples, named)
    images = [set(s.colors.values()) if encoding == "colors" and s.colors else set(s.values) for s in samples]
    values = set().union(*images) - {0}
    classes = [entry for entry in named if not entry.is_background and not entry.is_void]
    if len(values) <= 1 and len(classes) <= 1 and (asked != "classes" or values != {1}):
        return _binary(listing, named, frozenset(values or {1, *_WHITE}), encoding)
    others = values.difference(_VOID_VALUES)
    void = values.intersection(_VOID_VALUES) if encoding == "values" else set()
    holds_objects, reason = _hold_objects(samples, [image - void for image in images], len(classes), name_words)
    if asked is None:
        other = "classes" if holds_objects else "objects"
        listing.assume(
            f"each value of a label image is one {'object' if holds_objects else 'class'}, as {reason} "
            f"(`data.label_values={other}` if not)"
        )
    if asked == "objects" or (asked is None and holds_objects):
        # 255 is also an object's number, where there are that many or where they are spread over the grey levels.
        has_void = encoding == "values" and 1 in others and max(others) < 200
        is_on_black = all(sample.colors.get(0, 0) == 0 or 0 in sample.colors.values() for sample in samples)
        return _objects(listing, named, has_void, encoding if is_on_black else "values")
    listing.assume(
        "all classes are stuff (`data.stuff=[a,b]` names the stuff, and each connected part of another class is then "
        "an object)"
    )
    if encoding == "colors":
        return _colored_classes(listing, named, origin)
    return _numbered_classes(listing, named, origin, max(others, default=0))


def object_class(listing: Listing, homes: list[Path]) -> str:
    """Declare the one class of a data set's objects."""
    return _declare_object_class(listing, find_class_list(listing, homes)[0])


def _declare_object_class(listing: Listing, named: list[NamedValue], isthing: bool = True) -> str:
    for entries in named, numbered(listing.source.settings.class_names or ()):  # a list of several is of other labels
        names = [entry.name for entry in entries if not entry.is_background and not entry.is_void]
        if len(names) == 1:
            break
    else:
        listing.assume(f"there is one class, called `{OBJECT}` (`data.class_names=NAME` names it)")
    name = names[0] if len(names) == 1 else OBJECT
    listing.add_category(name, 1, isthing)
    return name


def _binary(listing: Listing, named: list[NamedValue], marks: frozenset[int], encoding: Encoding) -> Readings:
    """Masks that mark their pixels with one of `marks`. Only some files were judged, so others may hold more."""
    asked = listing.source.settings.label_values
    is_stuff, is_blurred = asked == "classes", encoding == "binary"
    name = _declare_object_class(listing, named, isthing=not is_stuff)
    if is_stuff:
        listing.add_category(BACKGROUND, 0, isthing=False)
    else:
        listing.assume(
            "each connected part of a mask is one object, as the masks have one value besides 0 "
            "(`data.label_values=classes` makes them stuff)"
        )
    unmarked = BACKGROUND if is_stuff else None

    def reading(file: str) -> Reading:
        is_jpeg = Path(file).suffix.lower() in (".jpg", ".jpeg")
        if (is_blurred and is_jpeg) or (marks & _WHITE and is_soft_mask(file)):
            return Reading(lambda value: name if value else unmarked, True, "binary")
        is_reported = False

        def meaning(value: int) -> Meaning:
            nonlocal is_reported
            if not value:
                return unmarked
            if value in marks or (asked == "objects" and value > 0 and value not in _VOID_VALUES):
                return name
            if not is_reported:
                is_reported = True
                text = (
                    f"holds the value {value}, but the masks were judged to have only 0 and {min(marks)}. Pixels of "
                    "other values are ignored. If they are objects, set `data.label_values=objects`; if they are "
                    "classes, list them in `data.class_names`."
                )
                listing.report("unknown_category", file, text, value)
            return IGNORED

        if is_blurred:
            return Reading(meaning, True, "colors" if pixel_kind(file) == "palette" else "values")
        return Reading(meaning, True, encoding)

    return reading


def _objects(listing: Listing, named: list[NamedValue], has_void: bool, encoding: Encoding) -> Readings:
    name = _declare_object_class(listing, named)

    def meaning(value: int) -> Meaning:
        if has_void and value in _VOID_VALUES:
            listing.assume(f"the value {value} marks pixels to ignore, and no object")
            return IGNORED
        return IGNORED if value < 0 else name if value else None

    return lambda _: Reading(meaning, False, encoding)


def _numbered_classes(listing: Listing, named: list[NamedValue], origin: str, largest: int) -> Readings:
    is_plain_list = [entry.value for entry in named] == list(range(len(named)))
    if named and is_plain_list and not any(entry.is_background or entry.is_void for entry in named):
        if largest == len(named):
            named = [entry._replace(value=entry.value + 1) for entry in named]
        first = f"{named[0].value} is `{named[0].name}`"
        listing.assume(f"the value {first}, by {origin} (a list that begins with `background` counts from 0)")
    if not named:
        listing.assume("0 is background and the classes are called class_1 and so on (`data.class_names` names them)")
    table = {0: NamedValue(0, BACKGROUND)} | {entry.value: entry for entry in named}
    for entry in table.values():
        _declare(listing, entry)

    def meaning(value: int) -> Meaning:
        if table[value].is_void if value in table else value in _VOID_VALUES or value < 0:
            return IGNORED
        if not named:
            listing.add_category(f"class_{value}", value, isthing=False)
        return value

    return lambda _: Reading(meaning, True, "values")


def _colored_classes(listing: Listing, named: list[NamedValue], origin: str) -> Readings:
    table = {entry.packed_color: entry for entry in reversed(named) if entry.color}
    if named and not table:
        raise InputError(
            f"{listing.source.labels}: its label images hold colours, but {origin} gives none. "
            "Put a labelmap.txt beside that folder, with a line `name:R,G,B` for each class."
        )
    if not named:
        listing.assume("black is background and the classes are called by their colours (a labelmap.txt names them)")
    for entry in named:
        _declare(listing, entry)
    report = partial(listing.report, "unknown_category", listing.source.labels)
    unknown = set()

    def meaning(color: int) -> Meaning:
        if color in table:
            return IGNORED if table[color].is_void else table[color].value
        red, green, blue = (color & 0xFFFFFF).to_bytes(3, "little")
        if named and color:
            if color not in unknown:
                unknown.add(color)
                report(f"holds the colour {red},{green},{blue}, which {origin} lacks. Those pixels are ignored.")
            return IGNORED
        name = f"color_{red}_{green}_{blue}" if color else BACKGROUND
        listing.add_category(name, isthing=False, color=(red, green, blue))
        return name

    return lambda _: Reading(meaning, True, "colors")


def _declare(listing: Listing, entry: NamedValue) -> None:
    if not entry.is_void:
        listing.add_category(BACKGROUND if entry.is_background else entry.name, entry.value, False, entry.color)


def _encoding(samples: list[_Sample], named: list[NamedValue]) -> Encoding:
    """Colours count where images have true colours, or their palettes disagree, are listed, or are black and white."""
    pairs = {pair for sample in samples for pair in sample.colors.items()}
    colors = {color for _, color in pairs}
    if any(s.kind == "color" and any(c != (c & 0xFF) * 0x010101 for c in s.colors.values()) for s in samples):
        return "colors"
    is_explained = len(colors) > 1 and colors <= {0, *(entry.packed_color for entry in named)}
    is_explained |= colors == {0, 0xFFFFFF} and len(named) < 2
    palettes_disagree = len({value for value, _ in pairs}) < len(pairs)
    return "colors" if all(s.colors for s in samples) and (is_explained or palettes_disagree) else "values"


def _hold_objects(
    samples: list[_Sample], images: list[set[int]], listed: int, name_words: list[str]
) -> tuple[bool, str]:
    """Whether the values are objects, and the reason. `images` has each sample's values, but for void."""
    filled = [image - {0} for image in images if image - {0}]
    most = max(map(len, filled), default=0)
    if not OBJECT_WORDS.isdisjoint(name_words) or not CLASS_WORDS.isdisjoint(name_words):
        return CLASS_WORDS.isdisjoint(name_words), "their names say so"
    if 1 < listed >= len(set().union(*filled)) - 1:
        return False, "a list names the classes"
    if not any(0 in image for image in images):
        return False, "none has the background value 0"
    scattered = sum(len(sample.scattered - {0, *_VOID_VALUES}) for sample in samples)
    if most > _MANY_CLASSES and scattered < most:
        return True, f"one image has {most} values"
    if scattered > _SCATTERED * sum(map(len, filled)):
        return False, "many values lie in several places"
    if len(filled) > 2 and all(image == filled[0] for image in filled):
        return False, "all images have the same values"
    if 10 * sum(image == set(range(1, len(image) + 1)) for image in filled) >= 9 * len(filled):
        return True, "they count up from 1, each in one place"
    commonest = max(Counter(value for image in filled for value in image).values())
    if commonest <= max(len(filled) / 4, 1) or sum(map(len, filled)) > 5 * len(filled):
        return True, "there are many, each in one place"
    return False, "the same few recur from image to image"


def _samples(listing: Listing, files: Sequence[str]) -> list[_Sample]:
    """An even spread of the files. Blank ones show nothing, so while all are blank the next spread is taken."""
    samples: list[_Sample] = []
    step = -(-len(files) // JUDGED_IMAGES)
    for start in range(step):
        chosen = files[start::step]
        listing.watch(*chosen)
        samples = [sample for sample in read_each(_sample, chosen) if not isinstance(sample, UnreadableImage)]
        if any(sample.values != {0} for sample in samples):
            break
    return samples


def _sample(file: str) -> _Sample:
    kind = pixel_kind(file)
    if is_soft_mask(file):
        return _Sample(file, kind, True, True, {}, frozenset(), frozenset())
    values = read_values(file)
    if not is_flat(values):
        return _Sample(file, kind, False, False, {}, frozenset(), frozenset())
    regions, parts = Regions(values), Regions(number_components(values))
    found = regions.values.tolist()
    colors = {} if kind == "grey" else dict(zip(found, regions.sample(read_ids(file)).tolist(), strict=True))
    owners = np.searchsorted(regions.values, parts.sample(values))
    places = np.bincount(owners[parts.areas > _SPECK * regions.areas[owners]], minlength=len(found))
    return _Sample(file, kind, False, True, colors, frozenset(found), frozenset(regions.values[places != 1].tolist()))
