"""Which kernels a machine builds, and what the built ones depend on."""

import os
import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES

import pytest

from lib import compile as kernels
from lib.toolkit import BuildError
from upsnet import nms

COUNT_THREADS = """
import os, torch
from upsnet.nms import cpu_kernels

def threads():
    return len(os.listdir("/proc/self/task"))

torch.set_num_threads(3)
image, weight, bias, output = (torch.empty(shape) for shape in [(1, 256, 256, 8), (8, 8), (8,), (1, 256, 256, 8)])
before = threads()
cpu_kernels().conv1x1(image, weight, bias, output)
started = threads() - before
torch.ones(1 << 22).exp_()
print(started, threads() - before)
"""


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in ("CXX", "UPSNET_COMPILE"):
        monkeypatch.delenv(name, raising=False)


def test_it_builds_what_there_is_a_compiler_for(machine, monkeypatch):
    assert not kernels.extensions()
    machine.toolkit()
    assert not kernels.extensions()  # nvcc needs the other
    machine.script("bin/c++", "true")
    assert list(kernels.extensions()) == ["_cpu", "_cuda"]
    monkeypatch.setenv("UPSNET_CUDA", "0")
    assert list(kernels.extensions()) == ["_cpu"]
    monkeypatch.setenv("UPSNET_COMPILE", "0")
    assert not kernels.extensions()


@pytest.mark.parametrize(("compiler", "cause"), [("c++", "fatal: no Python.h"), ("absent++", "was not found")])
def test_a_compiler_that_fails_or_is_wrongly_named_is_an_error(machine, monkeypatch, tmp_path, compiler, cause):
    machine.script("bin/c++", '[ "$1" = --version ] || { echo fatal: no Python.h; exit 1; }')
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(kernels, "CACHE", tmp_path / "cache")
    monkeypatch.setattr(kernels, "binding", lambda device: None)
    with pytest.raises(BuildError, match=rf"(?s){cause}.*UPSNET_COMPILE=0"):
        kernels.extensions()["_cpu"]()


def test_no_earlier_build_shadows_a_new_one(tmp_path):
    new, kept = f"_cpu{kernels.SUFFIX}", ["_cpu.pyx", f"_cuda{EXTENSION_SUFFIXES[0]}"]
    for name in (f"_cpu{EXTENSION_SUFFIXES[0]}", "_cpu.cpython-399-x86_64-linux-gnu.so", new, *kept):
        (tmp_path / name).write_text("old")
    (built := tmp_path / "built").write_text("new")
    kernels.install(built, tmp_path / new)
    assert {path.name for path in tmp_path.glob("_*")} == {new, *kept}
    assert (tmp_path / new).read_text() == "new"


def test_damaged_kernels_are_an_error_and_only_missing_ones_are_not(tmp_path, monkeypatch):
    monkeypatch.setattr(nms, "__path__", [str(tmp_path / "empty")])
    monkeypatch.delitem(sys.modules, "upsnet.nms._cpu", raising=False)
    assert nms.cpu_kernels() is None
    (tmp_path / f"_cpu{kernels.SUFFIX}").write_text("damaged")
    monkeypatch.setattr(nms, "__path__", [str(tmp_path)])
    with pytest.raises(ImportError, match="CPU kernels do not load"):
        nms.cpu_kernels()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_kernels_run_on_torchs_own_threads():
    environment = os.environ | {"OMP_NUM_THREADS": "3", "MKL_DYNAMIC": "false"}
    counts = subprocess.check_output([sys.executable, "-c", COUNT_THREADS], cwd=kernels.ROOT, env=environment)
    assert counts.split() == [b"2", b"2"]
