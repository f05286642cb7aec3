"""The emulation is worth something only if broken kernels fail under it."""

import faulthandler
import itertools
import os
import re
import subprocess

import pytest
import torch

from lib import compile as build
from lib.toolkit import find_nvcc
from tests import emulation
from tests.nms.fixtures import CPU
from upsnet.nms import backends
from upsnet.nms.choice import CHOICES
from upsnet.nms.launch import disagreement
from upsnet.operators import panoptic_argmax  # noqa: F401  (adds the choices)

ORDERS = range(4)
BARRIERS = [
    pytest.param(source, match.span(), id=f"{source.name}-{number}")
    for source in build.sources("lib/cuda/*.cu")
    for number, match in enumerate(re.finditer(r"__syncthreads\(\);", (build.ROOT / source).read_text()))
]


def edited_build(source, old, new):
    """`old` is a span or a text. The copy's path is the same on each run, so that its object file is cached."""
    text = (build.ROOT / source).read_text()
    start, end = old if isinstance(old, tuple) else (text.index(old), text.index(old) + len(old))
    copy = build.CACHE / f"edited-{start}" / os.path.basename(source)
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.write_text(text[:start] + new + text[end:])
    return emulation.load_emulated(emulation.build_emulated(copy))


def passes_its_checks(kernels):
    choices = CHOICES.values()
    return disagreement(kernels, CPU, backends.cpu) is None and all(
        each.is_right(kernels, CPU, torch.float32) for each in choices
    )


def passes_in_every_order(kernels):
    """In a child process, since a broken kernel may crash."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    status = 1
    try:
        faulthandler.disable()
        torch.set_num_threads(1)  # the parent's thread pool does not survive a fork
        for order in ORDERS:
            kernels.controls.set_thread_order(order)
            assert passes_its_checks(kernels)
        status = 0
    finally:
        os._exit(status)


def test_the_real_kernels_pass_in_every_order():
    assert passes_in_every_order(emulation.emulated_kernels())


@pytest.mark.skipif(emulation.SANITIZED, reason="runs without the sanitizers")
@pytest.mark.slow
@pytest.mark.parametrize(("source", "span"), BARRIERS)
def test_removing_any_barrier_is_caught(source, span):
    assert not passes_in_every_order(edited_build(source, span, ""))


@pytest.mark.skipif(emulation.SANITIZED, reason="runs without the sanitizers")
def test_a_vote_that_some_lanes_miss_is_caught():
    kernels = edited_build("lib/cuda/nms.cu", "candidates.put(", "if (place < task.size) candidates.put(")
    with pytest.raises(RuntimeError, match=r"gathering boxes: .* others never reach"):
        disagreement(kernels, CPU, backends.cpu)


@pytest.mark.skipif(emulation.SANITIZED, reason="runs without the sanitizers")
def test_waiting_for_a_block_that_may_not_have_started_is_caught():
    assert not passes_in_every_order(edited_build("lib/cuda/fusion.cu", "atomicAdd(drawn, 1)", "blockIdx.x"))


@pytest.mark.skipif(not emulation.SANITIZED, reason="runs under `make sanitize`")
def test_a_write_one_past_the_end_is_caught(capfd):
    assert not passes_in_every_order(edited_build("lib/cuda/nms.cu", "slot < task.limit", "slot <= task.limit"))
    assert re.search(r"heap-buffer-overflow.*WRITE of size 8", capfd.readouterr().err, re.DOTALL)


def test_every_failed_cuda_call_is_raised():
    kernels = emulation.emulated_kernels()
    for calls in itertools.count():
        kernels.controls.fail_call(calls, 719)
        try:
            passes_its_checks(kernels)
        except RuntimeError as error:
            assert "cudaErrorLaunchFailure" in str(error)
        else:
            break
    assert kernels.controls.fail_call(-1, 0) == 0, f"the failure of call {calls} was ignored"
    assert calls > 30


def test_running_out_of_workspace_raises_torchs_own_error(monkeypatch):
    def refuse(*args, **kwargs):
        raise torch.OutOfMemoryError("no room")

    kernels = emulation.emulated_kernels()
    monkeypatch.setattr(torch, "empty", refuse)
    with pytest.raises(torch.OutOfMemoryError, match="no room"):
        disagreement(kernels, CPU, backends.cpu)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_emulated_sixteen_bit_types_round_as_torchs_do(dtype):
    """Every finite value is read, and halfway between neighbours the sample must be rounded to the even one."""
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    values = values[values.float().abs() < 1e38].sort().values
    input, columns = values.view(1, 1, -1, 1), values.new_empty(len(values) - 1, 1)
    offset = torch.tensor([0, 0.5]).repeat(1, 1, len(columns), 1)
    emulation.emulated_kernels().deform_sample(input, offset, ((1, 1), (1, 1), (0, 0)), 0, columns)
    assert torch.equal(columns[:, 0], ((values[:-1].double() + values[1:].double()) / 2).to(dtype))


@pytest.mark.skipif(emulation.SANITIZED or not find_nvcc(), reason="needs nvcc, and no sanitizer")
@pytest.mark.parametrize("source", build.sources("lib/cuda/*.cu"), ids=str)
def test_no_kernel_spills_registers(source):
    command = [find_nvcc(), *build.NVCC_FLAGS, "-arch=sm_80", "-Xptxas=-v", "-cubin", str(source), "-o", os.devnull]
    report = subprocess.run(command, cwd=build.ROOT, capture_output=True, text=True, check=True).stderr
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}
