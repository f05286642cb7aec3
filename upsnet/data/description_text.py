"""Putting a data set's description into words: as the YAML that `read_description` reads, and as lines of a log."""

import os
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from upsnet.data.description import FORMAT_VERSION, DatasetDescription, with_files
from upsnet.data.filenames import absolute
from upsnet.data.formats.image_pairs import key_of
from upsnet.data.records import (
    IGNORE,
    Source,
)

_COMMENTS = {
    "root": "the data's folder, from this file; all other paths start there",
    "undecided": "put the description right, then delete this key",
    "only": "the list of this split's images",
    "without": "lists of images that belong to other splits",
    "label_values": "objects, classes, parts (each connected one is an object) or files (each is one)",
    "pixels": "values, colors, or binary for black and white with blurred edges",
    "columns": "outline, outline+confidence+track, box+outline or box+keypoints",
    "classes": "`background` and `ignore` are special",
    "other_values": "a class, `ignore`, `auto` for a class of each, or `undecided` to stop at one",
    "connected_parts": "classes in whose labels each connected part is one object",
}


def description_text(description: DatasetDescription, file: Path) -> str:
    """Return the description as commented YAML, to be stored at `file`."""
    home, root, settings = absolute(file).parent, description.root, description.settings
    splits = [(source, _keys(source)) for source in description.sources]
    for source, keys in splits:
        keys |= {"root": _relative(source.root, home)} if source.root != root else {}
    first, first_keys = splits[0] if splits else (None, {})
    shared = {
        key: value
        for key, value in first_keys.items()
        if key not in ("root", "images", "labels", "objects", "files", "only", "list_name")
        and all(keys.get(key) == value for _, keys in splits)
    }
    top = {"format_version": FORMAT_VERSION, "root": _relative(root, home), **shared}
    top |= {"encoding": settings.encoding} if settings.encoding != "utf-8" else {}
    chosen = {"label_frame": settings.label_frame, "train_split": description.train_split}
    top |= {key: value for key, value in (chosen | {"val_split": description.val_split}).items() if value}
    top["connected_parts"] = list(settings.connected_parts)
    lines = ["# How upsnet reads this data set. Edit it, and give this file as `data.root`; see docs/formats.md."]
    lines += [*_lines(top, first, ""), "splits:"]
    for name in dict.fromkeys(source.name for source, _ in splits):
        lines.append(f"  {_flow(name)}:")
        group = [(source, keys) for source, keys in splits if source.name == name]
        for source, keys in group:
            own = list(
                _lines({k: v for k, v in keys.items() if k not in shared}, source, " " * (4 + 2 * (len(group) > 1)))
            )
            lines += ["    - " + own[0].lstrip(), *own[1:]] if len(group) > 1 else own
    if not splits:
        lines += ["  train:  # no labels were found; these patterns are examples", "    images: images/{name}.*"]
        lines += ["    labels: masks/{name}.png"]
    notes = dict.fromkeys(note for source in description.sources for note in source.notes)
    for text in [*(f"Assumed: {note}." for note in notes), *(f"Not used: {line}" for line in description.unused)]:
        lines += textwrap.wrap(_printable(text), 120, initial_indent="# ", subsequent_indent="#   ")
    return "\n".join(lines) + "\n"


def _printable(text: str) -> str:
    """Return a text without the characters that YAML forbids, even in a comment."""
    return "".join(character if character.isprintable() else "?" for character in text)


def _relative(path: Path, home: Path) -> str:
    """Paths near the file are relative, so that the two can be moved together."""
    text = os.path.relpath(path, home)
    return str(path) if text.startswith("../..") or (text.startswith("..") and home.resolve() != home) else text


