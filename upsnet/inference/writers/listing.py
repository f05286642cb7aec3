"""The two lists of a folder's results: `panoptic.json`, and the journal of a command that has not finished.

The `images` and `annotations` of `panoptic.json` are those of the latest command, and other results lie apart, in
groups under `earlier`. Each record has a line of its own, so that neither list is ever held whole.
"""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from upsnet.errors import InputError
from upsnet.inference.coco_format import OVERLAY_FOLDER, PANOPTIC_FOLDER, PANOPTIC_JSON, Record
from upsnet.inference.writers.results import Entry, no_entries
from upsnet.storage.disk_dict import DiskDict
from upsnet.storage.integrity import file_checksum
from upsnet.storage.migrations import check_version, migrate
from upsnet.storage.ownership import OutputFolder

log = logging.getLogger(__name__)

JOURNAL = ".upsnet-journal"  # a line of JSON that describes the command, and then one for each result
ID_MAP = f"{PANOPTIC_FOLDER}/{{}}.png"
_INDENT = "\t"  # before each record, which tells its line from the others


class Group(NamedTuple):
    """The results of one command."""

    info: Record
    categories: list[Record]
    names: list[str]


class Listing:
    """The results that a folder lists and still holds. `command` has the `info`, `categories` and options of this one.

    If the same command was cut short here, `done` has those of its results that are intact, by their `Frame.key`.
    """

    def __init__(self, folder: OutputFolder, command: Record) -> None:
        self._folder, self._command, self._journal = folder, json.loads(json.dumps(command)), folder.root / JOURNAL
        self.groups: list[Group] = []  # the newest first
        self.entries, self.done = no_entries(), no_entries()
        self.has_other_journal = False
        if self._journal.is_file():
            self._read_journal()
        if (folder.root / PANOPTIC_JSON).exists():
            self._read_list()

    def begin(self) -> None:
        """Start this command's journal, unless it is there. The results in another's must have been saved."""
        if self.has_other_journal or not self._journal.exists():
            self._journal.write_text(json.dumps(self._command), encoding="utf-8")

    def note(self, key: str, entry: Entry) -> None:
        """Add a result to the journal, once its files are written."""
        with self._journal.open("a", encoding="utf-8") as file:
            file.write(f"\n{json.dumps([key, *entry])}")  # the break comes first, so that a torn line spoils no other

    def finish(self) -> None:
        self._journal.unlink()

    def save(self, latest: Sequence[DiskDict[Entry]], skipped: list[str]) -> None:
        """Write `panoptic.json`, with the `latest` entries as this command's. They replace others of their names."""

        def group(head: Record, entries: Callable[[], Iterable[Entry]]) -> Iterator[str]:
            yield f'{json.dumps(head)[:-1]},\n"annotations": '
            yield from _lines(_annotation(number, entry) for number, entry in enumerate(entries(), start=1))
            yield ', "images": '
            yield from _lines(json.dumps({"id": n, **entry.image}) for n, entry in enumerate(entries(), start=1))

        with self._folder.writing(PANOPTIC_JSON) as path, path.open("w", encoding="utf-8", newline="") as file:
            head = {key: self._command[key] for key in ("info", "categories")}
            file.writelines(group(head, lambda: (entry for each in latest for entry in each.values())))
            file.write(f', "skipped": {json.dumps(skipped)}, "earlier": [')
            separator = ""
            for info, categories, names in self.groups:
                if rest := [name for name in names if not any(name in each for each in latest)]:
                    file.write(separator)
                    file.writelines(
                        group({"info": info, "categories": categories}, partial(map, self.entries.__getitem__, rest))
                    )
                    file.write("}")
                    separator = ",\n"
            file.write("]}\n")

    def _read_journal(self) -> None:
        with self._journal.open("rb") as file:
            lines = map(_parsed, file)
            command = next(lines, None)
            self.has_other_journal = command != self._command
            if not isinstance(command, dict):
                return
            check_version("predictions", command["info"]["format_version"], self._journal)
            newest = no_entries()
            for key, *fields in (line for line in lines if isinstance(line, list)):
                entry = newest[fields[0]] = Entry(*fields)
                if not self.has_other_journal and self._is_intact(entry):
                    self.done[key] = entry
        self._add(command, newest.values())

    def _is_intact(self, entry: Entry) -> bool:
        root, names = self._folder.root, [ID_MAP.format(entry.name)]
        if "overlay" in entry.image and "frame" not in entry.image:  # a video's is drawn again
            names.append(f"{OVERLAY_FOLDER}/{entry.image['overlay']}")
        is_there = all((root / name).is_file() and self._folder.is_free(name) for name in names)
        return is_there and file_checksum(root / names[0]) == entry.checksum

    def _read_list(self) -> None:
        folder, path, records = self._folder, self._folder.root / PANOPTIC_JSON, DiskDict[Record](json.loads)
        try:
            if folder.has_changed(PANOPTIC_JSON):
                raise ValueError("it was edited or damaged")
            with path.open(encoding="utf-8") as file:
                content = json.loads("".join(_set_aside(file, records)))
            for group in [content, *content.get("earlier", [])]:
                for key in ("images", "annotations"):
                    group[key] = (records[str(each)] if isinstance(each, int) else each for each in group[key])
            content = migrate("predictions", content | {"format_version": content["info"]["format_version"]}, path)
            for group in [content, *content["earlier"]]:
                self._add(group, (_entry(*pair) for pair in zip(group["images"], group["annotations"], strict=True)))
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            # It may hold corrections, which are of no use without the id maps that they refer to.
            folder.hand_over(
                [PANOPTIC_JSON, *(name for name in folder.names if name.startswith(f"{PANOPTIC_FOLDER}/"))]
            )
            log.warning("%s cannot be added to (%s). It and its id maps are kept, and a new list begins.", path, error)
            self.groups, self.entries, self.done = [], no_entries(), no_entries()

    def _add(self, head: Record, entries: Iterable[Entry]) -> None:
        """Add a group, with those of its results that are still there and that no newer group has."""
        self.groups.append(group := Group(head["info"], head["categories"], []))
        for entry in entries:
            id_map = ID_MAP.format(entry.name)
            if entry.name not in self.entries and (path := self._folder.root / id_map).is_file():
                actual = file_checksum(path)
                # A PNG that differs, and not by the user's hand, was replaced by a command that was then killed.
                if entry.checksum in (actual, None) or self._folder.has_changed(id_map):
                    self.entries[entry.name] = entry if entry.checksum is not None else entry._replace(checksum=actual)
                    group.names.append(entry.name)


