import os
import subprocess
import sys

import pytest
import torch

import upsnet
from tests.training.jobs import DRIVER, ENGINES, ENVIRONMENT, TINY, Workplace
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

        def make(engine="horovod"):
            made.append(Workplace(tmp_path_factory.mktemp("job"), scenes, server, engine))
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


@pytest.fixture(params=ENGINES)
def ranks_place(new_workplace, request):
    """A workplace for several ranks, with each engine."""
    return new_workplace(request.param)


@pytest.fixture
def engine_place(new_workplace, engine):
    """A workplace with the test's parameter `engine`. Behaviour that both engines share takes turns between them."""
    return new_workplace(engine)


@pytest.fixture
def torch_place(new_workplace):
    return new_workplace("torch")


@pytest.fixture
def train(scenes, tmp_path, monkeypatch):
    """`upsnet.train` of the tiny model into `run`, in this process and a folder of its own."""
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)

    def train(*settings, callbacks=(), cfg=TINY):
        return upsnet.train(cfg, [f"data.root={scenes}", "output=run", "train.final_eval=false", *settings], callbacks)

    yield train
    torch.set_num_threads(threads)
