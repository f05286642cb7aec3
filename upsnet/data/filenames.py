"""Finding the files that labels name, however the tool that wrote them spelt the path."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from upsnet.data.images import UnreadableImage


def walk(top: Path, skip: Collection[Path] = (), depth: int = 16) -> Iterator[tuple[str, list[str]]]:
    """Each folder down to `depth` levels below `top` with its files' names, but for hidden folders and our own runs."""
    seen = {os.path.realpath(folder) for folder in skip}
    for folder, subfolders, names in os.walk(top, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen or ("config.yaml" in names and "train.log" in names):
            subfolders.clear()
            continue
        seen.add(real)
        deepest = len(Path(folder).parts) - len(top.parts) >= depth
        subfolders[:] = [] if deepest else sorted(s for s in subfolders if not s.startswith((".", "__MACOSX")))
        yield folder, names


def path_parts(name: str) -> list[str]:
    """A path from any system, in the form in which paths are compared."""
    folded = unicodedata.normalize("NFC", name.strip()).casefold()
    return [part for part in folded.replace("\\", "/").split("/") if part not in ("", ".", "..")] or [""]


class Finder:
    """The files under one folder, by name."""

    def __init__(self, top: Path, skip: Collection[Path] = ()) -> None:
        self.top = top
        self.folders: list[str] = []
        self._paths: defaultdict[str, list[str]] = defaultdict(list)
        for folder, names in walk(top, skip):
            self.folders.append(folder)
            for name in names:
                self._paths[path_parts(name)[-1]].append(f"{folder}{os.sep}{name}")

    def knows(self, name: str) -> bool:
        return bool(self._candidates(name)[1])

    def find_all(self, names: Sequence[str], base: Path) -> list[str | UnreadableImage]:
        """The file of each name, or why there is none. Names may also be paths from `base`."""
        found = [self._find(name, base) for name in names]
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

    def _find(self, name: str, base: Path) -> tuple[str | UnreadableImage, int]:
        """The file, and how many trailing parts of its path the name gives."""
        parts, paths = self._candidates(name)
        if len(parts) == 1 and len(paths) == 1:
            return paths[0], 1
        written = name.replace("\\", "/")
        literal = os.path.normpath(os.path.join(self.top, written))
        if literal in paths:
            return literal, _shared_tail(parts, literal)
        if len(path_parts(name)) > 1 and os.path.isfile(direct := os.path.normpath(os.path.join(base, written))):
            return direct, _shared_tail(path_parts(name), direct)
        if not paths:
            return self._missing(name), 0
        fit = max(_shared_tail(parts, path) for path in paths)
        closest = sorted(path for path in paths if _shared_tail(parts, path) == fit)
        if len(closest) > 1:
            choice = f"could be {closest[0]} or {closest[1]}"
            return UnreadableImage(f"{name}: {choice}. Give its folder in `file_name`."), 0
        return closest[0], fit

    def _missing(self, name: str) -> UnreadableImage:
        return UnreadableImage(f"{name}: no such file under {self.top}.")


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
