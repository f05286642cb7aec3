"""What `predict` always writes: id maps, overlays, and the `panoptic.json` that lists them with their provenance."""

import json
import logging
import os
import time
import zlib
from collections.abc import Callable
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
from upsnet.inference.writers.listing import ID_MAP, Listing
from upsnet.inference.writers.results import Entry, no_entries
from upsnet.io.georeference import read_georeference
from upsnet.io.images import encode_ids, read_ids
from upsnet.io.pixel_size import PixelSize, read_pixel_size
from upsnet.io.video import write_video
from upsnet.storage.disk_dict import DiskDict
from upsnet.storage.ownership import PREDICTIONS_MARK, OutputFolder
from upsnet.structures.categories import Categories
from upsnet.visualization.drawing import Style, draw, encode

log = logging.getLogger(__name__)

SECONDS_BETWEEN_SAVES = 30.0  # of the list, for those who read it while the command runs
_PICTURE, _VIDEO = f"{OVERLAY_FOLDER}/{{}}.jpg", f"{OVERLAY_FOLDER}/{{}}.mp4"  # patterns of file names


class Options(NamedTuple):
    """What the user asks of the results."""

    formats: list[str]
    tolerance: float  # how many pixels simplified polygons may stray
    style: Style | None  # of the overlays, if there are to be any
    pixel_size: PixelSize | None  # in place of each file's own


class Encoded(NamedTuple):
    """A prediction as the content of its files, in which form it travels between ranks."""

    height: int
    width: int
    segments: str  # its `segments_info`
    id_map: bytes
    overlay: bytes | None

    @classmethod
    def of(cls, held: list[Prediction], style: Style | None) -> Self:
        """Pop a prediction off its list, so that its image can go early. The overlay is drawn on that image."""
        found, overlay = held.pop(), None
        if style:
            overlay = encode(
                draw(found.image, found.ids, found.classes, found.categories, found.scores, style, in_place=True),
                ".jpg",
            )
        records = ((segment_record(segment), found.covered(segment)) for segment in found.segments)
        segments = "".join(json_pieces(record | {"covered": runs} if runs else record for record, runs in records))
        ids = found.ids
        del found  # the image makes room for encoding the ids
        return cls(len(ids), ids.shape[1], segments, encode_ids(ids), overlay)


