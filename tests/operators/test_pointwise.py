import pytest
import torch
from torch.nn import functional as F

from upsnet.model.layers import Conv
from upsnet.model.upsnet.mask_head import Upsample
from upsnet.operators import cpu_layers
from upsnet.operators.cpu_layers import conv1x1


def case(images=2, channels=5, outs=7, size=(9, 11)):
    return [torch.randn(images, channels, *size), torch.randn(outs, channels, 1, 1), torch.randn(outs)]


@pytest.fixture
def calls(cpu_kernels, monkeypatch):
    """Counts the kernel's calls, and makes 64 kB a large output."""
    made = []
    monkeypatch.setattr(cpu_layers, "conv1x1", lambda *tensors: made.append(1) or conv1x1(*tensors))
    monkeypatch.setattr(cpu_layers, "LEAST_BYTES", 1 << 16)
    return made


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"images": 0},
        {"channels": 1, "outs": 1, "size": (1, 1)},
        {"channels": 64, "outs": 128, "size": (8, 3)},
        {"channels": 133, "outs": 113, "size": (5, 6)},
        {"images": 3, "channels": 3, "size": (37, 42)},  # more pixels than any job takes at once
    ],
    ids=str,
)
def test_agrees_with_a_plain_convolution(instruction_set, shape):
    tensors = case(**shape)
    wanted = F.conv2d(*(each.double() for each in tensors)).float()
    torch.testing.assert_close(conv1x1(*tensors), wanted, rtol=0, atol=1e-4)


def test_any_memory_layout_and_no_bias(cpu_kernels):
    input, weight, _ = case()
    strided = weight.repeat_interleave(2, 1)[:, ::2]
    torch.testing.assert_close(conv1x1(input.mT, strided, None), F.conv2d(input.mT, weight))


def test_a_pixel_gets_the_same_bits_in_any_batch_on_any_threads(cpu_kernels, set_threads):
    input, *filters = case(images=5, channels=70, size=(14, 14))
    set_threads(3)
    whole = conv1x1(input, *filters)
    set_threads(1)
    assert torch.equal(whole[3:4], conv1x1(input[3:4], *filters))


@pytest.mark.parametrize("make", [lambda: Conv(8, 32, 1), lambda: Conv(8, 32, 1, 2), lambda: Upsample(8, 8)])
def test_a_layer_takes_it_for_large_outputs_without_gradients(calls, make):
    layer, input = make(), torch.randn(1, 8, 64, 64)
    torch.nn.init.normal_(layer.bias)
    trained = layer(input)
    with torch.no_grad():
        layer(input[..., :8, :8])
        assert trained.requires_grad and not calls
        torch.testing.assert_close(layer(input), trained)
    assert calls == [1]
