"""Which code serves a tensor: the CPU kernels, the CUDA kernels once they have proved themselves, or torch."""

import importlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType

import torch

from upsnet.errors import InputError
from upsnet.nms import GET_KERNELS, REBUILD, WITHOUT_KERNELS, cpu_kernels
from upsnet.nms.launch import disagreement

log = logging.getLogger(__name__)

cpu = cpu_kernels()  # None if they were not built, and then no operator asks for them

_gpu_branch_forced = False
_forced_kernels: ModuleType | None = None


def takes_cpu_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Check whether an operator other than NMS gives such input to our float32 CPU kernels."""
    return cpu is not None and device.type == "cpu" and dtype != torch.float64 and not _gpu_branch_forced


def gpu_kernels(device: torch.device) -> ModuleType | None:
    """Return the CUDA kernels for an operator that has chosen ours, or None where it takes the CPU's."""
    return _forced_kernels or (cuda_kernels() if device.type == "cuda" else None)


def is_forced() -> bool:
    return _gpu_branch_forced


def forced_kernels() -> ModuleType | None:
    return _forced_kernels


@contextmanager
def gpu_branch(kernels: ModuleType | None = None) -> Iterator[None]:
    """Make the operators other than NMS take a GPU's path on any device, with these kernels or torch, for tests."""
    global _gpu_branch_forced, _forced_kernels
    before = _gpu_branch_forced, _forced_kernels
    _gpu_branch_forced, _forced_kernels = True, kernels
    try:
        yield
    finally:
        _gpu_branch_forced, _forced_kernels = before


@contextmanager
def on_card(device: torch.device) -> Iterator[torch.device]:
    """Make a card the current one, and yield the device for a trial's tensors."""
    with torch.cuda.device(device):
        yield device


def check_not_capturing() -> None:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("upsnet checks its kernels on first use. Call the operator once before capturing a graph.")


@cache
def box_kernels(device: torch.device) -> ModuleType | None:
    """Return the NMS and proposal kernels for `device`, or None where torch must take over."""
    if cpu is None:  # they also vouch for the CUDA kernels
        warn_once(f"upsnet was installed without its kernels, {WITHOUT_KERNELS}. {GET_KERNELS}")
        return None
    if device.type != "cuda":
        return cpu if device.type == "cpu" else None
    if fault := cuda_fault(device):
        warn_once(f"{fault} Until then the operators use a slower torch path, with the same results.")
        return None
    return cuda_kernels()


def cuda_kernels() -> ModuleType:
    return importlib.import_module("upsnet.nms._cuda")


def cuda_fault(device: torch.device) -> str | None:
    """Say why the CUDA kernels cannot be trusted on `device`, with the remedy, or return None if they can."""
    try:
        kernels = cuda_kernels()
    except ModuleNotFoundError:
        return f"upsnet was built without its CUDA kernels. Put the CUDA toolkit's nvcc on PATH and {REBUILD}."
    except ImportError as error:
        return f"upsnet's CUDA kernels do not load ({error}). To rebuild them, {REBUILD}."
    check_not_capturing()
    card = torch.cuda.get_device_name(device)
    try:
        difference = disagreement(kernels, device, cpu)
    except torch.OutOfMemoryError:
        raise  # no fault of the kernels
    except RuntimeError as error:
        return f"upsnet's CUDA kernels do not run on the {card} ({error}). {_remedy(kernels, device, str(error))}"
    if difference:
        return f"upsnet's CUDA kernels give wrong {difference} on the {card}. Report it, with `upsnet doctor`'s output."
    return None


def gpu_or_cpu(index: int) -> torch.device:
    if not torch.cuda.is_available():
        warn_once("gpu_nms found no GPU and uses the CPU. `upsnet doctor` shows what torch can see.")
        return torch.device("cpu")
    if not 0 <= index < torch.cuda.device_count():
        raise InputError(f"`device_id` must be between 0 and {torch.cuda.device_count() - 1}, not {index}.")
    return torch.device("cuda", index)


def _remedy(kernels: ModuleType, device: torch.device, error: str) -> str:
    if "InsufficientDriver" in error or "UnsupportedPtxVersion" in error:
        return f"The driver is older than CUDA {kernels.toolkit()}. Update it, or with an older nvcc {REBUILD}."
    major, minor = torch.cuda.get_device_capability(device)
    return (
        f"They were built for {kernels.architectures()}, and this card is sm_{major}{minor}. "
        f"Set TORCH_CUDA_ARCH_LIST={major}.{minor} and {REBUILD}."
    )


@cache
def warn_once(message: str) -> None:
    log.warning(message)
