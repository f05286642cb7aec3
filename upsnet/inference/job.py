"""Segmenting files into a folder of results."""

import itertools
import logging
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np

from upsnet.console import progress
from upsnet.errors import InputError, is_out_of_memory
from upsnet.inference.background import Background
from upsnet.inference.coco_format import PANOPTIC_FOLDER, Record
from upsnet.inference.inputs import Input
from upsnet.inference.listing import OVERLAY_FOLDER, Listing
from upsnet.inference.prediction import Prediction, Segment
from upsnet.io.georeference import read_georeference
from upsnet.io.images import encode_ids, read_header, read_pixels
from upsnet.io.video import read_video, write_video
from upsnet.storage.ownership import PREDICTIONS_MARK, OutputFolder
from upsnet.visualization.drawing import Style, draw, encode

log = logging.getLogger(__name__)

SECONDS_BETWEEN_SAVES = 30.0  # of the listing, so that a kill loses little
LARGE_PIXELS = 1 << 24  # a larger image is worked on alone, so that memory never holds two


class Model(Protocol):
    """What a job needs of a predictor."""

    def predict(self, pixels: np.ndarray, name: object = ...) -> Prediction: ...


class Job:
    """Writes an id map and an overlay for each input, and lists them however the work ends.

    While the model runs on an image, one thread reads the next, and another draws and writes the last. Only that
    thread touches the folder meanwhile. With no `style` there are no overlays. `check_stop` is called before each image
    and frame, and ends the job by raising.
    """

    def __init__(
        self,
        predictor: Model,
        folder: OutputFolder,
        listing: Listing,
        style: Style | None,
        check_stop: Callable[[], None],
    ) -> None:
        self._predictor, self._folder, self._listing, self._check_stop = predictor, folder, listing, check_stop
        self._style = style
        self._taken = {f"{PANOPTIC_FOLDER}/{Path(PREDICTIONS_MARK).stem}.png"}  # its labels would replace the mark
        self._next_save = time.monotonic() + SECONDS_BETWEEN_SAVES
        self._problems: list[str] = []

    def run(self, inputs: list[Input]) -> list[str]:
        """Segment every input that can be read, and return a message for each of the others."""
        images = [item for item in inputs if not item.is_video]
        try:
            self._images(images)
            for item in inputs:
                if item.is_video:
                    self._video(item)
        except BaseException:
            with suppress(OSError):  # on a full disk this fails too, and the first error is the one to report
                self._finish(complete=False)
            raise
        self._finish(complete=True)
        return self._problems

    def _finish(self, *, complete: bool) -> None:
        if self._listing.added:
            self._listing.save(complete=complete)
        if displaced := self._listing.displaced:
            log.warning(
                "The results of %d other input(s) had the same names, and were replaced, such as those of %s. "
                "To keep both, give each batch its own `--output`.",
                *(len(displaced), displaced[0]),
            )

    @contextmanager
    def _attempting(self, item: Input) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            log.warning("%s", error)
            self._problems.append(str(error))
        except Exception as error:
            if is_out_of_memory(error) and not hasattr(error, "__notes__"):  # the writer has named its own image
                error.add_note(f"It ran out on {item.path}.")
            raise

    def _images(self, images: list[Input]) -> None:
        with (
            progress(len(images), "Segmenting", visible=bool(images)) as bar,
            Background[np.ndarray | None]() as reader,
            Background[None]() as writer,
        ):
            for item, following in itertools.zip_longest(images, images[1:]):
                self._check_stop()
                self._image(item, following, reader, writer)
                bar.advance()

    def _image(
        self, item: Input, following: Input | None, reader: Background[np.ndarray | None], writer: Background[None]
    ) -> None:
        pixels = reader.wait()
        if following:
            reader.start(partial(_read_ahead, following.path))
        with self._attempting(item):
            if pixels is None:
                writer.wait()
                pixels = read_pixels(item.path)
            found, is_large = [self._predictor.predict(pixels, item.path)], pixels[..., 0].size > LARGE_PIXELS
            del pixels
            writer.start(lambda: self._store_image(item, found.pop()))  # so that it alone holds the image
            if is_large:
                writer.wait()

    def _store_image(self, item: Input, found: Prediction) -> None:
        with self._attempting(item):
            name = self._free_name(item.stem, (PANOPTIC_FOLDER, ".png"), (OVERLAY_FOLDER, ".jpg"))
            details: Record = {"overlay": f"{name}.jpg"} if self._style else {}
            if georeference := read_georeference(item.path):
                details["georeference"] = asdict(georeference)
            overlay = encode(_drawn(found, self._style), ".jpg") if self._style else None
            ids, segments = found.ids, found.segments
            del found  # the image makes room for encoding the ids
            self._store(item, name, ids, segments, details, overlay)
            if not self._style:
                self._folder.remove(f"{OVERLAY_FOLDER}/{name}.jpg")  # it shows the result that was just replaced

    def _video(self, item: Input) -> None:
        self._check_stop()
        with self._attempting(item), read_video(item.path) as video:
            stem = self._free_name(item.stem, (OVERLAY_FOLDER, ".mp4"))
            overlay, details = f"{OVERLAY_FOLDER}/{stem}.mp4", {"overlay": f"{stem}.mp4"} if self._style else {}
            self._folder.remove(overlay)  # it may be a hard link of a copy

            def store(number: int, found: Prediction) -> None:
                if self._style:
                    append(_drawn(found, self._style, steady=True))
                name = self._free_name(f"{stem}_{number:06d}", (PANOPTIC_FOLDER, ".png"))
                self._store(item, name, found.ids, found.segments, {"frame": number, **details})

            with ExitStack() as stack:
                if self._style:
                    append = stack.enter_context(write_video(self._folder.claim(overlay), video.rate, video.shape))
                bar = stack.enter_context(progress(video.count or None, item.path.name))
                writer = stack.enter_context(Background[None]())
                for number, frame in enumerate(video.frames):
                    writer.start(partial(store, number, self._predictor.predict(frame, item.path)))
                    bar.advance()
                    self._check_stop()
            if self._style:
                self._folder.seal([overlay])

    def _store(
        self,
        item: Input,
        name: str,
        ids: np.ndarray,
        segments: list[Segment],
        details: Record,
        overlay: bytes | None = None,
    ) -> None:
        if not self._listing.added and self._listing.from_other_models:
            self._listing.save()  # so that no kill leaves our id maps listed as the other model's results
        png = encode_ids(ids)
        with ExitStack() as files:  # neither is replaced until both are written
            files.enter_context(self._folder.writing(f"{PANOPTIC_FOLDER}/{name}.png")).write_bytes(png)
            if overlay is not None:
                files.enter_context(self._folder.writing(f"{OVERLAY_FOLDER}/{name}.jpg")).write_bytes(overlay)
        height, width = ids.shape
        image = {"file_name": str(item.path), "path": item.location, **details, "height": height, "width": width}
        self._listing.add(name, image, zlib.crc32(png), segments)
        if (start := time.monotonic()) >= self._next_save:
            self._listing.save()
            # A long list is saved less often, which keeps saving under a twentieth of the time.
            self._next_save = start + max(SECONDS_BETWEEN_SAVES, 20 * (time.monotonic() - start))

    def _free_name(self, stem: str, *places: tuple[str, str]) -> str:
        """A name that, in each (folder, suffix), neither another input nor the user has taken."""
        for number in itertools.count(1):
            name = f"{stem}-{number}" if number > 1 else stem
            files = [f"{folder}/{name}{suffix}" for folder, suffix in places]
            # Names that differ only in case are one file on some file systems.
            if all(file.casefold() not in self._taken and self._folder.is_free(file) for file in files):
                break
            for file in filter(self._folder.has_changed, files):
                log.warning("%s has changed since upsnet wrote it, so it stays.", self._folder.root / file)
        self._taken.update(file.casefold() for file in files)
        return name


def _read_ahead(path: Path) -> np.ndarray | None:
    """An image's pixels, or None if it is large or cannot be read. It is then read in its turn, with any error."""
    try:
        header = read_header(path)
        return read_pixels(path) if header.height * header.width <= LARGE_PIXELS else None
    except Exception as error:
        log.debug("%s could not be read ahead: %s", path, error)
        return None


def _drawn(found: Prediction, style: Style, steady: bool = False) -> np.ndarray:
    """The overlay, drawn on the prediction's own image, which nothing needs afterwards."""
    return draw(
        found.image, found.ids, found.classes, found.categories, found.scores, style, steady=steady, in_place=True
    )
