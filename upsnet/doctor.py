"""`upsnet doctor`: what is installed, and whether the kernels work on each device."""

import platform
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

import torch

import upsnet

# Run in a process of its own, since a Horovod that was built for another torch can crash on import.
_HOROVOD_PROBE = """
import horovod.torch as hvd
built = {"Gloo": hvd.gloo_built(), "MPI": hvd.mpi_built(), "NCCL": hvd.nccl_built()}
print(", ".join(f"{name} {'yes' if present else 'no'}" for name, present in built.items()))
"""


class Finding(NamedTuple):
    subject: str
    text: str
    faulty: bool = False


def doctor() -> int:
    """Print the findings. The exit code is 1 if anything that is installed or plugged in does not work."""
    faulty = False
    for section in (_versions, _kernels, _horovod):
        for finding in section():
            print(f"{finding.subject:<14}{'FAULT: ' * finding.faulty}{finding.text}", flush=True)
            faulty |= finding.faulty
    return int(faulty)


def _installed(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def _versions() -> Iterator[Finding]:
    yield Finding("upsnet", upsnet.__version__)
    yield Finding("Python", f"{platform.python_version()} on {platform.platform()}")
    yield Finding(
        "torch", f"{torch.__version__}, {f'for CUDA {torch.version.cuda}' if torch.version.cuda else 'no CUDA'}"
    )
    yield Finding("torchvision", _installed("torchvision") or "not installed")


def _kernels() -> Iterator[Finding]:
    try:
        from upsnet.nms import backends
    except (ImportError, RuntimeError) as error:  # the second is how torchvision says that it is for another torch
        yield Finding("CPU kernels", str(error), faulty=True)
        return
    yield Finding("CPU kernels", f"{backends.cpu.instruction_sets()[0]}, {torch.get_num_threads()} threads")
    try:
        kernels = backends.cuda_kernels()
        yield Finding("CUDA kernels", f"built with CUDA {kernels.toolkit()} for {kernels.architectures()}, and PTX")
    except ImportError as error:  # a fault only where there is a GPU, which reports it below
        yield Finding("CUDA kernels", "not built" if isinstance(error, ModuleNotFoundError) else str(error))
    if not torch.cuda.device_count():
        yield Finding("GPU", "torch sees none")
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        try:
            major, minor = torch.cuda.get_device_capability(device)
            passed = f"{torch.cuda.get_device_name(device)}, sm_{major}{minor}, self-check passed"
            fault = backends.cuda_fault(device)
        except RuntimeError as error:
            passed, fault = "", f"torch cannot use it: {error}"
        yield Finding(f"GPU {index}", fault or passed, faulty=bool(fault))


def _horovod() -> Iterator[Finding]:
    if not (version := _installed("horovod")):
        yield Finding("Horovod", "not installed; training on several ranks needs `make horovod`")
        return
    probe = subprocess.run([sys.executable, "-c", _HOROVOD_PROBE], capture_output=True, text=True)
    if probe.returncode == 0 and probe.stdout.strip():
        yield Finding("Horovod", f"{version}: {probe.stdout.splitlines()[-1]}")
    else:
        reason = probe.stderr.strip().rpartition("\n")[2] or f"exit code {probe.returncode}"
        yield Finding("Horovod", f"{version} does not load ({reason}). Rebuild it with `make horovod`.", faulty=True)
    yield Finding("mpi4py", _installed("mpi4py") or "not installed")
