"""`make sanitize`: the operators' tests on kernels built with AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import subprocess
import sys

from lib import compile as build
from tests import emulation


def library(name):
    return subprocess.check_output([*build.cxx(), f"-print-file-name={name}"], text=True).strip()


if __name__ == "__main__":
    assert emulation.SANITIZED, "set UPSNET_SANITIZE=1"
    build.in_parallel([emulation.build_emulated, lambda: build.cpu_extension(emulation.SANITIZER_FLAGS)])
    environment = os.environ | {
        # Python is not built with the sanitizer, which must load first, and needs libstdc++ to follow exceptions.
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        # Python never frees some memory, and the CUDA driver maps addresses that the sanitizer would reserve.
        "ASAN_OPTIONS": "detect_leaks=0:protect_shadow_gap=0:detect_stack_use_after_return=0:malloc_context_size=0",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
    # A report goes straight to the terminal: the process ends with it, and pytest's capture would be lost.
    os.execve(sys.executable, [sys.executable, "-m", "pytest", "--capture=sys", *sys.argv[1:]], environment)
