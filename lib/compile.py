"""Compiles the two Cython extensions, for setup.py and for the tests. `make kernels` builds them in place.

Every product is kept in build/kernels/ under a hash of what it was made from, so only what changed is compiled again.
That holds under pip too, which hands setuptools a fresh build folder each time.
"""

import hashlib
import os
import platform
import shlex
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import Cython

from lib.toolkit import BuildError, architectures, find_nvcc, output_of

ROOT = Path(__file__).resolve().parents[1]
CACHE = ROOT / "build" / "kernels"
SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")

# Fused multiply-add is written out where it is wanted. Left to the compiler, it would round overlaps differently on
# each instruction set.
CXX_FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno"]
NVCC_FLAGS = ["-std=c++17", "-O3", "--fmad=false", "--threads=0", "-Xcompiler=-fPIC,-fvisibility=hidden"]
LANES = {"portable": 4} | ({"avx2": 8, "avx512": 16} if platform.machine() == "x86_64" else {})


def cpu_extension(flags: Sequence[str] = ("-O3",)) -> Path:
    flags = [*flags, *_openmp_flags()]
    headers = sources("lib/common/*", "lib/cpu/*.h")
    jobs = [
        partial(cxx_object, "lib/cpu/kernels.cpp", [*flags, f"-DUPSNET_ISA={name}", f"-DUPSNET_LANES={lanes}"], headers)
        for name, lanes in LANES.items()
    ]
    jobs += [partial(cxx_object, "lib/cpu/dispatch.cpp", flags, headers), partial(binding, "cpu")]
    return link("_cpu", in_parallel(jobs), flags)


def cuda_extension(nvcc: str) -> Path:
    headers = sources("lib/common/*", "lib/cuda/*h")
    command = [nvcc, *NVCC_FLAGS, *architecture_flags(nvcc), "-c"]
    jobs = [
        partial(_make, f"{source.stem}.o", [*command, str(source)], [source, *headers])
        for source in sources("lib/cuda/*.cu")
    ]
    try:
        objects = in_parallel([*jobs, partial(binding, "cuda")])
        # nvcc links the CUDA runtime statically, so the extension works with whichever one torch brings.
        return _make(f"_cuda{SUFFIX}", [nvcc, "-shared", *map(str, objects)], objects)
    except BuildError as error:
        raise BuildError(
            f"{error}\nupsnet's CUDA kernels did not compile. They need CUDA 11.8 or later, and a C++ compiler that it "
            "supports (NVCC_CCBIN names one). To install without them, set UPSNET_CUDA=0: a GPU then takes a slower "
            "torch path."
        ) from error


def architecture_flags(nvcc: str) -> list[str]:
    """Machine code for each architecture, and PTX of the newest, which the driver compiles for later cards."""
    chosen = architectures(nvcc)
    ptx = f"-gencode=arch=compute_{chosen[-1]},code=compute_{chosen[-1]}"
    return [*(f"-gencode=arch=compute_{number},code=sm_{number}" for number in chosen), ptx]


def sources(*patterns: str) -> list[Path]:
    return sorted(path.relative_to(ROOT) for pattern in patterns for path in ROOT.glob(pattern))


def cxx_object(source: str | Path, flags: Sequence[str], headers: Iterable[Path]) -> Path:
    command = [*cxx(), *CXX_FLAGS, *flags, "-x", "c++", "-c", str(source)]
    return _make(f"{Path(source).stem}.o", command, [Path(source), *headers])


def binding(device: str) -> Path:
    """The object file of upsnet/nms/_DEVICE.pyx."""
    source = Path(f"upsnet/nms/_{device}.pyx")
    command = [sys.executable, "-m", "cython", "-3", "--cplus", str(source)]
    generated = _make(f"_{device}.cpp", command, [source, *sources("upsnet/nms/*.pxi")], version=Cython.__version__)
    flags = ["-O1", "-DNDEBUG", "-Ilib", f"-I{sysconfig.get_path('include')}", f"-I{sysconfig.get_path('platinclude')}"]
    return cxx_object(generated, flags, sources("lib/common/*", f"lib/{device}/kernels.h"))


def link(name: str, objects: Sequence[Path], flags: Sequence[str]) -> Path:
    shared = ["-bundle", "-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-shared"]
    return _make(name + SUFFIX, [*cxx(), *shared, *flags, *map(str, objects)], objects)


def in_parallel(jobs: Sequence[Callable[[], Path]]) -> list[Path]:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda job: job(), jobs))


def install(built: Path, target: Path) -> None:
    """Replace `target` in one step: a running process may have the old file mapped."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        os.replace(shutil.copy(built, folder), target)


def _make(name: str, command: list[str], inputs: Iterable[Path], version: str = "") -> Path:
    """The file that `command -o FILE` writes, from the cache if the tool, arguments and inputs are the same."""
    recipe = [version or output_of([command[0], "--version"]), sys.version, command[1:]]
    digest = hashlib.sha256(repr(recipe).encode())
    for path in inputs:
        digest.update((ROOT / path).read_bytes())
    product = CACHE / digest.hexdigest()[:16] / name
    if not product.exists():
        product.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=product.parent) as folder:
            output_of([*command, "-o", f"{folder}/{name}"], cwd=ROOT)
            os.replace(f"{folder}/{name}", product)
    return product


def cxx() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


@cache
def _openmp_flags() -> list[str]:
    """Only GCC on Linux has the OpenMP library that torch's wheels use. A second one would compete for the cores."""
    if sys.platform == "linux" and "clang" not in output_of([*cxx(), "--version"]):
        return ["-fopenmp"]
    print("upsnet: this compiler is not GCC on Linux, so the CPU kernels will use one thread.", file=sys.stderr)
    return []


if __name__ == "__main__":
    try:
        install(cpu_extension(), ROOT / f"upsnet/nms/_cpu{SUFFIX}")
        if nvcc := find_nvcc():
            install(cuda_extension(nvcc), ROOT / f"upsnet/nms/_cuda{SUFFIX}")
    except BuildError as error:
        sys.exit(str(error))
