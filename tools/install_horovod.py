"""Build Horovod from its PyPI source against the installed torch, cache the wheel, and install it.

Gloo is always built; MPI, CUDA and NCCL are added where this machine has them. Run through `make horovod`.
"""

import hashlib
import importlib.util
import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from lib.toolkit import BuildError, architectures, find_nvcc, output_of, toolkit_home

HOROVOD = "horovod==0.28.1"
REQUIREMENTS = ["setuptools", "wheel", "cloudpickle", "psutil", "pyyaml", "cffi", "packaging"]
# Horovod asks for C++14 while torch's headers need C++20, and the bundled Gloo must move with it or the link fails.
# Its half-precision conversion breaks aliasing rules; gcc 13 no longer includes cstdint on its own.
COMPILER_FLAGS = "-std=gnu++20 -g0 -O2 -fno-strict-aliasing -include cstdint"
SYSTEM_PREFIXES = ("/usr/local", "/usr")
STAMP = Path(sys.prefix) / ".upsnet-horovod"
OTHER_ENGINE = "`upsnet train --devices N` or `torchrun`, which need nothing compiled"


@dataclass(frozen=True)
class Nccl:
    include: Path
    library: Path


@dataclass(frozen=True)
class Build:
    """What this machine has for Horovod to be built against."""

    torch_folder: Path
    torch_version: str
    torch_has_cuda: bool
    mpi: str | None  # its version
    cuda: Path | None  # the toolkit's folder
    nccl: Nccl | None

    @property
    def parts(self) -> str:
        return "Gloo" + ", MPI" * bool(self.mpi) + ", CUDA" * bool(self.cuda) + ", NCCL" * bool(self.nccl)


def find_build() -> Build:
    torch_folder = next(iter(package_folders("torch")), None)
    if torch_folder is None:
        raise BuildError("torch is not installed. Run `make` first.")
    version = runpy.run_path(str(torch_folder / "version.py"))  # importing torch would take seconds
    nvcc = find_nvcc() if version["cuda"] else None  # Horovod refuses CUDA for a torch without it
    cuda = toolkit_home(nvcc) if nvcc else None
    has_mpi = shutil.which("mpicxx") and shutil.which("mpirun")
    mpi = output_of(["mpirun", "--version"]).splitlines()[0] if has_mpi else None
    nccl = find_nccl(cuda) if cuda else None
    return Build(torch_folder, version["__version__"], bool(version["cuda"]), mpi, cuda, nccl)


def package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or []]


def find_nccl(cuda: Path) -> Nccl | None:
    """The NCCL that pip installed with torch, so that both load the same one; or else a named, conda or system one."""
    wheels = [folder / "nccl" for folder in package_folders("nvidia")]
    named = [Path(home) for name in ("HOROVOD_NCCL_HOME", "NCCL_HOME", "NCCL_ROOT") if (home := os.environ.get(name))]
    for prefix in [*wheels, *named, Path(sys.prefix), Path(sys.base_prefix), cuda, *map(Path, SYSTEM_PREFIXES)]:
        folders = [prefix / "lib", prefix / "lib64", prefix / f"lib/{platform.machine()}-linux-gnu"]
        libraries = [folder / "libnccl.so.2" for folder in folders if (folder / "libnccl.so.2").exists()]
        if libraries and (prefix / "include/nccl.h").exists():
            return Nccl(prefix / "include", libraries[0])
    return None


def cuda_architectures(cuda: Path) -> str:
    """Horovod's list, such as `75,80`. Unless some are asked for, the first of each generation serves the rest."""
    chosen = architectures(str(cuda / "bin/nvcc"))
    if not os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip():
        chosen = [number for number in chosen if number == chosen[0] or number % 10 == 0]
    return ",".join(map(str, chosen))


def library_folders(build: Build) -> list[Path]:
    folders = [build.torch_folder / "lib"]
    if build.nccl:
        folders.append(build.nccl.library.parent)
    if build.cuda:
        folders += [build.cuda / "lib64", build.cuda / "lib"]
    if build.mpi:
        folders += [Path(word[2:]) for word in shlex.split(output_of(["mpicxx", "-show"])) if re.match("-L/", word)]
    return [folder for folder in folders if folder.is_dir()]


def runpath(folders: Iterable[Path]) -> list[str]:
    """Where the extension looks for its libraries.

    The wheel outlives the environment that it was built in, and another user could create a folder that has gone. So
    folders inside the environment are given relative to the extension.
    """
    origin = Path(sysconfig.get_path("platlib"), "horovod/torch").resolve()
    resolved = dict.fromkeys(folder.resolve() for folder in folders)
    prefix = Path(sys.prefix).resolve()
    return [f"$ORIGIN/{os.path.relpath(f, origin)}" if f.is_relative_to(prefix) else str(f) for f in resolved]


def cache_key(build: Build) -> str:
    """A hash of all that the wheel is tied to. It is the same for every environment with the same packages."""
    cuda = build.cuda and [output_of([str(build.cuda / "bin/nvcc"), "--version"]), cuda_architectures(build.cuda)]
    machine = [platform.python_version(), platform.machine(), platform.libc_ver(), runpath(library_folders(build))]
    tied_to = [HOROVOD, COMPILER_FLAGS, build.torch_version, build.parts, build.mpi, cuda, machine]
    return hashlib.sha256(repr(tied_to).encode()).hexdigest()[:16]


def write_script(path: Path, *lines: str) -> Path:
    path.write_text("\n".join(["#!/bin/sh", *lines, ""]))
    path.chmod(0o755)
    return path


