"""Deformable convolution, version 1, with one group.

Shapes: B images, C and O input and output channels, H x W input and h x w output pixels, kh x kw taps.
"""

from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch
import torchvision
from torch import Tensor

from upsnet.errors import InputError
from upsnet.nms import backends
from upsnet.nms.checks import as_int, check_at_least, check_device, check_floating, check_shape
from upsnet.nms.choice import Choice, Inputs, Trial, gradients
from upsnet.operators import deform_tiles
from upsnet.operators.layout import autocast_dtype, empty_channels_last, to_kernel, working_dtype

Pair = int | tuple[int, int] | list[int]

_FAR = 2.0**24  # pixels; outside any image, and inside an int


def deform_conv2d(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Pair = 1, padding: Pair = 0
) -> Tensor:
    """Convolve `input` [B, C, H, W] with `weight` [O, C, kh, kw], each tap moved by `offset` [B, 2 kh kw, h, w].

    Offsets are `(dy, dx)` per tap, in pixels. A non-finite one makes its output pixel NaN. The result is
    [B, O, h, w] in `input`'s dtype, and otherwise equals that of `torchvision.ops.deform_conv2d`.
    """
    stride, padding = _pair("stride", stride, 1), _pair("padding", padding, 0)
    _check(input, offset, weight, bias, stride, padding)
    dtype = torch.float32 if backends.takes_cpu_kernel(input.device, input.dtype) else autocast_dtype(input)
    if not CHOICE.takes_kernel(input.device, dtype):
        return _torch_deform_conv2d(input, offset, weight, bias, stride, padding).to(input.dtype)
    bias = None if bias is None else bias.float()
    return _forward(input.to(dtype), offset.float(), weight.float(), bias, stride, padding).to(input.dtype)


def _pair(name: str, value: Pair, least: int) -> list[int]:
    pair = [as_int(name, each) for each in (value if isinstance(value, Iterable) else (value, value))]
    if len(pair) != 2 or min(pair) < least:
        raise InputError(f"`{name}` must be one or two integers of at least {least}, not {value}.")
    return pair


def _check(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int]
) -> None:
    check_shape("input", input, "B", "C", "H", "W")
    check_shape("weight", weight, "O", input.shape[1], "kh", "kw")
    check_at_least(1, **{"the smallest dimension of weight": min(weight.shape)})
    size = [(input.shape[2 + i] + 2 * padding[i] - weight.shape[2 + i]) // stride[i] + 1 for i in range(2)]
    if min(size) < 1:
        raise InputError(f"`input` of shape {list(input.shape)} is smaller than the kernel. Add `padding`.")
    check_shape("offset", offset, input.shape[0], 2 * weight.shape[2] * weight.shape[3], *size)
    if bias is not None:
        check_shape("bias", bias, weight.shape[0])
    check_floating(input=input, offset=offset, weight=weight)
    check_device(input.device, offset=offset, weight=weight, bias=bias)


def _torch_deform_conv2d(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int]
) -> Tensor:
    dtype = working_dtype(input)
    offset = offset.to(dtype)
    # Torchvision turns offsets into indices unchecked, and reads out of bounds on NaN.
    safe = offset.nan_to_num(0.0).clamp(-_FAR, _FAR)
    output = torchvision.ops.deform_conv2d(
        input.to(dtype), safe, weight.to(dtype), None if bias is None else bias.to(dtype), stride, padding
    )
    return output + (offset.detach() * 0).sum(1, keepdim=True)


def _empty_output(input: Tensor, offset: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return empty_channels_last(input, (input.shape[0], weight.shape[0], *offset.shape[2:]), input.dtype)


def _empty_gradients(grad: Tensor, input: Tensor, offset: Tensor, weight: Tensor, *_: Any) -> list[Tensor]:
    return [empty_channels_last(tensor, tensor.shape) for tensor in (input, offset, weight)]


@torch.library.custom_op("upsnet::deform_conv2d", mutates_args=())
def _forward(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int]
) -> Tensor:
    if kernels := backends.gpu_kernels(input.device):
        return deform_tiles.forward(kernels, input, offset, weight, bias, stride, padding)
    output = _empty_output(input, offset, weight)
    bias = weight.new_zeros(len(weight)) if bias is None else bias.contiguous()
    backends.cpu.deform_forward(*map(to_kernel, (input, offset, weight)), stride, padding, bias, to_kernel(output))
    return output


@torch.library.custom_op("upsnet::deform_conv2d_backward", mutates_args=())
def _backward(
    grad: Tensor, input: Tensor, offset: Tensor, weight: Tensor, stride: list[int], padding: list[int]
) -> list[Tensor]:
    if kernels := backends.gpu_kernels(input.device):
        return deform_tiles.backward(kernels, grad, input, offset, weight, stride, padding)
    grads = _empty_gradients(grad, input, offset, weight)
    backends.cpu.deform_backward(
        *map(to_kernel, (input, offset, weight)), stride, padding, to_kernel(grad), *map(to_kernel, grads)
    )
    return grads


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.geometry = inputs[4:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_bias = grad.sum((0, 2, 3), dtype=torch.float32) if ctx.needs_input_grad[3] else None
    return *_backward(grad, *ctx.saved_tensors, *ctx.geometry), grad_bias, None, None


def _trial(inputs: Inputs, large: bool) -> Trial:
    images, channels, outs, size = (1, 256, 128, (100, 128)) if large else (2, 40, 8, (3, 5))
    input, grad, same = inputs.maps(images, channels, *size), inputs.maps(images, outs, *size), ([1, 1], [1, 1])
    tensors = [input, inputs.maps(images, 18, *size).float(), inputs.maps(outs, channels, 3, 3).float()]
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]

    def by_kernels(kernels: ModuleType) -> list[Tensor]:
        input, offset, weight = tensors
        output = deform_tiles.forward(kernels, input, offset, weight, None, *same)
        return [output, *deform_tiles.backward(kernels, grad, input, offset, weight, *same)]

    return Trial(
        by_kernels, lambda: gradients(_torch_deform_conv2d(leaves[0], leaves[1], leaves[2], None, *same), grad, leaves)
    )


CHOICE = Choice("deform_conv", _trial, adds_atomically=True, multiplies=True)
_forward.register_fake(_empty_output)
_backward.register_fake(_empty_gradients)
_forward.register_autograd(_differentiate, setup_context=_remember)
