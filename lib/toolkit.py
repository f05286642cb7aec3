"""Finds the CUDA toolkit and the architectures to build for, for both our kernels and Horovod."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

DEFAULT_HOME = "/usr/local/cuda"
OLDEST_ARCHITECTURE = 75
_NAMED_ARCHITECTURES = {"Turing": "7.5", "Ampere": "8.0 8.6", "Ada": "8.9", "Hopper": "9.0", "Blackwell": "10.0 12.0"}


class BuildError(Exception):
    """A compiler is missing or failed. The message holds its output."""


def find_nvcc() -> str | None:
    """The nvcc under `CUDA_HOME`, on the `PATH` or in the default place, in that order. `UPSNET_CUDA=0` hides it."""
    if os.environ.get("UPSNET_CUDA") == "0":
        return None
    home = os.environ.get("CUDA_HOME")
    candidates = [*([f"{home}/bin/nvcc"] if home else []), "nvcc", f"{DEFAULT_HOME}/bin/nvcc"]
    return next(filter(None, map(shutil.which, candidates)), None)


def toolkit_home(nvcc: str) -> Path:
    """The folder whose `bin/` holds the real compiler. We ask nvcc, since it may be a wrapper script."""
    here = re.search(r"#\$ _HERE_=(.*)", output_of([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull]))
    return (Path(here[1]) if here else Path(nvcc).resolve().parent).resolve().parent


def architectures(nvcc: str) -> list[int]:
    """The compute capabilities to build for, such as 80: those of `TORCH_CUDA_ARCH_LIST`, or else all current ones."""
    offered = {int(number) for number in re.findall(r"sm_(\d+)\b", output_of([nvcc, "--list-gpu-code"]))}
    return choose_architectures(offered, os.environ.get("TORCH_CUDA_ARCH_LIST", ""))


def choose_architectures(offered: set[int], wanted: str) -> list[int]:
    """`wanted` is as torch reads it, like `8.0;9.0+PTX` or `Ampere`. Containers list more than a toolkit may offer."""
    numbers = re.sub("|".join(_NAMED_ARCHITECTURES), lambda name: _NAMED_ARCHITECTURES[name[0]], wanted)
    if wanted.strip():
        chosen = offered & {int(major + minor) for major, minor in re.findall(r"(\d+)\.(\d)", numbers)}
    else:
        chosen = {number for number in offered if number >= OLDEST_ARCHITECTURE}
    if not chosen:
        choices = " ".join(f"{number / 10}" for number in sorted(offered))
        raise BuildError(f"TORCH_CUDA_ARCH_LIST is `{wanted}`, and this nvcc builds for: {choices}. Name one of those.")
    return sorted(chosen)


def output_of(command: list[str], cwd: Path | None = None) -> str:
    """What a compiler prints on both streams."""
    try:
        result = subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    except FileNotFoundError as error:
        raise BuildError(f"`{command[0]}` was not found. Install a C++17 compiler, or name one in CXX.") from error
    if result.returncode != 0:
        raise BuildError(f"{shlex.join(command)}\n{result.stdout}")
    return result.stdout
