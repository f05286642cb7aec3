"""A folder of results that may also hold the user's own files, which are never replaced or removed."""

import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from upsnet.errors import InputError

log = logging.getLogger(__name__)

LEDGER = ".upsnet-files"  # a header, then the name of one file that we wrote per line, as JSON
HEADER = '{"format_version": 1}'


def written_files(folder: Path) -> set[str]:
    """The files under `folder` that its ledger lists, relative to it."""
    ledger = folder / LEDGER
    if not ledger.is_file():
        return set()
    # A line that a crash cut short lacks its closing quote, and names a file that was never written.
    lines = re.findall(r'^"(?:[^"\\\n]|\\.)+"$', ledger.read_text(encoding="utf-8"), re.MULTILINE)
    names = map(json.loads, lines)
    return {name for name in names if not Path(name).is_absolute() and ".." not in Path(name).parts}


class OutputFolder:
    """Names are relative to `root`."""

    def __init__(self, root: Path, keep: Iterable[Path]) -> None:
        self.root, self._ours = root, written_files(root)
        self._keep = {os.path.realpath(path) for path in keep}

    def is_free(self, name: str) -> bool:
        path = self.root / name
        return not os.path.lexists(path) or (name in self._ours and os.path.realpath(path) not in self._keep)

    def check(self, names: Iterable[str], subfolders: Iterable[str] = ()) -> None:
        """Refuse, before any work, if a file of the user's stands where these files or subfolders belong."""
        taken = [name for name in names if not self.is_free(name)]
        if taken := taken + [name for name in subfolders if (self.root / name).is_file()]:
            raise InputError(
                f"{self.root / taken[0]}: the results would replace this file, which upsnet did not write. "
                "Move it, or choose another output folder."
            )

    def claim(self, name: str) -> Path:
        """The path to write `name` to, now on record as ours."""
        self.check([name])
        if name not in self._ours:
            self._ours.add(name)
            with (self.root / LEDGER).open("a", encoding="utf-8") as ledger:
                ledger.write(f"{'' if ledger.tell() else HEADER}\n{json.dumps(name)}")
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def clear(self) -> None:
        """Remove the earlier results."""
        for name in self._ours:
            (self.root / name).unlink(missing_ok=True)
        self._ours.clear()
        (self.root / LEDGER).unlink(missing_ok=True)


@contextmanager
def open_output(root: Path, keep: Iterable[Path] = ()) -> Iterator[OutputFolder]:
    """Have a folder alone. `keep` lists files to treat as the user's even if we wrote them."""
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
        yield OutputFolder(root, keep)
    finally:
        lock.release()
