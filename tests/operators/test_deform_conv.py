from functools import partial

import pytest
import torch
import torchvision
from torch.nn import functional as F

from tests.operators.reference import (
    assert_matches,
    assert_repeats_bit_for_bit,
    assert_works_under_autocast,
    values_and_gradients,
)
from upsnet.errors import InputError
from upsnet.operators import deform_conv2d, deform_tiles

same_size = partial(deform_conv2d, padding=1)


def case(images=2, channels=5, outs=7, size=(9, 11), kernel=(3, 3), stride=(1, 1), padding=(1, 1)):
    """Offsets are multiples of 1/64, which float32 adds exactly, so both precisions pick the same four pixels."""
    out_size = [(size[i] + 2 * padding[i] - kernel[i]) // stride[i] + 1 for i in range(2)]
    offset = (128 * torch.randn(images, 2 * kernel[0] * kernel[1], *out_size)).round() / 64
    return [torch.randn(images, channels, *size), offset, torch.randn(outs, channels, *kernel), torch.randn(outs)]


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"channels": 1, "outs": 1, "size": (1, 1)},
        {"images": 1, "channels": 64, "outs": 64, "size": (6, 7)},
        {"images": 1, "channels": 133, "outs": 70, "size": (4, 5)},
        {"channels": 48, "outs": 17, "size": (3, 4)},
        {"images": 3, "channels": 3, "size": (15, 14)},
        {"stride": (2, 2)},
        {"kernel": (1, 1), "padding": (0, 0)},
        {"kernel": (2, 5), "stride": (3, 1), "padding": (0, 3)},
    ],
    ids=str,
)
def test_agrees_with_torchvision(device, shape):
    geometry = {"stride": shape.get("stride", 1), "padding": shape.get("padding", 1)}
    theirs = partial(torchvision.ops.deform_conv2d, **geometry)
    assert_matches(partial(deform_conv2d, **geometry), theirs, case(**shape), device)


@pytest.mark.parametrize("pixels", [1, 7, 64])
def test_tiles_join_exactly_also_across_images(device, monkeypatch, pixels):
    monkeypatch.setattr(deform_tiles, "TILE_BYTES", pixels * 9 * 8 * 4)
    assert_matches(same_size, partial(torchvision.ops.deform_conv2d, padding=1), case(channels=8), device)


def test_zero_offsets_are_a_plain_convolution_with_torchvisions_offset_gradient(device):
    """How every layer starts. Samples then lie on pixels and on the border, where the slope is a convention."""
    input, offset, weight, _ = case()
    tensors = [input, torch.zeros_like(offset), weight]
    assert_matches(same_size, partial(torchvision.ops.deform_conv2d, padding=1), tensors, device)
    output = same_size(*(tensor.to(device) for tensor in tensors))
    torch.testing.assert_close(output.cpu(), F.conv2d(input, weight, padding=1), rtol=0, atol=1e-4)


def test_gradcheck_in_float64(seeded):
    tensors = case(images=1, channels=2, outs=2, size=(3, 3))
    tensors[1] += 1 / 256  # off the kinks
    assert torch.autograd.gradcheck(same_size, [tensor.double().requires_grad_() for tensor in tensors], fast_mode=True)


@pytest.mark.parametrize("far", [1e4, -3e9, 2.0**31, 3e38])
def test_far_offsets_read_zeros(device, far):
    input, offset, weight, bias = case()
    output, *gradients = values_and_gradients(same_size, [input, torch.full_like(offset, far), weight, bias], device)
    assert torch.equal(output, bias[:, None, None].expand_as(output))
    assert not any(gradient.any() for gradient in gradients[:3])


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_non_finite_offset_shows_in_its_own_pixel_only(device, poison, axis):
    tensors = case()
    tensors[1][1, 4 + axis, 3, 5] = poison
    output = values_and_gradients(same_size, tensors, device)[0]
    assert output[1, :, 3, 5].isnan().all()
    assert (~output.isfinite()).sum() == output.shape[1]


def test_no_images(device):
    output, _, _, grad_weight, _ = values_and_gradients(same_size, case(images=0), device)
    assert output.shape == (0, 7, 9, 11) and not grad_weight.any()


def test_any_memory_layout(device):
    def strided(input, offset, weight, bias):
        last = partial(torch.Tensor.contiguous, memory_format=torch.channels_last)
        return same_size(last(input), offset.mT.contiguous().mT, last(weight), bias.repeat_interleave(2)[::2])

    assert_matches(strided, partial(torchvision.ops.deform_conv2d, padding=1), case(), device)


def test_the_cpu_output_is_channels_last():
    assert same_size(*case()).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("channels", [5, 16])
def test_autocast(device, dtype, channels):
    assert assert_works_under_autocast(same_size, case(channels=channels), device, dtype) == dtype


def test_float32_input_under_autocast_gives_float32(device):
    """As after a group norm."""
    tensors = [tensor.bfloat16().float() for tensor in case()]
    expected = values_and_gradients(same_size, tensors, device)
    found = values_and_gradients(torch.autocast(device.type, torch.bfloat16)(same_size), tensors, device)
    for result, wanted in zip(found, expected, strict=True):
        torch.testing.assert_close(result, wanted, rtol=0, atol=2**-6 * float(wanted.abs().max()))


def test_input_that_starts_off_a_sixteen_byte_boundary(device):
    def shifted(input, *others):
        flat = F.pad(input.permute(0, 2, 3, 1).flatten(), (1, 0))[1:]
        return same_size(flat.view(2, 9, 11, 8).permute(0, 3, 1, 2), *others)

    assert_matches(shifted, partial(torchvision.ops.deform_conv2d, padding=1), case(channels=8), device)


@pytest.mark.parametrize("channels", [8, 130])
def test_deterministic(cpu_kernels, set_threads, channels):
    assert_repeats_bit_for_bit(same_size, case(channels=channels, size=(20, 25)), set_threads)


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (1, torch.zeros(2, 18, 9, 10), r"`offset` must have shape \[2, 18, 9, 11\]"),
        (2, torch.zeros(7, 4, 3, 3), r"`weight` must have shape \[O, 5, kh, kw\]"),
        (2, torch.zeros(7, 5, 13, 3), "smaller than the kernel"),
        (3, torch.zeros(6), r"`bias` must have shape \[7\]"),
        (3, torch.zeros(7, device="meta"), "`bias` is on meta"),
        (0, torch.zeros(2, 5, 9, 11, dtype=torch.uint8), "`input` must be floating point"),
        (4, 0, "`stride` must be"),
    ],
)
def test_bad_arguments_are_named(position, value, message):
    arguments = [*case(), 1, 1]
    arguments[position] = value
    with pytest.raises(InputError, match=message):
        deform_conv2d(*arguments)
