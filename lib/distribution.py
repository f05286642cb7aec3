"""What setup.py and deploy/setup.py share: the package, its experiments, and the kernels that can be built here."""

import shutil
from pathlib import Path
from typing import Any

from setuptools import Extension
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError

from lib import compile as kernels


class CopyPackage(build_py):
    def run(self) -> None:
        """Copy the package afresh, or what an earlier build left in the folder would be shipped too."""
        if self.editable_mode:
            return
        target = Path(self.build_lib, "upsnet")
        if target.exists():
            shutil.rmtree(target)
        built = shutil.ignore_patterns("*.so", "__pycache__", ".*")
        shutil.copytree(kernels.ROOT / "upsnet", target, ignore=built)
        shutil.copytree(kernels.ROOT / "experiments", target / "experiments", ignore=built)


class BuildKernels(build_ext):
    def build_extension(self, extension: Extension) -> None:
        try:
            built = kernels.extensions()[extension.name.rpartition(".")[2]]()
        except kernels.BuildError as error:
            raise CompileError(str(error)) from error
        kernels.install(built, Path(self.get_ext_fullpath(extension.name)))

    def copy_file(self, source: Any, target: Any, *_: Any, **__: Any) -> tuple[Any, bool]:
        """How an editable install puts an extension into the checkout."""
        kernels.install(Path(source), Path(target))
        return target, True


def setup_arguments(with_cuda: bool) -> dict[str, Any]:
    names = [name for name in kernels.extensions() if with_cuda or name != "_cuda"]
    return {
        "ext_modules": [Extension(f"upsnet.nms.{name}", sources=[], py_limited_api=True) for name in names],
        "cmdclass": {"build_ext": BuildKernels, "build_py": CopyPackage},
        "options": {"bdist_wheel": {"py_limited_api": kernels.PYTHON_TAG}},
    }
