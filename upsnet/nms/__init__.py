"""Non-maximum suppression, and the Cython bindings of all native kernels. The CPU's fusion kernel needs no torch."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from upsnet.lazy import lazy_names

if TYPE_CHECKING:
    from upsnet.nms.suppression import cpu_nms, gpu_nms, nms, padded_nms

__all__ = ["cpu_nms", "gpu_nms", "nms", "padded_nms"]
__getattr__ = lazy_names(__name__, dict.fromkeys(__all__, "suppression"))

REBUILD = "run `make` in a checkout, or `pip install --force-reinstall --no-deps --no-cache-dir` with upsnet's source"


def cpu_kernels() -> ModuleType:
    """Import the binding of lib/cpu/."""
    try:
        return importlib.import_module("upsnet.nms._cpu")
    except ImportError as error:
        raise ImportError(f"upsnet's CPU kernels do not load ({error}). To build them, {REBUILD}.") from error
