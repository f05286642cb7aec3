"""A data set's description: what `discover` gives and `read` follows, and the reading of its YAML file."""

import difflib
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from upsnet.config.data import TextEncoding
from upsnet.data.filenames import FIELD, Pattern, absolute, folded, suffix_of, walk
from upsnet.data.formats.table import find_format
from upsnet.data.records import (
    BACKGROUND,
    IGNORE,
    UNDECIDED,
    Columns,
    Encoding,
    Files,
    LabelValues,
    NamedValue,
    Settings,
    Source,
)
from upsnet.errors import InputError
from upsnet.io.fields import as_color, as_integer, read_text, read_yaml_as_text

FORMAT_VERSION = 1

Model = TypeVar("Model", bound=BaseModel)


@dataclass(frozen=True)
class DatasetDescription:
    """Everything that reading a data set needs to know."""

    root: Path
    sources: tuple[Source, ...]  # the splits; of two with one name, the first is read
    settings: Settings = field(default_factory=Settings)
    train_split: str | None = None  # as the keys of these names; unless set, the splits' names decide
    val_split: str | None = None
    unused: tuple[str, ...] = ()  # a line for each group of files that no split uses, with the reason
    warnings: tuple[str, ...] = ()  # those of the lines that the user should see at every start
    failure: str = ""  # if there are no splits, what was seen instead


def with_files(source: Source, files: Sequence[Files]) -> Source:
    """Return the source with these patterns, and with the folders that hold their labels and their images."""

    def common(patterns: Iterator[str]) -> Path:
        return Path(os.path.commonpath([absolute(source.root / Pattern(text).folder) for text in patterns]))

    labels, images = common(each.labels for each in files), common(each.images for each in files)
    return replace(source, files=tuple(dict.fromkeys(files)), labels=labels, image_folders=(images,))


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(_listed)]


