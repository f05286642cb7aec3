"""Where everything goes that only saves time, and can be made again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if folder := os.environ.get("UPSNET_CACHE"):
        return Path(folder).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "upsnet"
