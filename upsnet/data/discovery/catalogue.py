"""Which splits lie under `data.root`, and which of them a config chooses."""

import os
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Literal

from upsnet.config import DataConfig
from upsnet.data.discovery.unread import holds_labels, why_nothing_was_found
from upsnet.data.filenames import ROLES, prediction_folders, remembering_folders, role_of, walk
from upsnet.data.formats import coco_layouts
from upsnet.data.formats.table import all_formats, find_format
from upsnet.data.records import Settings, Source
from upsnet.errors import InputError
from upsnet.storage.ownership import PREDICTIONS_MARK

HOLDOUT = "holdout"
# The files of predictions that `predict` writes, each with the folders that go with it.
_BARE_PREDICTIONS = {"panoptic.json": ("panoptic", "overlays"), "annotations.json": ("images",)}
Purpose = Literal["train", "val"]


class Catalogue:
    """The splits of all the exports in `data.root`."""

    def __init__(self, config: DataConfig) -> None:
        self.config = config
        roots = config.root if isinstance(config.root, tuple) else (config.root,)
        keys = (f"{purpose}_{what}" for purpose in ("train", "val") for what in ("labels", "images"))
        if len(roots) > 1 and (key := next((key for key in keys if getattr(config, key)), None)):
            raise InputError(f"`data.{key}` cannot be set while `data.root` lists several folders. Leave one out.")
        with remembering_folders():
            self.exports = [Export(config, root, number) for number, root in enumerate(roots)]
            named = [export.root for export in self.exports if export.root]
            found = {folder for root in named for folder in prediction_folders(root)} - {*named}
        self.unused_predictions = sorted(filter(holds_labels, found))

    def training(self) -> list[Source]:
        """Each export's training split. Among several exports, one that is only for scoring gives none."""
        trainable = [export for export in self.exports if not export.is_for_scoring] or self.exports
        return [source for export in trainable for source in export.training(self._applies("train", export))]

    def validation(self) -> list[Source]:
        """Empty where images are to be held out of the training split."""
        return [source for export in self.exports for source in export.validation(self._applies("val", export))]

    def name_of(self, source: Source) -> str:
        """A split's name, led by its folder's where there are several exports."""
        root = self.exports[source.export].root
        return f"{root.name}/{source.name}" if root and len(self.exports) > 1 else source.name

    def instances_beside(self, source: Source) -> Source | None:
        """The instances file that goes with a panoptic one, which is the truth for box and mask AP."""
        others = self.exports[source.export].sources.get(source.name, [])
        for other in others if source.layout == coco_layouts.PANOPTIC else []:
            if other.layout == coco_layouts.INSTANCES and other.labels.parent == source.labels.parent:
                return replace(other, image_folders=source.image_folders)
        return None

    def _applies(self, purpose: Purpose, export: "Export") -> bool:
        """A split's name is for the exports that have it. If none has, each is asked, and refuses it."""
        having = [other for other in self.exports if any(map(other.matching, other.asked(purpose)))]
        return export in having or not having


