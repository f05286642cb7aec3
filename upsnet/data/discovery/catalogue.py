"""Choosing the splits to train and to validate on, among those of the data sets in `data.root`."""

import re
from dataclasses import replace
from pathlib import Path

from upsnet.config import DataConfig
from upsnet.data.description import DatasetDescription
from upsnet.data.description_text import description_text, summary, value_summary
from upsnet.data.discovery.discover import discover
from upsnet.data.discovery.named_paths import PURPOSES, Purpose
from upsnet.data.filenames import ROLES, role_of
from upsnet.data.formats.coco import INSTANCES, PANOPTIC
from upsnet.data.records import UNSPLIT, Source
from upsnet.errors import InputError
from upsnet.io.fields import glimpse

HOLDOUT = "holdout"


class Catalogue:
    """The splits of all the exports in `data.root`."""

    def __init__(self, config: DataConfig) -> None:
        self.config = config
        roots = config.root if isinstance(config.root, tuple) else (config.root,)
        keys = (f"{purpose}_{what}" for purpose in PURPOSES for what in ("labels", "images"))
        if len(roots) > 1 and (key := next((key for key in keys if getattr(config, key)), None)):
            raise InputError(f"`data.{key}` cannot be set while `data.root` lists several folders. Leave one out.")
        self.exports = [Export(config, root, number) for number, root in enumerate(roots)]

    def training(self) -> list[Source]:
        """Return each export's training split. Among several exports, one that is only for scoring gives none."""
        trainable = [export for export in self.exports if not export.is_for_scoring] or self.exports
        return [source for export in trainable for source in export.training(self._applies("train", export))]

    def validation(self) -> list[Source]:
        """Return the validation splits, of which there are none where images are to be held out."""
        return [source for export in self.exports for source in export.validation(self._applies("val", export))]

    def name_of(self, source: Source) -> str:
        """Return a split's name, led by its folder's where there are several exports."""
        return f"{self.exports[source.export].root.name}/{source.name}" if len(self.exports) > 1 else source.name

    def instances_beside(self, source: Source) -> Source | None:
        """Return the instances file that goes with a panoptic one, which is the truth for box and mask AP."""
        others = self.exports[source.export].sources.get(source.name, [])
        for other in others if source.layout == PANOPTIC else []:
            if other.layout == INSTANCES and other.labels.parent == source.labels.parent:
                return replace(other, image_folders=source.image_folders)
        return None

    def descriptions(self, file: Path) -> dict[Path, str]:
        """Return each export's description as YAML: the first for `file`, and the others for files like `file-2`."""
        texts = {}
        for number, export in enumerate(self.exports, 1):
            path = file.with_stem(f"{file.stem}-{number}") if number > 1 else file
            train, val = ("+".join(export.asked(p)) if self._applies(p, export) else "" for p in PURPOSES)
            texts[path] = description_text(replace(export.description, train_split=train, val_split=val), path)
        return texts

    def summary(self) -> list[str]:
        """Return a few plain lines that say how the data is read."""
        lines = []
        for export in self.exports:
            for source, *_ in export.sources.values():
                first, *rest = summary(source)
                first += ", not used unless chosen" * bool(source.kind or role_of(source.name) == "test")
                if source.files or not source.question:
                    lines += [f"{self.name_of(source)} ({source.format}): {first}", *(f"  {line}" for line in rest)]
            values = (value_summary(source) for source, *_ in export.sources.values() if not source.kind)
            lines += [f"Values: {text}" for text in dict.fromkeys(values) if text]
            lines += [f"Not used: {line}" for line in export.description.unused]
        return lines

    def _applies(self, purpose: Purpose, export: "Export") -> bool:
        """A split's name is for the exports that have it. If none has, each is asked, and refuses it."""
        having = [other for other in self.exports if any(map(other.matching, other.asked(purpose)))]
        return export in having or not having or not getattr(self.config, f"{purpose}_split")