def _annotation(number: int, entry: Entry) -> str:
    head = json.dumps({"image_id": number, "file_name": f"{entry.name}.png", "crc32": entry.checksum})
    return f'{head[:-1]}, "segments_info": {entry.segments}}}'


def _entry(image: Record, annotation: Record) -> Entry:
    del image["id"]
    name = PurePosixPath(annotation["file_name"]).stem
    return Entry(name, image, annotation["crc32"], json.dumps(annotation["segments_info"]))


def _lines(records: Iterable[str]) -> Iterator[str]:
    """Yield a JSON list with a line for each record."""
    yield "["
    for number, record in enumerate(records):
        yield f"{',' * bool(number)}\n{_INDENT}{record}"
    yield "\n]"


def _set_aside(lines: Iterable[str], records: DiskDict[Any]) -> Iterator[str]:
    """Yield the text of a list, with a number in place of each record that `_lines` wrote. `records` gets those."""
    for number, line in enumerate(lines):
        if line.startswith(_INDENT):
            records[str(number)] = record = line.rstrip(",\n")
            line = f"{number}{line[len(record) :]}"
        yield line


def _parsed(line: bytes) -> Any:
    """Return a line of the journal, or None if a kill tore it."""
    try:
        return json.loads(line)
    except ValueError:
        return None
