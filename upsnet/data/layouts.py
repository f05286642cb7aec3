"""Recognising the splits under a data set's folder, as COCO, Cityscapes and the annotation tools lay them out."""

import os
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Literal

from upsnet.config import DataConfig
from upsnet.data.cityscapes import LABEL_SUFFIX
from upsnet.data.filenames import walk
from upsnet.data.records import Layout, Source
from upsnet.errors import InputError

HOLDOUT = "holdout"
Role = Literal["train", "val"]

_PREFERENCE: tuple[Layout, ...] = ("cityscapes", "coco_panoptic", "coco_instances", "coco_images")
_ROLES = {"train": "train(ing)?", "val": "val|valid|validation|eval", "test": "test(ing)?"}
# Words in a label file's name that do not tell its split.
_FILLER = re.compile(
    r"(?<![a-z])(panoptic|instances?|image_info|annotations?|coco|labels|result|dataset|cityscapes|trainid)(?![a-z])",
    re.I,
)
_OTHER_TASKS = ("captions", "person_keypoints", "stuff_", ".")
_LABEL_FOLDERS = ("annotations", "annotation", "labels", "gtfine")
_IMAGE_FOLDERS = ("images", "leftImg8bit", "imgsFine/leftImg8bit", "data", "JPEGImages")


class Catalogue:
    """The splits that a config can name."""

    def __init__(self, config: DataConfig) -> None:
        self.config = config
        self.root = _absolute(config.root) if config.root else None
        self._sources: defaultdict[str, list[Source]] = defaultdict(list)
        if self.root is None:
            return
        if not self.root.is_dir():
            if not self.root.exists():
                raise InputError(f"{config.root}: no such folder. Set `data.root` to the data set's folder.")
            remedy = (
                "give it as `data.train_labels`" if self.root.suffix == ".json" else "unpack it if it is an archive"
            )
            raise InputError(f"{config.root}: `data.root` must be a folder. This is a file; {remedy}.")
        found = [*_cityscapes_sources(self.root), *(_coco_source(file, self.root) for file in _coco_files(self.root))]
        for source in sorted(found, key=lambda source: (_PREFERENCE.index(source.layout), source.labels)):
            self._sources[source.name].append(source)

    @property
    def names(self) -> list[str]:
        return sorted(self._sources)

    def training(self) -> list[Source]:
        if chosen := self._chosen("train"):
            return chosen
        names = self._named("train") or [name for name in self.names if role_of(name) is None] or self.names
        return [self._with_images(self.source(self._only(names, "train")), "train")]

    def validation(self) -> list[Source]:
        """Empty where images are to be held out of the training split."""
        if self.config.val_split == HOLDOUT and HOLDOUT not in self._sources:
            return []
        if chosen := self._chosen("val"):
            return chosen
        names = self._named("val")
        return [self._with_images(self.source(self._only(names, "val")), "val")] if names else []

    def source(self, name: str) -> Source:
        best, *others = self._sources[name]
        if others and others[0].layout == best.layout:
            if {best.labels.stem, others[0].labels.stem} == {best.labels.stem, f"{best.labels.stem}_trainId"}:
                return best  # Cityscapes' converter writes the same labels under two numberings
            raise InputError(
                f"{best.labels} and {others[0].labels} both hold the split `{name}`. Point `data.root` at one data "
                "set, or choose with `data.train_labels` and `data.val_labels`."
            )
        return best

    def instances_beside(self, source: Source) -> Source | None:
        """The instances file that goes with a panoptic one, which is the truth for box and mask AP."""
        for other in self._sources.get(source.name, []) if source.layout == "coco_panoptic" else []:
            if other.layout == "coco_instances" and other.labels.parent == source.labels.parent:
                return replace(other, image_folders=source.image_folders)
        return None

    def _chosen(self, role: Role) -> list[Source]:
        """The sources that the config asks for, by path or by name."""
        if labels := self._path(f"{role}_labels"):
            if not labels.is_file():
                raise InputError(f"{labels}: `data.{role}_labels` must be a COCO JSON file, not a folder.")
            return [self._with_images(_coco_source(labels, self.root or labels.parent), role)]
        asked = getattr(self.config, f"{role}_split") or ""
        names = [asked] if asked in self._sources else [name.strip() for name in asked.split("+") if name.strip()]
        return [self._with_images(self.source(self._resolve(name, role)), role) for name in names]

    def _resolve(self, asked: str, role: Role) -> str:
        """`val` also stands for a split called `valid` or `val2017`."""
        if asked in self._sources:
            return asked
        names = [name for name in self.names if name.casefold() == asked.casefold()]
        names = names or (self._named(asked) if asked in _ROLES else [])
        if self.names and not names:
            known = ", ".join(self.names)
            raise InputError(f"{self.root}: `data.{role}_split` names `{asked}`, but the splits here are: {known}.")
        return self._only(names, role)

    def _named(self, role: str) -> list[str]:
        exact = [name for name in self.names if re.fullmatch(_ROLES[role], name, re.I)]
        return exact or [name for name in self.names if role_of(name) == role]

    def _only(self, names: list[str], role: Role) -> str:
        if self.root is None:
            raise InputError("`data.root` is not set. Add `data.root=FOLDER`, the folder with your images and labels.")
        if not names:
            raise InputError(
                f"{self.root}: found no labels. Export them as COCO (JSON with polygons, RLE masks or panoptic PNGs) "
                f"or as Cityscapes (gtFine and leftImg8bit), or name the JSON file with `data.{role}_labels`."
            )
        if len(names) > 1:
            raise InputError(f"{self.root}: choose with `data.{role}_split` among these splits: {', '.join(names)}.")
        return names[0]

    def _with_images(self, source: Source, role: Role) -> Source:
        folder = self._path(f"{role}_images")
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


