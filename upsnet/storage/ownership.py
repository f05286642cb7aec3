"""The output folder: free names, atomic writes, and which files are ours. No command replaces or removes any other.

A ledger in the folder lists each file that we wrote, with its checksum once it is complete. A file that has changed
since may hold a user's corrections, so it is never removed, and is renamed if its place is needed.
"""

import io
import itertools
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from upsnet.errors import DISK_FULL, InputError
from upsnet.storage.atomic import partial_path, remove_partial_files, replacing, shortened
from upsnet.storage.disk_dict import DiskDict
from upsnet.storage.integrity import file_checksum

log = logging.getLogger(__name__)

# The ledger is a header and then lines of JSON, of which the last for each name counts: "name" while the file is being
# written, ["name", checksum] once it is complete, and ["name", null] when it is gone.
LEDGER = ".upsnet-files"
FORMAT_VERSION = 2
HEADER = json.dumps({"format_version": FORMAT_VERSION})
LONG_LEDGER_BYTES = 1 << 20
PREDICTIONS_MARK = "upsnet-predictions.json"  # a folder that holds this file is a data set written by `predict`
RUN_FILES = (
    *("config.yaml", "train.log", "metrics.jsonl", "events.jsonl"),
    *("model.safetensors", "best.safetensors", "report.html"),
)
_HANDED_OVER = -1  # a checksum that no file has
_TEMPORARY = re.compile(r"(.*/)?\.([^/]+)\.\d+\.partial", re.DOTALL)  # as `partial_path` names them
_RUN_EVENT = re.compile(rb'\{"step": \d+, "kind": "(started|resumed|stopped|validation|finished)", "message": "')


def is_run_folder(folder: Path) -> bool:
    """Return whether training has started here. The events tell, as a copy may have lost the hidden ledger."""
    events = folder / "events.jsonl"
    return events.is_file() and _RUN_EVENT.search(events.read_bytes()) is not None


def written_files(folder: Path) -> KeysView[str]:
    """Return the names of the files that a folder's ledger lists, whether or not they are still there."""
    return _read_ledger(folder)[0].keys()


def check_name(name: str, folder: object) -> None:
    """Refuse a file name that would lead out of its folder."""
    if not _stays_inside(name):
        raise InputError(f"`{name}` cannot be the name of a file inside {folder}. Choose another name.")


def _stays_inside(name: str) -> bool:
    return bool(name) and not name.startswith("/") and ".." not in name.split("/") and "\0" not in name


def _read_ledger(folder: Path) -> tuple[DiskDict[int | None], bool]:
    """Return the checksum of each listed file, or None for an unfinished one; and whether any line is damaged."""
    ledger, checksums, is_damaged = folder / LEDGER, DiskDict[int | None](), False
    with ledger.open("rb") if os.path.isfile(ledger) else io.BytesIO() as lines:
        for line in lines:
            try:
                entry = json.loads(line)
            except (ValueError, RecursionError):  # a torn or damaged line only makes a file count as the user's
                is_damaged = True
                continue
            match entry:
                case str(name) if _stays_inside(name):
                    checksums[name] = None
                case [str(name), int(checksum)] if _stays_inside(name):
                    checksums[name] = checksum
                case [str(name), None]:
                    checksums.pop(name, None)
                case {"format_version": int(version)} if version > FORMAT_VERSION:
                    raise InputError(
                        f"{ledger}: `format_version` is {version}, and this upsnet reads {FORMAT_VERSION}. Upgrade it."
                    )
    return checksums, is_damaged


def _write_ledger(folder: Path, checksums: DiskDict[int | None]) -> None:
    """Write the ledger anew, with one line for each file. It keeps those that the user removed, which is an edit."""
    remove_partial_files(folder, lambda name: name == LEDGER)
    with replacing(folder / LEDGER) as partial, partial.open("w", encoding="utf-8") as ledger:
        ledger.write(HEADER)
        ledger.writelines(_lines({name: checksums[name]}) for name in checksums.sorted())