def cmake_options(build: Build, scratch: Path) -> dict[str, object]:
    launcher = write_script(scratch / "cxx", f'exec "$@" {COMPILER_FLAGS}')
    options: dict[str, object] = {
        "CMAKE_CXX_COMPILER_LAUNCHER": launcher,
        "CCACHE_PROGRAM": "OFF",  # Horovod would put ccache in the launcher's place
        "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
        "CMAKE_INSTALL_RPATH": ";".join(runpath(library_folders(build))),
    }
    if build.nccl:
        options |= {"NCCL_INCLUDE_DIR": build.nccl.include, "NCCL_LIBRARY": build.nccl.library}
    if not build.cuda:
        # Horovod asks torch whether to build for CUDA, and torch says yes even to a /usr/local/cuda with no compiler.
        answer = 'case "$2" in *"import CUDA_HOME"*) echo False; exit;; esac'
        python = write_script(scratch / "python", answer, f'exec {shlex.quote(sys.executable)} "$@"')
        options["PYTHON_EXECUTABLE:FILEPATH"] = python
    return options


def build_environment(build: Build, scratch: Path) -> dict[str, str]:
    """Horovod's setup.py takes no CMake options, but runs `HOROVOD_CMAKE`, for which we write a script."""
    options = shlex.join(f"-D{name}={value}" for name, value in cmake_options(build, scratch).items())
    cmake = shlex.quote(os.environ.get("HOROVOD_CMAKE", "cmake"))
    lines = [f'[ "$1" = --build ] && exec {cmake} "$@"', f'exec {cmake} "$@" {options}']
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    env = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "HOROVOD_CMAKE": str(write_script(scratch / "run-cmake", *lines)),
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
        "MAKEFLAGS": f"-j{cores}",
        "HOROVOD_WITH_PYTORCH": "1",
        "HOROVOD_WITHOUT_TENSORFLOW": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
        "HOROVOD_WITH_GLOO": "1",
        "HOROVOD_WITH_MPI" if build.mpi else "HOROVOD_WITHOUT_MPI": "1",
    }
    if build.cuda:
        env |= {"CUDA_HOME": str(build.cuda), "HOROVOD_CUDA_HOME": str(build.cuda)}
        env["HOROVOD_BUILD_CUDA_CC_LIST"] = cuda_architectures(build.cuda)
    if build.nccl:
        env |= {"HOROVOD_GPU_OPERATIONS": "NCCL", "HOROVOD_NCCL_LINK": "SHARED"}
    return os.environ | env


def gpu_warning(build: Build) -> str | None:
    """What this build cannot do on GPUs, and the way on. A login node has no GPU, so only torch's build is asked."""
    if build.torch_has_cuda and not build.cuda:
        return (
            "Horovod CANNOT TRAIN ON A GPU here, as no CUDA toolkit was found; the driver alone is not enough. "
            f"On GPUs, use {OTHER_ENGINE}. Or set CUDA_HOME to a toolkit with bin/nvcc, and run `make horovod` again."
        )
    if build.cuda and not build.nccl:
        return (
            "Horovod sends gradients slowly through host memory here, as no NCCL was found. "
            f"Use {OTHER_ENGINE}. Or set NCCL_HOME to a folder with include/nccl.h and lib/libnccl.so.2, "
            "and run `make horovod` again."
        )
    return None


def pip(*arguments: str, env: dict[str, str] | None = None) -> None:
    subprocess.run([sys.executable, "-m", "pip", *arguments], check=True, env=env)


def cached_wheel(build: Build) -> Path:
    """The wheel for this build, which is compiled if the cache lacks it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "upsnet/horovod" / cache_key(build)
    if not any(cache.glob("*.whl")):
        if not shutil.which("cmake"):
            pip("install", "--quiet", "cmake<4")
        print(f"Building {HOROVOD} with {build.parts} for torch {build.torch_version}. This takes a few minutes, once.")
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:  # scripts may not run from /tmp
            # pip's own cache would hand back a wheel built for another torch.
            options = ["--no-deps", "--no-build-isolation", "--no-cache-dir", "--wheel-dir", scratch]
            pip("wheel", *options, HOROVOD, env=build_environment(build, Path(scratch)))
            for wheel in Path(scratch).glob("*.whl"):
                wheel.replace(cache / wheel.name)
    return next(cache.glob("*.whl"))


def main() -> None:
    build = find_build()
    key = cache_key(build)
    if importlib.util.find_spec("horovod") and STAMP.exists() and STAMP.read_text() == key:
        print(f"Horovod is up to date ({build.parts}).")
    else:
        pip("install", "--quiet", *REQUIREMENTS, *(["mpi4py"] if build.mpi else []))
        pip("install", "--quiet", "--no-deps", "--force-reinstall", str(cached_wheel(build)))
        subprocess.run([sys.executable, "-c", "import torch, horovod.torch"], check=True)
        STAMP.write_text(key)
        print(f"Installed Horovod ({build.parts}).")
    if warning := gpu_warning(build):
        print(f"warning: {warning}", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except BuildError as error:
        sys.exit(f"{error}\nHorovod was not installed. Without it, train with {OTHER_ENGINE}.")
    except subprocess.CalledProcessError as error:
        sys.exit(
            f"Horovod was not installed: `{shlex.join(error.cmd)}` failed, as shown above.\n"
            f"It needs g++ 10 or later. Without it, train with {OTHER_ENGINE}."
        )
