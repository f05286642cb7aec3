import os
import subprocess
import sys

import pytest

from tests.training.jobs import DRIVER, ENVIRONMENT, Workplace
from upsnet.data.scenes import write_scenes


@pytest.fixture(scope="package")
def scenes(tmp_path_factory):
    root = tmp_path_factory.mktemp("scenes")
    write_scenes(root, train=12, val=3, size=64)
    return root


@pytest.fixture(scope="package")
def new_workplace(scenes, tmp_path_factory, private_index_cache):
    command, made = [sys.executable, DRIVER, "--serve"], []
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, env=os.environ | ENVIRONMENT) as server:

        def make():
            made.append(Workplace(tmp_path_factory.mktemp("job"), scenes, server))
            return made[-1]

        make.made = made
        yield make


@pytest.fixture(autouse=True)
def no_job_outlives_its_test(request):
    yield
    if "new_workplace" in request.fixturenames:
        for workplace in request.getfixturevalue("new_workplace").made:
            while workplace.jobs:
                workplace.jobs.pop().kill()


@pytest.fixture
def place(new_workplace):
    return new_workplace()