class _Keys(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _FileKeys(_Keys):
    images: Text
    labels: Text
    category: str = Field(default="", alias="class")
    objects: str = ""


class _SplitKeys(_Keys):
    """The keys of a split. Any of them may also stand at the top of the file, for all the splits."""

    undecided: str = ""
    root: str = "."
    format: str = ""
    images: Texts = []
    labels: str = ""
    objects: str = ""
    files: list[_FileKeys] = []
    image_folders: Texts = []
    only: str = ""
    list_name: str = ""
    without: Texts = []
    labelled_only: bool = False
    label_values: LabelValues | None = None
    pixels: Encoding | None = None
    columns: Columns = "outline"
    classes: Any = None
    other_values: str = ""
    stuff: Texts | None = None
    predicted: bool = False
    layout: str = ""
    details: str = "[]"


class _TopKeys(_SplitKeys):
    format_version: int = FORMAT_VERSION
    encoding: TextEncoding = "utf-8"
    label_frame: Literal["upright", "stored"] | None = None
    connected_parts: Texts = []
    train_split: str | None = None
    val_split: str | None = None
    splits: dict[str, Any] = {}


def read_description(file: Path) -> DatasetDescription:
    """Read a description. What it leaves out about classes and values is left for discovery to fill in."""
    content = read_yaml_as_text(file, "utf-8")
    if unquoted := re.search(r"(?m)^\s+(#[0-9a-fA-F]{6}):", read_text(file)):
        raise InputError(f"{file}: the colour {unquoted[1]} needs quotes, or YAML takes its line for a comment.")
    if "names" in content or "nc" in content:
        raise InputError(f"{file}: this is YOLO's file, and no description. Give its folder as `data.root`.")
    if (version := as_integer(content.get("format_version", FORMAT_VERSION))) != FORMAT_VERSION:
        raise InputError(f"{file}: `format_version` is {version}, but this release reads {FORMAT_VERSION}. Upgrade.")
    splits = content.get("splits")
    groups = {name: _listed_keys(keys) for name, keys in splits.items()} if isinstance(splits, dict) else {}
    top = _validated(_TopKeys, {key: value for key, value in content.items() if key != "splits" or not groups}, file)
    shared = {key: value for key, value in content.items() if key in _SplitKeys.model_fields}
    sources = []
    for name, group in (groups or {"default": [{}]}).items():
        for keys in group:
            where = f"splits.{name}." if groups else ""
            split = _validated(_SplitKeys, shared | keys if isinstance(keys, dict) else keys, file, where)
            sources.append(_source(name, split, file, where))
    settings = Settings(None, None, top.label_frame, top.encoding, tuple(top.connected_parts))
    return DatasetDescription(_root(top, file), tuple(sources), settings, top.train_split, top.val_split)


def _listed_keys(keys: Any) -> list[Any]:
    return keys if isinstance(keys, list) and keys else [keys]


def _validated(model: type[Model], keys: Any, file: Path, where: str = "") -> Model:
    try:
        return model.model_validate(keys)
    except ValidationError as error:
        fault = error.errors()[0]
        key, text = (where + ".".join(map(str, fault["loc"]))).rstrip("."), f"{fault['msg']}."
        if fault["type"] == "extra_forbidden":
            text = f"No such key. The keys are: {', '.join(model.model_fields)}."
        elif isinstance(fault["input"], dict):
            text += " A pattern that begins with `{` needs quotes."
        raise InputError(f"{file}: `{key}`: {text}") from error


def _root(keys: _SplitKeys, file: Path) -> Path:
    root = absolute(file.parent / os.path.expanduser(keys.root.replace("\\", "/")))
    if not root.is_dir():
        raise InputError(f"{file}: `root` means {root}, which is no folder. Mend it.")
    return root


def _source(name: str, keys: _SplitKeys, file: Path, where: str) -> Source:
    root = _root(keys, file)

    def path(text: str) -> Path:
        if not os.path.exists(place := absolute(root / text.replace("\\", "/"))) and not keys.undecided:
            raise InputError(f"{file}: the split `{name}` names {place}, which does not exist. Mend the path.")
        return place

    def pattern(text: str) -> str:
        """A plain folder stands for the files under it."""
        text = text.replace("\\", "/").removeprefix("./").replace("**/", "{folder}/")
        if not has_names and text.count("*") - text.endswith(".*") == 1:  # as in `images/*.jpg` and `masks/*.png`
            text = text.replace("*", "{name}", 1)
        is_plain = text and not FIELD.search(text) and "*" not in text and os.path.isdir(root / text)
        return f"{text.rstrip('/')}/{{folder}}/{{name}}.*".removeprefix("./") if is_plain else text

    labels = keys.files[0].labels if keys.files else keys.labels
    if not labels:
        raise InputError(f"{file}: `{where}labels` is missing. Give a file, or a pattern like `masks/{{name}}.png`.")
    is_file, suffix = os.path.isfile(root / labels), suffix_of(labels)
    has_names = bool(keys.files) or any(set(FIELD.findall(text)) - {"folder"} for text in (labels, *keys.images))
    if os.path.isdir(root / labels):
        suffixes = Counter(suffix_of(name) for _, names in walk(root / labels) for name in names)
        suffix = max(suffixes, key=suffixes.__getitem__, default="")
    by_suffix = {".txt": "yolo", ".xml": "voc-boxes", ".json": "coco" if is_file else "labelme"}
    row = find_format(keys.format or by_suffix.get(suffix, "label-images"))
    if keys.classes and row.name in ("coco", "labelme", "label-studio", "voc-boxes"):
        raise InputError(f"{file}: `classes` cannot be set, as {row.name} files name their own. Use `data.rename`.")
    classes = _classes(keys.classes, f"{file}: `{where}classes`")
    if row.name != "yolo":  # where no class is the background
        _check_spelling([keys.other_values, *(entry.name for entry in classes)], f"{file}: `{where}classes`")
    known = {
        folded(name)
        for name in (
            BACKGROUND,
            keys.other_values,
            *(entry.name for entry in classes),
            *(f.category for f in keys.files),
        )
    }
    unknown = [
        name for name in keys.stuff or () if folded(name) not in known and not name.startswith(("class_", "color_"))
    ]
    if classes and unknown and "{class}" not in labels:
        raise InputError(f"{file}: `stuff` names `{unknown[0]}`, which `classes` lacks. Mend it.")
    by_color = row.name == "label-images" and classes and all(entry.color for entry in classes)
    source = Source(
        *(name, root, (), _from_plain(yaml.safe_load(keys.details)), keys.layout, row.name),
        predicted=keys.predicted,
        root=root,
        only=path(keys.only) if keys.only else None,
        list_name=keys.list_name or (name if keys.only else ""),
        without=tuple(map(path, keys.without)),
        labelled_only=keys.labelled_only,
        classes=classes,
        class_list=keys.classes if isinstance(keys.classes, str) else "",
        other_values=keys.other_values or (UNDECIDED if classes and row.name == "label-images" else IGNORE),
        stuff=None if keys.stuff is None else tuple(keys.stuff),
        label_values=keys.label_values,
        pixels=keys.pixels or ("colors" if by_color else "values"),
        columns=keys.columns,
        question=keys.undecided,
    )
    if not row.suffixes or (is_file and row.name == "mapillary"):
        return replace(source, labels=path(labels), image_folders=tuple(map(path, keys.images)))
    if not keys.files and not keys.images:
        raise InputError(f"{file}: `{where}images` is missing. Give a pattern like `images/{{name}}.jpg`.")
    listed = keys.files or [_FileKeys(images=images, labels=labels, objects=keys.objects) for images in keys.images]
    source = with_files(
        source, [Files(pattern(f.images), pattern(f.labels), f.category, pattern(f.objects)) for f in listed]
    )
    return replace(source, image_folders=tuple(map(path, keys.image_folders)) or source.image_folders)


def _check_spelling(names: list[str], where: str) -> None:
    """Refuse a near miss of a special name, which would become a class, unless the right one is there too."""
    ordinary = {folded(name): name for name in names if NamedValue(0, name).is_class}
    for special in {BACKGROUND, IGNORE} - {folded(name).strip("_") for name in names}:
        for name in difflib.get_close_matches(special, ordinary, n=1, cutoff=0.8):
            raise InputError(
                f"{where} has `{ordinary[name]}`. Write `{special}` if that is meant, or give the class a name that is "
                "less like it."
            )


def _classes(listed: Any, where: str) -> tuple[NamedValue, ...]:
    if listed is None or isinstance(listed, str):
        return ()
    classes = []
    for position, (key, entry) in enumerate(listed.items() if isinstance(listed, dict) else enumerate(listed)):
        name, color = (entry.get("name"), entry.get("color")) if isinstance(entry, dict) else (entry, key)
        value = position if as_color(key) else as_integer(key)
        if value is None or not isinstance(name, str) or not name:
            raise InputError(f'{where} has `{key}`, which must be a number or a colour like "#ff0000", with a name.')
        classes.append(NamedValue(value, name, as_color(color)))
    return tuple(classes)


def _from_plain(value: Any) -> Any:
    if isinstance(value, dict) and value.keys() == {"path"}:
        return Path(value["path"])
    return tuple(map(_from_plain, value)) if isinstance(value, list) else value
