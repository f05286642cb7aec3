import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.model.examples import lively_model, noise
from upsnet.config import TestConfig
from upsnet.errors import InputError
from upsnet.inference.backends.pytorch import TorchBackend
from upsnet.inference.predictor import Predictor
from upsnet.model.precision import _tf32_set_to, check_precision, with_tf32

CARD = torch.device("cuda", 0)


def switches():
    return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision


def everything():
    """What each of torch's getters answers. The older ones raise where the newer switches disagree with them."""
    answers = [*switches(), torch.backends.mkldnn.matmul.fp32_precision]
    for read in (
        torch.get_float32_matmul_precision,
        lambda: torch.backends.cuda.matmul.allow_tf32,
        lambda: torch.backends.cudnn.allow_tf32,
    ):
        try:
            answers.append(read())
        except RuntimeError:
            answers.append("mixed")
    return answers


@pytest.mark.parametrize(("allowed", "value"), [(True, "tf32"), (False, "ieee")])
@pytest.mark.parametrize(
    "users_setting",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
    ],
)
def test_tf32_is_set_for_a_block_on_a_gpu_and_then_left_as_found(users_setting, allowed, value):
    with _tf32_set_to(False):  # undoes the user's setting afterwards
        torch.backends.cudnn.allow_tf32 = True
        users_setting()
        found = everything()
        with pytest.raises(KeyError), with_tf32(allowed, CARD):
            assert switches() == (value, value)
            assert torch.backends.cuda.matmul.allow_tf32 == torch.backends.cudnn.allow_tf32 == allowed
            raise KeyError
        with with_tf32(allowed, torch.device("cpu")):
            assert everything() == found


def test_threads_each_get_what_they_ask_for():
    found, start = switches(), threading.Barrier(6)

    def work(allowed):
        start.wait()
        seen = set()
        for _ in range(200):
            with with_tf32(allowed, CARD):
                torch.ones(300, 300).sum()  # lets other threads in
                seen.update(switches())
        return seen

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, [True, False] * 3)) == [{"tf32"}, {"ieee"}] * 3
    assert switches() == found


def test_bfloat16_is_refused_on_a_card_without_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    check_precision("test.precision", "float16", CARD)
    with pytest.raises(InputError, match=r"the Tesla T4 lacks. Set `test.precision=float16`"):
        check_precision("test.precision", "bfloat16", CARD)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("settings", [{}, {"flip": True}, {"scale": 1, "tile": 64}], ids=["whole", "flipped", "tiled"])
def test_prediction_in_sixteen_bits_is_close_to_float32(precision, settings):
    model, image, seen = lively_model().eval(), noise(64, 96).numpy(), set()
    exact, rounded = (
        Predictor(TorchBackend(model), TestConfig(size=64, precision=each, **settings))
        for each in ("float32", precision)
    )
    wanted = exact.forward(image, min_score=0)
    model.fpn.outputs[0].register_forward_hook(lambda *call: seen.add(call[2].dtype))
    found, (probabilities, _) = (
        rounded.forward(image, min_score=0),
        rounded.classify(image, np.array([[4.0, 4, 40, 40]])),
    )
    assert seen == {getattr(torch, precision)}
    assert {np.asarray(each).dtype for each in found.instances.columns[:2]} == {np.dtype("float32")}
    found, wanted = (np.asarray(each.semantic[0]) for each in (found, wanted))
    assert {each.dtype for each in (found, probabilities)} == {np.dtype("float32")}
    assert np.linalg.norm(found - wanted) < 0.05 * np.linalg.norm(wanted)
    assert rounded(image).ids.shape == (64, 96)
