"""The small text files in which tools list their classes."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from upsnet.data.listing import Listing
from upsnet.data.records import NamedValue
from upsnet.errors import InputError
from upsnet.io.fields import as_color, as_integer, read_json, read_text, read_yaml_as_text

FILE_NAMES = (
    *("labelmap.txt", "dataset_meta.json", "class_names.txt", "classes.txt", "obj.names", "classes.names"),
    *("label_colors.txt", "_classes.csv", "class_dict.csv", "id2label.json", "labels.txt", "data.yaml", "dataset.yaml"),
    "label_names.txt",
)
# Each form of line, as a pattern. The first that fits every line of a file is used.
_COLOR = r"(?P<r>\d{1,3})[,\s]+(?P<g>\d{1,3})[,\s]+(?P<b>\d{1,3})"
_LINES = (
    rf"(?P<name>[^:]+):\s?(?:{_COLOR})?\s?:[^:]*:[^:]*",  # CVAT and Datumaro
    rf"(?P<name>[^:]+):\s?{_COLOR}:*",
    rf"{_COLOR}\s+(?P<name>\S.*)",  # CamVid
    r"(?P<value>\d{1,9})\s?[\s:,=]\s*(?P<name>\S.*)",
    r"(?P<name>.+)",
)


def as_name(value: Any) -> str:
    """Return a class's name with its spaces made plain, or "" if the value is neither text nor a whole number."""
    return " ".join(unicodedata.normalize("NFC", str(value)).split()) if type(value) in (str, int) else ""


def numbered(names: Iterable[str], first: int = 0) -> list[NamedValue]:
    return [NamedValue(value, name) for value, name in enumerate(names, first)]


class NearestLists:
    """Reads each label file's own list of classes: the file called `Source.class_list` that lies nearest above it."""

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self._by_folder: dict[Path, list[NamedValue] | None] = {}

    def of(self, label_file: str) -> list[NamedValue]:
        source = self._listing.source
        if not source.class_list:
            return list(source.classes)
        for folder in Path(label_file).parents:
            if folder not in self._by_folder:
                self._listing.watch(file := folder / source.class_list)
                self._by_folder[folder] = read_class_list(file, self._listing.encoding) if file.is_file() else None
            if classes := self._by_folder[folder]:
                return classes
            if folder == source.root:
                break
        raise InputError(f"{label_file}: no {source.class_list} lies beside or above it, as for the others. Add one.")


def read_class_list(file: Path, encoding: str, used: Collection[int] = ()) -> list[NamedValue]:
    """Return the classes in a list of any kind.

    `used` are values that the labels hold. They tell whether `1 cent` is a name, or a number and a name.
    """
    if file.suffix.lower() in (".yaml", ".yml"):
        return named_values(read_yaml_as_text(file, encoding).get("names"), file)
    if file.suffix.lower() == ".json":
        return _from_json(read_json(file, encoding), file)
    lines = [line.strip() for line in read_text(file, encoding).splitlines()]
    lines = [line for line in lines if line and not line.startswith("#")]
    if file.suffix.lower() == ".csv":
        return _from_table(lines, file)
    lines = [" ".join(line.split()) for line in lines[lines[:1] == ["__ignore__"] :]]  # labelme numbers it -1
    form = next(form for form in _LINES if all(re.fullmatch(form, line) for line in lines))
    rows = [match.groupdict() for line in lines if (match := re.fullmatch(form, line))]
    if rows and "value" in rows[0]:
        values, names = {int(row["value"]) for row in rows}, {row["name"] for row in rows}
        fits_positions = not values.issuperset(used) and max(used) <= len(rows) - (0 in used)
        if values != set(range(len(rows))) and (min(len(values), len(names)) < len(rows) or fits_positions):
            return numbered(map(as_name, lines))
    return _from_rows(rows, file)


def named_values(names: Any, file: Path) -> list[NamedValue]:
    """Return the classes in a list of names, or in a mapping between numbers and names."""
    if not names:
        return []
    if isinstance(names, dict) and all(type(value) is int for value in names.values()):
        names = {value: name for name, value in names.items()}
    pairs = names.items() if isinstance(names, dict) else enumerate(names if isinstance(names, list) else [None])
    return _from_rows([{"value": value, "name": name} for value, name in pairs], file)


def _from_json(content: Any, file: Path) -> list[NamedValue]:
    """Hugging Face maps numbers to names. Datumaro has such a map under `label_map`, or else a list of `labels`."""
    is_bare = file.name not in ("dataset_meta.json", "dataset.json")  # the second is nnU-Net's
    if not isinstance(content, dict) or (is_bare and not content.keys() & {"label_map", "labels"}):
        return named_values(content, file)
    classes = named_values(content.get("label_map") or content.get("labels"), file)
    colors = content.get("segmentation_colors")
    if isinstance(colors, list) and len(colors) == len(classes):
        return [named._replace(color=as_color(color)) for named, color in zip(classes, colors, strict=True)]
    return classes


def _from_table(lines: list[str], file: Path) -> list[NamedValue]:
    """Roboflow's columns are `Pixel Value, Class`, and those of many public sets are `name, r, g, b`."""
    columns = {"red": "r", "green": "g", "blue": "b"}
    columns |= dict.fromkeys(("pixel value", "id", "class id", "index"), "value")
    columns |= dict.fromkeys(("class", "class name", "class names", "label"), "name")
    try:
        delimiter = max(",;\t", key="".join(lines).count)
        table = csv.reader(io.StringIO("\n".join(lines)), delimiter=delimiter, skipinitialspace=True)
        rows = [row for row in table if any(cell.strip() for cell in row)]
    except csv.Error as error:
        remedy = "Mend it, or remove it and set `data.class_names`."
        raise InputError(f"{file}: not valid CSV ({error}). {remedy}") from error
    for start, header in enumerate(rows[:10]):  # a spreadsheet may have a title above its header
        keys = [columns.get(name, name) for name in (as_name(cell.lower().replace("_", " ")) for cell in header)]
        if "name" in keys:
            return _from_rows([dict(zip(keys, row, strict=False)) for row in rows[start + 1 :]], file)
    raise InputError(f"{file}: has no column called `name` or `class`. Add a header, or remove the file.")


def _from_rows(rows: Sequence[dict[str, Any]], file: Path) -> list[NamedValue]:
    classes: dict[int, NamedValue] = {}
    for position, row in enumerate(rows):
        value, name = as_integer(row.get("value", position)), as_name(row.get("name"))
        if value is None or value in classes or not name:
            raise InputError(
                f"{file}: class {position + 1} in its list needs a name, and a number that no other has. "
                "Mend it, or remove it and set `data.class_names`."
            )
        classes[value] = NamedValue(value, name, as_color([row.get(channel) for channel in "rgb"]))
    return list(classes.values())
