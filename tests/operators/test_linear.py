import math

import pytest
import torch
from torch import nn

from tools.count_operations import operations
from upsnet.config.model import BackboneConfig
from upsnet.model import precision
from upsnet.model.backbones.vit import Block, ViT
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
@torch.no_grad()
def test_mixed_precision_rounds_only_a_blocks_products_to_the_processors_type(dtype, monkeypatch):
    if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN cannot emulate bfloat16 here")
    monkeypatch.setattr(precision, "quickest_cpu_dtype", lambda: dtype)
    block, tokens = Block(128), 1000 + torch.randn(2, 30, 128)  # which either type would round to multiples of 4 or 8
    wanted = block(tokens)
    with precision.in_precision("mixed", torch.device("cpu")):
        found = block(tokens)
    assert found.dtype == torch.float32 and torch.equal(found, wanted) == (dtype == torch.float32)
    assert (found - wanted).abs().max() < 0.05 and torch.equal(block(tokens), wanted)


@pytest.mark.parametrize("channels", [1, 3, 4])
@torch.no_grad()
def test_in_mixed_precision_the_transformer_sees_the_same_pixels_on_any_threads(channels, set_threads, monkeypatch):
    vit, seen = ViT(BackboneConfig(options={"width": 64, "blocks": [1]}), channels), []
    vit.patch_embed.register_forward_pre_hook(lambda _, pixels: seen.append(pixels[0]))
    images = torch.randn(2, 96, 160, channels).permute(0, 3, 1, 2)
    vit(images)
    monkeypatch.setattr(precision, "quickest_cpu_dtype", lambda: torch.int8)
    for threads in (1, 3):
        set_threads(threads)
        with precision.in_precision("mixed", torch.device("cpu")):
            vit(images)
    assert torch.equal(seen[1], seen[2])
    torch.testing.assert_close(seen[0], seen[1])


def rows_and_their_rounding(*shape):
    """Rows of very different sizes, with no value half way between two steps."""
    whole, steps = torch.randint(-126, 127, shape).double(), torch.randn(*shape[:-1], 1).exp() / 127
    exact = whole + 0.8 * torch.rand(shape) - 0.4
    whole[..., 21] = exact[..., 21] = -127
    return (exact * steps).float(), whole * steps


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("then", ["nothing", "gelu", "add"])
def test_an_int8_layer_is_the_layer_of_its_rounded_rows(instruction_set, set_threads, threads, then):
    set_threads(threads)
    (weight, weight8), (input, input8) = rows_and_their_rounding(48, 64), rows_and_their_rounding(3, 37, 64)
    bias, onto = torch.randn(48), torch.randn(48, 37, 3).permute(2, 1, 0) if then == "add" else None
    layer = cpu_layers.packed_linear(weight, bias, torch.int8)
    found = layer(input, then == "gelu", onto)
    wanted = input8 @ weight8.T + bias
    wanted = nn.functional.gelu(wanted) if then == "gelu" else wanted if onto is None else wanted + onto
    torch.testing.assert_close(found, wanted.float(), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("gelu", [False, True])
@pytest.mark.parametrize("value", [0, 1e30, torch.inf, -torch.inf, torch.nan])
def test_one_token_changes_no_other_in_int8_and_stays_non_finite_if_it_was(instruction_set, value, gelu):
    bias, input = torch.randn(16), torch.randn(5, 32)
    layer = cpu_layers.packed_linear(torch.randn(16, 32), bias, torch.int8)
    before = layer(input, gelu, None)
    input[0], input[0, 21] = 0, value
    found = layer(input, gelu, None)
    assert torch.equal(found[1:], before[1:])
    assert (found[0].isfinite() == math.isfinite(value)).all()
    assert value or gelu or torch.equal(found[0], bias)
