"""How every command treats files: atomic writes, ownership, checksums, format versions and the cache."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Return the folder for files that only save time, and can be made again."""
    if folder := os.environ.get("UPSNET_CACHE"):
        return Path(folder).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "upsnet"
