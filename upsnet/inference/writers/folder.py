"""The folder of one format. It holds one model's predictions, and is the user's from their first correction on.

A writer's files gather in a hidden folder as the results arrive, and move into place after the last. So a command that
ends early leaves the format as it was.
"""

import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from upsnet.data.originals import ORIGINALS_KEY, Content, Originals
from upsnet.errors import InputError
from upsnet.inference.coco_format import Record, info_record, json_pieces
from upsnet.inference.inputs import Inputs
from upsnet.inference.provenance import Provenance
from upsnet.inference.writers import find_writer
from upsnet.inference.writers.results import Entry, Result, Results, no_entries
from upsnet.io.channels import is_ordinary, to_rgb
from upsnet.io.images import read_header, read_pixels
from upsnet.io.video import Frames, read_video
from upsnet.storage.atomic import replacing
from upsnet.storage.disk_dict import DiskDict
from upsnet.storage.migrations import migrate
from upsnet.storage.ownership import PREDICTIONS_MARK, OutputFolder, check_name

log = logging.getLogger(__name__)

_BROWSER_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
_COPY_SUFFIXES = (*_BROWSER_SUFFIXES, ".tif", ".tiff")
_LOSSY_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".avif")
_ELSEWHERE = "Choose another output folder, or move this one away."


class FormatFolder:
    """Where a writer puts its files. Names are relative to the format's folder. A file appears whole or not at all."""

    def __init__(self, staging: Path) -> None:
        self.staging = staging
        self.written = DiskDict[None]()  # the files in `staging`
        self.reusable: dict[Path, str] = {}  # copies of earlier commands, by their names without the suffix
        self.reused: set[str] = set()
        self.originals = DiskDict[Record]()  # of the copies with other bytes, so that training can pair them
        self.video = ExitStack()  # holds the latest video open for its next frame
        self._frames: Frames = iter(())
        self._position: tuple[Path, int] | None = None
        self._originals_of_inputs = Originals()

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a temporary path, which becomes `name` if the block succeeds."""
        check_name(name, "the format's folder")
        with replacing(self.staging / name) as partial:
            yield partial
        self.written[Path(name).as_posix()] = None

    def write_text(self, name: str, text: str | Iterable[str]) -> None:
        """Write a text in UTF-8. One that comes in pieces is never held whole."""
        with (
            self.writing(name) as path,
            path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            file.writelines([text] if isinstance(text, str) else text)

    def write_json(self, name: str, content: object) -> None:
        """Write JSON, in which arrays and iterators stand for lists, so that those are never held whole."""
        self.write_text(name, chain(json_pieces(content), "\n"))

    def add_image(self, result: Result, subfolder: str = "", *, for_browser: bool = False) -> str:
        """Put the result's own image, upright, into a subfolder, and return its file name there."""
        if name := self.reusable.get(Path(subfolder, result.name)):  # its source may be gone by now
            self.reused.add(name)
            return Path(name).name
        source, suffix, pixels = result.source, result.source.suffix.lower(), None
        # Tools differ on EXIF rotation and on rare formats, so such an image is written anew.
        usual = _BROWSER_SUFFIXES if for_browser else _COPY_SUFFIXES
        if result.frame is not None:
            pixels, suffix = self._frame(source, result.frame), ".jpg"
        elif suffix not in usual or read_header(source).orientation != 1:
            pixels = read_pixels(source)
            if for_browser or is_ordinary(pixels):
                pixels, suffix = to_rgb(pixels), ".jpg" if suffix in _LOSSY_SUFFIXES else ".png"
            else:
                suffix = ".tif"  # training on the copy must see the full depth
        with self.writing(name := Path(subfolder, result.name + suffix).as_posix()) as partial:
            if pixels is None:
                shutil.copyfile(source, partial)
            else:
                _save_image(pixels, suffix, partial)
        if result.frame is None:
            earlier = self._originals_of_inputs.of(source.absolute())  # the input may be such a copy itself
            if earlier or pixels is not None:
                self.originals[name] = (earlier or Content.of(source))._asdict()
        return result.name + suffix

    def _frame(self, video: Path, wanted: int) -> np.ndarray:
        if self._position is None or self._position[0] != video or self._position[1] >= wanted:
            self.video.close()
            self._frames = self.video.enter_context(read_video(video)).frames()
        self._position = video, wanted
        for number, _, pixels in self._frames:
            if number == wanted:
                return pixels
        raise InputError(f"{video} no longer has a frame {wanted}. Predict it again.")


