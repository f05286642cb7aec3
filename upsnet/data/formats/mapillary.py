"""Mapillary Vistas: COCO's panoptic files under `SPLIT/VERSION/panoptic/`, or else its `instances` PNGs.

A pixel of those is `256 x class + n` for the n-th object, where classes count from 0 in `config.json`.
"""

from pathlib import Path
from typing import Any

from upsnet.data.annotations import Meaning
from upsnet.data.filenames import name_below
from upsnet.data.formats import coco
from upsnet.data.listing import Listing
from upsnet.data.records import IGNORED, Source
from upsnet.errors import InputError
from upsnet.io.fields import as_color, as_flag, as_key, read_json

Json = dict[str, Any]


def read(source: Source, listing: Listing) -> None:
    classes = []
    if source.class_list:
        listing.watch(config := source.root / source.class_list)
        classes = _classes(config, listing.encoding)
    if source.files:
        _read_instances(listing, classes)
    else:
        content = read_json(source.labels, listing.encoding)
        _ignore_unscored(content, classes)
        coco.read_document(source, listing, content, source.labels.parent)


def _classes(config: Path, encoding: str) -> list[Json]:
    content = read_json(config, encoding)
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


def _read_instances(listing: Listing, classes: list[Json]) -> None:
    for number, class_ in enumerate(classes):
        if _is_scored(class_):
            isthing = bool(as_flag(class_.get("instances")))
            listing.add_category(class_["name"], number + 1, isthing, as_color(class_.get("color")))

    def meaning(value: int) -> Meaning:
        number = value >> 8
        return IGNORED if 0 <= number < len(classes) and not _is_scored(classes[number]) else number + 1

    unlabelled = []
    for path, labels in listing.paired((".png",)).items():
        name = name_below(path, listing.image_folder)
        if not labels:
            unlabelled.append(name)
        elif image := listing.add_image(path, name=name):
            image.add_label_image(labels[0].path, meaning)
    listing.leave_out(unlabelled, "PNG in `instances`")
