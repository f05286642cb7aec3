"""What `predict` always writes: id maps, overlays, and the `panoptic.json` that lists them with their provenance.

Its `images` and `annotations` are those of the latest command. Other results lie apart, in groups under `earlier`.
"""

import itertools
import json
import logging
import os
import time
import zlib
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self

import numpy as np

from upsnet.errors import InputError
from upsnet.inference.coco_format import (
    OVERLAY_FOLDER,
    PANOPTIC_FOLDER,
    PANOPTIC_JSON,
    Record,
    category_records,
    info_record,
    json_pieces,
    segment_record,
)
from upsnet.inference.inputs import Frame, Input
from upsnet.inference.prediction import Prediction
from upsnet.inference.provenance import Provenance
from upsnet.inference.writers.results import Entry
from upsnet.io.georeference import read_georeference
from upsnet.io.images import encode_ids
from upsnet.io.pixel_size import PixelSize
from upsnet.io.video import write_video
from upsnet.storage.integrity import file_checksum
from upsnet.storage.migrations import migrate
from upsnet.storage.ownership import PREDICTIONS_MARK, OutputFolder
from upsnet.structures.categories import Categories
from upsnet.visualization.drawing import Style, draw, encode

log = logging.getLogger(__name__)

SECONDS_BETWEEN_SAVES = 30.0  # of the list, so that a kill loses little
_ID_MAP = f"{PANOPTIC_FOLDER}/{{}}.png"  # patterns of file names
_PICTURE, _VIDEO = f"{OVERLAY_FOLDER}/{{}}.jpg", f"{OVERLAY_FOLDER}/{{}}.mp4"


class _Group(NamedTuple):
    """The results of one command."""

    info: Record
    categories: list[Record]
    entries: dict[str, Entry]  # by name


class PanopticWriter:
    """Writes each prediction's id map and overlay. As a context manager, it lists them however the block ends."""

    def __init__(
        self,
        folder: OutputFolder,
        provenance: Provenance,
        categories: Categories,
        style: Style | None,
        skipped: list[Path],
    ) -> None:
        if "metrics.json" in folder.names:
            raise InputError(f"{folder.root} holds the results of an evaluation. Choose another output folder.")
        folder.check([PANOPTIC_JSON], subfolders=[PANOPTIC_FOLDER, OVERLAY_FOLDER])
        folder.reserve(Path(PREDICTIONS_MARK).stem, _ID_MAP)  # the labels of that name would replace a format's mark
        self._folder, self._provenance, self._style, self._skipped = folder, provenance, style, skipped
        self.added: dict[str, Entry] = {}
        self._latest = _Group(info_record(provenance.as_record()), category_records(categories), self.added)
        self._groups = _read_groups(folder)
        self._held = {name.casefold(): entry for group in self._groups for name, entry in group.entries.items()}
        self._next_save = time.monotonic() + SECONDS_BETWEEN_SAVES
        self._stems: dict[Input, str] = {}  # of the videos
        self._video, self._video_file = ExitStack(), ""  # the overlay that is being written

    def add(self, frame: Frame, prediction: Prediction, pixel_size: PixelSize | None) -> Entry:
        """Write the files of an image or a video's frame, and list them. The overlay is drawn on `prediction.image`."""
        item, reserve = frame.input, self._folder.reserve
        is_taken = partial(self._is_of_another_input, item, prediction.ids)
        if not self.added and self._of_other_models():
            self._save(complete=False)  # so that no kill leaves our id maps listed as the other model's results
        image: Record = {"file_name": str(item.path), "path": item.location}
        if frame.number is None:
            name = stem = reserve(item.stem, _ID_MAP, _PICTURE, is_taken=is_taken)
            if georeference := read_georeference(item.path):
                image["georeference"] = asdict(georeference)
        else:
            ending = f"_{frame.number:06d}"
            if item not in self._stems:
                self._stems[item] = reserve(item.stem, _VIDEO, is_taken=lambda stem: is_taken(stem + ending))
            name = reserve((stem := self._stems[item]) + ending, _ID_MAP, is_taken=is_taken)
            image |= {"frame": frame.number, "time": round(frame.time, 6)}
        if pixel_size:
            image["pixel_size"] = pixel_size._asdict()
        with ExitStack() as files:  # neither file is replaced until both are written
            overlay = (_VIDEO if item.is_video else _PICTURE).format(stem)
            if self._style is None:
                self._folder.remove(overlay)  # that of the result which is replaced
            else:
                self._draw(overlay, frame, prediction, self._style, files)
                image["overlay"] = PurePosixPath(overlay).name
            ids, segments = prediction.ids, _segments_info(prediction)
            del prediction  # the image makes room for encoding the ids
            files.enter_context(self._folder.writing(_ID_MAP.format(name))).write_bytes(png := encode_ids(ids))
        image["height"], image["width"] = ids.shape
        entry = self.added[name] = Entry(name, image, zlib.crc32(png), segments)
        for group in self._groups:
            group.entries.pop(name, None)
        if (start := time.monotonic()) >= self._next_save:
            self._save(complete=False)
            # A long list is saved less often, which keeps saving under a twentieth of the time.
            self._next_save = start + max(SECONDS_BETWEEN_SAVES, 20 * (time.monotonic() - start))
        return entry

    def earlier(self) -> list[Entry]:
        """Return the newest result that these weights and settings gave for each input that this command lacks."""
        by_source = {entry.source: entry for entry in self.added.values()}
        for group in self._groups:
            for entry in group.entries.values() if self._provenance.made(group.info) else ():
                by_source.setdefault(entry.source, entry)
        return list(by_source.values())[len(self.added) :]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        # On a full disk this fails too, and the first error is the one to report.
        with suppress(*[OSError] if failure else []), self._video:
            if self.added:
                self._save(complete=failure is None)
        if self.added and (others := self._of_other_models()):
            log.warning(
                "%s also holds %d earlier results of other or unknown weights or settings. "
                "%s lists them under `earlier`.",
                *(self._folder.root, others, PANOPTIC_JSON),
            )

    def _draw(self, file: str, frame: Frame, found: Prediction, style: Style, files: ExitStack) -> None:
        """Draw on `found.image`, and add that to a video, or write a picture that appears when `files` closes."""
        segments = found.ids, found.classes, found.categories, found.scores
        picture = draw(found.image, *segments, style, steady=frame.input.is_video, in_place=True)
        if not frame.input.is_video:
            files.enter_context(self._folder.writing(file)).write_bytes(encode(picture, ".jpg"))
            return
        if file != self._video_file:
            self._video.close()
            self._folder.remove(file)  # it may be a hard link of a copy
            self._video.callback(self._folder.seal, [file])
            self._append = self._video.enter_context(write_video(self._folder.claim(file), frame.rate, found.ids.shape))
            self._video_file = file
        self._append(frame.time, picture)

    def _is_of_another_input(self, item: Input, ids: np.ndarray, name: str) -> bool:
        """Return whether a name holds another input's result. One that is gone and gave these `ids` was only moved."""
        old = self._held.get(name.casefold())
        if old is None or old.path in ("", item.location):
            return False
        return os.path.exists(old.path) or old.checksum != zlib.crc32(encode_ids(ids))

    def _of_other_models(self) -> int:
        return sum(len(group.entries) for group in self._groups if not self._provenance.made(group.info))

    def _save(self, *, complete: bool) -> None:
        """Write the list. Until the command is `complete`, this model's earlier results keep their place in it."""
        first = self.added if complete else self.added | {entry.name: entry for entry in self.earlier()}
        rest = [(group, [e for name, e in group.entries.items() if name not in first]) for group in self._groups]
        content = _as_coco(self._latest, first.values())
        content |= {"skipped": [*map(str, self._skipped)], "earlier": (_as_coco(*each) for each in rest if each[1])}
        with self._folder.writing(PANOPTIC_JSON) as path, path.open("w", encoding="utf-8") as file:
            file.writelines(itertools.chain(json_pieces(content), "\n"))


