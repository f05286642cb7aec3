"""Opening the splits that a config names, with the checks that are cheap enough for every start."""

import copy
import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from upsnet.config import DataConfig
from upsnet.data import checks
from upsnet.data.cache import open_index
from upsnet.data.classes import (
    background_class,
    check_class_keys,
    derive_classes,
    is_background,
    match_classes,
    with_ids_of,
)
from upsnet.data.copies import Copies, find_copies
from upsnet.data.discovery.accounting import omitted_images
from upsnet.data.discovery.catalogue import HOLDOUT, Catalogue
from upsnet.data.index import Index
from upsnet.data.labels import Interpretation
from upsnet.data.records import Source
from upsnet.data.selection import Parts, hold_out, is_empty, training_relatives, without_repeats
from upsnet.data.split import Part, Split
from upsnet.errors import InputError
from upsnet.storage import cache_folder
from upsnet.structures.categories import VOID, Categories

log = logging.getLogger(__name__)


def open_training(config: DataConfig) -> tuple[Split, Split | None]:
    """The training split, and the validation split unless there is none and none can be held out."""
    train, val = Opener(config).training()
    checks.log_repairs(train, val)
    classes = train.categories
    log.info(
        "Data (%s): %d images in %s, %s; %d stuff and %d thing classes",
        *(train.layout, len(train), train.name),
        f"{len(val)} in {val.name}" if val else "no validation split",
        *(classes.num_stuff, classes.num_things),
    )
    return train, val


def open_training_as(config: DataConfig, categories: Categories) -> Split:
    """The training split under a model's classes, with the images that training would hold out.

    It follows a check of the data, so its warnings are left in `Split.notes` and not logged again.
    """
    opener = Opener(config)
    opener.notes = checks.Notes(logged=False)
    return opener.with_notes(opener.join(opener.catalogue.training(), categories))


def open_validation(config: DataConfig, categories: Categories | None, trained: DataConfig | None = None) -> Split:
    """The split to evaluate on, under a model's classes or else its own.

    `trained` is the model's own data. Of a validation split that it was trained on, only the held-out images are given.
    """
    val = Opener(config).validation(categories, trained)
    checks.log_repairs(val)
    return val


def descriptions(config: DataConfig, file: Path) -> dict[Path, str]:
    """Return the description of each export in `data.root` as YAML, by the file that is to hold it."""
    return Catalogue(config).descriptions(file)