class OutputFolder:
    """A folder to write in. Names are relative to `root`; `keep` lists files to treat as the user's in any case."""

    def __init__(self, root: Path, keep: Iterable[Path] = (), *, locked: bool = False) -> None:
        self.root, self._locked = root, locked
        self.scratch = root / ".upsnet-scratch"  # for unfinished work under `open_output`, which removes it
        self._checksums, is_damaged = _read_ledger(root)
        self._unlisted: list[str] = []  # files of a run whose ledger is missing or damaged
        if (is_damaged or not any(name in self._checksums for name in RUN_FILES)) and is_run_folder(root):
            self._unlisted = [name for name in RUN_FILES if name not in self._checksums and (root / name).exists()]
            self._checksums.update(dict.fromkeys(self._unlisted))
        self.listed = self._checksums.keys()  # the files that we wrote, with those that the user has removed
        self._keep = DiskDict[None]()
        self._keep.update((os.path.realpath(path), None) for path in keep)
        self._claimed: set[str] = set()
        self._reserved = DiskDict[None]()  # casefolded, as some file systems ignore case

    @property
    def names(self) -> list[str]:
        """The files that we wrote and that are still there, changed or not."""
        return [name for name in self._checksums if os.path.isfile(self.root / name)]

    def is_free(self, name: str) -> bool:
        """Return whether nothing is there, or only what we wrote, unchanged."""
        return not self.is_foreign(name) and not self.has_changed(name)

    def is_foreign(self, name: str) -> bool:
        """Return whether something is there that we did not write."""
        path = self.root / name
        if not os.path.lexists(path):
            return False
        ours = name in self._checksums and os.path.isfile(path) and not os.path.islink(path)
        return not ours or os.path.realpath(path) in self._keep

    def has_changed(self, name: str) -> bool:
        """Return whether a file that we wrote was edited or damaged since."""
        path, checksum = self.root / name, self._checksums.get(name)
        return checksum is not None and os.path.isfile(path) and file_checksum(path) != checksum

    def check(self, names: Iterable[str], subfolders: Iterable[str] = ()) -> None:
        """Refuse, before any work, if a file of the user's stands where these files or subfolders belong."""
        names, subfolders = list(names), list(subfolders)
        for name in names + subfolders:
            check_name(name, self.root)
        folders = {*map(Path, subfolders), *(parent for name in names + subfolders for parent in Path(name).parents)}
        taken = [self.root / name for name in names if self.is_foreign(name)]
        taken += [path for name in sorted(folders) if os.path.lexists(path := self.root / name) and not path.is_dir()]
        if taken:
            raise InputError(
                f"{taken[0]}: the results would replace this file, which upsnet did not write. "
                "Move it, or choose another output folder."
            )

    def reserve(self, stem: str, *patterns: str, is_taken: Callable[[str], bool] = lambda _: False) -> str:
        """Return `stem`, or `stem-2` and so on: the first that is free and unreserved in patterns like `a/{}.png`."""
        for number in itertools.count(1):
            name = f"{stem}-{number}" if number > 1 else stem
            if is_taken(name):
                continue
            files = [pattern.format(name) for pattern in patterns]
            if all(file.casefold() not in self._reserved and self.is_free(file) for file in files):
                break
            for file in filter(self.has_changed, files):
                log.warning("%s has changed since upsnet wrote it, so it stays.", self.root / file)
        self._reserved.update((file.casefold(), None) for file in files)
        return name

    def claim(self, name: str) -> Path:
        """Record `name` as ours, and return the path to write to. Edits go unnoticed until `seal` adds its checksum."""
        path = self._make_room(name)
        if self._checksums.get(name, 0) is not None or name in self._unlisted:
            self._record({name: None})
        self._claimed.add(name)
        return path

    def seal(self, names: Iterable[str] | None = None) -> None:
        """Record the checksums of complete files: those named, or else all that were claimed."""
        sealed = sorted(self._claimed if names is None else names)
        present = {name: file_checksum(self.root / name) for name in sealed if os.path.isfile(self.root / name)}
        self._record(present, gone=[name for name in sealed if name not in present])
        self._claimed.difference_update(sealed)

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a temporary path, which becomes `name` if the block succeeds."""
        self.check([name])
        # The next holder of the lock removes what a kill leaves. Without the lock, it could not tell that we are dead.
        temporary = [partial_path(Path(name)).as_posix()] if self._locked else []
        self._record(dict.fromkeys(temporary))
        with replacing(self.root / name) as partial:
            yield partial
            # This takes time and may fail. After the new checksum, that would make the old file look edited.
            with partial.open("r+b") as file:  # Windows syncs only what is open for writing
                os.fsync(file.fileno())
            self._make_room(name)
            # The checksum comes first, so that no kill leaves a complete file whose later edits would go unnoticed.
            # The temporary file takes the old one, which `recover` puts back if a kill comes before the renaming.
            self._record(dict.fromkeys(temporary, self._checksums.get(name)) | {name: file_checksum(partial)})
        with suppress(OSError):  # the file is written, and a line too many does no harm
            self._record({}, gone=temporary)
        self._claimed.discard(name)

    def write_bytes(self, name: str, content: bytes) -> None:
        with self.writing(name) as partial:
            partial.write_bytes(content)

    def write_text(self, name: str, text: str) -> None:
        self.write_bytes(name, text.encode(errors="backslashreplace"))

    def hand_over(self, names: Iterable[str]) -> None:
        """Treat these files as edited from now on, because a file that the user edited depends on them."""
        self._record(dict.fromkeys(names, _HANDED_OVER))

    def remove(self, name: str) -> None:
        """Remove a file if it is ours and unchanged."""
        if name in self._checksums and self.is_free(name):
            if os.path.isfile(self.root / name):
                (self.root / name).unlink()
            with suppress(OSError):  # removing must work on a full disk, and a line too many does no harm
                self._record({}, gone=[name])

    def clear(self) -> None:
        """Remove the earlier results, but no weights and no file of a run."""
        for name in self._checksums.keys() - set(RUN_FILES):
            if not name.endswith(".safetensors"):
                self.remove(name)
        _write_ledger(self.root, _read_ledger(self.root)[0])

    def compact(self) -> None:
        """Shorten the ledger, under the lock. That of a run stays, as the run may be adding to it at this moment."""
        if not is_run_folder(self.root):
            _write_ledger(self.root, self._checksums)

    def recover(self) -> None:
        """Remove the temporary files that a killed holder of the lock has left."""
        for name in self._checksums:
            if match := _TEMPORARY.fullmatch(name):
                target, checksum = (match[1] or "") + match[2], self._checksums[name]
                is_unrenamed = checksum is not None and target in self._checksums and os.path.isfile(self.root / name)
                self._record({target: checksum, name: None} if is_unrenamed else {name: None})
                self.remove(name)

    def _make_room(self, name: str) -> Path:
        self.check([name])
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if self.has_changed(name):
            log.warning("%s has changed since upsnet wrote it, so it is kept as %s", path, set_aside(path).name)
        return path

    def _record(self, checksums: Mapping[str, int | None], gone: Sequence[str] = ()) -> None:
        if not checksums and not gone:
            return
        lines = _lines({**dict.fromkeys(self._unlisted), **checksums})
        lines += "".join(f"\n{json.dumps([name, None])}" for name in gone)
        self.root.mkdir(parents=True, exist_ok=True)
        with (self.root / LEDGER).open("a", encoding="utf-8") as ledger:
            ledger.write(("" if ledger.tell() else HEADER) + lines)
        self._checksums.update(checksums)
        for name in gone:
            self._checksums.pop(name, None)
        self._unlisted = []


def _lines(checksums: Mapping[str, int | None]) -> str:
    # Each line starts with its break, so that one torn by a crash cannot spoil the next.
    return "".join(f"\n{json.dumps(name if crc is None else [name, crc])}" for name, crc in checksums.items())


def set_aside(path: Path, label: str = "kept") -> Path:
    """Rename a file to a free name like `NAME.kept-1.SUFFIX`, and return that."""
    stem, suffix = (path.stem, path.suffix) if len(os.fsencode(path.suffix)) < 20 else (path.name, "")
    names = (path.with_name(f"{shortened(stem)}.{label}-{number}{suffix}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not os.path.lexists(name)))


@contextmanager
def open_output(root: Path, keep: Iterable[Path] = ()) -> Iterator[OutputFolder]:
    """Lock a folder against other commands, and seal what was claimed in it at the end."""
    lock = FileLock(root / ".upsnet-lock")
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for another upsnet command to finish writing to %s", root)
        lock.acquire()
    except OSError as error:
        if error.errno in DISK_FULL:
            raise
        raise InputError(f"{root}: cannot write there ({error.strerror}). Choose another output folder.") from error
    try:
        folder, ledger = OutputFolder(root, keep, locked=True), root / LEDGER
        folder.recover()
        if ledger.is_file() and ledger.stat().st_size > LONG_LEDGER_BYTES:
            folder.compact()
        _remove_tree(folder.scratch)  # left by a command that was killed
        try:
            yield folder
        except BaseException:
            with suppress(OSError):  # on a full disk this fails too, and the first error is the one to report
                folder.seal()
            raise
        finally:
            _remove_tree(folder.scratch)
        folder.seal()
    finally:
        lock.release()


def _remove_tree(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
