"""Installs as users make them, with no compiler on the path. They download packages."""

import json
import os
import shutil
import site
import subprocess
import venv
import zipfile
from pathlib import Path

import pytest

from tests.install.serving import served

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
SCENES = ROOT / "tests/release/0.1.0/scenes"
IMAGE = SCENES / "val/val_00000.jpg"
TRAINED = ROOT / "tests/release/0.1.0/finished/model.safetensors"


class Environment:
    """With `borrow`, it also sees the packages of the tests' own environment, which saves fetching torch."""

    def __init__(self, folder, borrow):
        venv.create(folder, with_pip=True)
        self.folder, self.packages = folder, next(folder.glob("lib/*/site-packages"))
        variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "CXX")}
        self.options = {"cwd": folder, "env": variables | {"PATH": str(folder / "bin")}}
        self.borrowed = "\n".join(site.getsitepackages()) * borrow

    def install(self, *arguments):
        self.run("pip", "install", *["--no-deps"] * bool(self.borrowed), *arguments)
        (self.packages / "borrowed.pth").write_text(self.borrowed)

    def run(self, *command, code=0):
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **self.options)
        assert result.returncode == code, result.stdout
        return " ".join(result.stdout.split())

    def predicts_and_serves(self, weights):
        self.run("upsnet", "predict", "--weights", weights, "--output", "out", IMAGE, "test.scale=1", "test.tile=48")
        assert json.loads((self.folder / "out/panoptic.json").read_text())["annotations"][0]["segments_info"]
        assert served(["upsnet", "serve", "--weights", weights], IMAGE, **self.options)["segments"]

    def size(self):
        return sum(path.lstat().st_size for path in self.folder.rglob("*"))


def built(target, pattern):
    for earlier in ROOT.glob(pattern):
        earlier.unlink()
    subprocess.run(["make", target], cwd=ROOT, check=True)
    (wheel,) = ROOT.glob(pattern)
    assert "-cp311-abi3-manylinux" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        libraries = {name for name in archive.namelist() if ".so" in name}
    assert libraries - {"upsnet/nms/_cuda.abi3.so"} == {"upsnet/nms/_cpu.abi3.so"}  # and so no OpenMP library
    return wheel


@pytest.mark.parametrize("source", ["wheel", "checkout"])
def test_the_trainer(tmp_path, source):
    pytest.importorskip("fastapi")
    fresh = Environment(tmp_path, borrow=True)
    fresh.install(built("wheel", "dist/*.whl") if source == "wheel" else ROOT)
    assert ("CPU kernels not built" in fresh.run("upsnet", "doctor")) == (source == "checkout")
    assert (fresh.packages / "upsnet/experiments/small.yaml").is_file()
    fresh.run("upsnet", "train", "--cfg", ROOT / "tests/tiny.yaml", f"data.root={SCENES}", "output=run")
    assert (tmp_path / "run/report.html").is_file()
    fresh.predicts_and_serves(TRAINED)


@pytest.mark.parametrize("source", ["wheel", "checkout"])
def test_the_deployment(tmp_path, source):
    pytest.importorskip("onnx")
    from upsnet.cli import main

    weights, exported = shutil.copy(TRAINED, tmp_path), tmp_path / "model.onnx"
    assert main(["export", "--weights", weights, "--output", str(exported), f"data.root={SCENES}"]) == 0
    fresh = Environment(tmp_path / "environment", borrow=False)
    before = fresh.size()
    fresh.install("--no-compile", built("deploy-wheel", "dist/deploy/*.whl") if source == "wheel" else ROOT / "deploy")
    assert fresh.size() - before < 400e6
    assert not list(fresh.packages.glob("torch*"))
    assert ("CPU kernels not built" in fresh.run("upsnet", "doctor")) == (source == "checkout")
    fresh.predicts_and_serves(exported)
    assert "This needs `torch`" in fresh.run("upsnet", "train", "--cfg", "small", f"data.root={SCENES}", code=2)
