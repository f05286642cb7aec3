"""Mapillary Vistas: COCO's panoptic files under `SPLIT/VERSION/panoptic/`, or else its `instances` PNGs.

A pixel of those is `256 x class + n` for the n-th object, where classes count from 0 in `config.json`.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple

from upsnet.data.filenames import walk
from upsnet.data.formats import coco
from upsnet.data.formats.folders import UNSPLIT, FilesByStem, files_under, name_below, state_unlabelled
from upsnet.data.listing import Listing, Meaning
from upsnet.data.records import IGNORED, Source
from upsnet.errors import InputError
from upsnet.io.fields import as_color, as_flag, as_key, read_json

_VERSION = re.compile(r"v\d+\.\d+")

Json = dict[str, Any]


class _Details(NamedTuple):
    config: Path | None
    note: str = ""  # what was assumed


def detect(root: Path) -> list[Source]:
    """The newest version has the split's own name, and an older one is called like `training-v1.2`."""
    sources = []
    for split in (Path(folder) for folder, _ in walk(root, depth=2)):
        if not (split / "images").is_dir():
            continue
        versions = sorted((folder for folder in split.glob("v*.*") if _VERSION.fullmatch(folder.name)), reverse=True)
        found = [(home, labels) for home in versions or [split] if (labels := _labels(home, split))]
        name = UNSPLIT if split == root else split.name
        for home, labels in found:
            note, is_newest = "", home == found[0][0]
            if is_newest and len(found) > 1:
                older = f"{name}-{found[1][0].name}"
                note = f"the labels of {home.name} are meant (the split `{older}` has the older ones)"
            details = _Details(_config(home, split), note)
            sources.append(
                Source(name if is_newest else f"{name}-{home.name}", labels, (split / "images",), (*details,))
            )
    return sources


def read(source: Source, listing: Listing) -> None:
    config, note = _Details(*source.details)
    if note:
        listing.assume(note)
    classes = []
    if config:
        listing.watch(config)
        classes = _classes(config)
    if source.labels.is_file():
        content = read_json(source.labels)
        _ignore_unscored(content, classes)
        coco.read_document(source, listing, content, source.labels.parent)
    else:
        _read_instances(source, listing, classes)


def _labels(home: Path, split: Path) -> Path | None:
    files = sorted(home.glob("panoptic/panoptic_20[0-9][0-9].json"))
    if files and any(files[-1].parent.glob("*.png")):
        return files[-1]
    config = _config(home, split)
    is_vistas = config and (home != split or b'"readable"' in config.read_bytes()) and (home / "instances").is_dir()
    return home / "instances" if is_vistas else None


def _config(home: Path, split: Path) -> Path | None:
    name = "config.json" if home == split else f"config_{home.name}.json"
    return next((file for file in (split.parent / name, split / name) if file.is_file()), None)


def _classes(config: Path) -> list[Json]:
    content = read_json(config)
    classes = content.get("labels") if isinstance(content, dict) else None
    if not isinstance(classes, list) or not all(
        isinstance(c, dict) and isinstance(c.get("name"), str) for c in classes
    ):
        raise InputError(f"{config}: `labels` must be a list of objects, each with a `name`. Download it again.")
    return classes


def _is_scored(class_: Json) -> bool:
    return as_flag(class_.get("evaluate")) is not False


def _ignore_unscored(content: Any, classes: list[Json]) -> None:
    """Take the classes that the benchmark does not score, such as `void--unlabeled`, out of a panoptic file.

    Whatever is malformed is left for the COCO reader to name.
    """

    def objects(parent: Any, field: str) -> list[Json]:
        values = parent.get(field) if isinstance(parent, dict) else None
        return [value for value in values if isinstance(value, dict)] if isinstance(values, list) else []

    names = {str(c.get(key)) for c in classes if not _is_scored(c) for key in ("name", "readable") if c.get(key)}
    unscored = {as_key(c.get("id")) for c in objects(content, "categories") if str(c.get("name")) in names}
    scored = [c for c in objects(content, "categories") if as_key(c.get("id")) not in unscored]
    if not unscored or not scored:
        return
    content["categories"] = scored
    for annotation in objects(content, "annotations"):
        for segment in objects(annotation, "segments_info"):
            if as_key(segment.get("category_id")) in unscored:  # an ignored segment needs some category that is listed
                segment |= {"category_id": scored[0].get("id"), "ignore": 1, "iscrowd": 0}


def _read_instances(source: Source, listing: Listing, classes: list[Json]) -> None:
    for number, class_ in enumerate(classes):
        if _is_scored(class_):
            isthing = bool(as_flag(class_.get("instances")))
            listing.add_category(class_["name"], number + 1, isthing, as_color(class_.get("color")))

    def meaning(value: int) -> Meaning:
        number = value >> 8
        return IGNORED if 0 <= number < len(classes) and not _is_scored(classes[number]) else number + 1

    labels = FilesByStem(files_under(listing, source.labels, (".png",)))
    unlabelled = []
    for stem, path in files_under(listing, listing.image_folder):
        name = name_below(path, listing.image_folder)
        if not (file := labels.get(stem)):
            unlabelled.append(name)
        elif image := listing.add_image(path, name=name):
            image.add_label_image(file, meaning)
    state_unlabelled(listing, unlabelled, "PNG in `instances`")
