"""Build Horovod from its PyPI source against the installed torch, cache the wheel, and install it.

Gloo is always built; MPI and NCCL are added where this machine has them. Run through `make horovod`.
"""

import hashlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HOROVOD = "horovod==0.28.1"
REQUIREMENTS = ["setuptools", "wheel", "cloudpickle", "psutil", "pyyaml", "cffi", "packaging"]
# Horovod asks for C++14 while torch's headers need C++20, and the bundled Gloo must move with it or the link fails.
# Its half-precision conversion breaks aliasing rules; gcc 13 no longer includes cstdint on its own.
COMPILER_LAUNCHER = '#!/bin/sh\nexec "$@" -std=gnu++20 -g0 -O2 -fno-strict-aliasing -include cstdint\n'
STAMP = Path(sys.prefix) / ".upsnet-horovod"


def output_of(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def pip(*arguments: str, env: dict[str, str] | None = None) -> None:
    subprocess.run([sys.executable, "-m", "pip", *arguments], check=True, env=env)


def mpi_version() -> str | None:
    if not (shutil.which("mpicxx") and shutil.which("mpirun")):
        return None
    return output_of("mpirun", "--version").splitlines()[0]


def cuda_home() -> Path | None:
    """The toolkit as nvcc itself reports it: the nvcc on PATH may be a wrapper script."""
    if not shutil.which("nvcc"):
        return None
    top = re.search(r"#\$ TOP=(.*)", output_of("nvcc", "--dryrun", "-E", "-x", "cu", os.devnull))
    return Path(top[1]).resolve() if top else None


def nccl_wheel() -> Path | None:
    """The NCCL that torch was installed with, so that both load the same library."""
    nvidia = importlib.util.find_spec("nvidia")
    homes = [Path(folder) / "nccl" for folder in (nvidia and nvidia.submodule_search_locations) or []]
    return next((home for home in homes if (home / "lib/libnccl.so.2").exists()), None)


def cuda_architectures() -> str:
    """Horovod's list, such as `75,80`: TORCH_CUDA_ARCH_LIST, or else each generation that nvcc offers."""
    asked = re.findall(r"(\d+)\.(\d)", os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    offered = re.findall(r"compute_(\d+)", output_of("nvcc", "--list-gpu-arch"))
    generations = [arch for arch in offered if arch == "75" or (int(arch) > 75 and arch.endswith("0"))]
    return ",".join(["".join(pair) for pair in asked] or generations)


def build_environment(scratch: Path, mpi: str | None, cuda: Path | None, nccl: Path | None) -> dict[str, str]:
    launcher = scratch / "cxx"
    launcher.write_text(COMPILER_LAUNCHER)
    launcher.chmod(0o755)
    env = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "CMAKE_CXX_COMPILER_LAUNCHER": str(launcher),
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
        "MAKEFLAGS": f"-j{os.cpu_count()}",
        "HOROVOD_WITH_PYTORCH": "1",
        "HOROVOD_WITHOUT_TENSORFLOW": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
        "HOROVOD_WITH_GLOO": "1",
        "HOROVOD_WITH_MPI" if mpi else "HOROVOD_WITHOUT_MPI": "1",
    }
    if cuda:
        env |= {"CUDA_HOME": str(cuda), "HOROVOD_CUDA_HOME": str(cuda)}
        env["HOROVOD_BUILD_CUDA_CC_LIST"] = cuda_architectures()
    if nccl:
        home = scratch / "nccl"
        (home / "lib").mkdir(parents=True)
        (home / "include").symlink_to(nccl / "include")
        (home / "lib/libnccl.so").symlink_to(nccl / "lib/libnccl.so.2")
        env |= {"HOROVOD_GPU_OPERATIONS": "NCCL", "HOROVOD_NCCL_LINK": "SHARED", "HOROVOD_NCCL_HOME": str(home)}
    return os.environ | env


def main() -> None:
    mpi, cuda = mpi_version(), cuda_home()
    nccl = nccl_wheel() if cuda else None
    tied_to = {
        "torch": importlib.metadata.version("torch"),
        "python": platform.python_version(),
        "machine": platform.machine(),
        "mpi": mpi,
        "cuda": cuda and [output_of("nvcc", "--version"), cuda_architectures()],
        "nccl": bool(nccl),
    }
    key = hashlib.sha256(json.dumps([HOROVOD, COMPILER_LAUNCHER, tied_to]).encode()).hexdigest()[:16]
    parts = "Gloo" + ", MPI" * bool(mpi) + ", NCCL" * bool(nccl)
    if importlib.util.find_spec("horovod") and STAMP.exists() and STAMP.read_text() == key:
        print(f"Horovod is up to date ({parts}).")
        return

    pip("install", "--quiet", *REQUIREMENTS, *(["mpi4py"] if mpi else []))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "upsnet/horovod" / key
    if not any(cache.glob("*.whl")):
        if not shutil.which("cmake"):
            pip("install", "--quiet", "cmake<4")
        print(f"Building {HOROVOD} with {parts} for torch {tied_to['torch']}. This takes a few minutes, once.")
        with tempfile.TemporaryDirectory() as scratch:
            # pip's own cache would hand back a wheel built for another torch.
            options = ["--no-deps", "--no-build-isolation", "--no-cache-dir", "--wheel-dir", str(cache)]
            pip("wheel", *options, HOROVOD, env=build_environment(Path(scratch), mpi, cuda, nccl))
    pip("install", "--quiet", "--no-deps", "--force-reinstall", str(next(cache.glob("*.whl"))))
    subprocess.run([sys.executable, "-c", "import torch, horovod.torch"], check=True)
    STAMP.write_text(key)
    print(f"Installed Horovod ({parts}).")


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(
            f"{error.stderr or ''}Horovod was not installed: `{' '.join(error.cmd)}` failed, as shown above.\n"
            "It needs g++ 10 or later. One process trains without it: `make`, then `upsnet train`."
        )
