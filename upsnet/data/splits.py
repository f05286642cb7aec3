"""Opening the splits that a config names, with the checks that are cheap enough for every start."""

import logging
import math
from collections import Counter
from dataclasses import replace

import numpy as np

from upsnet.config import DataConfig
from upsnet.data.cache import open_index
from upsnet.data.classes import background_class, derive_classes, match_classes, with_ids_of
from upsnet.data.images import UnreadableImage
from upsnet.data.index import Index
from upsnet.data.labels import Interpretation, Labelled
from upsnet.data.layouts import HOLDOUT, Catalogue
from upsnet.data.records import UNREADABLE, Source
from upsnet.data.split import ImageInfo, Part, Split
from upsnet.errors import InputError
from upsnet.structures import VOID, Categories

__all__ = ["ImageInfo", "Labelled", "Split", "UnreadableImage", "open_training", "open_validation"]

log = logging.getLogger(__name__)


def open_training(config: DataConfig) -> tuple[Split, Split | None]:
    """The training split, and the validation split unless there is none and none can be held out."""
    train, val = training_splits(Catalogue(config))
    _log_repairs(train, val)
    classes = train.categories
    log.info(
        "Data (%s): %d images in %s, %s; %d stuff and %d thing classes",
        *(train.layout, len(train), train.name),
        f"{len(val)} in {val.name}" if val else "no validation split",
        *(classes.num_stuff, classes.num_things),
    )
    return train, val


def training_splits(catalogue: Catalogue) -> tuple[Split, Split | None]:
    """As `open_training`, but leaving the repairs for the caller to report."""
    config, sources, val_sources = catalogue.config, catalogue.training(), catalogue.validation()
    train = _open(catalogue, sources, None)
    if val_sources and (val_sources != sources or config.val_split or config.val_labels):
        val: Split | None = _open(catalogue, val_sources, train.categories, scored=True)
    else:
        train, val = _hold_out(catalogue, sources, train)
    if val is not None and val_sources != sources:
        _warn_of_shared_images(train, val)
    return train, val


def open_validation(config: DataConfig, categories: Categories | None) -> Split:
    """The split to evaluate on, under a model's classes or else its own."""
    catalogue = Catalogue(config)
    if sources := catalogue.validation():
        val: Split | None = _open(catalogue, sources, categories, scored=True)
    else:
        sources = catalogue.training()
        val = _hold_out(catalogue, sources, _open(catalogue, sources, categories))[1]
    if val is None:
        raise InputError(f"{sources[0].labels}: there is no validation split. Name one with `data.val_split`.")
    _log_repairs(val)
    return val


def _open(catalogue: Catalogue, sources: list[Source], classes: Categories | None, scored: bool = False) -> Split:
    """Join sources into a split. With no `classes` given, they come from its own labels."""
    config, name = catalogue.config, "+".join(source.name for source in sources)
    indexes = [open_index(source) for source in sources]
    for index in indexes:
        _check_images(index, config)
        if classes is None or index.repairs.keys() - {UNREADABLE}:
            _check_segments(index)
    if classes is None:
        classes, assumptions = derive_classes(indexes, config)
        if assumptions:
            log.warning("Assuming that %s.", "; and that ".join(assumptions))
    elif len(indexes[0].segments):
        classes = with_ids_of(indexes[0], classes)
    parts = tuple(Part(index, np.arange(len(index)), _interpret(index, classes, config)) for index in indexes)
    for part in parts:
        _check_classes(part, classes)
        _log_crowds(part, classes, config)
    split = Split(name, classes, parts, dict(sum((Counter(index.repairs) for index in indexes), Counter())))
    return _with_instances(split, catalogue, sources) if scored else split


def _interpret(index: Index, categories: Categories, config: DataConfig) -> Interpretation:
    classes = match_classes(index, categories)
    background = background_class(categories)
    drawn = any(usage.segments and class_ == background for usage, class_ in zip(index.usage, classes, strict=True))
    fill = not drawn if config.background is None else config.background
    things = [usage for usage, class_ in zip(index.usage, classes, strict=True) if class_ >= categories.num_stuff]
    # CVAT marks every brushed mask as a crowd. Cityscapes' crowds are beyond doubt.
    mostly_crowds = 2 * sum(usage.crowds for usage in things) > sum(usage.segments for usage in things)
    as_objects = config.crowds_as_objects
    if as_objects is None:
        as_objects = mostly_crowds and index.layout != "cityscapes"
    return Interpretation(classes, categories.num_stuff, background if fill else VOID, not as_objects)


def _with_instances(split: Split, catalogue: Catalogue, sources: list[Source]) -> Split:
    parts = []
    for part, source in zip(split.parts, sources, strict=True):
        if beside := catalogue.instances_beside(source):
            index = open_index(beside)
            reading = _interpret(index, split.categories, catalogue.config)
            part = replace(part, instances=Part(index, np.arange(len(index)), reading))
        parts.append(part)
    return replace(split, parts=tuple(parts))


