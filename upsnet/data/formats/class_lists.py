"""The small text files in which tools list their classes."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from upsnet.config.yaml_reader import MAX_BYTES, parse_yaml
from upsnet.data.classes import BACKGROUND
from upsnet.data.listing import Listing
from upsnet.errors import InputError
from upsnet.io.fields import as_color, as_integer, read_json

FILE_NAMES = (
    *("labelmap.txt", "dataset_meta.json", "class_names.txt", "classes.txt", "obj.names", "classes.names"),
    *("label_colors.txt", "_classes.csv", "class_dict.csv", "id2label.json", "labels.txt", "data.yaml", "dataset.yaml"),
)
_VOID_NAMES = ("void", "ignore", "ignored", "unlabeled", "unlabelled")
# Each form of line, as a pattern. The first that fits every line of a file is used.
_COLOR = r"(?P<r>\d{1,3})[,\s]+(?P<g>\d{1,3})[,\s]+(?P<b>\d{1,3})"
_LINES = (
    rf"(?P<name>[^:]+):\s?(?:{_COLOR})?\s?:[^:]*:[^:]*",  # CVAT and Datumaro
    rf"(?P<name>[^:]+):\s?{_COLOR}:*",
    rf"{_COLOR}\s+(?P<name>\S.*)",  # CamVid
    r"(?P<value>\d{1,9})\s?[\s:,=]\s*(?P<name>\S.*)",
    r"(?P<name>.+)",
)


class NamedValue(NamedTuple):
    """A class, and how labels give it."""

    value: int
    name: str
    color: tuple[int, int, int] | None = None

    @property
    def is_background(self) -> bool:
        return self.name.strip("_").lower() == BACKGROUND

    @property
    def is_void(self) -> bool:
        return self.name.strip("_").lower() in _VOID_NAMES

    @property
    def packed_color(self) -> int | None:
        """As a colour image is decoded: `R + 256 G + 65536 B`."""
        return None if self.color is None else int.from_bytes(self.color, "little")


def as_name(value: Any) -> str:
    """A class's name as typed, with its spaces made plain. Empty if the value is neither text nor a whole number."""
    return " ".join(unicodedata.normalize("NFC", str(value)).split()) if type(value) in (str, int) else ""


def numbered(names: Iterable[str], first: int = 0) -> list[NamedValue]:
    return [NamedValue(value, name) for value, name in enumerate(names, first)]


def find_class_list(
    listing: Listing, folders: Iterable[Path], first: Path | None = None
) -> tuple[list[NamedValue], str]:
    """The classes in the file `first`, or in the first list in these folders, or in `data.class_names`; and which.

    An export's own list wins, as the key also reaches exports that were joined to the one it is meant for.
    """
    given = numbered(listing.source.settings.class_names or ())
    usual = (folder / name for folder in dict.fromkeys(folders) for name in FILE_NAMES)
    for file in filter(None, (first, *usual)):
        listing.watch(file)
        if file.is_file() and (classes := read_class_list(file)):
            if given and [entry[:2] for entry in given] != [entry[:2] for entry in classes]:
                listing.assume(
                    f"{file} lists its export's classes, not `data.class_names` (`data.rename` renames them)"
                )
            return classes, str(file)
    return given, "`data.class_names`" if given else ""


def read_class_list(file: Path) -> list[NamedValue]:
    if file.suffix.lower() in (".yaml", ".yml"):
        return named_values(read_yaml_as_text(file).get("names"), file)
    if file.suffix == ".json":
        return _from_json(read_json(file), file)
    lines = [" ".join(line.split()) for line in read_text(file).splitlines()]
    lines = [line for line in lines if line and not line.startswith("#")]
    if file.suffix == ".csv":
        return _from_table(lines, file)
    lines = lines[1:] if lines[:1] == ["__ignore__"] else lines  # labelme numbers it -1
    form = next(form for form in _LINES if all(re.fullmatch(form, line) for line in lines))
    return _from_rows([match.groupdict() for line in lines if (match := re.fullmatch(form, line))], file)


def named_values(names: Any, file: Path) -> list[NamedValue]:
    """The classes in a list of names, or in a mapping from numbers to names."""
    if not names:
        return []
    pairs = names.items() if isinstance(names, dict) else enumerate(names if isinstance(names, list) else [None])
    return _from_rows([{"value": value, "name": name} for value, name in pairs], file)


def read_text(file: str | Path) -> str:
    try:
        content = Path(file).read_bytes()
    except OSError as error:
        raise InputError(f"{file}: cannot be read ({error.strerror}).") from error
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")  # what Python writes by default on Windows


def read_yaml_as_text(file: Path) -> dict[str, Any]:
    """Every value stays text, so that a class called `no` or `007` keeps its name. A config's limits hold."""
    text = read_text(file).replace("\xa0", " ")
    if len(text) > MAX_BYTES:
        raise InputError(f"{file}: over 1 MB, which no list of classes is. Keep only `names` and the splits in it.")
    is_mapping = isinstance(parse_yaml(text, str(file)), dict)  # this also refuses what is malformed or runs away
    return yaml.load(text, yaml.BaseLoader) if is_mapping else {}


def _from_json(content: Any, file: Path) -> list[NamedValue]:
    """Hugging Face maps numbers to names. Datumaro has such a map under `label_map`, or else a list of `labels`."""
    if file.name == "id2label.json" or not isinstance(content, dict):
        return named_values(content, file)
    classes = named_values(content.get("label_map") or content.get("labels"), file)
    colors = content.get("segmentation_colors")
    if isinstance(colors, list) and len(colors) == len(classes):
        return [named._replace(color=as_color(color)) for named, color in zip(classes, colors, strict=True)]
    return classes


def _from_table(lines: list[str], file: Path) -> list[NamedValue]:
    """Roboflow's columns are `Pixel Value, Class`, and those of many public sets are `name, r, g, b`."""
    columns = {"pixel value": "value", "id": "value", "class": "name", "red": "r", "green": "g", "blue": "b"}
    try:
        delimiter = ";" if lines and ";" in lines[0] else ","
        header, *rows = [*csv.reader(io.StringIO("\n".join(lines)), delimiter=delimiter, skipinitialspace=True)] or [[]]
    except csv.Error as error:
        remedy = "Mend it, or remove it and set `data.class_names`."
        raise InputError(f"{file}: not valid CSV ({error}). {remedy}") from error
    keys = [columns.get(cell.strip().lower(), cell.strip().lower()) for cell in header]
    return _from_rows([dict(zip(keys, row, strict=False)) for row in rows if any(row)], file)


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
