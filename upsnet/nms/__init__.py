"""Non-maximum suppression, and the Cython bindings of all native kernels. Fusion on the CPU needs no torch."""

import importlib.util
from typing import TYPE_CHECKING, Any

from upsnet.lazy import lazy_names

if TYPE_CHECKING:
    from upsnet.nms.suppression import cpu_nms, gpu_nms, nms, padded_nms

__all__ = ["cpu_nms", "gpu_nms", "nms", "padded_nms"]
__getattr__ = lazy_names(__name__, dict.fromkeys(__all__, "suppression"))

REBUILD = "run `make` in a checkout, or `pip install --force-reinstall --no-deps --no-cache-dir` with upsnet's source"
GET_KERNELS = f"Install a wheel that `make wheel` has built, or install a C++ compiler and {REBUILD}."
# As tools/bench_without_kernels.py measures it.
WITHOUT_KERNELS = "so torch does their work. On a CPU, `small` takes about 5 times as long to train and 1.5 to predict"


def cpu_kernels() -> Any:
    """Import the binding of lib/cpu/. Return None if upsnet was installed without a compiler."""
    if importlib.util.find_spec("upsnet.nms._cpu") is None:
        return None
    try:
        return importlib.import_module("upsnet.nms._cpu")
    except ImportError as error:
        raise ImportError(f"upsnet's CPU kernels do not load ({error}). To build them, {REBUILD}.") from error
