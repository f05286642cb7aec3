"""Frozen norms are folded once, and again after any change."""

import copy
import pickle

import pytest
import torch
from torch.nn import functional as F

from tools.count_operations import operations
from upsnet.config import TrainConfig
from upsnet.model.backbones.base import ParameterGroup
from upsnet.model.layers import Conv
from upsnet.training.optimizer import Optimizer

INPUT = torch.linspace(-1, 1, 4 * 12 * 12).view(1, 4, 12, 12)


def layer():
    conv = Conv(4, 6, 3, norm="frozen")
    for tensor in conv.norm.tensors():
        tensor.uniform_(0.5, 2)
    return conv


def assert_up_to_date(conv):
    norm, input = conv.norm, INPUT.to(conv.weight.dtype)
    with torch.no_grad():
        plain = F.conv2d(input, conv.weight, padding=1)
        wanted = F.batch_norm(plain, norm.running_mean, norm.running_var, norm.weight, norm.bias)
        torch.testing.assert_close(conv(input), wanted, rtol=0, atol=1e-4)


def solve(conv, optimizer):
    ours = Optimizer({"weight": conv.weight}, {"weight": ParameterGroup()}, TrainConfig(optimizer=optimizer))
    ours.update({"weight": torch.ones_like(conv.weight)}, lr=0.1)


CHANGES = {
    "load": lambda conv: conv.load_state_dict(layer().state_dict()),
    "assign": lambda conv: conv.load_state_dict(layer().state_dict(), assign=True),
    "restore": lambda conv: conv.state_dict()["norm.running_var"].mul_(3),
    "convert": lambda conv: conv.double(),
    "swap data": lambda conv: setattr(conv.weight, "data", conv.weight.data + 1),
    "sgd": lambda conv: solve(conv, "sgd"),
    "adamw": lambda conv: solve(conv, "adamw"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("clone", [lambda conv: conv, copy.deepcopy, lambda conv: pickle.loads(pickle.dumps(conv))])
def test_any_change_is_seen(change, clone):
    assert_up_to_date(original := layer())
    change(conv := clone(original))
    assert_up_to_date(conv)
    assert_up_to_date(original)


@pytest.mark.parametrize(("trained", "wanted"), [(False, {"convolution": 1}), (True, {"convolution": 1, "mul": 1})])
def test_later_passes_only_convolve(trained, wanted):
    conv = layer().requires_grad_(trained)
    conv(INPUT)
    with operations() as counted:
        conv(INPUT)
    assert counted == wanted


def test_what_inference_or_autocast_folded_does_not_spoil_training():
    conv, input = layer().requires_grad_(False), INPUT.clone().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        assert conv(INPUT).dtype == torch.bfloat16
    with torch.inference_mode():
        assert_up_to_date(conv)
        assert_up_to_date(layer())
    conv(input).sum().backward()
    conv.requires_grad_(True)(input).sum().backward()
    assert input.grad.any() and conv.weight.grad.any()