class Export:
    """The splits under one folder."""

    def __init__(self, config: DataConfig, root: Path | None, number: int) -> None:
        self.config, self.root, self.number = config, root and _absolute(root), number
        self.sources: defaultdict[str, list[Source]] = defaultdict(list)  # by name, the best first
        if self.root is None:
            return
        if not self.root.is_dir():
            if not self.root.exists():
                raise InputError(f"{root}: no such folder. Set `data.root` to the data set's folder.")
            remedy = "unpack it if it is an archive"
            if self.root.suffix in (".json", ".yaml", ".yml"):
                remedy = "give its folder" + ", or give it as `data.train_labels`" * (self.root.suffix == ".json")
            raise InputError(f"{root}: `data.root` must be a folder. This is a file; {remedy}.")
        for source in self._detect(self.root) or self._bare_predictions(self.root):
            self.sources[source.name].append(source)

    @property
    def names(self) -> list[str]:
        return sorted(self.sources)

    @property
    def is_for_scoring(self) -> bool:
        is_asked_for = any(map(self.matching, self.asked("train")))
        return bool(self.names) and all(role_of(name) in ("val", "test") for name in self.names) and not is_asked_for

    def training(self, by_name: bool = True) -> list[Source]:
        if chosen := self._chosen("train", by_name):
            return chosen
        names = self._named("train") or [name for name in self.names if role_of(name) is None] or self.names
        return [self._with_images(self.source(self._only(names, "train")), "train")]

    def validation(self, by_name: bool = True) -> list[Source]:
        if not by_name or (self.config.val_split == HOLDOUT and HOLDOUT not in self.sources):
            return []
        if chosen := self._chosen("val", by_name):
            return chosen
        names = self._named("val")
        return [self._with_images(self.source(self._only(names, "val")), "val")] if names else []

    def source(self, name: str) -> Source:
        best, *others = self.sources[name]
        if others and others[0].layout == best.layout:
            raise InputError(
                f"{best.labels} and {others[0].labels} both hold the split `{name}`. Point `data.root` at one data "
                "set, list each as in `data.root=[a,b]`, or choose with `data.train_labels` and `data.val_labels`."
            )
        return best

    def asked(self, purpose: Purpose) -> list[str]:
        """The names in `data.train_split` or `data.val_split`."""
        asked = getattr(self.config, f"{purpose}_split") or ""
        return [asked] if asked in self.sources else [name.strip() for name in asked.split("+") if name.strip()]

    def matching(self, asked: str) -> list[str]:
        """The splits that a name stands for: `val` also for one called `valid` or `val2017`."""
        if asked in self.sources:
            return [asked]
        names = [name for name in self.names if name.casefold() == asked.casefold()]
        return names or (self._named(asked) if asked in ROLES else [])

    def _detect(self, root: Path) -> list[Source]:
        """The splits of the first format that finds any. Predictions count only if `root` is their own folder."""
        named, found = (root / PREDICTIONS_MARK).is_file(), []
        for row in [find_format(self.config.format)] if self.config.format else all_formats():
            sources = [self._completed(source, row.name, named) for source in row.detect(root)]
            found += [source for source in sources if named or not source.predicted]
            if found and row.exclusive:
                break
        return found

    def _bare_predictions(self, root: Path) -> list[Source]:
        """The predictions in a folder that holds nothing else, so that naming it can only have meant them."""
        present = {Path(folder, name).relative_to(root).parts[0] for folder, names in walk(root) for name in names}
        others = {name for name in present if not name.startswith(".")}
        for name, folders in _BARE_PREDICTIONS.items():
            if (
                (root / name).is_file()
                and others <= {name, *folders}
                and not any(map(holds_labels, prediction_folders(root)))
            ):
                source = self._completed(coco_layouts.source_of(root / name, root), "coco")
                return [source] if source.predicted else []
        return []

    def _completed(self, source: Source, format_name: str, predicted: bool = False) -> Source:
        return replace(
            source,
            labels=_absolute(source.labels),
            image_folders=tuple(map(_absolute, source.image_folders)),
            layout=source.layout or format_name,
            format=format_name,
            settings=Settings(*(getattr(self.config, key) for key in Settings._fields)),
            predicted=source.predicted or predicted,
            export=self.number,
        )

    def _chosen(self, purpose: Purpose, by_name: bool) -> list[Source]:
        """The sources that the config asks for, by path or by name."""
        if labels := self._path(f"{purpose}_labels"):
            return [self._with_images(self._source_at(labels, purpose), purpose)]
        names = [self._resolve(name, purpose) for name in self.asked(purpose)] if by_name else []
        return [self._with_images(self.source(name), purpose) for name in names]

    def _source_at(self, labels: Path, purpose: Purpose) -> Source:
        """The split whose labels are this file or folder, in any format."""
        is_coco = labels.is_file() and self.config.format in (None, "coco")
        if not (is_coco and coco_layouts.is_coco(labels)):
            for folder in [labels, *labels.parents[:2]][labels.is_file() :]:
                found = self._detect(folder)
                fitting = [s for s in found if s.labels == labels] or [s for s in found if folder == labels]
                if len(fitting) > 1:
                    fitting = [source for source in fitting if role_of(source.name) == purpose]
                if len(fitting) == 1:
                    return fitting[0]
        if not is_coco:
            raise InputError(f"{labels}: `data.{purpose}_labels` must name the labels of one split, in a known format.")
        return self._completed(coco_layouts.source_of(labels, self.root or labels.parent), "coco")

    def _resolve(self, asked: str, purpose: Purpose) -> str:
        names = self.matching(asked)
        if self.names and not names:
            known = ", ".join(self.names)
            raise InputError(f"{self.root}: `data.{purpose}_split` names `{asked}`, but the splits here are: {known}.")
        return self._only(names, purpose)

    def _named(self, role: str) -> list[str]:
        exact = [name for name in self.names if re.fullmatch(ROLES[role], name, re.I)]
        return exact or [name for name in self.names if role_of(name) == role]

    def _only(self, names: list[str], purpose: Purpose) -> str:
        if self.root is None:
            raise InputError("`data.root` is not set. Add `data.root=FOLDER`, the folder with your images and labels.")
        if not names:
            raise InputError(f"{self.root}: found no labels. {why_nothing_was_found(self.root, self.config.format)}")
        if len(names) > 1:
            raise InputError(f"{self.root}: choose with `data.{purpose}_split` among these splits: {', '.join(names)}.")
        return names[0]

    def _with_images(self, source: Source, purpose: Purpose) -> Source:
        folder = self._path(f"{purpose}_images")
        return replace(source, image_folders=(folder,)) if folder else source

    def _path(self, key: str) -> Path | None:
        """A path from the config, which may start from the working folder or from `data.root`."""
        given = getattr(self.config, key)
        if given is None:
            return None
        for path in [given, *([self.root / given] if self.root else [])]:
            if _absolute(path).exists():
                return _absolute(path)
        raise InputError(f"{given}: `data.{key}` names this, but it does not exist.")


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))
