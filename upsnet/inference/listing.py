"""The `panoptic.json` of a folder of predictions, which lists every id map there with the weights that made it.

Its `images` and `annotations` are those of the latest command. Other results lie apart, under `earlier`.
"""

import json
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from upsnet.errors import InputError
from upsnet.inference.coco_format import (
    FORMAT_VERSION,
    PANOPTIC_FOLDER,
    PANOPTIC_JSON,
    Record,
    category_records,
    info_record,
    segment_record,
)
from upsnet.inference.prediction import Segment
from upsnet.inference.provenance import Provenance
from upsnet.storage.integrity import file_checksum
from upsnet.storage.ownership import OutputFolder
from upsnet.structures.categories import Categories

log = logging.getLogger(__name__)

OVERLAY_FOLDER = "overlays"


@dataclass(frozen=True)
class Entry:
    """The results of one image or frame."""

    name: str  # of its PNG, without the suffix
    image: Record  # its entry of `images`, without the id
    checksum: int  # of the PNG
    segments_json: str  # its `segments_info`, as text, which takes a fraction of the memory

    @property
    def png(self) -> str:
        return f"{PANOPTIC_FOLDER}/{self.name}.png"

    @property
    def source(self) -> tuple[str, int | None]:
        """The input's path, and the number of the frame if it is a video."""
        return self.image.get("path") or self.image["file_name"], self.image.get("frame")


@dataclass(frozen=True)
class _Group:
    header: Record  # `info` and `categories`
    entries: dict[str, Entry]  # by name


class Listing:
    """Reads what a folder holds, takes new results, and writes the list of both."""

    def __init__(self, folder: OutputFolder, origin: Provenance, categories: Categories, skipped: list[str]) -> None:
        self._folder, self._origin, self._skipped = folder, origin, skipped
        self._header = {"info": info_record(origin.as_record()), "categories": category_records(categories)}
        self.added: dict[str, Entry] = {}
        self.displaced: list[str] = []  # other inputs, whose results of the same name were replaced
        self._groups = self._read()

    @property
    def current(self) -> list[Entry]:
        """This model's results with these settings: the new ones, and then those of earlier commands."""
        by_source = {entry.source: entry for entry in self.added.values()}
        for group in self._groups:
            if self._origin.made(group.header["info"]):
                for entry in group.entries.values():
                    by_source.setdefault(entry.source, entry)
        return list(by_source.values())

    @property
    def from_other_models(self) -> int:
        """The number of results that other weights or settings made."""
        return sum(len(group.entries) for group in self._groups if not self._origin.made(group.header["info"]))

    def add(self, name: str, image: Record, checksum: int, segments: list[Segment]) -> None:
        """List a result, in place of any earlier one of that name."""
        entry = self.added[name] = Entry(name, image, checksum, json.dumps([*map(segment_record, segments)]))
        for group in self._groups:
            if (old := group.entries.pop(name, None)) and "path" in old.image and old.source != entry.source:
                self.displaced.append(old.source[0])

    def save(self, *, complete: bool = False) -> None:
        """Write the list. Until the command is `complete`, this model's earlier results keep their place in it."""
        current = self.added if complete else {entry.name: entry for entry in self.current}
        earlier = [
            replace(group, entries={name: entry for name, entry in group.entries.items() if name not in current})
            for group in self._groups
        ]
        with self._folder.writing(PANOPTIC_JSON) as partial, partial.open("w", encoding="utf-8") as file:
            file.writelines(_members(_Group(self._header, current)))
            file.write(f',\n"skipped": {json.dumps(self._skipped)},\n"earlier": [')
            for number, group in enumerate(group for group in earlier if group.entries):
                file.writelines([",\n" if number else "\n", *_members(group), "}"])
            file.write("]}\n")

    def _read(self) -> list[_Group]:
        path = self._folder.root / PANOPTIC_JSON
        if not path.exists():
            return []
        try:
            if self._folder.has_changed(PANOPTIC_JSON):
                raise ValueError("it was edited or damaged")
            content = json.loads(path.read_bytes())
            version = content["info"]["format_version"]
            if version <= FORMAT_VERSION:
                return [self._group(record) for record in [content, *content.get("earlier", [])]]
        except (ValueError, KeyError, TypeError) as error:
            # It may hold corrections, which are of no use without the id maps that they refer to.
            id_maps = [name for name in self._folder.names if name.startswith(f"{PANOPTIC_FOLDER}/")]
            self._folder.hand_over([PANOPTIC_JSON, *id_maps])
            log.warning("%s cannot be added to (%s). It and its id maps are kept, and a new list begins.", path, error)
            return []
        raise InputError(f"{path}: `format_version` is {version}, and this upsnet reads {FORMAT_VERSION}. Upgrade it.")

    def _group(self, record: Record) -> _Group:
        entries = {}
        for image, annotation in zip(record["images"], record["annotations"], strict=True):
            name = PurePosixPath(annotation["file_name"]).name.removesuffix(".png")
            image = {key: value for key, value in image.items() if key != "id"}
            entry = Entry(name, image, 0, json.dumps(annotation["segments_info"]))
            if (path := self._folder.root / entry.png).is_file():
                actual = file_checksum(path)
                stated = annotation.get("crc32", actual)
                # A PNG that differs, and not by the user's hand, was replaced by a command that was then killed.
                if actual == stated or self._folder.has_changed(entry.png):
                    entries[name] = replace(entry, checksum=stated)
        return _Group({"info": dict(record["info"]), "categories": record["categories"]}, entries)


def _members(group: _Group) -> Iterator[str]:
    """The text of a COCO panoptic object, without its closing brace."""
    numbered = list(enumerate(group.entries.values(), start=1))
    yield f'{{"info": {json.dumps(group.header["info"])},\n"categories": {json.dumps(group.header["categories"])}'
    yield from _list(
        "annotations",
        (
            f'{{"image_id": {id_}, "file_name": {json.dumps(f"{entry.name}.png")}, "crc32": {entry.checksum}, '
            f'"segments_info": {entry.segments_json}}}'
            for id_, entry in numbered
        ),
    )
    yield from _list("images", (json.dumps({"id": id_, **entry.image}) for id_, entry in numbered))


def _list(key: str, items: Iterable[str]) -> Iterator[str]:
    yield f',\n"{key}": ['
    for number, item in enumerate(items):
        yield f"{',' if number else ''}\n{item}"
    yield "\n]"
