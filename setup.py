"""The package and its kernels. Everything else is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import find_packages, setup

sys.path.insert(0, str(Path(__file__).parent))
from lib.distribution import setup_arguments

setup(packages=find_packages(include=["upsnet", "upsnet.*"]), **setup_arguments(with_cuda=True))
