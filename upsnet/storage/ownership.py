"""Which files of a folder are ours. No command replaces or removes any other.

A ledger in the folder lists each file that we wrote, with its checksum once it is complete. A file that has changed
since may hold a user's corrections, so it is never removed, and is renamed if its place is needed.
"""

import itertools
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from upsnet.errors import InputError
from upsnet.storage.atomic import replacing, write_text
from upsnet.storage.integrity import file_checksum

log = logging.getLogger(__name__)

LEDGER = ".upsnet-files"  # a header, then a line of JSON a file: "name" while it is written, then ["name", checksum]
HEADER = '{"format_version": 2}'
RUN_FILES = (
    *("config.yaml", "train.log", "metrics.jsonl", "events.jsonl"),
    *("model.safetensors", "best.safetensors", "report.html"),
)
_RUN_EVENT = re.compile(rb'\{"step": \d+, "kind": "(started|resumed)", "message": "Training from step')


def is_run_folder(folder: Path) -> bool:
    """Whether training has started here. Version 1 kept no ledger of a run, and a copy may have lost it."""
    events = folder / "events.jsonl"
    return events.is_file() and _RUN_EVENT.search(events.read_bytes()) is not None


def written_files(folder: Path) -> set[str]:
    """The files under `folder` that its ledger lists, relative to it."""
    return set(_read_ledger(folder))


def _read_ledger(folder: Path) -> dict[str, int | None]:
    ledger, checksums = folder / LEDGER, dict[str, int | None]()
    for line in ledger.read_bytes().splitlines() if ledger.is_file() else ():
        with suppress(ValueError):  # a torn or damaged line only makes a file count as the user's
            match json.loads(line):
                case str(name):
                    checksums[name] = None
                case [str(name), int(checksum)]:
                    checksums[name] = checksum
    return {
        name: crc for name, crc in checksums.items() if not Path(name).is_absolute() and ".." not in Path(name).parts
    }


class OutputFolder:
    """A folder to write in. Names are relative to `root`; `keep` lists files to treat as the user's in any case."""

    def __init__(self, root: Path, keep: Iterable[Path] = ()) -> None:
        self.root, self._checksums = root, _read_ledger(root)
        if not self._checksums.keys() & set(RUN_FILES) and is_run_folder(root):
            self._checksums |= {name: None for name in RUN_FILES if (root / name).exists()}
            self._unlisted = [name for name in RUN_FILES if name in self._checksums]
        else:
            self._unlisted = []
        self._keep = {os.path.realpath(path) for path in keep}
        self._claimed: set[str] = set()

    def is_free(self, name: str) -> bool:
        """Whether nothing is there, or only what we wrote, unchanged."""
        return not self.is_foreign(name) and not self.has_changed(name)

    def is_foreign(self, name: str) -> bool:
        """Whether something is there that we did not write."""
        path = self.root / name
        ours = name in self._checksums and path.is_file() and not path.is_symlink()
        return os.path.lexists(path) and (not ours or os.path.realpath(path) in self._keep)

    def has_changed(self, name: str) -> bool:
        """Whether a file that we wrote was edited or damaged since."""
        path, checksum = self.root / name, self._checksums.get(name)
        return checksum is not None and path.is_file() and file_checksum(path) != checksum

    def check(self, names: Iterable[str], subfolders: Iterable[str] = ()) -> None:
        """Refuse, before any work, if a file of the user's stands where these files or subfolders belong."""
        taken = [name for name in names if self.is_foreign(name)]
        if taken := taken + [name for name in subfolders if (self.root / name).is_file()]:
            raise InputError(
                f"{self.root / taken[0]}: the results would replace this file, which upsnet did not write. "
                "Move it, or choose another output folder."
            )

    def claim(self, name: str) -> Path:
        """The path to write `name` to, now on record as ours. `seal` adds its checksum."""
        self.check([name])
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if self.has_changed(name):
            log.warning("%s has changed since upsnet wrote it, so it is kept as %s", path, set_aside(path).name)
        if self._checksums.get(name, 0) is not None:
            self._record({name: None})
        self._claimed.add(name)
        return path

    def seal(self, names: Iterable[str] | None = None) -> None:
        """Record the checksums of complete files: those named, or else all that were claimed."""
        sealed = sorted(self._claimed if names is None else names)
        self._claimed.difference_update(sealed)
        # A name that was never written gets a checksum all the same, so that a later file there is not taken for ours.
        self._record({name: file_checksum(p) if (p := self.root / name).is_file() else 0 for name in sealed})

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a temporary path, which becomes `name` if the block succeeds."""
        self.check([name])
        with replacing(self.root / name) as partial:
            yield partial
            self.claim(name)
        self.seal([name])

    def write_text(self, name: str, text: str) -> None:
        with self.writing(name) as partial:
            partial.write_text(text, encoding="utf-8", errors="backslashreplace")

    def remove(self, name: str) -> None:
        """Remove a file if it is ours and unchanged."""
        if self.is_free(name):
            (self.root / name).unlink(missing_ok=True)

    def clear(self) -> None:
        """Remove the earlier results, but no file of a run."""
        for name in self._checksums.keys() - set(RUN_FILES):
            self.remove(name)
        self._checksums = {name: crc for name, crc in self._checksums.items() if (self.root / name).exists()}
        write_text(self.root / LEDGER, HEADER + _lines(self._checksums))

    def _record(self, checksums: dict[str, int | None]) -> None:
        if not checksums:
            return
        with (self.root / LEDGER).open("a", encoding="utf-8") as ledger:
            ledger.write(("" if ledger.tell() else HEADER) + _lines(dict.fromkeys(self._unlisted) | checksums))
        self._checksums |= checksums
        self._unlisted = []


def _lines(checksums: dict[str, int | None]) -> str:
    return "".join(f"\n{json.dumps(name if crc is None else [name, crc])}" for name, crc in checksums.items())


def set_aside(path: Path, label: str = "kept") -> Path:
    """Rename a file to a free name like `NAME.kept-1.SUFFIX`, and return that."""
    names = (path.with_name(f"{path.stem}.{label}-{number}{path.suffix}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not os.path.lexists(name)))


@contextmanager
def open_output(root: Path, keep: Iterable[Path] = ()) -> Iterator[OutputFolder]:
    """Have a folder alone, and seal what was claimed in it at the end."""
    lock = FileLock(root / ".upsnet-lock")
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for another upsnet command to finish writing to %s", root)
        lock.acquire()
    except OSError as error:
        raise InputError(f"{root}: cannot write there ({error.strerror}). Choose another output folder.") from error
    try:
        folder = OutputFolder(root, keep)
        try:
            yield folder
        finally:
            folder.seal()
    finally:
        lock.release()
