"""Finding the files that labels name, however the tool that wrote them spelt the path."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path
from urllib.parse import unquote

from upsnet.data.records import spread
from upsnet.io.channels import UnreadableImage
from upsnet.io.images import IMAGE_SUFFIXES
from upsnet.storage.ownership import LEDGER, PREDICTIONS_MARK, written_files

ROLES = {"train": "train(ing)?", "val": "val|valid|validation|eval", "test": "test(ing)?"}

Content = tuple[list[str], list[str]]
_remembered: ContextVar[dict[str, Content | None] | None] = ContextVar("remembered folders", default=None)


def role_of(name: str) -> str | None:
    """Whether a split's name says `train`, `val` or `test`."""
    pattern = "(?<![a-z])({})(set|data|dataset|split|images)?(?![a-z])"
    return next((role for role, words in ROLES.items() if re.search(pattern.format(words), name, re.I)), None)


def walk(top: Path, skip: Collection[Path] = (), depth: int = 16) -> Iterator[tuple[str, list[str]]]:
    """Each folder down to `depth` levels below `top`, with its files' names.

    Left out are hidden folders, training runs, folders of predictions below `top`, and the results that a command
    wrote into `top` or a folder below it.
    """
    seen = {os.path.realpath(folder) for folder in skip}
    results: defaultdict[str, set[str]] = defaultdict(set)  # names by folder
    waiting = [(str(top), 0)]
    while waiting:
        folder, level = waiting.pop()
        if (real := os.path.realpath(folder)) in seen or (content := _content(folder)) is None:
            continue
        seen.add(real)
        subfolders, names = content
        if ("config.yaml" in names and "train.log" in names) or (level and PREDICTIONS_MARK in names):
            continue
        if level < depth:
            waiting += [(os.path.join(folder, name), level + 1) for name in reversed(subfolders)]
        for written in written_files(Path(folder)) if LEDGER in names else ():
            parent, name = os.path.split(os.path.join(folder, written))
            results[parent].add(name)
        yield folder, [name for name in names if name not in results[folder]] if folder in results else list(names)


def prediction_folders(top: Path) -> list[Path]:
    """The data sets that `predict` wrote up to three levels below `top`, which `walk` leaves out."""
    inner = (Path(folder, name) for folder, _ in walk(top, depth=2) for name in (_content(folder) or ([], []))[0])
    return [folder for folder in inner if os.path.isfile(folder / PREDICTIONS_MARK)]


@contextmanager
def remembering_folders() -> Iterator[None]:
    """Have `walk` list each folder only once within this block, however many formats look into it."""
    token = _remembered.set({})
    try:
        yield
    finally:
        _remembered.reset(token)


def _content(folder: str) -> Content | None:
    """A folder's visible subfolders, sorted, and its files. None if it is missing or cannot be listed."""
    remembered = _remembered.get()
    if remembered is not None and folder in remembered:
        return remembered[folder]
    content = None
    for _, subfolders, names in islice(os.walk(folder), 1):
        content = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX"))), names
    if remembered is not None:
        remembered[folder] = content
    return content


def stamp(path: str) -> str:
    """A text that changes when the file or folder does."""
    try:
        status = os.stat(path)
    except (OSError, ValueError) as error:  # the second is for a name that no file can have
        return f"error {getattr(error, 'errno', 0)}"
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def path_parts(name: str) -> list[str]:
    """A path from any system, in the form in which paths are compared."""
    folded = unicodedata.normalize("NFC", name.strip()).casefold()
    return [part for part in folded.replace("\\", "/").split("/") if part not in ("", ".", "..")] or [""]


