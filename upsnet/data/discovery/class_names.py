"""Finding the list that names the classes of a data set's numbers or colours."""

import logging
import os
import re
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from upsnet.data.discovery.tree import Tree
from upsnet.data.filenames import folded
from upsnet.data.formats.class_lists import FILE_NAMES, numbered, read_class_list
from upsnet.data.records import NamedValue, Source
from upsnet.errors import InputError
from upsnet.io.fields import EncodingError

log = logging.getLogger(__name__)

# Files with these names are often something else, so they count only if they can be read as a list.
_OTHER_NAMES = re.compile(
    r"_?(class|classes|labels?|categories)([_-]?(names|list|map|dict|colors))?\.(txt|csv|json|ya?ml)|.*\.names|.*classes.*\.txt|dataset\.json",
    re.I,
)
_MAX_BYTES = 1 << 16  # of a file with one of those other names


class ClassNames(NamedTuple):
    classes: Sequence[NamedValue] = ()  # if the label files have several lists, those of the first
    origin: str = ""
    file_name: str = ""  # of the lists, if they differ
    notes: tuple[str, ...] = ()
    question: str = ""


def is_class_list(name: str) -> bool:
    return name in FILE_NAMES or bool(_OTHER_NAMES.fullmatch(name))


def find_class_names(tree: Tree, sources: Sequence[Source], used: Collection[int]) -> ClassNames:
    """Return the classes in the list that lies nearest above each label file, or else in `data.class_names`.

    `used` are values that the labels hold. An export's own list wins, as the key also reaches exports that were joined
    to the one it is meant for.
    """

    @cache
    def nearest(folder: str, root: str) -> dict[Path, list[NamedValue]]:
        names = tree.folders.get(tree.prefix(folder))
        names = [
            name
            for name in (FILE_NAMES if names is None else names)
            if name[-4:] not in (".png", ".jpg") and is_class_list(name)
        ]
        names.sort(key=lambda name: FILE_NAMES.index(name) if name in FILE_NAMES else len(FILE_NAMES))
        found = {file: classes for name in names if (classes := _read(file := Path(folder, name), tree.encoding, used))}
        return (
            found if found or not folder.startswith(os.path.join(root, "")) else nearest(os.path.dirname(folder), root)
        )

    folders = {(labels[0].rpartition("/")[0], s.root): None for s in sources for labels in tree.labelled(s)}
    groups = [nearest(os.path.normpath(folder), str(root)) for folder, root in folders]
    firsts = dict(next(iter(group.items())) for group in groups if group)
    given = numbered(tree.settings.class_names or ())
    if not firsts:
        return ClassNames(given, "`data.class_names`" if given else "")
    tree.passed_over |= {tree.prefix(file)[:-1]: "" for file in firsts}
    (file, classes), *others = firsts.items()
    names = ClassNames(classes, str(file))
    for other, listed in next(filter(None, groups)).items():
        if _order(listed) != _order(classes) and len(listed) > 1:
            if given:
                return ClassNames(given, "`data.class_names`")
            names = names._replace(
                question=f"{file} and {other} list different classes. Remove one, or set `data.class_names`."
            )
    if any(listed != classes for _, listed in others):
        if len({other.name for other in firsts}) > 1:
            return names._replace(
                question=(
                    f"{file} and {others[0][0]} list the classes of different folders. Give all such lists one name."
                )
            )
        return names._replace(file_name=file.name)
    return names._replace(notes=overruled(given, classes, file))


def overruled(given: Sequence[NamedValue], classes: Sequence[NamedValue], file: Path) -> tuple[str, ...]:
    """Return a note if `data.class_names` gives other names than an export's own list."""
    if not given or [entry[:2] for entry in given] == [entry[:2] for entry in classes]:
        return ()
    return (f"{file} lists its export's classes, not `data.class_names` (`data.rename` renames them)",)


def _order(classes: list[NamedValue]) -> list[str]:
    return [folded(entry.name) for entry in sorted(classes, key=lambda entry: entry.value) if entry.is_class]


def _read(file: Path, encoding: str, used: Collection[int]) -> list[NamedValue]:
    is_usual = file.name in FILE_NAMES
    if not file.is_file() or not (is_usual or file.stat().st_size < _MAX_BYTES):
        return []
    try:
        classes = read_class_list(file, encoding, used)
    except InputError as error:
        if is_usual or isinstance(error, EncodingError):
            raise
        log.debug("Not a list of classes: %s", error)
        return []
    is_something_else = any(re.search(r"\.(png|jpe?g|tiff?)\b|\d\.\d+ \d", entry.name, re.I) for entry in classes[:3])
    return [] if is_something_else else classes
