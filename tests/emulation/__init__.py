"""Builds of the kernels that only tests use: lib/cuda/ compiled for the host, and both devices' under sanitizers."""

import ctypes
import importlib.util
import os
from functools import cache, partial

from lib import compile as build

SANITIZED = os.environ.get("UPSNET_SANITIZE") == "1"
SANITIZER_FLAGS = ["-O1", "-g1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
FLAGS = SANITIZER_FLAGS if SANITIZED else ["-O2"]


def build_emulated(edited=None):
    """The real `.cu` sources and Cython binding over the emulation. `edited` is a file that replaces its namesake."""
    headers = build.sources("lib/common/*", "lib/cuda/*h", "tests/emulation/*.h")
    sources = build.sources("lib/cuda/*.cu", "tests/emulation/runtime.cpp")
    flags = [*FLAGS, "-fno-strict-aliasing", "-Itests/emulation", "-Ilib/cuda"]
    jobs = [
        partial(build.cxx_object, edited if edited and edited.name == source.name else source, flags, headers)
        for source in sources
    ]
    return build.link("_cuda", build.in_parallel([*jobs, partial(build.binding, "cuda")]), FLAGS)


def load(path):
    spec = importlib.util.spec_from_file_location(path.name.partition(".")[0], path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_emulated(path):
    """The extension, with runtime.cpp's controls as `.controls`."""
    kernels = load(path)
    kernels.controls = ctypes.CDLL(str(path))
    return kernels


@cache
def emulated_kernels():
    return load_emulated(build_emulated())


@cache
def sanitized_cpu_kernels():
    return load(build.cpu_extension(SANITIZER_FLAGS))
