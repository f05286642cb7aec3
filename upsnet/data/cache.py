"""Building each split's index once on a host, outside the data, and again when the files change."""

import gc
import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from upsnet.data.cityscapes import read_cityscapes
from upsnet.data.coco import read_coco
from upsnet.data.index import FORMAT_VERSION, Index, write_index
from upsnet.data.records import Source
from upsnet.errors import InputError

log = logging.getLogger(__name__)

# Up to this many images, a change to any of them is noticed. Past it, asking the disk about each would slow every
# start, so only label files, folders and the images that were unreadable are watched.
MAX_WATCHED_IMAGES = 10_000


def cache_folder() -> Path:
    if folder := os.environ.get("UPSNET_CACHE"):
        return Path(folder).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "upsnet"


def open_index(source: Source) -> Index:
    key = hashlib.sha256(ascii((FORMAT_VERSION, source.labels, source.image_folders)).encode()).hexdigest()[:24]
    path = cache_folder() / "indexes" / f"{key}.index"
    if (index := _fresh(path)) is not None:
        return index
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # the other ranks wait here, and then find it built
            if (index := _fresh(path)) is None:
                _build(source, path)
                index = Index(path)
    except OSError as error:
        raise InputError(
            f"{error.filename or path}: cannot index {source.labels} ({error.strerror}). "
            "If the cache is the cause, set UPSNET_CACHE to a writable folder with some room."
        ) from error
    return index


def _fresh(path: Path) -> Index | None:
    try:
        index = Index(path)
    except (OSError, ValueError, KeyError) as error:
        log.debug("%s will be built: %s", path, error)
        return None
    return index if all(_stamp(file) == stamp for file, stamp in index.stamps.items()) else None


def _stamp(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError as error:
        return f"error {error.errno}"
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _build(source: Source, path: Path) -> None:
    log.info("Indexing %s", source.labels)
    before = {str(source.labels): _stamp(str(source.labels))}  # so that an edit made meanwhile is noticed next time
    with _collector_paused():
        listing = read_cityscapes(source) if source.layout == "cityscapes" else read_coco(source)
        if len(listing.entries) <= MAX_WATCHED_IMAGES:
            listing.watched.update(file for e in listing.entries for file in (e.path, e.label_path) if file)
        for leftover in path.parent.glob(f".{path.name}.*"):  # of a build that was killed
            leftover.unlink()
        write_index(path, listing, source.labels, {file: _stamp(file) for file in listing.watched} | before)
        del listing


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Python's cycle collector would go over the millions of parsed objects again and again, to free none."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
