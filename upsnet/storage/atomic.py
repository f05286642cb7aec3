"""Writing files so that a crash leaves the old content or the new, never a part."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def remove_partial_files(folder: Path, is_ours: Callable[[str], object]) -> None:
    """Remove what `replacing` left in a folder when it was killed, for the file names that `is_ours` accepts."""
    for path in folder.glob(".*.partial"):
        if (match := re.fullmatch(r"\.(.+)\.\d+\.partial", path.name)) and is_ours(match[1]):
            path.unlink(missing_ok=True)
