"""Listing a data set's files, and matching their names.

`pair` joins images and label files by patterns, and `Finder` looks up a name that a file of labels gives. Both take an
exact match if there is one, and otherwise the only file whose `loose` name is the same.
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from upsnet.data.records import UNSPLIT
from upsnet.io.channels import UnreadableImage
from upsnet.io.images import IMAGE_SUFFIXES, UNREAD_SUFFIXES
from upsnet.storage.ownership import LEDGER, PREDICTIONS_MARK, written_files

ROLES = {"train": "train(ing)?", "val": "val|valid|validation|eval|(?<!test.)dev", "test": "test(ing)?"}
FIELD = re.compile(r"\{([a-z]+\d*)\}")  # in a pattern
MAX_DEPTH = 16

_UNPAIRED_FIELDS = {"class", "number"}


@lru_cache(4096)
def role_of(name: str) -> str | None:
    """Return `train`, `val` or `test` if a split's name says one of them."""
    pattern = "(?<![a-z])({})(set|data|dataset|split|images|list|annot|masks|labels)?(?![a-z])"
    return next((role for role, words in ROLES.items() if re.search(pattern.format(words), name, re.I)), None)


def split_name(folder: str) -> str:
    """Return the last part of a folder's path from the root that is named after a split."""
    return next((part for part in reversed(folder.split("/")) if role_of(part)), UNSPLIT)


def folded(name: str) -> str:
    """Return a name without differences of case, of spaces, and of the way that accents are encoded."""
    return " ".join(unicodedata.normalize("NFC", name).split()).casefold()


def loose(stem: str) -> str:
    """Return a file's stem without what tools change: leading zeros, and Label Studio's prefix and odd characters."""
    return re.sub(r"^[0-9a-f]{8}-|(?<!\d)0+(?=\d)|[^-\w./]", "", folded(stem).replace(" ", "_"))


def path_parts(name: str) -> list[str]:
    """Split a path from any system, in the form in which paths are compared."""
    text = unicodedata.normalize("NFC", name.strip()).casefold()
    return [part for part in text.replace("\\", "/").split("/") if part not in ("", ".", "..")] or [""]


def suffix_of(name: str) -> str:
    return name[name.rfind(".") :].lower()


def name_below(path: str, top: Path) -> str:
    """Return an image's name in results: its path from `top`, or else the file's name alone."""
    prefix = os.path.join(top, "")
    return path.removeprefix(prefix) if path.startswith(prefix) else os.path.basename(path)


def absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def walk(top: Path, skip: Collection[Path] = (), depth: int = MAX_DEPTH) -> Iterator[tuple[str, list[str]]]:
    """Yield each folder down to `depth` levels below `top`, with its files' names, all sorted.

    Left out are hidden files and folders, training runs, and the results that a command wrote. A folder of predictions
    below `top` is given with only its mark.
    """
    seen = {os.path.realpath(folder) for folder in skip}
    results: defaultdict[str, set[str]] = defaultdict(set)  # names by folder
    waiting = [(str(top), os.path.realpath(top), 0)]
    while waiting:
        folder, real, level = waiting.pop()
        for _, subfolders, names in islice(os.walk(folder), real not in seen):
            seen.add(real)
            if level and PREDICTIONS_MARK in names:
                yield folder, [PREDICTIONS_MARK]
            elif "config.yaml" not in names or "train.log" not in names:
                for name in sorted(subfolders, reverse=True) if level < depth else ():
                    if not name.startswith((".", "__MACOSX")):
                        path = os.path.join(folder, name)
                        target = os.path.realpath(path) if os.path.islink(path) else os.path.join(real, name)
                        waiting.append((path, target, level + 1))
                for written in written_files(Path(folder)) if LEDGER in names else ():
                    parent, name = os.path.split(os.path.join(folder, written))
                    results[parent].add(name)
                ours = results.get(folder, ())
                yield folder, sorted(name for name in names if name[0] != "." and name not in ours)


def stamp(path: str) -> str:
    """Return a text that changes when the file or folder does."""
    try:
        status = os.stat(path)
    except (OSError, ValueError) as error:  # the second is for a name that no file can have
        return f"error {getattr(error, 'errno', 0)}"
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


class Pattern:
    """A path with fields, such as `masks/{name}_*.png`.

    `{folder}/` stands for any number of folders, `{number}` for digits, and `*` or any other field for a part of one
    name. An ending of `.*` stands for any extension. Case does not matter below the first field.
    """

    def __init__(self, text: str) -> None:
        self.text, self.fields = text, list(dict.fromkeys(FIELD.findall(text)))
        fixed = re.split(rf"{FIELD.pattern}|\*", text)[0]
        self.folder = fixed[: fixed.rfind("/") + 1]  # which holds all its files; empty, or with a slash at its end
        self.depth = MAX_DEPTH if "folder}" in re.sub(r"\d", "", text) else text.count("/") - self.folder.count("/")
        expression, seen = "", set()
        for piece in re.findall(r"\{[a-z]*folder\d*\}/|\{[a-z]+\d*\}|\.\*$|(?s:.)", text[len(self.folder) :]):
            if field := FIELD.match(piece):
                matched = "(?:.*/)?" if piece[-1] == "/" else r"\d+" if field[1] == "number" else "[^/]+"
                is_repeated = field[1] in seen
                again = matched if field[1] == "number" else f"(?P={field[1]})"
                expression += again if is_repeated else f"(?P<{field[1]}>{matched})"
                seen.add(field[1])
            else:
                expression += {"*": "[^/]*", ".*": r"\.[^./]+"}.get(piece, re.escape(piece))
        self._expression = re.compile(expression, re.I | re.S)

    def matches(self, paths: Iterable[str]) -> dict[str, re.Match[str]]:
        folder, start, fullmatch = self.folder, len(self.folder), self._expression.fullmatch
        return {path: match for path in paths if path.startswith(folder) and (match := fullmatch(path, start))}


