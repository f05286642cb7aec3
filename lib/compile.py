"""Compiles the two Cython extensions, for distribution.py and for the tests. `make kernels` builds them in place.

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
from functools import partial
from pathlib import Path

import Cython

from lib.toolkit import BuildError, architectures, find_nvcc, output_of

ROOT = Path(__file__).resolve().parents[1]
CACHE = ROOT / "build" / "kernels"
# With the stable ABI, one build serves Python 3.11 and every later version.
SUFFIX, STABLE_ABI, PYTHON_TAG = ".abi3.so", "-DPy_LIMITED_API=0x030B0000", "cp311"

# Fused multiply-add is written out where it is wanted. Left to the compiler, it would round overlaps differently on
# each instruction set.
CXX_FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno"]
NVCC_FLAGS = ["-std=c++17", "-O3", "--fmad=false", "--threads=0", "-Xcompiler=-fPIC,-fvisibility=hidden"]
LANES = {"portable": 4} | ({"avx2": 8, "avx512": 16} if platform.machine() == "x86_64" else {})


def extensions() -> dict[str, Callable[[], Path]]:
    """What builds each extension that this machine has a compiler for. One that CXX names must be there."""
    has_compiler = sys.platform != "win32" and (os.environ.get("CXX") or shutil.which(cxx()[0]))
    if not has_compiler or os.environ.get("UPSNET_COMPILE") == "0":
        return {}
    nvcc = find_nvcc()
    return {"_cpu": cpu_extension} | ({"_cuda": partial(cuda_extension, nvcc)} if nvcc else {})


def cpu_extension(flags: Sequence[str] = ("-O3",)) -> Path:
    headers = sources("lib/common/*", "lib/cpu/*.h")
    jobs = [
        partial(cxx_object, "lib/cpu/kernels.cpp", [*flags, f"-DUPSNET_ISA={name}", f"-DUPSNET_LANES={lanes}"], headers)
        for name, lanes in LANES.items()
    ]
    jobs += [partial(cxx_object, "lib/cpu/dispatch.cpp", flags, headers), partial(binding, "cpu")]
    try:
        return link("_cpu", in_parallel(jobs), flags)
    except BuildError as error:
        raise BuildError(
            f"{error}\nupsnet's CPU kernels did not compile. They need a C++17 compiler (CXX names one) and Python's "
            "headers (python3-dev). To install without them, set UPSNET_COMPILE=0: torch then does their work, slowly."
        ) from error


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
    includes = [f"-I{folder}" for folder in ("lib", sysconfig.get_path("include"), sysconfig.get_path("platinclude"))]
    flags = ["-O1", "-DNDEBUG", STABLE_ABI, *includes]
    return cxx_object(generated, flags, sources("lib/common/*", f"lib/{device}/kernels.h"))


def link(name: str, objects: Sequence[Path], flags: Sequence[str]) -> Path:
    shared = ["-bundle", "-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-shared"]
    return _make(name + SUFFIX, [*cxx(), *shared, *flags, *map(str, objects), "-ldl"], objects)


def in_parallel(jobs: Sequence[Callable[[], Path]]) -> list[Path]:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda job: job(), jobs))


def install(built: Path, target: Path) -> None:
    """Replace `target` in one step: a running process may have the old file mapped."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        os.replace(shutil.copy(built, folder), target)
    # Python prefers a build for its own version, as earlier releases made them.
    for stale in target.parent.glob(target.name.replace(SUFFIX, ".cpython-*.so")):
        stale.unlink()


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


if __name__ == "__main__":
    if not (builders := extensions()):
        print("No kernels are built: there is no C++ compiler, or UPSNET_COMPILE is 0.", file=sys.stderr)
    try:
        for name, build in builders.items():
            install(build(), ROOT / "upsnet" / "nms" / f"{name}{SUFFIX}")
    except BuildError as error:
        sys.exit(str(error))
