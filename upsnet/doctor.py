"""What `upsnet doctor` finds: the versions, whether the kernels work on each device, and the two engines."""

from __future__ import annotations

import importlib.util
import platform
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from typing import TYPE_CHECKING, NamedTuple

import upsnet
from upsnet.nms import GET_KERNELS, WITHOUT_KERNELS, cpu_kernels

if TYPE_CHECKING:  # a deployment has none
    import torch

# Run in a process of its own, since a Horovod that was built for another torch can crash on import.
_HOROVOD_PROBE = """
import horovod.torch as hvd
built = {"Gloo": hvd.gloo_built(), "MPI": hvd.mpi_built(), "CUDA": hvd.cuda_built(), "NCCL": hvd.nccl_built()}
print(", ".join(f"{name} {'yes' if present else 'no'}" for name, present in built.items()))
"""
_HOROVOD_WITHOUT_CUDA = (
    "It cannot train on a GPU: use torch.distributed, or install the CUDA toolkit and run `make horovod` again."
)


class Finding(NamedTuple):
    subject: str
    text: str
    faulty: bool = False


def examine() -> Iterator[Finding]:
    """Yield the findings one at a time, so that those before a crash are seen. Only what is present can be faulty."""
    has_torch = importlib.util.find_spec("torch") is not None
    for section in (_versions, *((_torch, _kernels, _torch_distributed, _horovod) if has_torch else (_deployment,))):
        yield from section()


def _installed(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def _versions() -> Iterator[Finding]:
    yield Finding("upsnet", upsnet.__version__)
    yield Finding("Python", f"{platform.python_version()} on {platform.platform()}")
    yield Finding("ONNX Runtime", _installed("onnxruntime") or _installed("onnxruntime-gpu") or "not installed")


def _deployment() -> Iterator[Finding]:
    yield Finding("torch", "not installed, so upsnet runs only .onnx files")
    try:
        kernels = cpu_kernels()
    except ImportError as error:
        yield Finding("CPU kernels", str(error), faulty=True)
        return
    missing = "not built, so NumPy joins tiles and augmented views, more slowly. Other images are not affected."
    yield Finding("CPU kernels", kernels.instruction_sets()[0] if kernels else f"{missing} {GET_KERNELS}")


def _torch() -> Iterator[Finding]:
    import torch

    yield Finding(
        "torch", f"{torch.__version__}, {f'for CUDA {torch.version.cuda}' if torch.version.cuda else 'no CUDA'}"
    )
    yield Finding("torchvision", _installed("torchvision") or "not installed")


def _kernels() -> Iterator[Finding]:
    import torch

    from upsnet.distributed.devices import unusable_gpu

    try:
        importlib.import_module("upsnet.operators")  # adds each operator to `CHOICES`
        from upsnet.nms import backends
    except (ImportError, RuntimeError) as error:  # the second is how torchvision says that it is for another torch
        yield Finding("CPU kernels", str(error), faulty=True)
        return
    if backends.cpu is None:
        yield Finding("CPU kernels", f"not built, {WITHOUT_KERNELS}. {GET_KERNELS}")
    else:
        yield Finding("CPU kernels", f"{backends.cpu.instruction_sets()[0]}, {torch.get_num_threads()} threads")
    try:
        kernels = backends.cuda_kernels()
        yield Finding("CUDA kernels", f"built with CUDA {kernels.toolkit()} for {kernels.architectures()}, and PTX")
    except ImportError as error:  # a fault only where there is a GPU, which reports it below
        yield Finding("CUDA kernels", "not built" if isinstance(error, ModuleNotFoundError) else str(error))
    if problem := unusable_gpu():
        yield Finding("GPU", problem, faulty=True)
        return
    if not torch.cuda.device_count():
        yield Finding("GPU", "torch sees none")
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        if backends.cpu is None:
            yield Finding(f"GPU {index}", f"{torch.cuda.get_device_name(device)}, with torch's operators")
            continue
        try:
            major, minor = torch.cuda.get_device_capability(device)
            passed = f"{torch.cuda.get_device_name(device)}, sm_{major}{minor}, self-check passed"
            fault = backends.cuda_fault(device)
        except RuntimeError as error:
            passed, fault = "", f"torch cannot use it: {error}"
        yield Finding(f"GPU {index}", fault or passed, faulty=bool(fault))
        if not fault:
            yield from _choices(device)


def _choices(device: torch.device) -> Iterator[Finding]:
    """Yield each operator's path on a card, in each precision that it is used in, checking and timing it if need be."""
    import torch

    from upsnet.model.precision import with_tf32
    from upsnet.nms.choice import CHOICES, DTYPES

    is_recent = torch.cuda.get_device_capability(device) >= (8, 0)
    for name, choice in CHOICES.items():
        dtypes = DTYPES if name in ("deform_conv", "roi_align") else DTYPES[:1]  # logits are always float32
        for dtype in (dtype for dtype in dtypes if is_recent or dtype != torch.bfloat16):
            with with_tf32(True, device):
                decision, precision = choice.decision(device, dtype), choice.precision(dtype)
            text = f"{'ours' if decision.ours else 'torch'} in {precision}: {decision.reason}"
            yield Finding(f"  {name}", text, decision.faulty)


def _torch_distributed() -> Iterator[Finding]:
    from torch import distributed

    if not distributed.is_available():
        yield Finding("torch.distributed", "not in this build of torch")
        return
    gloo, nccl = (
        "yes" if built else "no" for built in (distributed.is_gloo_available(), distributed.is_nccl_available())
    )
    yield Finding("torch.distributed", f"Gloo {gloo}, NCCL {nccl}; for `upsnet train --devices N` and `torchrun`")


def _horovod() -> Iterator[Finding]:
    import torch

    if not (version := _installed("horovod")):
        yield Finding("Horovod", "not installed; only `horovodrun` and `mpirun` need it, and `make horovod` builds it")
        return
    probe = subprocess.run([sys.executable, "-c", _HOROVOD_PROBE], capture_output=True, text=True)
    if probe.returncode == 0 and probe.stdout.strip():
        built = probe.stdout.splitlines()[-1]
        # Not a fault, since the other engine serves.
        warning = f". {_HOROVOD_WITHOUT_CUDA}" if "CUDA no" in built and torch.cuda.device_count() else ""
        yield Finding("Horovod", f"{version}: {built}{warning}")
    else:
        reason = probe.stderr.strip().rpartition("\n")[2] or f"exit code {probe.returncode}"
        yield Finding("Horovod", f"{version} does not load ({reason}). Rebuild it with `make horovod`.", faulty=True)
    yield Finding("mpi4py", _installed("mpi4py") or "not installed")
