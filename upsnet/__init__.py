"""UPSNet panoptic segmentation. `upsnet.load(path)(image)` segments an image with a trained model."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from upsnet.inference.predictor import load

__version__ = "0.1.0"
__all__ = ["load"]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and `upsnet --help` should not.
    if name == "load":
        return importlib.import_module("upsnet.inference.predictor").load
    if name in ("nms", "operators"):
        return importlib.import_module(f"upsnet.{name}")
    raise AttributeError(f"module 'upsnet' has no attribute '{name}'")
