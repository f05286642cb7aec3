"""What opening a data set refuses, asks about and warns of. All of it is known from the indexes alone."""

import difflib
import logging
import math

import numpy as np

from upsnet.config import DataConfig
from upsnet.data.classes import background_class, fates
from upsnet.data.filenames import folded
from upsnet.data.index import Index
from upsnet.data.records import UNREADABLE
from upsnet.data.selection import may_be_unlabelled
from upsnet.data.split import Part, Split
from upsnet.errors import InputError
from upsnet.structures.categories import VOID, Categories

log = logging.getLogger(__name__)

# Smaller fractions than these are usual, so they are stated without a warning.
_MANY_CROWDS = 0.02  # as in COCO
_MANY_ENCODED_CROWDS = 0.1  # as in Cityscapes, whose label images leave no doubt
_NAMED_COPIES = 10
# A doubt is asked about if it concerns at least so many images or objects, and over this fraction of them.
_SEVERAL, _LARGE_SHARE = 3, 0.1


class Notes(list[str]):
    """The warnings given so far. Each is logged once."""

    def __init__(self, logged: bool = True, asks: bool = False) -> None:
        self.logged, self._asks = logged, asks

    def ask(self, question: str) -> None:
        """Stop with a question that a setting must answer. Under `data.ask=false` it is a warning."""
        if self._asks:
            raise InputError(question)
        self.add(question)

    def add(self, text: str, warn: bool = True) -> None:
        """Log a warning and keep it, or without `warn` only log a line."""
        if self.logged and text not in self:
            log.log(logging.WARNING if warn else logging.INFO, "%s", text)
        if warn and text not in self:
            self.append(text)


def check_classes(part: Part, categories: Categories, config: DataConfig, notes: Notes) -> None:
    """Note the categories that the model has no class for. Ask if they are common, or seem to be its own renamed."""
    index = part.index
    rows = zip(index.usage, part.reading.classes, fates(index, config), strict=True)
    unknown = [i for i, (usage, class_, fate) in enumerate(rows) if usage.segments and class_ == VOID and not fate]
    names = ", ".join(index.categories[i].name for i in unknown[:10])
    segments = sum(index.usage[i].segments for i in unknown)
    if 2 * segments > index.num_masks:
        known = ", ".join(category.name for category in categories.members[:10])
        raise InputError(
            f"{index.labels}: most segments are of classes that the model lacks ({names}), whose own include "
            f"{known}. Classes are matched by name: set `data.rename` or `data.ignore`, or check `data.root`."
        )
    if not unknown:
        return
    found = f"{index.labels}: the model has no class for these, so their pixels are ignored: {names}"
    used = {class_ for class_, usage in zip(part.reading.classes.tolist(), index.usage, strict=True) if usage.segments}
    unused = {folded(category.name): category.name for i, category in enumerate(categories) if i not in used}
    pairs = [
        (name, unused[alike])
        for name in (index.categories[i].name for i in unknown)
        for alike in difflib.get_close_matches(folded(name), unused, n=1, cutoff=0.8)
    ]
    if pairs:
        name, own = pairs[0]
        notes.ask(f"{found}. Set `data.rename={{{name}: {own}}}` if those are one, and else `data.ignore=[{name}]`.")
    elif segments >= _SEVERAL and segments > _LARGE_SHARE * index.num_masks:
        notes.ask(
            f"{found}. They are {segments} of its {index.num_masks} segments. Set `data.rename` if the model calls "
            "them otherwise, or list them in `data.ignore` to score the rest."
        )
    else:
        notes.add(found)


def check_unlabelled(part: Part, notes: Notes) -> None:
    """Ask whether a large share of images without annotations show nothing, or would be learnt so by mistake."""
    names = may_be_unlabelled(part)
    if len(names) > _LARGE_SHARE * len(part.rows):
        (notes.ask if len(names) >= _SEVERAL else notes.add)(
            f"{part.index.labels}: {len(names)} of its {len(part.rows)} images, such as {names[0]}, have no labels, "
            "and the format does not say why. Set `data.skip_empty_images=true` if they are not labelled yet, or "
            "`data.skip_empty_images=false` if they show nothing."
        )


def check_crowds(part: Part, config: DataConfig, notes: Notes) -> None:
    """State how a file's crowd marks are read, unless the config has settled it. Ask if they would cost a class."""
    index, reading, undecided = part.index, part.reading, config.crowds_as_objects is None
    crowds, total = count_crowds(index, reading.classes, reading.num_stuff)
    only_crowds = {
        category.name: usage.crowds
        for category, usage, class_ in zip(index.categories, index.usage, reading.classes, strict=True)
        if class_ >= reading.num_stuff and 0 < usage.crowds == usage.segments
    }
    marked = "have `iscrowd` 1" if index.coco_flags else "are crowds"
    found = f"{index.labels}: {crowds} of {total} things {marked}"
    if crowds and not reading.keep_crowds and undecided:
        notes.add(f"{found}, as CVAT writes masks. Reading them as objects; `data.crowds_as_objects=false` does not.")
    elif crowds and reading.keep_crowds and (only_crowds or undecided):
        lost = f", including every {', '.join(only_crowds)}" if only_crowds else ""
        many = crowds > (_MANY_CROWDS if index.coco_flags else _MANY_ENCODED_CROWDS) * total
        text = f"{found}{lost}. Crowds are not learnt as objects unless `data.crowds_as_objects=true`."
        if undecided and index.coco_flags and max(only_crowds.values(), default=0) >= _SEVERAL:
            notes.ask(f"{text} Set that if they are brushed masks from CVAT, and else `data.crowds_as_objects=false`.")
        else:
            notes.add(text, many or bool(only_crowds))
    if reading.crowd_stuff and undecided:
        names = ", ".join(index.categories[i].name for i in sorted(reading.crowd_stuff))
        count = sum(index.usage[i].crowds for i in reading.crowd_stuff)
        notes.add(
            f"{index.labels}: {count} segments of stuff ({names}) "
            "have `iscrowd` 1. They are learnt, but PQ ignores them unless `data.crowds_as_objects=true`."
        )


