from functools import partial

import pytest
import torch
from torch.nn import functional as F

from tests.operators.reference import assert_matches, assert_repeats_bit_for_bit, values_and_gradients
from upsnet.model.layers import Conv
from upsnet.operators import cpu_layers
from upsnet.operators.cpu_layers import conv3x3

plain = partial(F.conv2d, padding=1)


def case(images=2, channels=5, outs=7, size=(9, 11)):
    return [torch.randn(images, channels, *size), torch.randn(outs, channels, 3, 3), torch.randn(outs)]


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"channels": 1, "outs": 1, "size": (1, 1)},
        {"images": 1, "channels": 64, "outs": 64, "size": (8, 4)},
        {"images": 1, "channels": 133, "outs": 70, "size": (5, 6)},
        {"channels": 48, "outs": 18, "size": (3, 14)},
        {"images": 3, "channels": 3, "size": (37, 42)},  # more tiles than any pass takes at once
    ],
    ids=str,
)
def test_agrees_with_a_plain_convolution(instruction_set, shape):
    assert_matches(conv3x3, plain, case(**shape), "cpu", tolerance=1e-5)


def test_no_images_and_no_bias(instruction_set):
    output, _, grad_weight = values_and_gradients(partial(conv3x3, bias=None), case(images=0)[:2])
    assert output.shape == (0, 7, 9, 11) and not grad_weight.any()


def test_any_memory_layout(cpu_kernels):
    def strided(input, weight, bias):
        return conv3x3(input.mT.contiguous().mT, weight.mT.contiguous().mT, bias.repeat_interleave(2)[::2]).mT

    assert_matches(strided, lambda *tensors: plain(*tensors).mT, case(), "cpu")


def test_an_image_gets_the_same_bits_in_any_batch(cpu_kernels):
    input, *filters = case(images=5, channels=70, size=(14, 14))
    assert torch.equal(conv3x3(input, *filters)[3:4], conv3x3(input[3:4], *filters))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_value_is_not_hidden_and_stays_in_its_tile(instruction_set, poison):
    input, *filters = case(size=(12, 12))
    input[1, 2, 5, 6] = poison
    is_bad = ~conv3x3(input, *filters).isfinite()
    assert is_bad[1, :, 4:7, 5:8].all() and is_bad.sum() == is_bad[1, :, 4:8, 4:8].sum()


def test_deterministic(cpu_kernels, set_threads):
    assert_repeats_bit_for_bit(conv3x3, case(channels=70, size=(40, 45)), set_threads)


@pytest.mark.parametrize(
    ("channels", "side", "stride", "used"), [(64, 32, 1, True), (8, 32, 1, False), (64, 32, 2, False)]
)
def test_a_layer_takes_it_where_it_pays(cpu_kernels, monkeypatch, channels, side, stride, used):
    layer, input, calls = Conv(channels, 16, 3, stride), torch.randn(1, channels, side, side), []
    monkeypatch.setattr(cpu_layers, "conv3x3", lambda *tensors: calls.append(1) or conv3x3(*tensors))
    torch.testing.assert_close(layer(input), plain(input, layer.weight, layer.bias, stride), rtol=0, atol=1e-4)
    assert bool(calls) == used
