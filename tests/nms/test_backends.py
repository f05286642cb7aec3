"""The check on first use, with the emulated kernels standing on a pretended card."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from tests import emulation
from tests.nms.fixtures import CPU
from tests.nms.reference import clustered, greedy_nms
from upsnet.nms import backends, choice, launch, nms

CARD = torch.device("cuda", 0)


@pytest.fixture
def card(monkeypatch, tmp_path):
    """Has CPU tensors take the route of a GPU's. Gives the emulated kernels, installed as the CUDA extension."""
    kernels, choose = emulation.emulated_kernels(), backends.box_kernels
    monkeypatch.setitem(sys.modules, "upsnet.nms._cuda", kernels)
    monkeypatch.setattr(backends, "box_kernels", lambda device: choose(CARD))
    monkeypatch.setattr(backends, "disagreement", lambda tested, _, cpu: launch.disagreement(tested, CPU, cpu))
    monkeypatch.setattr(backends, "on_card", lambda device: nullcontext(CPU))
    monkeypatch.setattr(choice.Choice, "seconds", lambda *_: choice.Times(ours=0.001, torch=0.002))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Pretended H100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setenv("UPSNET_CACHE", str(tmp_path / "cache"))
    for remembering in (choose, choice._decision, backends.warn_once):
        remembering.cache_clear()
    yield kernels
    for remembering in (choose, choice._decision):
        remembering.cache_clear()
    kernels.controls.fail_call(-1, 0)


def warnings_from_use(caplog):
    boxes, scores = clustered(100, seed=0)
    for _ in range(2):
        assert nms(boxes, scores, 0.5).tolist() == greedy_nms(boxes, scores, 0.5)
    return [record.message for record in caplog.records]


def test_sound_kernels_are_used_in_silence(card, caplog):
    assert warnings_from_use(caplog) == []
    assert backends.box_kernels(CARD) is card


def test_missing_kernels(card, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "upsnet.nms._cuda", None)
    (warning,) = warnings_from_use(caplog)
    assert "without its CUDA kernels" in warning and "nvcc on PATH" in warning


@pytest.mark.parametrize(
    ("code", "cause", "remedy"),
    [
        (209, "built for sm_75, sm_80, and this card is sm_90", "TORCH_CUDA_ARCH_LIST=9.0"),
        (35, "driver is older than CUDA 12.8", "Update it"),
    ],
)
def test_kernels_that_do_not_launch(card, caplog, code, cause, remedy):
    card.controls.fail_call(1, code)
    (warning,) = warnings_from_use(caplog)
    assert cause in warning and remedy in warning
    assert backends.box_kernels(CARD) is None


@pytest.mark.parametrize("operator", ["NMS indices", "proposals"])
def test_wrong_kernels(card, monkeypatch, caplog, operator):
    def wrong_nms(boxes, scores, threshold, keep, count):
        card.nms(boxes, scores, threshold + 0.01, keep, count)

    def wrong_proposals(*arguments):
        card.proposals(*arguments)
        arguments[-1][0][1, 150, 2] += 0.01

    wrong = (wrong_nms, card.proposals) if operator == "NMS indices" else (card.nms, wrong_proposals)
    monkeypatch.setitem(sys.modules, "upsnet.nms._cuda", SimpleNamespace(nms=wrong[0], proposals=wrong[1]))
    (warning,) = warnings_from_use(caplog)
    assert f"wrong {operator} on the Pretended H100" in warning


def test_first_use_inside_a_graph_capture_is_explained(card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="once before capturing"):
        nms(*clustered(3), 0.5)


def test_the_check_ignores_torchs_defaults_and_leaves_its_generator_alone(card):
    state = torch.get_rng_state()
    with torch.device("meta"), torch.autocast("cpu"):
        assert backends.cuda_fault(CARD) is None
    assert torch.equal(torch.get_rng_state(), state)