class Finder:
    """The files under one folder, by name."""

    def __init__(self, top: Path, skip: Collection[Path] = ()) -> None:
        self.top = top
        self.folders: list[str] = []
        self.guessed: set[str] = set()  # names that were given a file of a slightly different name
        self._paths: defaultdict[str, list[str]] = defaultdict(list)
        for folder, names in walk(top, skip):
            self.folders.append(folder)
            for name in names:
                self._paths[path_parts(name)[-1]].append(f"{folder}{os.sep}{name}")

    def knows(self, name: str) -> bool:
        return bool(self._candidates(name)[1])

    def nearly_knows(self, name: str) -> bool:
        return self.knows(name) or bool(self._lookalikes(name))

    def find_all(self, names: Sequence[str], bases: Sequence[Path]) -> list[str | UnreadableImage]:
        """The file of each name, or why there is none. Names may also be paths from one of `bases`."""
        found = [self._find(name, bases) for name in names]
        # When `left/1.jpg` is missing, it must not be given `right/1.jpg`, which another name fits better.
        best: dict[str, int] = {}
        for path, fit in found:
            if isinstance(path, str):
                best[path] = max(fit, best.get(path, 0))
        return [
            self._missing(name) if isinstance(path, str) and fit < best[path] else path
            for name, (path, fit) in zip(names, found, strict=True)
        ]

    def _candidates(self, name: str) -> tuple[list[str], list[str]]:
        """The spelling of the name under which files were found, and those files."""
        for spelling in _spellings(name):
            parts = path_parts(spelling)
            if paths := self._paths.get(parts[-1]):
                return parts, paths
        return [], []

    @cached_property
    def _images_by_stem(self) -> dict[str, list[str]]:
        by_stem: defaultdict[str, list[str]] = defaultdict(list)
        for name, paths in self._paths.items():
            stem, suffix = os.path.splitext(name)
            if suffix in IMAGE_SUFFIXES:
                by_stem[" ".join(stem.split())] += paths
        return by_stem

    def _lookalikes(self, name: str) -> list[str]:
        """Images with this name but for its extension, its kind of spaces, or the prefix of a Label Studio upload."""
        last = " ".join(path_parts(name)[-1].split())
        stems = os.path.splitext(last)[0], last, re.sub(r"^[0-9a-f]{8}-", "", os.path.splitext(last)[0])
        return next((self._images_by_stem[stem] for stem in stems if stem in self._images_by_stem), [])

    def _find(self, name: str, bases: Sequence[Path]) -> tuple[str | UnreadableImage, int]:
        """The file, and how many trailing parts of its path the name gives."""
        parts, paths = self._candidates(name)
        if len(parts) == 1 and len(paths) == 1:
            return paths[0], 1
        written = name.replace("\\", "/")
        literal = os.path.normpath(os.path.join(self.top, written))
        if literal in paths:
            return literal, _shared_tail(parts, literal)
        for base in bases if len(path_parts(name)) > 1 or not paths else ():
            if os.path.isfile(direct := os.path.normpath(os.path.join(base, written))):
                return direct, _shared_tail(path_parts(name), direct)
        if not paths:
            alike = self._lookalikes(name)
            self.guessed.add(name)
            return alike[0] if len(alike) == 1 else self._missing(name), 0
        fit = max(_shared_tail(parts, path) for path in paths)
        closest = sorted(path for path in paths if _shared_tail(parts, path) == fit)
        if len(closest) > 1:
            choice = f"could be {closest[0]} or {closest[1]}"
            return UnreadableImage(f"{name}: {choice}. Give its folder in `file_name`."), 0
        return closest[0], fit

    def _missing(self, name: str) -> UnreadableImage:
        return UnreadableImage(f"{name}: no such file under {self.top}.")


def best_finder(folders: Sequence[Path], names: Sequence[str], skip: Collection[Path] = ()) -> Finder:
    """A finder for the first folder that holds most of the named files, or else for the one that holds the most."""
    sample, finders = spread(names, 200), []
    for folder in folders:
        finders.append(Finder(folder, skip))
        if 2 * sum(map(finders[-1].knows, sample)) > len(sample):
            return finders[-1]
    return max(finders, key=lambda f: (sum(map(f.knows, sample)), sum(map(f.nearly_knows, sample))))


def _spellings(name: str) -> Iterator[str]:
    yield name
    yield name.replace("_gtFine_leftImg8bit", "_leftImg8bit")  # as Cityscapes' own converter names the images
    yield unquote(re.sub(r"^.*\?d=|\?.*$", "", name))  # a URL; Label Studio puts local files after `?d=`


def _shared_tail(parts: list[str], path: str) -> int:
    return sum(takewhile(bool, map(str.__eq__, reversed(parts), reversed(path_parts(path)))))


def result_names(names: Sequence[str]) -> list[str]:
    """For each name a PNG's name with no folder, distinct from the others on any file system."""
    taken: set[str] = set()
    results = []
    for position, name in enumerate(names):
        stem = os.path.splitext(name.replace("\\", "/").rpartition("/")[2])[0]
        stem = re.sub(r'[\x00-\x1f<>:"|?*]', "_", stem).lstrip(".") or "image"
        stem = stem.encode(errors="replace")[:200].decode(errors="ignore")
        while (key := path_parts(stem)[-1]) in taken:
            stem = f"{stem}_{position}"
        taken.add(key)
        results.append(f"{stem}.png")
    return results
