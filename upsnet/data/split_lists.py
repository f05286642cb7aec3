"""Files that list the images of a split, such as `val.txt`, or of several, such as `splits.json`."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import dropwhile
from pathlib import Path
from typing import Any

from upsnet.data.filenames import ROLES, Finder, name_below, path_parts, role_of, suffix_of
from upsnet.io.fields import as_flag, read_json, read_text, read_yaml_as_text
from upsnet.io.images import IMAGE_SUFFIXES

LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv", ".json", ".yaml", ".yml")

_ROLE = re.compile("|".join(ROLES.values()), re.I)
_HEADER = re.compile(r"(image|img|file|name|path|id|stem)[a-z_ ]*", re.I)

Found = dict[str, list[str]]  # the images for the name on each line of a list


def read_split_lists(file: Path, encoding: str) -> dict[str, list[str]]:
    """Return the lines of each split in a file.

    JSON and YAML map splits to lists, or names to splits. A table may name each row's split in a cell, or flag it in a
    column like `is_valid`. Any other file is one split's.
    """
    if file.suffix.lower() in (".json", ".yaml", ".yml"):
        content = (read_json if file.suffix.lower() == ".json" else read_yaml_as_text)(file, encoding)
        return _from_document(content, file.stem)
    lines = [line for line in map(str.strip, read_text(file, encoding).splitlines()) if _cells(line) and line[0] != "#"]
    header = _cells(lines[0]) if lines else []
    flag = next((i for i, cell in enumerate(header) if cell.lower().startswith("is_val")), None)
    by_cell = defaultdict(list)
    for line in () if role_of(file.stem) and flag is None else lines:
        cells = _cells(line)
        if flag is not None and flag < len(cells) and (is_val := as_flag(cells[flag])) is not None:
            by_cell["val" if is_val else "train"].append(line)
        elif split := next(filter(_ROLE.fullmatch, cells), None):
            by_cell[split.lower()].append(line)
    return dict(by_cell) or {file.stem: lines}


def _from_document(content: Any, stem: str) -> dict[str, list[str]]:
    lists = content if isinstance(content, dict) else {stem: content}
    if (
        isinstance(content, list) and not role_of(stem) and all(isinstance(fold, dict) for fold in content)
    ):  # nnU-Net's folds
        prefixes = [f"fold{n}-" * (len(content) > 1) for n in range(len(content))]
        lists = {
            prefix + key: value for prefix, fold in zip(prefixes, content, strict=True) for key, value in fold.items()
        }
    found: defaultdict[str, list[str]] = defaultdict(list)
    for key, value in lists.items():
        if isinstance(value, list) and role_of(key):
            items = (item.get("image") if isinstance(item, dict) else item for item in value)  # MONAI's has records
            found[key] += [str(item) for item in items if isinstance(item, str | int)]
        elif isinstance(value, str) and _ROLE.fullmatch(value):
            found[value.lower()].append(key)
    return dict(found)


class ListedImages:
    """Finds the images that a split list names: by their names, by their labels' names, or by their clip or case."""

    def __init__(self, root: Path, labels: Mapping[str, Sequence[str]]) -> None:
        """`labels` has the whole path of each image, with those of its label files."""
        self._root, self._images = root, list(labels)
        self._by_label = {label: image for image, paths in labels.items() for label in paths[:1]}
        self._finders = Finder(root, labels), Finder(root, self._by_label)

    def find(self, lines: Sequence[str]) -> Found:
        """Return the images for the name on each line, of which there may be none."""

        def hits(found: Found) -> int:
            return sum(map(bool, found.values()))

        own = _find(self._finders[0], lines)
        if 2 * hits(own) > len(own):
            return own
        by_label = {
            name: [self._by_label[path] for path in paths] for name, paths in _find(self._finders[1], lines).items()
        }
        by_group = {
            name: self._groups.get(path_parts(name)[-1], [])
            for name in (_cells(line)[0] for line in lines if _cells(line))
        }
        return max(own, by_label, _without_header(by_group), key=hits)

    @cached_property
    def _groups(self) -> dict[str, list[str]]:
        """The images under the name of each folder that holds them, and under each start of their own names."""
        groups = defaultdict(list)
        for image in self._images:
            *folders, name = path_parts(name_below(image, self._root))
            stem = os.path.splitext(name)[0]
            for key in {*folders, *(stem[: separator.start()] for separator in re.finditer("[-_ .]", stem))}:
                groups[key].append(image)
        return groups


def _find(finder: Finder, lines: Sequence[str]) -> Found:
    """Return the file that each line names.

    A line is a stem or a path, alone or among other cells such as its mask's path. The cell that is used is the one
    that names a file in the most lines, so that a row's number is not taken for a name.
    """
    rows = [[line.strip("\"'"), *_cells(line)] for line in lines]
    sample = rows[:: len(rows) // 50 + 1]

    def known(column: int) -> tuple[int, int]:
        cells = [row[column] for row in sample if column < len(row)]
        return sum(map(finder.nearly_knows, cells)), sum(map(finder.knows, cells))

    # A line of two paths ends in the name of the second, so a whole line is a name only if no cell does as well.
    column = max([*range(1, max(map(len, sample), default=0)), 0], key=known)
    names = [row[min(column, len(row) - 1)] for row in rows]
    paths = finder.find_all(names, ())
    return _without_header(
        {name: [path] if isinstance(path, str) else [] for name, path in zip(names, paths, strict=True)}
    )


def _without_header(found: Found) -> Found:
    """Leave out the first lines, as far as they name nothing and are a header, or a title above names of files."""
    has_suffixes = any(paths and suffix_of(name) in IMAGE_SUFFIXES for name, paths in found.items())

    def is_header(name: str) -> bool:
        return not found[name] and bool(
            _HEADER.fullmatch(name) or (has_suffixes and suffix_of(name) not in IMAGE_SUFFIXES)
        )

    return {name: found[name] for name in dropwhile(is_header, found)}


def _cells(line: str) -> list[str]:
    cells = re.split(r"[,;\t]" if re.search(r"[,;\t]", line) else r"\s+", line)
    return [text for cell in cells if (text := cell.strip().strip("\"'"))]
