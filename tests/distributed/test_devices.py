"""What a user is told about GPUs that would not work. The driver and the cards are mocks."""

import ctypes
import logging
from types import SimpleNamespace

import pytest
import torch

from upsnet.distributed import devices, horovod_engine
from upsnet.distributed.devices import Placement, check_placements, choose_device, unusable_gpu
from upsnet.distributed.launcher import Launcher
from upsnet.errors import InputError


@pytest.fixture
def host(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def host(*, built_for="13.0", driver=13000, init_error=0, seen=0, card=(9, 0), libraries=("libcuda.so.1",)):
        def load(name):
            if name not in libraries:
                raise OSError(name)
            return SimpleNamespace(
                cuInit=lambda _: init_error, cuDriverGetVersion=lambda out: setattr(out._obj, "value", driver)
            )

        def run_a_kernel(device):
            if card < (7, 5):
                raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nSearch for")

        monkeypatch.setattr(ctypes, "CDLL", load)
        monkeypatch.setattr(devices, "_run_a_kernel", run_a_kernel)
        monkeypatch.setattr(torch.version, "cuda", built_for)
        answers = {
            "is_available": seen > 0,
            "device_count": seen,
            "get_device_capability": card,
            "get_device_name": "card",
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)

    return host


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"driver": 12040}, r"needs CUDA 13\.0, and the driver runs 12\.4 at most\. Install the cu126 build"),
        ({"built_for": None}, "built for the CPU alone. Install the cu130 build"),
        ({"init_error": 802}, r"does not start \(error 802\)"),
        ({"seen": 1, "card": (7, 0)}, r"\(sm_70\).*no kernel image.*Install the cu126 build"),
    ],
    ids=["old driver", "CPU build", "broken driver", "V100"],
)
def test_a_gpu_that_torch_cannot_use_is_refused(host, machine, message):
    host(**machine)
    with pytest.raises(InputError, match=f"{message}.*CUDA_VISIBLE_DEVICES=") as refusal:
        choose_device()
    assert unusable_gpu() == str(refusal.value)
    assert choose_device(asked="cpu").type == "cpu"


@pytest.mark.parametrize("machine", [{"libraries": ()}, {"init_error": 100}, {"init_error": 34}])
def test_a_host_without_a_card_takes_the_cpu(host, machine):
    host(**machine)
    assert choose_device().type == "cpu" and unusable_gpu() is None


def test_hiding_the_gpus_asks_for_the_cpu(host, monkeypatch):
    host(driver=12040)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device().type == "cpu"


def test_each_rank_takes_its_own_gpu(host):
    host(seen=8)
    assert [choose_device(rank, 8).index for rank in range(8)] == list(range(8))
    with pytest.raises(InputError, match=r"16 ranks .* 8 GPU.*-H first:8,second:8"):
        choose_device(0, 16)
    with pytest.raises(InputError, match="no device `cuda:8`"):
        choose_device(asked="cuda:8")


def test_ranks_compare_their_devices():
    check_placements([Placement("a", None)] * 3)
    check_placements([Placement("a", "1"), Placement("a", "2"), Placement("b", "3")])
    with pytest.raises(InputError, match="Ranks 0 and 2 share the GPU 1 on a"):
        check_placements([Placement("a", "1"), Placement("a", "2"), Placement("a", "1")])
    with pytest.raises(InputError, match="Rank 1 has no GPU on b"):
        check_placements([Placement("a", "1"), Placement("b", None), Placement("b", None)])


def horovod(monkeypatch, cuda, nccl):
    built = SimpleNamespace(cuda_built=lambda: cuda, nccl_built=lambda: nccl, is_initialized=lambda: False)
    monkeypatch.setattr(horovod_engine, "_import_horovod", lambda _: built)
    return horovod_engine.HorovodEngine(Launcher("gloo", 2), owns_process=True)


@pytest.mark.parametrize(("cuda", "message"), [(False, "without a CUDA toolkit"), (True, "`libcuda.so`")])
def test_a_horovod_that_cannot_take_a_gpu_names_the_other_engine(host, monkeypatch, cuda, message):
    host(seen=2)
    with pytest.raises(InputError, match=f"{message}.*--devices N"):
        horovod(monkeypatch, cuda, nccl=cuda).use_gpu(torch.device("cuda:0"))


@pytest.mark.parametrize("nccl", [False, True])
def test_a_horovod_without_nccl_is_called_slow(host, monkeypatch, caplog, nccl):
    host(seen=2, libraries=("libcuda.so",))
    with caplog.at_level(logging.WARNING):
        horovod(monkeypatch, True, nccl).use_gpu(torch.device("cuda:0"))
    assert ("no NCCL" in caplog.text) != nccl


@pytest.mark.parametrize(
    ("environment", "kind"),
    [
        ({"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1", "TORCHELASTIC_RUN_ID": "a"}, "torch"),
        ({"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1", "TORCHELASTIC_RUN_ID": "a"}, "torch"),
        ({"HOROVOD_SIZE": "16", "HOROVOD_RANK": "9"}, "gloo"),
        ({}, "torch"),
    ],
)
def test_the_innermost_launcher_counts(monkeypatch, environment, kind):
    for name, value in ({"WORLD_SIZE": "16", "RANK": "9"} | environment).items():
        monkeypatch.setenv(name, value)
    assert Launcher.detect() == Launcher(kind, 16, 9)
