"""Files that list the images of a split, such as `val.txt`, or of several, such as `splits.json`."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from upsnet.data.filenames import ROLES, Finder, role_of
from upsnet.io.fields import read_json, read_text

LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv", ".json")

_HEADER = r"(image|img|file|name|path|id|stem)[a-z_ ]*"
_ROLE = re.compile("|".join(ROLES.values()), re.I)


def read_split_lists(file: Path, encoding: str) -> dict[str, list[str]]:
    """Return the lines of each split in a file.

    A JSON file maps splits to lists, and a table may name each row's split in a cell. Any other file is one split's.
    """
    if file.suffix.lower() == ".json":
        content = read_json(file, encoding)
        lists = content if isinstance(content, dict) else {file.stem: content}
        if isinstance(content, list) and all(isinstance(fold, dict) for fold in content):  # as nnU-Net has its folds
            prefixes = [f"fold{n}-" * (len(content) > 1) for n in range(len(content))]
            lists = {
                prefix + name: lines
                for prefix, fold in zip(prefixes, content, strict=True)
                for name, lines in fold.items()
            }
        return {
            name: [str(line) for line in lines]
            for name, lines in lists.items()
            if role_of(name) and isinstance(lines, list) and all(isinstance(line, str | int) for line in lines)
        }
    lines = [line for line in map(str.strip, read_text(file, encoding).splitlines()) if _cells(line) and line[0] != "#"]
    by_cell = defaultdict(list)
    for line in () if role_of(file.stem) else lines:
        if split := next(filter(_ROLE.fullmatch, _cells(line)), None):
            by_cell[split.lower()].append(line)
    return dict(by_cell) or {file.stem: lines}


class ListedImages:
    """Finds the images that the lines of a split list name: by their own names, or else by those of their labels."""

    def __init__(self, root: Path, labels: Mapping[str, Sequence[str]]) -> None:
        """`labels` has the whole path of each image, with those of its label files."""
        self._by_label = {label: image for image, paths in labels.items() for label in paths[:1]}
        self._finders = Finder(root, labels), Finder(root, self._by_label)

    def find(self, lines: Sequence[str]) -> dict[str, str | None]:
        """Return the image for the name on each line, or None."""
        found = _find(self._finders[0], lines)
        if self._by_label and 2 * sum(map(bool, found.values())) <= len(found):
            by_label = {name: self._by_label.get(label or "") for name, label in _find(self._finders[1], lines).items()}
            return max(found, by_label, key=lambda each: sum(map(bool, each.values())))
        return found


def _find(finder: Finder, lines: Sequence[str]) -> dict[str, str | None]:
    """Return the file that each line names, or None.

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
    found = {
        name: path if isinstance(path, str) else None
        for name, path in zip(names, finder.find_all(names, ()), strict=True)
    }
    has_header = len(names) > 1 and not found[names[0]] and re.fullmatch(_HEADER, names[0], re.I)
    return dict(list(found.items())[1:]) if has_header else found


def _cells(line: str) -> list[str]:
    cells = re.split(r"[,;\t]" if re.search(r"[,;\t]", line) else r"\s+", line)
    return [text for cell in cells if (text := cell.strip().strip("\"'"))]
