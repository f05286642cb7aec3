"""Importing the user's own modules, which register backbones and label formats as they are imported.

Only the user names them, by `UPSNET_PLUGINS` or by installing a package. No config, model or data file can, so that
opening a file never runs code.
"""

import importlib
import importlib.metadata
import importlib.util
import os
import sys
from functools import cache
from pathlib import Path

from upsnet.errors import InputError

VARIABLE = "UPSNET_PLUGINS"
ENTRY_POINT_GROUP = "upsnet.plugins"
ADVICE = f"If it is your own, set {VARIABLE} to the Python file or module that registers it."


def load_plugins() -> None:
    """Import the modules of the entry points `upsnet.plugins`, and the modules or .py files in `UPSNET_PLUGINS`.

    The variable's names are separated by commas. Each is imported once, however often this is called.
    """
    for module in _installed():
        _import_module(module, f"the entry point group `{ENTRY_POINT_GROUP}`")
    for name in filter(None, map(str.strip, os.environ.get(VARIABLE, "").split(","))):
        if name.endswith(".py") or os.sep in name:
            _import_file(Path(name).expanduser().resolve())
        else:
            _import_module(name, VARIABLE)


def child_environment() -> dict[str, str]:
    """Return the environment for a new interpreter that is to find the same modules, upsnet and plugins included."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


@cache
def _installed() -> list[str]:
    return [entry.module for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)]


def _import_module(name: str, source: str) -> None:
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"{source} names `{name}`, which is neither a module nor a .py file. Correct it.")
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # an import inside the plugin failed; its traceback says which
            raise
        raise InputError(
            f"{source} names the module `{name}`, which Python cannot find. Install it, or give the path of its file."
        ) from error


def _import_file(path: Path) -> None:
    """Import a file under its own name, so that `import NAME` and pickles find the same module."""
    if (module := sys.modules.get(path.stem)) is not None:
        if Path(getattr(module, "__file__", None) or "").resolve() != path:
            raise InputError(f"{VARIABLE} names {path}, but another module is called `{path.stem}`. Rename the file.")
        return
    spec = importlib.util.spec_from_file_location(path.stem, path) if path.is_file() else None
    if spec is None or spec.loader is None:
        raise InputError(f"{VARIABLE} names {path}, which is no Python file. Correct it.")
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[path.stem]
        raise
