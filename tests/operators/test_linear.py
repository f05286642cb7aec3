import pytest
import torch
from torch import nn

from tools.count_operations import operations
from upsnet.model import precision
from upsnet.model.backbones.vit import Block
from upsnet.operators import cpu_layers
from upsnet.operators.cpu_layers import quick_linear

pytestmark = pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="this torch has no oneDNN")


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch, seeded):
    monkeypatch.setattr(cpu_layers, "has_one_dnn", lambda: True)
    monkeypatch.setattr(cpu_layers, "LEAST_PRODUCTS", 1000)
    monkeypatch.setattr(cpu_layers, "LEAST_PACKED_WEIGHTS", 1000)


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


@pytest.mark.parametrize("shape", [(1, 1), (3, 41), (1, 600)])
def test_a_block_on_packed_weights_gives_the_same_and_follows_every_change_to_them(shape):
    block, tokens = Block(128), torch.randn(*shape, 128)
    for parameter in (block.scale1, block.scale2, block.qkv.weight, block.fc2.bias):
        with torch.no_grad():
            block(tokens)
            parameter.mul_(torch.randn_like(parameter))
            with operations() as counted:
                found = block(tokens)
        assert counted["_linear_pointwise"] == 4 and counted["_reorder_linear_weight"] == 1
        torch.testing.assert_close(found, block(tokens), atol=1e-4, rtol=1e-4)


def test_gradients_pass_through_a_frozen_block():
    block, tokens = Block(64).requires_grad_(False), torch.randn(1, 9, 64, requires_grad=True)
    (found,), (wanted,) = (torch.autograd.grad(block.requires_grad_(on)(tokens).sum(), tokens) for on in (False, True))
    torch.testing.assert_close(found, wanted)


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="oneDNN cannot emulate bfloat16 here")
@pytest.mark.parametrize("has_bfloat16", [False, True])
@torch.no_grad()
def test_mixed_precision_rounds_a_blocks_products_only_where_the_processor_has_bfloat16(has_bfloat16, monkeypatch):
    monkeypatch.setattr(precision, "cpu_has_bfloat16", lambda: has_bfloat16)
    block, tokens = Block(128), 1000 + torch.randn(2, 30, 128)  # which bfloat16 would round to multiples of 4
    wanted = block(tokens)
    with precision.in_precision("mixed", torch.device("cpu")):
        found = block(tokens)
    assert found.dtype == torch.float32 and torch.equal(found, wanted) != has_bfloat16
    assert (found - wanted).abs().max() < 0.05 and torch.equal(block(tokens), wanted)