def _segments_info(prediction: Prediction) -> str:
    records = ((segment_record(segment), prediction.covered(segment)) for segment in prediction.segments)
    return "".join(json_pieces(record | {"covered": runs} if runs else record for record, runs in records))


def _as_coco(group: _Group, entries: Iterable[Entry]) -> Record:
    """Return a COCO panoptic object whose lists are made as `json_pieces` writes them."""
    numbered = list(enumerate(entries, start=1))
    annotations = (
        {"image_id": n, "file_name": f"{e.name}.png", "crc32": e.checksum, "segments_info": json.loads(e.segments)}
        for n, e in numbered
    )
    images = ({"id": number, **entry.image} for number, entry in numbered)
    return {"info": group.info, "categories": group.categories, "annotations": annotations, "images": images}


def _read_groups(folder: OutputFolder) -> list[_Group]:
    """Return the results that a folder lists and still holds, the newest first."""
    path = folder.root / PANOPTIC_JSON
    if not path.exists():
        return []
    try:
        if folder.has_changed(PANOPTIC_JSON):
            raise ValueError("it was edited or damaged")
        content = json.loads(path.read_bytes())
        content = migrate("predictions", content | {"format_version": content["info"]["format_version"]}, path)
        return [_group(folder, record) for record in [content, *content["earlier"]]]
    except InputError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        # It may hold corrections, which are of no use without the id maps that they refer to.
        folder.hand_over([PANOPTIC_JSON, *(name for name in folder.names if name.startswith(f"{PANOPTIC_FOLDER}/"))])
        log.warning("%s cannot be added to (%s). It and its id maps are kept, and a new list begins.", path, error)
        return []


def _group(folder: OutputFolder, record: Record) -> _Group:
    entries = {}
    for image, annotation in zip(record["images"], record["annotations"], strict=True):
        name = PurePosixPath(annotation["file_name"]).stem
        if (path := folder.root / _ID_MAP.format(name)).is_file():
            actual = file_checksum(path)
            stated = actual if annotation["crc32"] is None else annotation["crc32"]
            # A PNG that differs, and not by the user's hand, was replaced by a command that was then killed.
            if actual == stated or folder.has_changed(_ID_MAP.format(name)):
                del image["id"]
                entries[name] = Entry(name, image, stated, json.dumps(annotation["segments_info"]))
    return _Group(record["info"], record["categories"], entries)
