"""Moved to `upsnet.config.root`."""

from upsnet.config.root import ADJUSTABLE_MODEL_KEYS, check_changes, settings

__all__ = ["ADJUSTABLE_MODEL_KEYS", "check_changes", "settings"]
