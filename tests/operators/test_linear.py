import pytest
import torch
from torch import nn

from tools.count_operations import operations
from upsnet.operators import cpu_layers
from upsnet.operators.cpu_layers import quick_linear

pytestmark = pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="this torch has no oneDNN")


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch, seeded):
    monkeypatch.setattr(cpu_layers, "has_one_dnn", lambda: True)
    monkeypatch.setattr(cpu_layers, "LEAST_PRODUCTS", 1000)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shaped", [lambda x: x, lambda x: x[0], lambda x: x.mT.contiguous().mT, lambda x: x[:, ::2]])
def test_a_frozen_layer_gives_the_same_values_and_calls_its_hooks(shaped, bias):
    layer, input, seen = nn.Linear(33, 20, bias).requires_grad_(False), shaped(torch.randn(2, 17, 33)), []
    wanted = layer(input)
    layer.register_forward_hook(lambda *call: seen.append(call[2]))
    with operations() as counted, quick_linear(input):
        layer(input)
    assert counted["_linear_pointwise"] == 1
    torch.testing.assert_close(seen, [wanted])


def test_a_trained_layer_still_gets_its_gradient():
    layer, input = nn.Linear(33, 20), torch.randn(17, 33)
    with quick_linear(input):
        layer(input).sum().backward()
    torch.testing.assert_close(layer.weight.grad, input.sum(0).expand(20, 33))
