"""Moved to `upsnet.config.inference`."""

from upsnet.config.inference import TUNABLE, TuneConfig

__all__ = ["TUNABLE", "TuneConfig"]
