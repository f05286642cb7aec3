"""The formats that `upsnet predict --format` writes.

A built-in writer is a context manager `writer(results, folder)`. It yields a function that writes one result, which is
called as the model makes each. A user's own is a function `write(results, folder)`, which is called after the last.
Nothing heavy is imported here, so that a mistyped format is refused at once.
"""

from __future__ import annotations

import pkgutil
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from upsnet.errors import InputError
from upsnet.plugins import ADVICE, load_plugins

if TYPE_CHECKING:
    from upsnet.inference.writers.folder import FormatFolder
    from upsnet.inference.writers.results import AddResult, Results

    Writer = Callable[[Results, FormatFolder], AbstractContextManager[AddResult]]

WRITERS = {
    "coco": "datasets:coco",
    "labelme": "datasets:labelme",
    "yolo": "datasets:yolo",
    "label-studio": "datasets:label_studio",
    "geojson": "tables:geojson",
    "csv": "tables:csv_tables",
}
_registered: dict[str, Writer] = {}


def register_writer(name: str, write: Callable[[Results, FormatFolder], object]) -> None:
    """Make `--format NAME` call `write(results, folder)`, which fills the folder `NAME` under `--output`."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name) or name in (*WRITERS, "panoptic", "overlays"):
        raise InputError(f"A format cannot be called `{name}`. Choose an unused name of a-z, 0-9, `-` and `_`.")

    @contextmanager
    def writer(results: Results, folder: FormatFolder) -> Iterator[AddResult]:
        yield lambda result: None
        if results:
            write(results, folder)

    _registered[name] = writer


def check_format(name: str) -> None:
    """Refuse a format that no writer has."""
    if name not in WRITERS:
        load_plugins()
        if name not in _registered:
            known = [*WRITERS, *_registered]
            raise InputError(f"There is no format `{name}`. Choose from: {', '.join(known)}. {ADVICE}")


def find_writer(name: str) -> Writer:
    """Return the writer of a format that `check_format` has accepted."""
    return _registered.get(name) or pkgutil.resolve_name(f"{__name__}.{WRITERS[name]}")
