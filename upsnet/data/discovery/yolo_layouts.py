"""Recognising YOLO data sets: by the YAML file that names their splits and classes, or else by their text files."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from upsnet.data.description import with_files
from upsnet.data.discovery.class_names import overruled
from upsnet.data.discovery.label_kinds import find_label_images, find_text_files
from upsnet.data.discovery.tree import Tree
from upsnet.data.discovery.yolo_columns import is_label_file
from upsnet.data.filenames import role_of
from upsnet.data.formats.class_lists import named_values, numbered
from upsnet.data.records import Files, Source, spread
from upsnet.errors import InputError
from upsnet.io.fields import glimpse, read_yaml_as_text

_SPLIT_KEYS = ("train", "val", "valid", "validation", "test")


def find_yolo(tree: Tree) -> list[Source]:
    found = find_text_files(tree)
    files = (labels[0] for source in found for labels in spread(list(tree.labelled(source)), 50))
    has_outlines = any(is_label_file(file, outlines=True) for file in files)
    if not has_outlines and (found or _configs(tree)) and find_label_images(tree):
        return []  # these are boxes, or the YAML file only names the classes of label images
    sources: dict[tuple[str, tuple[Files, ...], Path | None], Source] = {}
    configs = {file: read_yaml_as_text(file, tree.encoding) for file in _configs(tree)}
    for file, config in configs.items():
        tree.passed_over[tree.prefix(file)[:-1]] = ""
        for source in () if tree.is_restricted else _configured(tree, file, config, found):
            sources.setdefault((source.name, source.files, source.only), _with_classes(tree, source, file, config))
    roles = {role_of(source.name) for source in sources.values()}
    taken = {labels[0] for source in sources.values() for labels in tree.labelled(source)}
    for source in found:
        is_named = any(labels[0] in taken for labels in tree.labelled(source))
        if not is_named and (role_of(source.name) or "train") not in roles:
            sources[source.name, source.files, None] = (
                _with_classes(tree, source, *next(iter(configs.items()))) if configs else source
            )
    return [_asking_if_bare(tree, source) for source in sources.values()]


def _asking_if_bare(tree: Tree, source: Source) -> Source:
    """Have a split ask if it has no label file at all. Read as it is, its images would all show nothing."""
    if role_of(source.name) == "test" or any(tree.labelled(source)):
        return source
    way_on = (
        "`data.val_split=holdout` does without it"
        if role_of(source.name) == "val"
        else "`data.train_split` chooses another"
    )
    return replace(
        source,
        question=f"The split `{source.name}` has no label files like {source.files[0].labels}. Add them; {way_on}.",
    )


def _configs(tree: Tree) -> list[Path]:
    """Return the YAML files that list classes and a split. The usual names come first, and win over the others."""
    files = [
        tree.root / path
        for path in tree.with_suffix((".yaml", ".yml"))
        if path.count("/") <= 2 and path not in tree.taken
    ]
    files += [file for file in [tree.root / "data.yaml"] if tree.is_restricted and file not in files]
    keys = (rb"""(?m)(^|[{,])\s*["']?(names|nc)["']?\s*:""", rb"""(?m)(^|[{,])\s*["']?(train|val\w*)["']?\s*:""")
    files = [
        file for file in spread(files, 60) if file.is_file() and all(re.search(key, glimpse(file)) for key in keys)
    ]
    return sorted(files, key=lambda file: (file.stem not in ("data", "dataset"), file))


def _with_classes(tree: Tree, source: Source, file: Path, config: dict[str, Any]) -> Source:
    classes, stuff = named_values(config.get("names"), file), _texts(config.get("stuff"))
    notes = overruled(numbered(tree.settings.class_names or ()), classes, file) if classes else ()
    unknown = sorted(set(stuff) - {named.name for named in classes})
    return replace(
        source,
        classes=tuple(classes),
        stuff=tuple(stuff) if "stuff" in config else None,
        columns="box+keypoints" if "kpt_shape" in config else "outline",
        notes=source.notes + notes,
        question=f"`stuff` in {file} names `{unknown[0]}`, which is no class. Mend it." if unknown else source.question,
    )


def _configured(tree: Tree, file: Path, config: dict[str, Any], found: list[Source]) -> Iterator[Source]:
    """Yield the splits that a YAML file names. `found` are those that the files themselves show."""
    start, seen = "".join(_texts(config.get("path"))[:1]), []
    for key in _SPLIT_KEYS:
        entries = _texts(config.get(key))
        located = [_locate(entry, start, file.parent) for entry in entries]
        places = list(dict.fromkeys(place for place in located if place))
        if not places or places in seen:  # tools name splits that they did not export, or the same one twice
            continue
        seen.append(places)
        if None in located:
            raise InputError(
                f"{file}: `{key}` names {entries[located.index(None)]}, which is not there. Mend the path."
            )
        outside = [place for place in places if not place.is_relative_to(tree.root)]
        notes = tuple(f"`{key}` in {file} means {place}, which is outside `data.root`" for place in outside[:1])
        source, known = (
            Source(key, tree.root, format="yolo", root=tree.root, notes=notes),
            [f for s in found if not s.kind for f in s.files],
        )
        lists = [place for place in places if place.is_file()]
        if folders := [place for place in places if place.is_dir()]:
            yield with_files(source, [files for folder in folders for files in _files(tree, folder, known)])
        for number, listed in enumerate(lists if known else (), bool(folders)):
            name = f"{key}-{listed.stem}" if number else key
            yield replace(
                with_files(source, known),
                name=name,
                only=listed,
                image_folders=(tree.root,),
                joins=key if number else "",
            )


def _files(tree: Tree, folder: Path, known: list[Files]) -> list[Files]:
    """Return the patterns for a folder of images. YOLO has their labels under `labels` for `images`, or beside them."""
    images = next((child for name in ("images", "Images") if (child := folder / name).is_dir()), folder)
    prefix = tree.prefix(images)
    mirrors = (
        re.sub(r"(?i)^(.*/)?(images?|imgs?|jpegimages)/", rf"\1{name}/", prefix) for name in ("labels", "Labels")
    )
    labels = next((mirror for mirror in mirrors if (tree.root / mirror).is_dir()), prefix)
    files = Files(f"{prefix}{{folder}}/{{name}}.*", f"{labels}{{folder}}/{{name}}.txt")
    is_paired = any(tree.pairs(Source("", tree.root, format="yolo", root=tree.root), files).labels.values())
    return [files] if is_paired else [other for other in known if other.images.startswith(prefix)] or [files]


def _texts(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [text.strip() for text in values if isinstance(text, str) and text.strip() not in ("", "null", "~")]


def _locate(entry: str, start: str, home: Path) -> Path | None:
    """Return what an entry of the YAML file in `home` means, where `start` is its `path`.

    Both were often written on another machine, and Roboflow writes `../train/images` for `train/images`. So what lies
    in `home` is tried before `path`, and last of all the entry's ever shorter tails.
    """
    path, base = (PurePosixPath(text.replace("\\", "/")) for text in (entry, start))
    candidates = [] if base.is_absolute() or ".." in base.parts + path.parts else [home / base / path]
    if not path.is_absolute():
        candidates.append(home.joinpath(*(part for part in path.parts if part != "..")))
    candidates.append(home / base / path)
    parts = [part for part in (base / path).parts if part not in ("/", "..")]
    named = [i for i, part in enumerate(parts) if role_of(part)]  # a tail without the split's name is another split's
    candidates += [home.joinpath(*parts[i:]) for i in range(named[-1] + 1 if named else len(parts))]
    return next((Path(os.path.normpath(place)) for place in candidates if os.path.exists(place)), None)
