import re
import sys

import pytest
import torch

from tests.nms.test_backends import card  # noqa: F401
from upsnet import doctor
from upsnet.cli import main


@pytest.fixture
def horovod(monkeypatch):
    """Pretends that Horovod is installed, and that importing it runs the given code."""
    monkeypatch.setattr(doctor, "_installed", lambda package: "1.0")
    return lambda code: monkeypatch.setattr(doctor, "_HOROVOD_PROBE", code)


@pytest.mark.usefixtures("card")
def test_it_shows_each_card_and_both_engines(horovod, capsys):
    horovod("print('CUDA yes')")
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    for fact in [torch.__version__, "sm_75, sm_80", "Pretended H100", "self-check passed", "1.0: CUDA yes\n"]:
        assert fact in report
    for name, precision in [
        ("deform_conv", "bfloat16"),
        ("roi_align", "float16"),
        ("deform_conv", "tf32"),
        ("cross_entropy", "float32"),
        ("fusion", "float32"),
    ]:
        assert re.search(rf"{name} +ours in {precision}: 1 ms, against 2 for torch", report)
    assert "torch.distributed  Gloo yes" in report


def test_kernels_that_fail_on_a_card_are_a_fault(card, horovod, capsys):  # noqa: F811
    horovod("print('CUDA yes')")
    card.controls.fail_call(1, 209)
    assert main(["doctor"]) == 1
    assert "TORCH_CUDA_ARCH_LIST=9.0" in capsys.readouterr().out


def test_a_wrong_kernel_is_a_fault(card, horovod, monkeypatch, capsys):  # noqa: F811
    horovod("print('CUDA yes')")
    monkeypatch.setattr(card, "cross_entropy", lambda logits, labels, gradient: gradient.zero_().sum())
    assert main(["doctor"]) == 1
    assert re.search(r"cross_entropy +FAULT: torch in float32: .* gives wrong results", capsys.readouterr().out)


def test_a_gpu_that_torch_cannot_use_is_a_fault(horovod, monkeypatch, capsys):
    horovod("print('CUDA yes')")
    monkeypatch.setattr("upsnet.distributed.devices.unusable_gpu", lambda: "the driver is too old")
    assert main(["doctor"]) == 1
    assert "FAULT: the driver is too old" in capsys.readouterr().out


@pytest.mark.usefixtures("card")
def test_a_horovod_without_cuda_beside_a_gpu_gets_the_way_on(horovod, capsys):
    horovod("print('CUDA no')")
    assert main(["doctor"]) == 0
    assert "It cannot train on a GPU: use torch.distributed" in capsys.readouterr().out


def test_it_survives_a_horovod_that_crashes(horovod, capsys):
    horovod("import os; os.kill(os.getpid(), 9)")
    assert main(["doctor"]) == 1
    assert "does not load (exit code -9). Rebuild it with `make horovod`" in capsys.readouterr().out


def test_it_says_what_it_costs_to_have_no_kernels(horovod, monkeypatch, capsys):
    horovod("print('CUDA yes')")
    monkeypatch.setattr("upsnet.nms.backends.cpu", None)
    assert main(["doctor"]) == 0
    assert re.search(r"CPU kernels +not built.* times as long.*make wheel", capsys.readouterr().out)


def test_a_deployment_is_sound_without_torch(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["doctor"]) == 0
    assert "runs only .onnx files" in capsys.readouterr().out
