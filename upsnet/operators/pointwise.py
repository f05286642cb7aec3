"""A 1x1 convolution on the CPU for large outputs that need no gradient.

Each such output is fresh memory, and taking it from the system page by page costs more than computing it. Our kernel
asks for huge pages. Shapes: B images of H x W pixels, C and O input and output channels.
"""

import torch
from torch import Tensor

from upsnet.nms import backends
from upsnet.operators.layout import empty_channels_last, is_cpu_float32, needs_gradient, to_kernel

LEAST_BYTES = 1 << 25  # glibc reuses smaller blocks


def is_faster(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether to prefer `conv1x1` to torch's convolution."""
    if torch.compiler.is_compiling() or not is_cpu_float32(input) or needs_gradient(input, weight, bias):
        return False
    return input.nbytes * len(weight) >= LEAST_BYTES * input.shape[1]


@torch.library.custom_op("upsnet::conv1x1", mutates_args=(), device_types="cpu")
def conv1x1(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """float32 [B, C, H, W], and [O, C] or [O, C, 1, 1] -> [B, O, H, W]."""
    output = empty_channels_last(input, (input.shape[0], len(weight), *input.shape[2:]))
    bias = weight.new_zeros(len(weight)) if bias is None else bias.contiguous()
    backends.cpu.conv1x1(to_kernel(input), weight.flatten(1).contiguous(), bias, to_kernel(output))
    return output