class PanopticWriter:
    """Writes each prediction's id map and overlay. As a context manager, it lists them however the block ends."""

    def __init__(
        self, folder: OutputFolder, provenance: Provenance, categories: Categories, options: Options, skipped: list[str]
    ) -> None:
        if "metrics.json" in folder.listed and (folder.root / "metrics.json").is_file():
            raise InputError(f"{folder.root} holds the results of an evaluation. Choose another output folder.")
        folder.check([PANOPTIC_JSON], subfolders=[PANOPTIC_FOLDER, OVERLAY_FOLDER])
        folder.reserve(Path(PREDICTIONS_MARK).stem, ID_MAP)  # the labels of that name would replace a format's mark
        self._folder, self._provenance, self._categories = folder, provenance, categories
        self._options, self._skipped = options, skipped
        head = {"info": info_record(provenance.as_record()), "categories": category_records(categories)}
        self.listing = Listing(
            folder, head | {"style": options.style and asdict(options.style), "pixel_size": options.pixel_size}
        )
        self.added, self._next_save = no_entries(), time.monotonic() + SECONDS_BETWEEN_SAVES
        self._held = DiskDict[tuple[str, int]]()  # the input and the checksum behind each name that is listed
        self._held.update((e.name.casefold(), (e.path, e.checksum)) for e in self.listing.entries.values())
        self._video = ExitStack()  # the overlay that is being written
        self._video_input: Input | None = None
        self._append: Callable[[float, np.ndarray], None] | None = None

    def add(self, frame: Frame, made: Encoded | None) -> Entry:
        """Write the files of an image or a video's frame, and list them. Nothing is `made` for one that is done."""
        if not self.added:
            # So that no kill leaves our id maps listed as another model's, or loses another command's journal.
            if self._of_other_models() or self.listing.has_other_journal:
                self.listing.save([], self._skipped)
            self.listing.begin()
        if made:
            entry = self._write(frame, made)
            self.listing.note(frame.key, entry)
        else:
            entry = self.listing.done[frame.key]
            entry.image["file_name"] = str(frame.input.path)
        if frame.picture is not None:
            self._add_to_video(frame, frame.picture, entry)
        self.added[entry.name] = entry
        if (start := time.monotonic()) >= self._next_save:
            self.listing.save([self.added], self._skipped)
            # A long list is saved less often, which keeps saving under a hundredth of the time.
            self._next_save = start + max(SECONDS_BETWEEN_SAVES, 100 * (time.monotonic() - start))
        return entry

    def earlier(self) -> DiskDict[Entry]:
        """Return the newest result that these weights and settings gave for each input that this command lacks."""
        found, sources = no_entries(), DiskDict[None]()
        if groups := [group for group in self.listing.groups if self._provenance.made(group.info)]:
            sources.update((repr(entry.source), None) for entry in self.added.values())
            for name in (name for group in groups for name in group.names if name not in self.added):
                if (source := repr((entry := self.listing.entries[name]).source)) not in sources:
                    found[name], sources[source] = entry, None
        return found

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        # On a full disk this fails too, and the first error is the one to report.
        with suppress(*[OSError] if failure else []), self._video:
            if self.added:  # until the command is complete, this model's earlier results keep their place in the list
                self.listing.save([self.added, self.earlier()] if failure else [self.added], self._skipped)
        if self.added and (others := self._of_other_models()):
            log.warning(
                "%s also holds %d earlier results of other or unknown weights or settings. "
                "%s lists them under `earlier`.",
                *(self._folder.root, others, PANOPTIC_JSON),
            )

    def _write(self, frame: Frame, made: Encoded) -> Entry:
        item, folder, checksum = frame.input, self._folder, zlib.crc32(made.id_map)
        is_taken = partial(self._is_of_another_input, item, checksum)
        image: Record = {"file_name": str(item.path), "path": item.location}
        if frame.number is None:
            name = folder.reserve(item.stem, ID_MAP, _PICTURE, is_taken=is_taken)
            overlay = _PICTURE.format(name)
            if georeference := read_georeference(item.path):
                image["georeference"] = asdict(georeference)
        else:
            stem = self._video_stem(frame, checksum)
            name, overlay = folder.reserve(stem + frame.ending, ID_MAP, is_taken=is_taken), _VIDEO.format(stem)
            image |= {"frame": frame.number, "time": round(frame.time, 6)}
        if size := self._options.pixel_size or read_pixel_size(item.path, warns="csv" in self._options.formats):
            image["pixel_size"] = size._asdict()
        if self._options.style:
            image["overlay"] = PurePosixPath(overlay).name
        else:
            folder.remove(overlay)  # that of the result which is replaced
        with ExitStack() as files:  # neither file is replaced until both are written
            if made.overlay:
                files.enter_context(folder.writing(overlay)).write_bytes(made.overlay)
            files.enter_context(folder.writing(ID_MAP.format(name))).write_bytes(made.id_map)
        return Entry(name, image | {"height": made.height, "width": made.width}, checksum, made.segments)

    def _video_stem(self, frame: Frame, checksum: int) -> str:
        """Return what a video's files are called. Its first frame, whose id map has `checksum`, decides."""
        if frame.input != self._video_input:
            is_taken = partial(self._is_of_another_input, frame.input, checksum)
            self._stem = self._folder.reserve(frame.input.stem, _VIDEO, is_taken=lambda s: is_taken(s + frame.ending))
            self._video_input, self._append = frame.input, None
            self._video.close()
        return self._stem

    def _add_to_video(self, frame: Frame, picture: np.ndarray, entry: Entry) -> None:
        """Draw a frame from its stored result, which is the same whoever predicted it, and whenever."""
        file = _VIDEO.format(self._video_stem(frame, entry.checksum))
        if not (style := self._options.style):
            return
        segments, indices = json.loads(entry.segments), {c.id: index for index, c in enumerate(self._categories)}
        count = max((segment["id"] for segment in segments), default=0)
        classes, scores = np.zeros(count, int), np.zeros(count)
        for segment in segments:
            classes[segment["id"] - 1], scores[segment["id"] - 1] = indices[segment["category_id"]], segment["score"]
        ids = read_ids(self._folder.root / ID_MAP.format(entry.name))
        if self._append is None:
            self._folder.remove(file)  # it may be a hard link of a copy
            self._video.callback(self._folder.seal, [file])
            self._append = self._video.enter_context(write_video(self._folder.claim(file), frame.rate, ids.shape))
        entry.image["overlay"] = PurePosixPath(file).name
        self._append(
            frame.time, draw(picture, ids, classes, self._categories, scores, style, steady=True, in_place=True)
        )

    def _is_of_another_input(self, item: Input, checksum: int, name: str) -> bool:
        """Return whether a name holds another input's result. One that is gone and gave this id map was only moved."""
        path, its_checksum = self._held.get(name.casefold(), ("", 0))
        return path not in ("", item.location) and (os.path.exists(path) or its_checksum != checksum)

    def _of_other_models(self) -> int:
        others = (group for group in self.listing.groups if not self._provenance.made(group.info))
        return sum(name not in self.added for group in others for name in group.names)
