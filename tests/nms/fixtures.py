"""Fixtures that run a test once on each implementation of an operator. Each gives the device for the inputs."""

import zlib
from contextlib import contextmanager

import pytest
import torch

from tests import emulation
from upsnet.model.precision import with_tf32
from upsnet.nms import backends

CPU = torch.device("cpu")
# The sanitizers are there for our own code.
OTHERS = [] if emulation.SANITIZED else ["torch", *(["cuda"] if torch.cuda.is_available() else [])]
IMPLEMENTATIONS = [*backends.cpu.instruction_sets(), "emulated", *OTHERS]
needs_gpu = pytest.mark.skipif("cuda" not in OTHERS, reason="needs a GPU")


@contextmanager
def using(instruction_set):
    with pytest.MonkeyPatch.context() as patch:
        if emulation.SANITIZED:
            patch.setattr(backends, "cpu", emulation.sanitized_cpu_kernels())
        patch.setattr(backends, "box_kernels", lambda device: backends.cpu)
        backends.cpu.use_instruction_set(instruction_set)
        yield
        backends.cpu.use_instruction_set(backends.cpu.instruction_sets()[0])


@pytest.fixture
def seeded(request):
    """Each test has its own fixed seed."""
    seed = zlib.crc32(request.node.name.encode())
    torch.manual_seed(seed)
    return seed


@pytest.fixture
def dirty_memory(monkeypatch):
    """Fills what `empty` returns with NaN or set bits, so that reading it, or leaving it unwritten, shows."""

    def dirtied(allocate):
        def allocate_dirty(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            with torch.no_grad():
                return tensor.fill_(torch.nan if tensor.is_floating_point() else -1)

        return allocate_dirty

    for owner, name in [(torch, "empty"), (torch.Tensor, "new_empty"), (torch.Tensor, "new_empty_strided")]:
        monkeypatch.setattr(owner, name, dirtied(getattr(owner, name)))


@pytest.fixture(params=IMPLEMENTATIONS)
def box_device(request, monkeypatch, seeded, dirty_memory):
    """For NMS and proposals."""
    if request.param == "cuda":
        device = torch.device("cuda", 0)
        assert backends.box_kernels(device), backends.cuda_fault(device)
        yield device
    elif request.param == "emulated":
        kernels = emulation.emulated_kernels()
        kernels.controls.set_thread_order(seeded % 4)
        monkeypatch.setattr(backends, "box_kernels", lambda device: kernels)
        yield CPU
    elif request.param == "torch":
        monkeypatch.setattr(backends, "box_kernels", lambda device: None)
        yield torch.device("cuda" if torch.cuda.is_available() else "cpu")
    else:
        with using(request.param):
            yield CPU


@pytest.fixture(params=IMPLEMENTATIONS)
def device(request, seeded, dirty_memory):
    """For the other operators."""
    with running_on(request.param, seeded) as device:
        yield device


@contextmanager
def running_on(implementation, seed):
    """On a card, our kernels are tested whether or not they are the faster."""
    if implementation == "cuda":
        device = torch.device("cuda", 0)
        with with_tf32(False, device), backends.gpu_branch(backends.box_kernels(device)):
            assert backends.forced_kernels(), backends.cuda_fault(device)
            yield device
    elif implementation == "emulated":
        kernels = emulation.emulated_kernels()
        kernels.controls.set_thread_order(seed % 4)
        with backends.gpu_branch(kernels):
            yield CPU
    elif implementation == "torch":
        device = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
        with with_tf32(False, device), backends.gpu_branch():
            yield device
    else:
        with using(implementation):
            yield CPU


@pytest.fixture(params=backends.cpu.instruction_sets())
def instruction_set(request, seeded, dirty_memory):
    with using(request.param):
        yield


@pytest.fixture
def cpu_kernels(seeded, dirty_memory):
    """For what only the CPU kernels promise."""
    with using(backends.cpu.instruction_sets()[0]):
        yield


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
