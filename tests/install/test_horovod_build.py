import os
import platform
import re
import subprocess
import sys

import pytest

from lib import compile as kernels
from lib.toolkit import BuildError, find_nvcc
from tools.install_horovod import build_environment, cache_key, cmake_options, find_build, gpu_warning

# What matters of Horovod's own CMakeLists.txt, around a source that needs C++20.
PROJECT = """\
cmake_minimum_required(VERSION 3.13)
find_program(CCACHE_PROGRAM ccache)
if(CCACHE_PROGRAM)
    set(CMAKE_CXX_COMPILER_LAUNCHER "${CCACHE_PROGRAM}")
endif()
project(horovod CXX)
set(CMAKE_CXX_STANDARD 14)
add_library(extension SHARED extension.cc)
target_link_libraries(extension ${NCCL_LIBRARY})
"""


@pytest.mark.parametrize("place", ["CUDA_HOME", "a wrapper on the PATH", "the default folder"])
def test_both_builds_find_the_same_toolkit(machine, monkeypatch, tmp_path, place):
    home = machine.toolkit()
    if place != "the default folder":
        home = machine.toolkit("opt/cuda")
        machine.script("bin/nvcc", f'exec {home}/bin/nvcc "$@"')
    if place == "CUDA_HOME":
        monkeypatch.setenv("CUDA_HOME", str(home := machine.toolkit("modules/cuda")))
    assert str(home) in subprocess.getoutput(f"{kernels.find_nvcc()} --dryrun")
    environment = build_environment(find_build(), tmp_path)
    assert environment["CUDA_HOME"] == environment["HOROVOD_CUDA_HOME"] == str(home)


@pytest.mark.parametrize(
    ("home", "libraries"),
    [
        ("env/lib/python3/site-packages/nvidia/nccl", "lib"),
        ("env", "lib"),
        ("modules/nccl", "lib"),
        ("usr/local/cuda", "lib64"),
        ("usr", f"lib/{platform.machine()}-linux-gnu"),
    ],
    ids=["pip", "conda", "NCCL_HOME", "toolkit", "system"],
)
def test_nccl_is_found_and_the_systems_comes_last(machine, monkeypatch, tmp_path, home, libraries):
    machine.toolkit()
    machine.nccl("usr", f"lib/{platform.machine()}-linux-gnu")
    library = machine.nccl(home, libraries)
    monkeypatch.setenv("NCCL_HOME", str(machine.root / "modules/nccl"))
    build = find_build()
    assert cmake_options(build, tmp_path)["NCCL_LIBRARY"] == library
    assert build_environment(build, tmp_path)["HOROVOD_GPU_OPERATIONS"] == "NCCL"
    assert gpu_warning(build) is None


@pytest.mark.parametrize(
    ("asked", "ours", "horovods"),
    [
        ("", "75,80,86,90", "75,80,90"),
        ("5.2 8.6 9.0 10.0 12.0+PTX", "86,90", "86,90"),
        ("Ampere", "80,86", "80,86"),
    ],
)
def test_architectures_that_nvcc_lacks_are_left_out(machine, monkeypatch, tmp_path, asked, ours, horovods):
    machine.toolkit()
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", asked)
    assert ",".join(re.findall(r"sm_(\d+)", " ".join(kernels.architecture_flags(find_nvcc())))) == ours
    assert build_environment(find_build(), tmp_path)["HOROVOD_BUILD_CUDA_CC_LIST"] == horovods


def test_with_no_architecture_left_the_choices_are_named(machine, monkeypatch):
    machine.toolkit()
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "12.0")
    with pytest.raises(BuildError, match=r"builds for: 7\.0 7\.5 8\.0 8\.6 9\.0"):
        cache_key(find_build())


def test_without_a_toolkit_it_builds_for_the_cpu_and_says_the_way_on(machine, tmp_path):
    (machine.root / "usr/local/cuda/lib64").mkdir(parents=True)  # as in NVIDIA's runtime containers
    machine.nccl("usr")
    build = find_build()
    assert "HOROVOD_GPU_OPERATIONS" not in build_environment(build, tmp_path)
    assert re.search(r"CANNOT TRAIN ON A GPU.*upsnet train --devices N.*torchrun.*CUDA_HOME", gpu_warning(build))

    python = cmake_options(build, tmp_path)["PYTHON_EXECUTABLE:FILEPATH"]
    probe = "import torch; from torch.utils.cpp_extension import CUDA_HOME; print(CUDA_HOME is not None)"
    assert subprocess.check_output([python, "-c", probe], text=True) == "False\n"
    assert subprocess.check_output([python, "-c", "import sys; print(sys.executable)"], text=True).strip() == (
        sys.executable
    )


def test_a_toolkit_without_nccl_is_called_slow(machine):
    machine.toolkit()
    assert re.search(r"slowly.*--devices N.*NCCL_HOME", gpu_warning(find_build()))


def test_a_torch_for_the_cpu_gets_no_cuda_and_no_warning(machine):
    machine.toolkit()
    machine.nccl("usr")
    machine.activate("cpu", cuda=None)
    assert (find_build().parts, gpu_warning(find_build())) == ("Gloo", None)


def test_equal_environments_share_a_wheel_and_others_do_not(machine):
    keys = [cache_key(find_build())]
    machine.toolkit()
    keys.append(cache_key(find_build()))
    machine.nccl(machine.packages / "nvidia/nccl")
    keys.append(cache_key(find_build()))
    assert len(set(keys)) == 3
    machine.activate("another/clone/.venv")
    machine.nccl(machine.packages / "nvidia/nccl")
    assert cache_key(find_build()) == keys[-1]


def test_cmake_builds_beside_ccache_with_a_lasting_runpath(cmake, machine, monkeypatch, tmp_path):
    cuda, library = machine.toolkit(), machine.nccl(machine.packages / "nvidia/nccl")
    machine.script("bin/ccache", 'exec "$@"')
    machine.script("bin/mpirun", "echo Some MPI 1.0")
    machine.script("bin/mpicxx", f"echo g++ -I/include -L{machine.root}/mpi/lib -L/gone/lib -lmpi")
    (machine.root / "mpi/lib").mkdir(parents=True)
    monkeypatch.setenv("PATH", f"{machine.bin}{os.pathsep}{machine.system_path}")
    monkeypatch.setenv("CUDA_HOME", str(cuda))
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    (tmp_path / "extension.cc").write_text("template <class T> concept Any = true;")
    subprocess.run(["c++", "-shared", "-Wl,-soname,libnccl.so.2", "-x", "c++", os.devnull, "-o", library], check=True)

    (scratch := tmp_path / "scratch folder").mkdir()
    environment = build_environment(find_build(), scratch)
    for arguments in ([tmp_path], ["--build", "."]):
        subprocess.run([environment["HOROVOD_CMAKE"], *arguments], cwd=scratch, env=environment, check=True)

    dynamic = subprocess.check_output(["readelf", "-d", scratch / "libextension.so"], text=True)
    assert re.search(r"PATH.*\[(.*)\]", dynamic)[1].split(":") == [
        "$ORIGIN/../../torch/lib",
        "$ORIGIN/../../nvidia/nccl/lib",
        f"{cuda}/lib64",
        f"{machine.root}/mpi/lib",
    ]
