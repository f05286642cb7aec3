"""Building each split's index once on a host, outside the data, and again when the files change."""

import gc
import hashlib
import inspect
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from upsnet.data.formats.table import find_format
from upsnet.data.index import FORMAT_VERSION, Index, write_index
from upsnet.data.listing import Listing
from upsnet.data.records import Source
from upsnet.errors import InputError
from upsnet.storage import cache_folder
from upsnet.storage.atomic import remove_partial_files

log = logging.getLogger(__name__)

# Up to this many images, a change to any of them is noticed. Past it, only the folders and the images that were
# unreadable are watched, to spare every start some calls to the disk. Labels are always watched.
MAX_WATCHED_IMAGES = 10_000


@contextmanager
def writable_cache() -> Iterator[Path]:
    """Yield the cache, or a temporary folder in its place if it cannot be written."""
    with ExitStack() as stack:
        cache = cache_folder()
        try:
            (cache / "indexes").mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=cache / "indexes").close()
        except OSError as error:
            log.warning("%s cannot be written (%s). Set UPSNET_CACHE before you train.", cache, error.strerror)
            cache = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        yield cache


def open_index(source: Source, afresh: bool = False, cache: Path | None = None) -> Index:
    """Return the source's index. It is built if it is missing, damaged or stale, and with `afresh` in any case."""
    cache = cache or cache_folder()
    key = hashlib.sha256(ascii((FORMAT_VERSION, replace(source, export=0))).encode()).hexdigest()[:24]
    path = cache / "indexes" / f"{key}.index"
    if not afresh and (index := _fresh(path)) is not None:
        return index
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # the other ranks wait here, and then find it built
            if afresh or (index := _fresh(path)) is None:
                _build(source, path, cache)
                index = Index(path)
    except OSError as error:
        culprit = Path(os.fsdecode(error.filename)) if isinstance(error.filename, str | bytes | Path) else path
        if not culprit.is_relative_to(cache) and not path.is_relative_to(culprit):
            raise InputError(f"{culprit}: cannot be read ({error.strerror}).") from error
        raise InputError(
            f"{cache}: cannot store the index of {source.labels} there ({error.strerror}). "
            "Free some space, or set UPSNET_CACHE to a writable folder."
        ) from error
    return index


def _fresh(path: Path) -> Index | None:
    try:
        index = Index(path)
    except (OSError, ValueError) as error:
        log.debug("%s will be built: %s", path, error)
        return None
    return index if index.is_fresh() else None


def _build(source: Source, path: Path, cache: Path) -> None:
    log.info("Indexing %s", source.labels)
    read = find_format(source.format).read
    with _collector_paused():
        listing = Listing(source, cache / "images")
        if file := getattr(inspect.getmodule(read), "__file__", None):  # so that a reader's author sees each edit work
            listing.watch(file)
        read(source, listing)
        listing.finish()
        if len(listing.images) <= MAX_WATCHED_IMAGES:
            listing.watch(*(entry.path for entry in listing.entries))
        remove_partial_files(path.parent, lambda name: name == path.name)  # of a build that was killed
        write_index(path, listing)
        listing.images.clear()  # they refer back to the listing, which would leave them to the collector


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
