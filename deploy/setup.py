"""The same package as ../setup.py builds, with only the dependencies that running and serving an ONNX file needs.

It is a distribution of its own because an extra can add a dependency, but cannot take torch away.
"""

import re
import sys
import tomllib
from pathlib import Path

from setuptools import setup

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
from lib.distribution import setup_arguments  # noqa: E402
from upsnet import __version__  # noqa: E402
from upsnet.errors import NOT_DEPLOYED  # noqa: E402

project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
required = {re.split(r"[^\w-]", line)[0]: line for line in project["dependencies"]}
extras = project["optional-dependencies"]
codecs = required.pop("imagecodecs")  # 80 MB

setup(
    version=__version__,
    packages=["upsnet"],
    package_dir={"upsnet": "../upsnet"},
    install_requires=[line for name, line in required.items() if name not in NOT_DEPLOYED]
    + extras["onnx"]
    + extras["serve"],
    extras_require={"tiff": [codecs]},
    **setup_arguments(with_cuda=False),
)