def role_of(name: str) -> str | None:
    """Whether a split's name says train, val or test."""
    return next((role for role, word in _ROLES.items() if re.search(f"(?<![a-z])({word})(?![a-z])", name, re.I)), None)


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path.expanduser()))


def _coco_files(root: Path) -> list[Path]:
    files = []
    for folder, names in walk(root, depth=2):
        names = [name for name in names if name.lower().endswith(".json") and not name.startswith(_OTHER_TASKS)]
        if len(names) > 100:  # a file for each image, as labelme writes them
            names = [name for name in names if _FILLER.search(name) or role_of(name)][:100]
        files += [Path(folder, name) for name in names]
    return [file for file in files if _is_coco(file)]


def _glimpse(file: Path) -> bytes:
    """The start and the end of a file, which are enough to tell what it is."""
    try:
        with file.open("rb") as stream:
            head = stream.read(1 << 16)
            stream.seek(max(len(head), stream.seek(0, os.SEEK_END) - (1 << 16)))
            return (head + stream.read()).replace(b"\0", b"")  # of UTF-16
    except OSError as error:
        raise InputError(f"{file}: cannot be read ({error.strerror}).") from error


def _is_coco(file: Path) -> bool:
    text = _glimpse(file).lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    if not text.startswith((b"{", b"[")):  # empty or damaged: under a usual name, let the reader say so
        return bool(_FILLER.search(file.name))
    return text.startswith(b"{") and bool(re.search(rb'"(images|categories)"\s*:\s*\[|"image_id"', text))


def _coco_source(file: Path, root: Path) -> Source:
    layout: Layout = "coco_instances"
    if "panoptic" in file.name.lower() or b'"segments_info"' in _glimpse(file):
        layout = "coco_panoptic"
    elif file.name.startswith("image_info"):
        layout = "coco_images"
    home = file.parent.parent if file.parent.name.lower() in _LABEL_FOLDERS else file.parent
    name = _FILLER.sub("", file.stem).strip("_-. ")
    if role_of(home.name) and not role_of(name) and home != root:
        name = home.name
    name = name or (home.name if home != root else "default")
    parents = [home, *(home / folder for folder in _IMAGE_FOLDERS)]
    folders = [folder for parent in parents for folder in _split_folders(parent, name)] + [*parents[1:], home, root]
    return Source(name, layout, file, tuple(dict.fromkeys(folder for folder in folders if folder.is_dir())))


def _split_folders(parent: Path, name: str) -> list[Path]:
    """Where a split's images may be. Those of COCO's `test-dev2017` are in `test2017`."""
    aliases = {"train": ("train", "training"), "val": ("val", "valid", "validation")}.get(role_of(name) or "", ())
    return [parent / alias for alias in (name, name.lower(), name.replace("-dev", ""), *aliases)]


def _cityscapes_sources(root: Path) -> list[Source]:
    """The two archives may be unpacked into one folder, or each into its own."""
    images = next((p for pattern in ("", "*/") for p in sorted(root.glob(f"{pattern}leftImg8bit"))), None)
    labels = next((p for pattern in ("", "*/") for p in sorted(root.glob(f"{pattern}gtFine"))), root / "gtFine")
    if images is None:
        if next(labels.rglob(f"*{LABEL_SUFFIX}"), None) and not _coco_files(root):
            raise InputError(f"{root}: has Cityscapes' labels but not its images. Unpack leftImg8bit beside gtFine.")
        return []
    return [
        Source(folder.name, "cityscapes", labels / folder.name, (folder,))
        for folder in sorted(images.iterdir())
        if folder.is_dir() and (role_of(folder.name) == "test" or any((labels / folder.name).rglob(f"*{LABEL_SUFFIX}")))
    ]