class FormatWriter(ExitStack):
    """Runs one format's writer, and publishes its files at the end. Leaving the context before that discards them.

    It refuses at once if predicting `inputs` would cost corrections, or another model's results.
    """

    def __init__(self, name: str, output: OutputFolder, results: Results, inputs: Inputs) -> None:
        super().__init__()
        self._output, self._path, self._prefix = output, output.root / name, f"{name}/"
        self._results, self._provenance = replace(results, entries=[*results.entries]), results.provenance
        if (mark := self._check_corrections()) and not self._provenance.made(mark):
            self._check_losses(mark["images"].values(), inputs.by_location)
        self._folder = FormatFolder(output.scratch / name)
        self.enter_context(self._folder.video)
        self.add = self.enter_context(find_writer(name)(self._results, self._folder))

    def publish(self, earlier: DiskDict[Entry]) -> None:
        """Add those of the same model's `earlier` results that the folder holds, and replace the folder's files."""
        folder, mark = self._folder, self._check_corrections()  # the user may have begun to correct meanwhile
        held = mark["images"] if mark else {}
        is_same_model = mark is not None and self._provenance.made(mark)
        self._results.entries.append(kept := no_entries())
        kept.update((name, earlier[name]) for name in earlier if name in held)
        images, entries = DiskDict[Record](), (entry for each in self._results.entries for entry in each.values())
        images.update((entry.name, {"path": entry.path, "crc32": entry.checksum}) for entry in entries)
        dropped = [image for name, image in held.items() if not (is_same_model and name in images)]
        self._check_losses(dropped, (image["path"] for image in images.values()))
        if mark and is_same_model and mark["complete"]:
            copies = (path for path in map(Path, self._files()) if path.suffix in _COPY_SUFFIXES and path.stem in kept)
            folder.reusable = {p.with_suffix(""): p.as_posix() for p in copies if held[p.stem] == images[p.stem]}
        for result in self._results.reading(kept):
            self.add(result)
        self.close()  # which lets the writer finish
        if mark:
            folder.originals.update((name, each) for name, each in mark[ORIGINALS_KEY].items() if name in folder.reused)
        for name in folder.written:
            self._output.check([self._prefix + name])
        self._write_mark(images, complete=False)
        # Another model's files go first, so that no kill leaves the two mixed.
        for name in self._files():
            if name != PREDICTIONS_MARK and not (is_same_model and (name in folder.written or name in folder.reused)):
                self._output.remove(self._prefix + name)
        for name in folder.written.sorted():
            with self._output.writing(self._prefix + name) as partial:
                shutil.move(folder.staging / name, partial)
        self._write_mark(images, complete=True)

    def _check_corrections(self) -> Record | None:
        """Refuse a folder that is the user's or holds their corrections. Return its mark, if it has one."""
        self._output.check([self._prefix + PREDICTIONS_MARK])
        changed = sorted(name for name in self._files() if not self._output.is_free(self._prefix + name))
        mark = None if changed else _read_mark(self._path)
        if mark and mark["complete"]:  # removing a label file is a correction too
            changed = sorted(name for name in self._files() if not (self._path / name).exists())
        if changed:
            raise InputError(
                f"{self._path}/{and_more(changed)} was edited or removed since upsnet wrote it. "
                f"That may be a correction, so its folder is left as it is. {_ELSEWHERE}"
            )
        if not mark and self._path.is_dir() and any(not name.startswith(".") for name in os.listdir(self._path)):
            raise InputError(f"{self._path} holds files that are not upsnet's predictions. {_ELSEWHERE}")
        return mark

    def _check_losses(self, dropped: Iterable[Record], paths: Iterable[str]) -> None:
        """Refuse to drop images of the mark unless their inputs are among these paths."""
        lost = {image["path"] for image in dropped}
        lost.difference_update(paths if lost else ())
        if lost:
            raise InputError(
                f"{self._path} holds predictions for {and_more(sorted(lost))} that this command does not make "
                f"again, and that cannot be matched with its weights and settings. {_ELSEWHERE}"
            )

    def _files(self) -> Iterator[str]:
        """Yield the names of the files that we wrote here, with those that the user has removed."""
        return (name.removeprefix(self._prefix) for name in self._output.listed if name.startswith(self._prefix))

    def _write_mark(self, images: DiskDict[Record], *, complete: bool) -> None:
        mark = {"complete": complete, "images": images, ORIGINALS_KEY: self._folder.originals}
        with self._output.writing(self._prefix + PREDICTIONS_MARK) as path, path.open("w", encoding="utf-8") as file:
            file.writelines(chain(json_pieces(info_record(self._provenance.as_record()) | mark), "\n"))


def warn_of_other_models(output: OutputFolder, provenance: Provenance, written: list[str]) -> None:
    """Name each format's folder that holds the predictions of other weights or settings. The `written` ones do not."""
    for name in output.listed:
        if name.endswith(f"/{PREDICTIONS_MARK}") and name.partition("/")[0] not in written and output.is_free(name):
            mark = _read_mark(path := (output.root / name).parent)
            if mark and not provenance.made(mark):
                log.warning("%s still holds the predictions of other weights or settings.", path)


def _read_mark(folder: Path) -> Record | None:
    """Return what a format's folder says of its predictions: their weights, settings and images."""
    path = folder / PREDICTIONS_MARK
    return migrate("predictions", json.loads(path.read_bytes()), path) if path.is_file() else None


def _save_image(pixels: np.ndarray, suffix: str, path: Path) -> None:
    """Write [H, W, C] pixels in the format of a suffix. Only TIFF takes other than uint8 RGB."""
    if suffix == ".jpg":
        Image.fromarray(pixels).save(path, "JPEG", quality=95, subsampling=0)
    elif suffix == ".png":
        Image.fromarray(pixels).save(path, "PNG")
    elif pixels.shape[2] == 1:
        tifffile.imwrite(path, pixels[..., 0], photometric="minisblack")
    else:
        tifffile.imwrite(path, pixels, photometric="minisblack", planarconfig="contig")


def and_more(names: Sequence[object]) -> str:
    """Return the first name, and how many follow it."""
    return f"{names[0]} (and {len(names) - 1} more)" if names[1:] else str(names[0])
