"""Moved to `upsnet.storage`."""

from upsnet.storage import cache_folder

__all__ = ["cache_folder"]
