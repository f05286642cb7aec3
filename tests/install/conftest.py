"""A made-up machine, on which each test installs what its case has."""

import os
import shutil
import sys
import sysconfig

import pytest

from lib import toolkit
from tools import install_horovod

SETTINGS = ["CUDA_HOME", "UPSNET_CUDA", "TORCH_CUDA_ARCH_LIST", "HOROVOD_CMAKE", "HOROVOD_NCCL_HOME", "NCCL_HOME"]


class Machine:
    def __init__(self, root, monkeypatch):
        self.root, self.patch, self.bin = root, monkeypatch, root / "bin"
        self.bin.mkdir()
        self.system_path = os.environ["PATH"]
        for name in (*SETTINGS, "NCCL_ROOT"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("PATH", str(self.bin))
        monkeypatch.setattr(toolkit, "DEFAULT_HOME", str(root / "usr/local/cuda"))
        monkeypatch.setattr(install_horovod, "SYSTEM_PREFIXES", [root / "usr"])
        monkeypatch.setattr(install_horovod, "package_folders", lambda name: list(self.packages.glob(name)))
        monkeypatch.setattr(sys, "base_prefix", str(root / "python"))
        self.activate("env")

    def activate(self, name, cuda="13.0"):
        """Make and enter an environment that has torch."""
        self.packages = self.root / name / "lib/python3/site-packages"
        (self.packages / "torch/lib").mkdir(parents=True)
        (self.packages / "torch/version.py").write_text(f"__version__ = '2.14.1'\ncuda = {cuda!r}")
        self.patch.setattr(sys, "prefix", str(self.root / name))
        self.patch.setattr(sysconfig, "get_path", lambda name: str(self.packages))

    def script(self, path, *lines):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        return install_horovod.write_script(self.root / path, *lines)

    def toolkit(self, home="usr/local/cuda", offered="sm_70 sm_75 sm_80 sm_86 sm_90"):
        answers = f"--dryrun) echo '#$ _HERE_={self.root / home}/bin' >&2;; --list-gpu-code) echo {offered};;"
        self.script(f"{home}/bin/nvcc", f'case "$1" in {answers} *) echo release 12.4;; esac')
        (self.root / home / "lib64").mkdir()
        return self.root / home

    def nccl(self, home, libraries="lib"):
        for name in ("include/nccl.h", f"{libraries}/libnccl.so.2"):
            (self.root / home / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / home / name).touch()
        return self.root / home / libraries / "libnccl.so.2"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path.resolve(), monkeypatch)


@pytest.fixture
def cmake():
    if not shutil.which("cmake"):
        pytest.skip("CMake is not installed")
