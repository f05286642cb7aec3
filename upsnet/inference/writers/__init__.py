"""The formats that `upsnet predict --format` writes.

A writer is a function `write(results: Results, folder: FormatFolder)`, which gets each result as the model makes it.
A built-in one has a module and a row in `WRITERS`, and a user's own is added by `register_writer`. Nothing heavy is
imported here, so that a mistyped format is refused at once.
"""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from upsnet.errors import InputError
from upsnet.plugins import ADVICE, load_plugins

if TYPE_CHECKING:
    from upsnet.inference.writers.folder import FormatFolder
    from upsnet.inference.writers.results import Results

    Writer = Callable[[Results, FormatFolder], None]

WRITERS = {  # and their modules
    "coco": "coco",
    "labelme": "labelme",
    "yolo": "yolo",
    "label-studio": "label_studio",
    "geojson": "geojson",
    "csv": "csv",
}
_registered: dict[str, Writer] = {}


def register_writer(name: str, write: Writer) -> None:
    """Make `--format NAME` call `write(results, folder)`, which fills the folder `NAME` under `--output`."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name) or name in (*WRITERS, "panoptic", "overlays"):
        raise InputError(f"A format cannot be called `{name}`. Choose an unused name of a-z, 0-9, `-` and `_`.")
    _registered[name] = write


def check_format(name: str) -> None:
    """Refuse a format that no writer has."""
    if name not in WRITERS:
        load_plugins()
        if name not in _registered:
            known = [*WRITERS, *_registered]
            raise InputError(f"There is no format `{name}`. Choose from: {', '.join(known)}. {ADVICE}")


def find_writer(name: str) -> Writer:
    check_format(name)
    return _registered.get(name) or importlib.import_module(f"{__name__}.{WRITERS[name]}").write