class Opener:
    """Makes splits of the sources that a config chooses. It logs what it assumes, and leaves repairs to its caller."""

    def __init__(self, config: DataConfig, afresh: bool = False, cache: Path | None = None) -> None:
        """With `afresh`, no index from an earlier command is trusted. `cache` replaces the usual folder of indexes."""
        self.config, self.catalogue = config, Catalogue(config)
        self._afresh, self._cache = afresh, cache
        self.notes = checks.Notes(asks=config.ask)
        self.unscored: list[tuple[str, str]] = []  # validation images, each with the training image that it is like
        self._holds_out_groups = config.copies == "together"
        self._indexes: dict[str, Index] = {}

    def index(self, source: Source) -> Index:
        if (key := ascii(source)) not in self._indexes:
            self._indexes[key] = open_index(source, self._afresh, self._cache)
        return self._indexes[key]

    def training(self, categories: Categories | None = None) -> tuple[Split, Split | None]:
        """The training and validation splits, under a model's classes or else those of the training labels."""
        config, sources, val_sources = self.config, self.catalogue.training(), self.catalogue.validation()
        if categories is None:
            parted = [name for source in sources for name in source.settings.connected_parts]
            check_class_keys([self.index(source) for source in (*sources, *val_sources)], config, parted)
        self._check_usable(sources, val_sources)
        train = self.join(sources, categories)
        if len(self.catalogue.exports) > 1 and not config.partial:
            checks.check_unlisted_classes(train, self.notes)
        for export in self.catalogue.exports:
            for warning in export.description.warnings:
                self.notes.add(warning)
        self._note_omitted_images([*sources, *val_sources])
        if val_sources and not self._trains_on_validation():
            scored = self._with_instances(self.join(val_sources, train.categories))
            train, val = self._separate(train, scored)
        else:
            train, val = self._hold_out(train)
        if val:
            checks.note_boxes(val, self.notes)
        return self.with_notes(train), val and self.with_notes(val)

    def validation(self, categories: Categories | None, trained: DataConfig | None = None) -> Split:
        if trained:  # any other holdout would contain images that the model has learnt
            self._holds_out_groups = trained.copies == "together"
        if sources := self.catalogue.validation():
            val = self._unseen(self.join(sources, categories), trained)
            if val and (train := self._training_beside(val)):
                val = self._separate(train, val)[1]
        else:
            sources = self.catalogue.training()
            val = self._hold_out(self.join(sources, categories))[1]
        if val is None:
            but = " but for copies of training images, which `data.copies=scored` scores" * bool(self.unscored)
            raise InputError(f"{sources[0].labels}: there is no validation split{but}. Name one with `data.val_split`.")
        checks.note_boxes(val, self.notes)
        return self.with_notes(val)

    def join(self, sources: list[Source], classes: Categories | None) -> Split:
        """Join sources into a split. With no `classes` given, they come from its own labels."""
        config, indexes = self.config, [self.index(source) for source in sources]
        has_masks = any(index.num_masks for index in indexes)
        for index in indexes:
            checks.check_images(index, config)
            checks.check_masks(index, needed=classes is None and not has_masks)
        assumptions = [text for source in sources for text in (*source.notes, *self.index(source).assumptions)]
        if classes is None:
            classes, about_classes = derive_classes(indexes, config)
            assumptions += about_classes
        elif indexes[0].num_masks:
            classes = with_ids_of(indexes[0], classes, config)
        if new := [text for text in dict.fromkeys(assumptions) if all(text not in note for note in self.notes)]:
            self.notes.add(f"Assuming that {'; and that '.join(new)}.")
        parts = tuple(self._part(source, classes) for source in sources)
        for part in parts:
            checks.check_classes(part, classes, config, self.notes)
            checks.check_crowds(part, config, self.notes)
            if part.source.predicted:
                self.notes.add(
                    f"{part.index.labels}: these labels began as a model's predictions, and share its errors."
                )
        repairs = dict(sum((Counter(index.repairs) for index in indexes), Counter()))
        split = Split(
            "+".join(map(self.catalogue.name_of, sources)), classes, parts, repairs, is_partial=config.partial
        )
        return self._without_empty_images(self._without_repeats(split))

    def with_notes(self, split: Split) -> Split:
        return replace(split, notes=tuple(self.notes))

    def _note_omitted_images(self, sources: list[Source]) -> None:
        """Name the images that COCO and Label Studio files omit. Discovery cannot, as it does not parse those."""
        indexes = [self.index(source) for source in sources if source.format in ("coco", "label-studio")]
        opened = {source.name for source in sources}
        others = (s for export in self.catalogue.exports for s in export.description.sources if s.name not in opened)
        folders = {index.image_folder for index in indexes} - {top for s in others for top in s.image_folders[:1]}
        entries = (index.entry(row, with_annotations=False) for index in indexes for row in range(len(index)))
        named = {path for entry in entries for path in (entry.path, entry.label_path or "")}
        named |= {str(index.image_folder / problem.file) for index in indexes for problem in index.problems()}
        for line in omitted_images(sorted(folders), named):
            self.notes.add(f"Not used: {line}.")

    def _trains_on_validation(self) -> bool:
        """Whether training takes the validation split, as it does an export's only one, and holds images out of it."""
        if self.config.val_split or self.config.val_labels:
            return False
        try:
            return self.catalogue.validation() == self.catalogue.training()
        except InputError as error:  # training gives this error itself, and scoring needs no training split
            log.debug("No training split can be chosen: %s", error)
            return False

    def _unseen(self, whole: Split, trained: DataConfig | None) -> Split | None:
        """A validation split without the images that a model of `trained` has learnt, or None if none are left."""
        learnt = self._learnt_labels(trained) if trained and self._trains_on_validation() else set()
        own = tuple(part for part in whole.parts if part.index.identity in learnt)
        if not own:
            return self._with_instances(whole)
        held_out = self._hold_out(replace(whole, parts=own))[1]
        if len(own) == len(whole.parts):
            return held_out
        parts = [*(held_out.parts if held_out else ()), *(part for part in whole.parts if part not in own)]
        return self._with_instances(replace(whole, parts=tuple(sorted(parts, key=lambda part: part.source.export))))

    def _learnt_labels(self, trained: DataConfig) -> set[str]:
        """The identities of the validation splits that training took, by which a copy of one is known too."""
        try:
            opener = self if trained == self.config else Opener(trained, cache=self._cache)
            sources = opener.catalogue.training() if opener._trains_on_validation() else []
            return {opener.index(source).identity for source in sources}
        except InputError as error:
            log.debug("The model's own data cannot be opened: %s", error)
            self.notes.add(
                "The model's training data cannot be opened, so all these images are taken as new to it. If it was "
                "trained on this export, `data.val_split=holdout` scores only those that were held out."
            )
            return set()

    def _check_usable(self, sources: list[Source], val_sources: list[Source]) -> None:
        """Refuse a lone training split of which nothing can be used, naming the way on if another split has masks."""
        if len(sources) == len(val_sources) == 1 and not self.index(sources[0]).num_masks:
            try:
                checks.check_images(self.index(sources[0]), self.config)
                checks.check_masks(self.index(sources[0]), needed=True)
            except InputError as error:
                if not self.index(val_sources[0]).num_masks:
                    raise
                name = val_sources[0].name
                way_on = f"The split `{name}` has masks; `data.train_split={name}` trains on it instead."
                raise InputError(f"{error}\n{way_on}") from error

    def _part(self, source: Source, categories: Categories) -> Part:
        index, background = self.index(source), background_class(categories)
        classes = match_classes(index, categories, self.config)
        listed = list(zip(index.categories, index.usage, classes.tolist(), strict=True))
        drawn = any(usage.segments and class_ == background and is_background(c.name) for c, usage, class_ in listed)
        fill = not drawn if self.config.background is None else self.config.background
        keep_crowds = not self._crowds_are_objects(source, categories)
        # Only a file that tells things from stuff can mean `iscrowd` on stuff.
        means_it = keep_crowds and index.coco_flags and any(category.isthing for category in index.categories)
        crowd_stuff = frozenset(
            i
            for i, (category, usage, class_) in enumerate(listed)
            if means_it and usage.crowds and category.isthing is False and 0 <= class_ < categories.num_stuff
        )
        unlabelled = background if fill else VOID
        reading = Interpretation(classes, categories.num_stuff, unlabelled, keep_crowds, index.ordered, crowd_stuff)
        return Part(source, index, np.arange(len(index)), reading)

    def _crowds_are_objects(self, source: Source, categories: Categories) -> bool:
        """CVAT marks every brushed mask as a crowd. If one split of an export shows that, it holds for the others."""
        if self.config.crowds_as_objects is not None:
            return self.config.crowds_as_objects

        def mostly_crowds(index: Index) -> bool:
            crowds, total = checks.count_crowds(
                index, match_classes(index, categories, self.config), categories.num_stuff
            )
            return index.coco_flags and 2 * crowds > total

        index = self.index(source)
        if not index.coco_flags or not any(usage.crowds for usage in index.usage):
            return False
        if mostly_crowds(index):
            return True
        for choose in (self.catalogue.training, self.catalogue.validation):
            try:
                if any(mostly_crowds(self.index(other)) for other in choose() if other.export == source.export):
                    return True
            except InputError as error:  # a split that is needed gives this error again when it is opened
                log.debug("That split has no say in how crowds are read: %s", error)
        return False

    def _with_instances(self, split: Split) -> Split:
        parts = []
        for part in split.parts:
            beside = self.catalogue.instances_beside(part.source)
            parts.append(replace(part, instances=self._part(beside, split.categories)) if beside else part)
        return replace(split, parts=tuple(parts))

    def _hold_out(self, whole: Split) -> tuple[Split, Split | None]:
        fraction = self.config.holdout
        sides = hold_out(whole, fraction, None)
        if sides and self._holds_out_groups and not (sides := hold_out(whole, fraction, self._copies(whole))):
            self.notes.add(
                f"The images in {whole.name} are all copies of one image or frames of one clip, so none is held out. "
                "Add another clip, or a validation split."
            )
        if sides is None:
            if self.config.val_split == HOLDOUT:
                raise InputError("`data.val_split=holdout` needs `data.holdout` above 0, and two unrelated images.")
            return whole, None
        train, val = sides[0], self._with_instances(Split(HOLDOUT, whole.categories, sides[1].parts, {}))
        reason = "" if self.config.val_split else "There is no validation split. "
        log.info("%sHolding out %d of the %d images in %s (`data.holdout`).", reason, len(val), len(whole), whole.name)
        return train, val if self._holds_out_groups else self._without_copies(val, train)

    def _separate(self, train: Split, val: Split) -> tuple[Split, Split | None]:
        """Keep apart two splits that the user made. If only copies are left to score, hold images out instead."""
        train = self._without_repeats(train, val.parts)
        is_named = self.config.val_split or self.config.val_labels
        if is_named and any(ours.index.path == theirs.index.path for ours in val.parts for theirs in train.parts):
            return train, val  # the user asked to score training images
        unseen = self._without_copies(val, train)
        return self._hold_out(train) if unseen is None and self._holds_out_groups else (train, unseen)

    def _training_beside(self, val: Split) -> Split | None:
        """Return the training split to look for copies in, or None if there is none or no need to look."""
        if self.config.copies == "scored" or not val.labelled or self._trains_on_validation():
            return None
        quiet = copy.copy(self)
        quiet.notes = checks.Notes(logged=False)
        try:
            train = quiet.join(self.catalogue.training(), val.categories)
            return quiet._without_repeats(train, val.parts)
        except InputError as error:  # scoring needs no training split
            log.debug("Copies of training images are not looked for: %s", error)
            return None

    def _without_copies(self, val: Split, train: Split) -> Split | None:
        """Return `val` without the copies and neighbouring frames of training images, or None if nothing is left."""
        if self.config.copies == "scored" or not val.labelled:
            return val
        relatives = training_relatives(len(train), self._copies(train, val))
        if pairs := [
            (str(val.info(i).path), str(train.info(int(relatives[i])).path))
            for i in np.flatnonzero(relatives >= 0).tolist()
        ]:
            checks.note_copies(pairs, val, self.notes)
            self.unscored += pairs
        return val.subset(relatives < 0) or None

    def _copies(self, *splits: Split) -> Copies:
        return find_copies([path for split in splits for path in split.paths()], self._cache or cache_folder())

    def _without_repeats(self, split: Split, taken: Parts = ()) -> Split:
        result = replace(split, parts=without_repeats(split.parts, taken))
        for before, after in zip(split.parts, result.parts, strict=True):
            if lost := len(before.rows) - len(after.rows):
                whose = "validates on" if taken else "has labels for"
                self.notes.add(f"{before.index.labels}: leaving out {lost} images that another export {whose}.")
        if not len(result):
            raise InputError(f"{split.parts[0].index.labels}: all its images are validation images. Add others.")
        return result

    def _without_empty_images(self, split: Split) -> Split:
        skip, empty = self.config.skip_empty_images, [is_empty(part.index)[part.rows] for part in split.parts]
        count = sum(int(flags.sum()) for flags in empty)
        if not count or count == len(split) or skip is False or (split.is_partial and not skip):
            return split
        found = f"{count} of the {len(split)} images in {split.name} have no labels"
        if skip is None:
            for part in split.parts:
                checks.check_unlabelled(part, self.notes)
            self.notes.add(f"{found}, and count as showing nothing (`data.skip_empty_images`).", warn=False)
            return split
        log.info("%s, and are left out (`data.skip_empty_images`).", found)
        return replace(split, parts=tuple(replace(p, rows=p.rows[~e]) for p, e in zip(split.parts, empty, strict=True)))