def files_matching(
    root: Path, pattern: Pattern, suffixes: Collection[str], walk: Callable[..., Iterator[tuple[str, list[str]]]] = walk
) -> list[str]:
    """Return the files with these suffixes that fit a pattern. Their paths start at `root`, as the pattern does."""
    top, paths = absolute(root / pattern.folder), []
    for folder, names in walk(top, depth=pattern.depth):
        prefix = pattern.folder + os.path.join(folder, "").removeprefix(os.path.join(top, ""))
        paths += [prefix + name for name in names if suffix_of(name) in suffixes]
    return list(pattern.matches(paths))


class Pairs(NamedTuple):
    labels: dict[str, list[str]]  # of each image; empty where it has none
    strays: list[str]  # label files that fit no image, or several
    matches: dict[str, re.Match[str]]  # the fields of all these files


def pair(images: Pattern, labels: Pattern, image_paths: Iterable[str], label_paths: Iterable[str]) -> Pairs:
    """Give each label file to the image that has the same values in the fields which both patterns have."""
    shared = [field for field in images.fields if field in labels.fields and field not in _UNPAIRED_FIELDS]
    image_matches, label_matches = images.matches(image_paths), labels.matches(label_paths)
    candidates = sorted(image_matches, key=label_matches.__contains__)  # in a shared folder, photos come first

    def key(match: re.Match[str]) -> str:
        return "/".join([match[field] for field in shared])

    def index(keyed: Iterable[tuple[str, str]]) -> dict[str, str | None]:
        by_key: dict[str, str | None] = {}
        for text, path in keyed:
            first = by_key.setdefault(text, path)
            if first and path not in label_matches and first.rpartition(".")[0] != path.rpartition(".")[0]:
                by_key[text] = None
        return by_key

    exact = index((key(image_matches[path]), path) for path in candidates)
    found: dict[str, list[str]] = {path: [] for path in image_matches}
    left: list[str] = []
    for path, match in label_matches.items():
        image = exact.get(key(match))
        (found[image] if image and image != path else left).append(path)
    free = [path for path in candidates if not found[path] and path not in label_matches] if left else []
    similar = index((loose(key(image_matches[path]) + end), path) for path in free for end in ("", suffix_of(path)))
    strays = []
    for path in left:
        if image := similar.get(loose(key(label_matches[path]))) if similar else None:
            found[image].append(path)
        elif not found.get(path):
            strays.append(path)
    own = {path: files for path, files in found.items() if files or path not in label_matches}
    return Pairs(own, strays, image_matches | {p: match for p, match in label_matches.items() if p not in own})


class Finder:
    """Finds files by the names that labels and lists give them, however a tool spelt the path."""

    def __init__(self, top: Path, paths: Iterable[str]) -> None:
        """`paths` are the files under `top` to choose from."""
        self.top = top
        self.guessed: set[str] = set()  # names that were given a file of a slightly different name
        self._paths: defaultdict[str, list[str]] = defaultdict(list)
        for path in paths:
            self._paths[path_parts(os.path.basename(path))[-1]].append(path)

    def knows(self, name: str) -> bool:
        return bool(self._candidates(name)[1])

    def nearly_knows(self, name: str) -> bool:
        return self.knows(name) or bool(self._lookalikes(name))

    def find_all(self, names: Sequence[str], bases: Sequence[Path]) -> list[str | UnreadableImage]:
        """Return the file of each name, or why there is none. Names may also be paths from one of `bases`."""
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
        """Return the spelling of the name under which files were found, and those files."""
        for spelling in _spellings(name):
            parts = path_parts(spelling)
            if paths := self._paths.get(parts[-1]):
                return parts, paths
        return [], []

    @cached_property
    def _images_by_stem(self) -> dict[str, list[str]]:
        """The images under their stems, and under a NUL and their loose stems."""
        by_stem: defaultdict[str, list[str]] = defaultdict(list)
        for name, paths in self._paths.items():
            stem, suffix = os.path.splitext(name)
            for key in (stem, f"\0{loose(stem)}") if suffix in IMAGE_SUFFIXES else ():
                by_stem[key] += paths
        return by_stem

    def _lookalikes(self, name: str) -> list[str]:
        """Return the images that have this name but for its extension, or else loosely, and best fit its folders."""
        *folders, last = path_parts([*_spellings(name)][-1])
        stem = os.path.splitext(last)[0] if suffix_of(last) in IMAGE_SUFFIXES | UNREAD_SUFFIXES else last
        keys = stem, f"\0{loose(stem)}"
        paths = next((self._images_by_stem[key] for key in keys if key in self._images_by_stem), [])
        fits = [_shared_tail(folders, os.path.dirname(path)) for path in paths]
        return [path for path, fit in zip(paths, fits, strict=True) if fit == max(fits)]

    def _find(self, name: str, bases: Sequence[Path]) -> tuple[str | UnreadableImage, int]:
        """Return the file, and how many trailing parts of its path the name gives."""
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


def _spellings(name: str) -> Iterator[str]:
    yield name
    yield name.replace("_gtFine_leftImg8bit", "_leftImg8bit")  # as Cityscapes' own converter names the images
    yield unquote(re.sub(r"^.*\?d=|\?.*$", "", name))  # a URL; Label Studio puts local files after `?d=`


def _shared_tail(parts: list[str], path: str) -> int:
    return sum(takewhile(bool, map(str.__eq__, reversed(parts), reversed(path_parts(path)))))


def result_names(names: Sequence[str]) -> list[str]:
    """Return a PNG's name for each name, with no folder, and distinct from the others on any file system."""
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