def check_unlisted_classes(train: Split, notes: Notes) -> None:
    """Ask about the classes that one of several exports lacks, as it would teach their objects as background.

    A class that is rare in the other exports may be absent by chance, and is only noted.
    """
    table, count = train.segment_table(), len(train.categories)
    images = np.bincount(np.unique(table.image.astype(np.int64) * count + table.classes) % count, minlength=count)
    for part in train.parts:
        known = {*part.reading.classes.tolist(), background_class(train.categories)}
        if lacking := sorted(set(range(count)) - known, key=lambda class_: -images[class_]):
            names = ", ".join(train.categories[class_].name for class_ in lacking[:10])
            text = (
                f"{part.index.labels} lacks classes that another export has: {names}. If its images show any, label "
                "them, set `data.partial=true`, or leave the class out with `data.drop`. If it calls them otherwise, "
                "set `data.rename`."
            )
            expected = images[lacking[0]] * len(part.rows) / max(1, len(train) - len(part.rows))
            if expected >= _SEVERAL:
                notes.ask(f"{text} If they show none, set `data.ask=false`.")
            else:
                notes.add(text)


def note_copies(pairs: list[tuple[str, str]], val: Split, notes: Notes) -> None:
    """Name the validation images that are not scored, each with the training image that it is like."""
    named = "".join(f"\n  {image} is like {original}" for image, original in pairs[:_NAMED_COPIES])
    notes.add(
        f"{len(pairs)} of the {len(val)} images in {val.name} are copies of training images, or neighbouring video "
        f"frames, so they are not scored (`data.copies=scored` scores them):{named}"
        + "\n  `upsnet check-data` lists the others."
        * (len(pairs) > _NAMED_COPIES)
    )


def note_boxes(val: Split, notes: Notes) -> None:
    """Say what a validation split's boxes can be scored by."""
    if count := val.num_boxes():
        outcome = "So it is scored by box AP, and its things have no PQ." if val.has_only_boxes else ""
        outcome = outcome or "They count for box AP. PQ and mask AP are those of the others."
        notes.add(f"{count} objects in {val.name} have a box and no mask. {outcome}")


def count_crowds(index: Index, classes: np.ndarray, num_stuff: int) -> tuple[int, int]:
    """Return how many of a file's things are marked as crowds, and how many things it has."""
    things = [usage for usage, class_ in zip(index.usage, classes, strict=True) if class_ >= num_stuff]
    return sum(usage.crowds for usage in things), sum(usage.segments for usage in things)


def check_images(index: Index, config: DataConfig) -> None:
    """Refuse a file of which too many images cannot be used."""
    lost = index.repairs.get(UNREADABLE, 0)
    total = lost + len(index)
    if not total:
        raise InputError(f"{index.image_folder}: holds no images.")
    if lost > math.ceil(config.max_unreadable * total) or not len(index):
        examples = [problem.message for problem in index.problems() if problem.kind == UNREADABLE][:5]
        remedy = "raise `data.max_unreadable` to go on without them"
        if 2 * lost >= total:
            remedy = "check that the labels belong to these images (`upsnet check-data ROOT --describe FILE.yaml`)"
        if not len(index):
            remedy = "set `data.train_images` and `data.val_images` if the right images are elsewhere"
        raise InputError(
            f"{index.labels}: {lost} of its {total} images cannot be used. Mend them, or {remedy}. "
            "`upsnet check-data` lists them all.\n  " + "\n  ".join(examples)
        )


def check_masks(index: Index, needed: bool) -> None:
    """Refuse a file with no masks, if some are needed or if it was meant to have some."""
    cause = None if index.num_masks else next((p.message for p in index.problems() if p.kind != UNREADABLE), None)
    if not index.num_masks and (needed or cause):
        raise InputError(
            f"{index.labels}: has no usable masks. Export polygons, masks or boxes, or choose another split."
            + (f"\n  {cause}" if cause else "")
        )


def log_repairs(*splits: Split | None) -> None:
    """Log the first faults of each kind that indexing met, and how many more there are."""
    for index in {part.index.path: part.index for split in splits if split for part in split.parts}.values():
        problems = index.problems()
        for kind, count in index.repairs.items():
            messages = [p.message for p in problems if p.kind == kind][: 10 if kind == UNREADABLE else 1]
            if count > len(messages):
                messages[-1] += f" ({count - len(messages)} more like it; `upsnet check-data` lists them.)"
            for message in messages:
                log.warning("Leaving out %s" if kind == UNREADABLE else "%s", message)
