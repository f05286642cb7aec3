"""Writing files so that a crash leaves the old content or the new, never a part."""

import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from upsnet.errors import DISK_FULL

LONGEST_STEM = 200  # bytes; file systems allow 255 for a whole name


def shortened(name: str) -> str:
    """Return a file name, cut short with a checksum of the whole if it leaves no room for a suffix."""
    encoded = os.fsencode(name)
    if len(encoded) <= LONGEST_STEM:
        return name
    return f"{encoded[: LONGEST_STEM - 9].decode(errors='ignore')}-{zlib.crc32(encoded):08x}"


def partial_path(path: Path) -> Path:
    """Return the temporary path under which this process writes `path`."""
    return path.with_name(f".{shortened(path.name)}.{os.getpid()}.partial")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_path(path)
    try:
        yield partial
        with partial.open("r+b") as file:  # Windows syncs only what is open for writing
            os.fsync(file.fileno())
        partial.replace(path)
    except BaseException as error:
        with suppress(OSError):  # the first error is the one to report
            partial.unlink()
        # The user should read the file's own name. A write that fails for lack of room names none.
        if isinstance(error, OSError) and error.filename in (str(partial), None if error.errno in DISK_FULL else ""):
            error.filename = str(path)
        raise


def write_text(path: Path, text: str) -> None:
    """Replace a file with UTF-8 text. Bytes of a file name that are not UTF-8 become escapes."""
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def remove_partial_files(folder: Path, is_ours: Callable[[str], object]) -> None:
    """Remove what `replacing` left in a folder when it was killed, for the file names that `is_ours` accepts."""
    for path in folder.glob(".*.partial"):
        match = re.fullmatch(r"\.(.+)\.\d+\.partial", path.name, re.DOTALL)
        if match and is_ours(match[1]) and path.is_file():
            path.unlink(missing_ok=True)
