"""The folder of one format. It holds one model's predictions, and is the user's from their first correction on.

A writer's files gather in a hidden folder as the results arrive, and move into place after the last. So a command that
ends early leaves the format as it was.
"""

import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from threading import Semaphore
from typing import Self

from upsnet.data.originals import ORIGINALS_KEY
from upsnet.errors import InputError
from upsnet.inference.coco_format import Record, info_record
from upsnet.inference.inputs import Input
from upsnet.inference.json_text import json_pieces
from upsnet.inference.provenance import Provenance
from upsnet.inference.writers import find_writer
from upsnet.inference.writers.image_copies import ImageCopier
from upsnet.inference.writers.results import Entry, Result, Results
from upsnet.storage.atomic import replacing
from upsnet.storage.migrations import migrate
from upsnet.storage.ownership import PREDICTIONS_MARK, OutputFolder, check_name, written_files
from upsnet.structures.categories import Categories

log = logging.getLogger(__name__)

_ELSEWHERE = "Choose another output folder, or move this one away."


class FormatFolder:
    """Where a writer puts its files. Names are relative to the format's folder. A file appears whole or not at all."""

    def __init__(self, staging: Path) -> None:
        self.staging, self.copier = staging, ImageCopier()
        self.written: set[str] = set()  # the files in `staging`
        self.reusable: dict[Path, str] = {}  # copies of earlier commands, by their names without the suffix
        self.reused: set[str] = set()
        self.originals: dict[str, Record] = {}  # of the copies with other bytes, so that training can pair them

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a temporary path, which becomes `name` if the block succeeds."""
        check_name(name, "the format's folder")
        with replacing(self.staging / name) as partial:
            yield partial
        self.written.add(Path(name).as_posix())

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
        suffix, write = self.copier.prepare(result.source, result.frame, for_browser)
        with self.writing(name := Path(subfolder, result.name + suffix).as_posix()) as partial:
            write(partial)
        if result.frame is None and (original := self.copier.original(result.source, for_browser)):
            self.originals[name] = original._asdict()
        return result.name + suffix


class FormatWriter:
    """Feeds a format's `write(results, folder)` one result at a time, and publishes its files at the end.

    That function loops over the results, so it needs a thread to wait in. It runs only while `add` or `publish` waits
    for it, and so needs no locks. Leaving the context ends it, and discards what was not published.
    """

    def __init__(
        self,
        name: str,
        output: OutputFolder,
        provenance: Provenance,
        categories: Categories,
        inputs: list[Input],
        tolerance: float,
    ) -> None:
        self._output, self._path, self._prefix, self._provenance = output, output.root / name, f"{name}/", provenance
        self._mark = self._check_corrections()
        if self._mark and not provenance.made(self._mark):
            self._check_losses({item.location for item in inputs})
        self._write, self._folder = find_writer(name), FormatFolder(output.scratch / name)
        self._results = Results(self._fetch, output.root, categories, provenance, tolerance)
        self._entries: list[Entry] = []
        self._thread, self._task = ThreadPoolExecutor(1), Future[None]()
        self._its_turn, self._our_turn = Semaphore(0), Semaphore(0)
        self._is_complete = self._is_cancelled = False

    def add(self, entry: Entry) -> None:
        """Let the writer take one result. Raises what the writer raises."""
        self._entries.append(entry)
        self._resume()

    def earlier(self, entries: list[Entry]) -> list[Entry]:
        """Return those of the same model's earlier results that the folder holds, which must be added again."""
        mark = self._mark = self._check_corrections()  # the user may have begun to correct while the model ran
        if mark is None:
            return []
        is_same_model = self._provenance.made(mark)
        held = [entry for entry in entries if entry.name in mark["images"]]
        final = self._entries + held
        self._check_losses({entry.path for entry in final}, {entry.name for entry in final if is_same_model})
        if is_same_model and mark["complete"]:
            unchanged = {entry.name for entry in held if mark["images"][entry.name] == _as_marked(entry)}
            self._folder.reusable = {
                path.with_suffix(""): name
                for name in self._files()
                if (path := Path(name)).suffix in ImageCopier.SUFFIXES and path.stem in unchanged
            }
        return held

    def publish(self) -> None:
        """Let the writer finish, and put its files in place of the folder's."""
        self._is_complete = True
        self._resume()
        folder, mark = self._folder, self._mark
        self._output.check(self._prefix + name for name in folder.written)
        if mark:
            folder.originals |= {name: each for name, each in mark[ORIGINALS_KEY].items() if name in folder.reused}
        self._write_mark(complete=False)
        # Another model's files go first, so that no kill leaves the two mixed.
        staying = folder.written | folder.reused if mark and self._provenance.made(mark) else set()
        for name in self._files() - staying - {PREDICTIONS_MARK}:
            self._output.remove(self._prefix + name)
        for name in sorted(folder.written):
            with self._output.writing(self._prefix + name) as partial:
                shutil.move(folder.staging / name, partial)
        self._write_mark(complete=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._is_cancelled = True
        self._its_turn.release()
        self._thread.shutdown()
        self._folder.copier.close()

    def _resume(self) -> None:
        """Run the writer until it asks for a result that is not there yet, or ends."""
        if len(self._entries) == 1 and not self._is_complete:
            self._task = self._thread.submit(self._write, self._results, self._folder)
            self._task.add_done_callback(lambda _: self._our_turn.release())
        elif self._task.done():  # a writer need not look at every result
            return
        else:
            self._its_turn.release()
        self._our_turn.acquire()
        if self._task.done():
            self._task.result()

    def _fetch(self, number: int) -> Entry | None:
        """Return entry `number`, or None after the last. This runs in the writer's thread."""
        if number == len(self._entries) and not (self._is_complete or self._is_cancelled):
            self._our_turn.release()
            self._its_turn.acquire()
        if self._is_cancelled:
            raise CancelledError
        return self._entries[number] if number < len(self._entries) else None

    def _check_corrections(self) -> Record | None:
        """Refuse a folder that is the user's or holds their corrections. Return its mark, if it has one."""
        self._output.check([self._prefix + PREDICTIONS_MARK])
        files = self._files()
        changed = sorted(name for name in files if not self._output.is_free(self._prefix + name))
        mark = None if changed else _read_mark(self._path)
        if mark and mark["complete"]:  # removing a label file is a correction too
            changed = sorted(name for name in files if not (self._path / name).exists())
        if changed:
            raise InputError(
                f"{self._path / changed[0]}{_and_more(changed)} was edited or removed since upsnet wrote it. "
                f"That may be a correction, so its folder is left as it is. {_ELSEWHERE}"
            )
        if not mark and self._path.is_dir() and any(not name.startswith(".") for name in os.listdir(self._path)):
            raise InputError(f"{self._path} holds files that are not upsnet's predictions. {_ELSEWHERE}")
        return mark

    def _check_losses(self, paths: set[str], names: Iterable[str] = ()) -> None:
        """Refuse if the folder holds a result that is neither of these inputs nor replaced under one of these names."""
        held = self._mark["images"] if self._mark else {}
        if lost := sorted({held[name]["path"] for name in held.keys() - names} - paths):
            raise InputError(
                f"{self._path} holds predictions for {lost[0]}{_and_more(lost)} that this command does not make "
                f"again, and that cannot be matched with its weights and settings. {_ELSEWHERE}"
            )

    def _files(self) -> set[str]:
        """Return the names of the files that we wrote here, with those that the user has removed."""
        names = written_files(self._output.root)
        return {name.removeprefix(self._prefix) for name in names if name.startswith(self._prefix)}

    def _write_mark(self, *, complete: bool) -> None:
        images = {entry.name: _as_marked(entry) for entry in self._entries}
        mark = {"complete": complete, "images": images, ORIGINALS_KEY: self._folder.originals}
        text = json.dumps(info_record(self._provenance.as_record()) | mark, indent=1)
        self._output.write_text(self._prefix + PREDICTIONS_MARK, text + "\n")


def warn_of_other_models(output: OutputFolder, provenance: Provenance) -> None:
    """Name each format's folder that holds the predictions of other weights or settings."""
    for name in output.names:
        if name.endswith(f"/{PREDICTIONS_MARK}") and output.is_free(name):
            mark = _read_mark(path := (output.root / name).parent)
            if mark and not provenance.made(mark):
                log.warning("%s still holds the predictions of other weights or settings.", path)


def _read_mark(folder: Path) -> Record | None:
    """Return what a format's folder says of its predictions: their weights, settings and images."""
    path = folder / PREDICTIONS_MARK
    return migrate("predictions", json.loads(path.read_bytes()), path) if path.is_file() else None


def _as_marked(entry: Entry) -> Record:
    return {"path": entry.path, "crc32": entry.checksum}


def _and_more(names: list[str]) -> str:
    return f" (and {len(names) - 1} more)" if names[1:] else ""