def _keys(source: Source) -> dict[str, Any]:
    """Return the keys of a split that differ from their defaults."""

    def path(place: Path) -> str:
        return _relative(place, source.root)

    keys: dict[str, Any] = {"undecided": source.question, "format": source.format}
    if source.files:
        files = [
            {"class" if k == "category" else k: v for k, v in each._asdict().items() if v} for each in source.files
        ]
        keys |= files[0] if len(files) == 1 and "class" not in files[0] else {"files": files}
        if source.image_folders != with_files(source, source.files).image_folders:
            keys["image_folders"] = [*map(path, source.image_folders)]
    else:
        keys |= {"labels": path(source.labels), "images": [*map(path, source.image_folders)]}
    by_color = source.pixels == "colors" and [entry.value for entry in source.classes] == [*range(len(source.classes))]
    classes: dict[Any, Any] = {}
    for value, name, color in source.classes:
        hexed = color and f"#{bytes(color).hex()}"
        classes |= {hexed: name} if by_color and hexed else {value: {"name": name, "color": hexed} if color else name}
    keys |= {
        "only": source.only and path(source.only),
        "list_name": source.list_name != source.name and source.list_name,
        "without": [*map(path, source.without)],
        "labelled_only": source.labelled_only,
        "label_values": source.label_values,
        "pixels": source.label_values and source.pixels,
        "columns": source.format == "yolo" and source.columns,
        "classes": source.class_list or classes,
        "other_values": (source.label_values or source.other_values != IGNORE) and source.other_values,
        "predicted": source.predicted,
        "layout": source.layout != source.format and source.layout,
        "details": source.details and _flow(_to_plain(source.details)),
    }
    return {key: value for key, value in keys.items() if value} | (
        {} if source.stuff is None else {"stuff": [*source.stuff]}
    )


def _to_plain(value: Any) -> Any:
    if isinstance(value, Path):
        return {"path": str(value)}
    if isinstance(value, list | tuple):
        return [_to_plain(item) for item in value]
    return value if value is None or type(value) in (str, int, float, bool, dict) else str(value)


def _lines(keys: dict[str, Any], source: Source | None, indent: str) -> Iterator[str]:
    for key, value in keys.items():
        comment = f"  # {_COMMENTS[key]}" if key in _COMMENTS else ""
        if key == "classes" and isinstance(value, dict) and source:
            shares = dict(source.shares)
            yield f"{indent}{key}:{comment}"
            for (listed, name), entry in zip(value.items(), source.classes, strict=False):
                share = shares.get(key_of(entry, source.pixels) or 0)
                yield f"{indent}  {_flow(listed)}: {_flow(name)}" + (f"  # {share:.1%} of the pixels" if share else "")
        elif key == "files":
            yield from [f"{indent}{key}:", *(f"{indent}  - {_flow(files)}" for files in value)]
        else:
            yield f"{indent}{key}: {_flow(value)}{comment}"


def _flow(value: Any) -> str:
    """Return a value as one line of YAML."""
    style = '"' if isinstance(value, str) and not value.isprintable() else None
    flows = isinstance(value, list | dict)
    text = yaml.safe_dump(
        value, default_flow_style=flows, default_style=style, allow_unicode=True, width=1 << 30, sort_keys=False
    )
    return text.removesuffix("...\n").strip()


def summary(source: Source) -> list[str]:
    """Return a few plain lines that say how a split is read."""
    labels = _relative(source.labels, source.root)
    lines = [f"{f.images} with {f.labels}" + f" as {f.category}" * bool(f.category) for f in source.files] or [labels]
    lines = lines if len(lines) < 7 else [*lines[:5], f"and {len(lines) - 5} more pairs of patterns"]
    lines += [f"only the images in {_relative(source.only, source.root)}"] if source.only else []
    return lines + [f"without the images in {_relative(file, source.root)}" for file in source.without]


def value_summary(source: Source) -> str:
    """Return what each value of a split's label images means, with its share of the pixels that were looked at."""
    shares, meanings = dict(source.shares), []
    for entry in source.classes if shares else ():
        if share := shares.pop(key_of(entry, source.pixels) or 0, 0):
            shown = f"#{bytes(entry.color).hex()}" if entry.color and source.pixels == "colors" else entry.value
            meanings.append(f"{shown} {entry.name} {share:.1%}")
    if shares:
        meanings.append(f"{len(shares)} others {source.other_values} {sum(shares.values()):.1%}")
    return ", ".join(meanings)
