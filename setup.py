"""The native extensions and the shipped experiments. Everything else is in pyproject.toml."""

import sys
from pathlib import Path
from typing import Any

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError

sys.path.insert(0, str(Path(__file__).parent))
from lib import compile as kernels

NVCC = kernels.find_nvcc()


class BuildKernels(build_ext):
    def build_extension(self, extension: Extension) -> None:
        try:
            built = (
                kernels.cuda_extension(NVCC) if NVCC and extension.name.endswith("_cuda") else kernels.cpu_extension()
            )
        except kernels.BuildError as error:
            raise CompileError(str(error)) from error
        kernels.install(built, Path(self.get_ext_fullpath(extension.name)))

    def copy_file(self, source: Any, target: Any, *_: Any, **__: Any) -> tuple[Any, bool]:
        """How an editable install puts an extension into the checkout."""
        kernels.install(Path(source), Path(target))
        return target, True


class BuildWithExperiments(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            self.copy_tree("experiments", str(Path(self.build_lib, "upsnet", "experiments")))


setup(
    packages=find_packages(include=["upsnet", "upsnet.*"]),
    ext_modules=[Extension(f"upsnet.nms.{name}", sources=[]) for name in ["_cpu", *(["_cuda"] if NVCC else [])]],
    cmdclass={"build_ext": BuildKernels, "build_py": BuildWithExperiments},
)
