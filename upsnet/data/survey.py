"""Decoding every image and label of a data set, to find what the cheap checks at the start of training cannot."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from upsnet.config import Config
from upsnet.data.audit import audit
from upsnet.data.cache import open_index
from upsnet.data.images import UnreadableImage, read_image
from upsnet.data.index import Index
from upsnet.data.labels import read_label
from upsnet.data.layouts import Catalogue
from upsnet.data.records import UNREADABLE, Entry, Problem, Problems, Source, read_each
from upsnet.data.split import Split
from upsnet.data.splits import training_splits
from upsnet.errors import InputError

FATAL = "cannot_train"
_BATCH = 128  # images between two updates of the progress bar


@dataclass
class Tally:
    """What is usable in one split."""

    layout: str
    images: int = 0
    segments: Counter[str] = field(default_factory=Counter)  # by class name
    crowds: Counter[str] = field(default_factory=Counter)


class Survey:
    """Opens the data as training would; `inspect` then reads all of it. Faults are collected, not raised."""

    def __init__(self, config: Config) -> None:
        self.config, self.catalogue = config, Catalogue(config.data)
        self.problems = Problems()
        self.tallies: dict[str, Tally] = {}
        self.train: Split | None = None
        self.val: Split | None = None
        try:
            self.train, self.val = training_splits(self.catalogue)
        except InputError as error:
            self._note(FATAL, error)
        self.indexes: dict[str, Index] = {}
        for source in self._sources():
            try:
                self._add(source.name, open_index(source))
            except InputError as error:
                self._note("unreadable_labels", error)
        for part in self.val.parts if self.val else ():
            if part.instances:
                self._take_problems(part.instances.index)

    @property
    def trainable(self) -> bool:
        return not self.problems.counts[FATAL]

    def inspect(self, advance: Callable[[int], None]) -> None:
        """Decode everything, telling `advance` how many more images are done."""
        for name, index in self.indexes.items():
            tally = self.tallies[name] = Tally(index.layout)
            for start in range(0, len(index), _BATCH):
                entries = [index.entry(row) for row in range(start, min(start + _BATCH, len(index)))]
                for entry, result in zip(entries, read_each(_inspect, entries), strict=True):
                    self._count(index, tally, entry, result)
                advance(len(entries))
            self._judge(index, len(index) - tally.images)

    def _sources(self) -> list[Source]:
        """The splits that the config chooses, and all others that were found."""
        sources: list[Source] = []
        choices = [self.catalogue.training, self.catalogue.validation]
        for choose in [*choices, *(lambda name=name: [self.catalogue.source(name)] for name in self.catalogue.names)]:
            try:
                sources += [source for source in choose() if source.labels not in {s.labels for s in sources}]
            except InputError as error:
                self._note("unreadable_labels", error)
        return sources

    def _add(self, name: str, index: Index) -> None:
        self.indexes[str(index.labels) if name in self.indexes else name] = index
        self._take_problems(index)

    def _take_problems(self, index: Index) -> None:
        self.problems.counts.update(index.repairs)
        self.problems.listed += index.problems()

    def _note(self, kind: str, error: InputError) -> None:
        if all(problem.message != str(error) for problem in self.problems.listed):
            self.problems.append(Problem(kind, str(self.config.data.root), None, str(error)))

    def _count(self, index: Index, tally: Tally, entry: Entry, result: list[Problem] | UnreadableImage) -> None:
        if isinstance(result, UnreadableImage):
            self.problems.add(UNREADABLE, entry.file_name, entry.id, str(result))
            return
        for problem in result:
            self.problems.append(problem)
        tally.images += 1
        tally.segments.update(index.categories[segment.category].name for segment in entry.segments)
        tally.crowds.update(index.categories[segment.category].name for segment in entry.segments if segment.crowd)

    def _judge(self, index: Index, undecodable: int) -> None:
        """Images that fail only when decoded would be met in the middle of a run, which bears a share of them."""
        trained_on = self.train is not None and any(part.index.path == index.path for part in self.train.parts)
        bearable = min(math.ceil(self.config.data.max_unreadable * len(index)), len(index) - 1)
        if trained_on and undecodable > bearable:
            text = f"{undecodable} images cannot be decoded. Replace them, or raise `data.max_unreadable`."
            self.problems.add(FATAL, index.labels, None, text)


def _inspect(entry: Entry) -> list[Problem]:
    """The problems that indexing has not listed. The entry's segments become those that have pixels."""
    read_image(entry.path, (entry.height, entry.width))
    if not entry.label_path:
        return []
    if entry.audited:
        read_label(entry)
        return []
    entry.segments, problems = audit(entry)
    return problems