def _hold_out(catalogue: Catalogue, sources: list[Source], whole: Split) -> tuple[Split, Split | None]:
    """An image's side depends on its name alone, so it stays there when others are added or removed."""
    config = catalogue.config
    hashes = [part.index.images["name_hash"].astype(np.int64) for part in whole.parts]
    distinct = np.unique(np.concatenate(hashes))
    if config.holdout == 0 or len(distinct) < 2:
        if config.val_split == HOLDOUT:
            raise InputError("`data.val_split=holdout` needs `data.holdout` above 0, and at least two images.")
        return whole, None
    limit = np.clip(config.holdout * 2**32, distinct[0] + 1, distinct[-1])  # leaves an image on each side

    def side(held: bool) -> tuple[Part, ...]:
        return tuple(
            replace(p, rows=np.flatnonzero((h < limit) == held)) for p, h in zip(whole.parts, hashes, strict=True)
        )

    val = _with_instances(Split(HOLDOUT, whole.categories, side(held=True), {}), catalogue, sources)
    reason = "" if config.val_split else "There is no validation split. "
    log.info("%sHolding out %d of the %d images in %s (`data.holdout`).", reason, len(val), len(whole), whole.name)
    return replace(whole, parts=side(held=False)), val


def _check_images(index: Index, config: DataConfig) -> None:
    lost = index.repairs.get(UNREADABLE, 0)
    total = lost + len(index)
    if not total:
        raise InputError(f"{index.image_folder}: holds no images.")
    if lost > math.ceil(config.max_unreadable * total) or not len(index):
        examples = [problem.message for problem in index.problems() if problem.kind == UNREADABLE][:5]
        remedy = "raise `data.max_unreadable` to go on without them"
        if not len(index):
            remedy = "set `data.train_images` and `data.val_images` if the right images are elsewhere"
        raise InputError(
            f"{index.labels}: {lost} of its {total} images cannot be used. Mend them, or {remedy}. "
            "`upsnet check-data` lists them all.\n  " + "\n  ".join(examples)
        )


def _check_segments(index: Index) -> None:
    if not len(index.segments):
        cause = next((problem.message for problem in index.problems() if problem.kind != UNREADABLE), None)
        raise InputError(
            f"{index.labels}: has no usable masks. Export polygons or masks, or choose another split."
            + (f"\n  {cause}" if cause else "")
        )


def _check_classes(part: Part, categories: Categories) -> None:
    index = part.index
    unknown = [i for i, usage in enumerate(index.usage) if usage.segments and part.reading.classes[i] == VOID]
    names = ", ".join(index.categories[i].name for i in unknown[:10])
    if 2 * sum(index.usage[i].segments for i in unknown) > len(index.segments):
        known = ", ".join(category.name for category in categories.members[:10])
        raise InputError(
            f"{index.labels}: most segments are of classes that the model lacks ({names}), whose own include {known}. "
            "Classes are matched by name: rename them in `categories`, or check `data.root`."
        )
    if unknown:
        log.warning("%s: the model has no class for these, so their pixels are ignored: %s", index.labels, names)


def _log_crowds(part: Part, categories: Categories, config: DataConfig) -> None:
    index = part.index
    things = {i: usage for i, usage in enumerate(index.usage) if part.reading.classes[i] >= categories.num_stuff}
    crowds, total = sum(u.crowds for u in things.values()), sum(u.segments for u in things.values())
    only_crowds = [index.categories[i].name for i, usage in things.items() if 0 < usage.crowds == usage.segments]
    found = f"{index.labels}: {crowds} of {total} things have `iscrowd` 1"
    if not part.reading.keep_crowds and config.crowds_as_objects is None:
        log.warning(
            "%s, as CVAT writes masks. Reading them as objects; `data.crowds_as_objects=false` does not.", found
        )
    elif part.reading.keep_crowds and (only_crowds or (10 * crowds > total and config.crowds_as_objects is None)):
        lost = f", including every {', '.join(only_crowds)}" if only_crowds else ""
        log.warning("%s%s. Crowds are not learnt as objects unless `data.crowds_as_objects=true`.", found, lost)


def _log_repairs(*splits: Split | None) -> None:
    for index in {part.index.path: part.index for split in splits if split for part in split.parts}.values():
        problems = index.problems()
        for kind, count in index.repairs.items():
            messages = [p.message for p in problems if p.kind == kind][: 10 if kind == UNREADABLE else 1]
            if count > len(messages):
                messages[-1] += f" ({count - len(messages)} more like it; `upsnet check-data` lists them.)"
            for message in messages:
                log.warning("Leaving out %s" if kind == UNREADABLE else "%s", message)


def _warn_of_shared_images(train: Split, val: Split) -> None:
    def files(split: Split) -> np.ndarray:
        images = np.concatenate([part.index.images[part.rows] for part in split.parts])
        return images["file_size"] << 32 | images["name_hash"]

    if shared := int(np.isin(files(val), files(train)).sum()):
        log.warning(
            "%d images of %s have the name and size of one in %s: scores may flatter.", shared, val.name, train.name
        )
