"""A 3x3 convolution on the CPU with a quarter of the multiplications, by Winograd's method.

Shapes: B images of H x W pixels, C and O input and output channels.
"""

from typing import Any

import torch
from torch import Tensor

from upsnet.nms import backends
from upsnet.operators.layout import empty_channels_last, is_cpu_float32, to_kernel

# With less, or with under two pixels for each channel, the transforms cost more than they save.
LEAST_CHANNELS, LEAST_PIXELS = 32, 384


def is_faster(input: Tensor, weight: Tensor) -> bool:
    """Whether to prefer `conv3x3` to torch's convolution, for a 3x3 kernel of stride 1 and padding 1."""
    if not is_cpu_float32(input) or weight.shape[1] < LEAST_CHANNELS:
        return False
    # A compiled graph must serve every size.
    return torch.compiler.is_compiling() or input.numel() >= max(LEAST_PIXELS, 2 * input.shape[1]) * input.shape[1]


def _empty_output(input: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return empty_channels_last(input, (input.shape[0], weight.shape[0], *input.shape[2:]))


def _empty_gradient(grad: Tensor, input: Tensor) -> Tensor:
    return empty_channels_last(input, (grad.shape[1], input.shape[1], 3, 3))


@torch.library.custom_op("upsnet::conv3x3", mutates_args=(), device_types="cpu")
def conv3x3(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """float32 [B, C, H, W] and [O, C, 3, 3] -> [B, O, H, W]. A NaN spreads over the 4x4 tiles that read it."""
    output = _empty_output(input, weight)
    bias = weight.new_zeros(len(weight)) if bias is None else bias.contiguous()
    filters = to_kernel(weight).flatten(1).T.contiguous().view(3, 3, -1, len(weight))
    backends.cpu.conv3x3(to_kernel(input), filters, bias, to_kernel(output))
    return output


@torch.library.custom_op("upsnet::conv3x3_weight_gradient", mutates_args=(), device_types="cpu")
def _weight_gradient(grad: Tensor, input: Tensor) -> Tensor:
    gradient = _empty_gradient(grad, input)
    backends.cpu.conv3x3_weight_gradient(to_kernel(input), to_kernel(grad), to_kernel(gradient))
    return gradient


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (input, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
    grad = grad.contiguous(memory_format=torch.channels_last)
    return (
        conv3x3(grad, weight.flip(2, 3).transpose(0, 1), None) if wanted[0] else None,
        _weight_gradient(grad, input) if wanted[1] else None,
        grad.sum((0, 2, 3)) if wanted[2] else None,
    )


conv3x3.register_fake(_empty_output)
_weight_gradient.register_fake(_empty_gradient)
conv3x3.register_autograd(_differentiate, setup_context=_remember)
