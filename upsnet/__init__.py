"""UPSNet panoptic segmentation.

`upsnet.train` trains a model, `upsnet.evaluate` scores one, and `upsnet.load(path)(image)` segments an image.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from upsnet.inference.loading import load
    from upsnet.report.evaluate import evaluate
    from upsnet.training.api import train

__version__ = "0.2.0"
__all__ = ["evaluate", "load", "train"]
_HOMES = {"evaluate": "report.evaluate", "load": "inference.loading", "train": "training.api"}


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and `upsnet --help` should not.
    if name in _HOMES:
        return getattr(importlib.import_module(f"upsnet.{_HOMES[name]}"), name)
    if name in ("nms", "operators"):
        return importlib.import_module(f"upsnet.{name}")
    raise AttributeError(f"module 'upsnet' has no attribute '{name}'")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