class Export:
    """The splits of one folder or description."""

    def __init__(self, config: DataConfig, root: Path | None, number: int) -> None:
        self.config, self.given = config, root
        self.description: DatasetDescription = discover(root, config)
        self.root = self.description.root
        self.sources: dict[str, list[Source]] = {}  # by name, the best first
        for source in self.description.sources:
            self.sources.setdefault(source.name, []).append(replace(source, export=number))

    @property
    def names(self) -> list[str]:
        return sorted(self.sources)

    @property
    def is_for_scoring(self) -> bool:
        is_asked_for = any(map(self.matching, self.asked("train")))
        return bool(self.names) and all(role_of(name) in ("val", "test") for name in self.names) and not is_asked_for

    def training(self, by_name: bool = True) -> list[Source]:
        if by_name and (asked := self.asked("train")):
            return [self.source(self._resolve(name, "train")) for name in asked]
        unsplit = [name for name in self.names if role_of(name) is None and not self.sources[name][0].kind]
        names = self._named("train") or unsplit or [name for name in self.names if not self.sources[name][0].kind]
        if UNSPLIT in unsplit and self.sources[UNSPLIT][0].files:
            self._ask_about_unsplit(names)
        return [self.source(self._only(names, "train"))]

    def validation(self, by_name: bool = True) -> list[Source]:
        asked = self.asked("val")
        if not by_name or (asked == [HOLDOUT] and HOLDOUT not in self.sources):
            return []
        names = [self._resolve(name, "val") for name in asked] or self._named("val")
        return [self.source(name) for name in (names if asked or not names else [self._only(names, "val")])]

    def source(self, name: str) -> Source:
        """Return a split, or raise the question that it leaves to the user."""
        best, *others = self.sources[name]
        if others and others[0].layout == best.layout:
            raise InputError(
                f"{best.labels} and {others[0].labels} both hold the split `{name}`. Point `data.root` at one data "
                "set, list each as in `data.root=[a,b]`, or choose with `data.train_labels` and `data.val_labels`."
            )
        if best.question:
            remedy = (
                f"`upsnet check-data {self.root} --describe FILE.yaml` writes a description to edit and to give as "
                "`data.root`."
            )
            if self.given and self.given.is_file():
                remedy = "When the file is right, delete its `undecided`." * (b"undecided:" in glimpse(self.given))
            raise InputError(f"{self.given or self.root}: {best.question} {remedy}".strip())
        return best

    def asked(self, purpose: Purpose) -> list[str]:
        """Return the names in `data.train_split` or `data.val_split`, or else in the description."""
        key, described = getattr(self.config, f"{purpose}_split"), getattr(self.description, f"{purpose}_split")
        is_named = getattr(self.config, f"{purpose}_labels") or (
            getattr(self.config, f"{purpose}_images") and key != HOLDOUT
        )
        asked = (described if is_named else key or described) or ""
        return [asked] if asked in self.sources else [name.strip() for name in asked.split("+") if name.strip()]

    def matching(self, asked: str) -> list[str]:
        """Return the splits that a name stands for: `val` also for one called `valid` or `val2017`."""
        if asked in self.sources:
            return [asked]
        names = [name for name in self.names if name.casefold() == asked.casefold()]
        return names or (self._named(asked) if asked in ROLES else [])

    def _ask_about_unsplit(self, chosen: list[str]) -> None:
        """Ask where labelled images would be left out only because of what their folder is or is not called."""
        odd = [
            name for name in self._named("test") if not re.fullmatch(r"(?i)test(ing)?[-_ ]?(set|data|images|\d*)", name)
        ]
        if UNSPLIT not in chosen and not self._named("val") and not self.asked("val"):
            raise InputError(
                f"{self.root}: {self.sources[UNSPLIT][0].labels} holds labels of no split. Train on them too with "
                f"`data.train_split={chosen[0]}+{UNSPLIT}`, validate on them with `data.val_split={UNSPLIT}`, or leave "
                f"them out with `data.train_split={chosen[0]}`."
            )
        if UNSPLIT in chosen and odd and odd[0] not in self.asked("val"):
            raise InputError(
                f"{self.root}: `{odd[0]}` may be a test split, or more data. Train on it too with "
                f"`data.train_split={UNSPLIT}+{odd[0]}`, or leave it out with `data.train_split={UNSPLIT}`."
            )

    def _resolve(self, asked: str, purpose: Purpose) -> str:
        names = self.matching(asked)
        if self.names and not names:
            known = ", ".join(self.names)
            raise InputError(f"{self.root}: `data.{purpose}_split` names `{asked}`, but the splits here are: {known}.")
        return self._only(names, purpose)

    def _named(self, role: str) -> list[str]:
        exact = [name for name in self.names if re.fullmatch(ROLES[role], name, re.I)]
        return exact or [name for name in self.names if role_of(name) == role and not self.sources[name][0].kind]

    def _only(self, names: list[str], purpose: Purpose) -> str:
        if self.given is None and not names:
            raise InputError("`data.root` is not set. Add `data.root=FOLDER`, the folder with your images and labels.")
        if not names:
            raise InputError(f"{self.root}: found no labels. {self.description.failure}")
        if len(names) > 1:
            raise InputError(f"{self.root}: choose with `data.{purpose}_split` among these splits: {', '.join(names)}.")
        return names[0]
