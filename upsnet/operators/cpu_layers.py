"""Quicker forms of three common layers, for float32 on a CPU.

- A 3x3 convolution by Winograd's method takes a quarter of the multiplications.
- A large 1x1 convolution at inference writes to huge pages, as taking fresh memory from the system page by page costs
  more than computing it.
- Large linear layers at inference go through oneDNN. Torch gives them to MKL, which leaves half of an AMD processor's
  AVX-512 units idle. `quick_linear` redirects any layer; `packed_linear` also saves laying the weights out each time,
  and can take its products in bfloat16 or int8.

Shapes: B images of H x W pixels, C and O input and output channels.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from upsnet.nms import backends
from upsnet.operators.layout import empty_channels_last, is_cpu_float32, needs_gradient, to_kernel

# With less, or with under two pixels for each channel, the transforms cost more than they save.
LEAST_CHANNELS, LEAST_PIXELS = 32, 384


def prefers_conv3x3(input: Tensor, weight: Tensor) -> bool:
    """Check whether to prefer `conv3x3` to torch's convolution, for a 3x3 kernel of stride 1 and padding 1."""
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
    """Convolve float32 [B, C, H, W] with [O, C, 3, 3] weights. A NaN spreads over the 4x4 tiles that read it."""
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


LEAST_BYTES = 1 << 25  # glibc reuses smaller blocks


def prefers_conv1x1(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Check whether to prefer `conv1x1` to torch's convolution."""
    if torch.compiler.is_compiling() or not is_cpu_float32(input) or needs_gradient(input, weight, bias):
        return False
    return input.nbytes * len(weight) >= LEAST_BYTES * input.shape[1]


@torch.library.custom_op("upsnet::conv1x1", mutates_args=(), device_types="cpu")
def conv1x1(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve float32 [B, C, H, W] with [O, C] or [O, C, 1, 1] weights, giving [B, O, H, W]."""
    output = empty_channels_last(input, (input.shape[0], len(weight), *input.shape[2:]))
    bias = weight.new_zeros(len(weight)) if bias is None else bias.contiguous()
    backends.cpu.conv1x1(to_kernel(input), weight.flatten(1).contiguous(), bias, to_kernel(output))
    return output


LEAST_PRODUCTS = 1 << 24  # with fewer, preparing the call costs more than it saves


def quick_linear(like: Tensor) -> AbstractContextManager[object]:
    """Return a context that speeds up linear layers whose input is like this tensor."""
    if torch.compiler.is_compiling() or like.requires_grad or not is_cpu_float32(like):
        return nullcontext()
    return _ThroughOneDnn() if has_one_dnn() else nullcontext()


LEAST_PACKED_WEIGHTS = 1 << 17
_USUAL_ROWS = 512  # oneDNN chooses a layout for a number of rows, and takes others too
PackedLinear = Callable[[Tensor, bool, Tensor | None], Tensor]


def prefers_packed_linear(weight: Tensor) -> bool:
    """Check whether to prefer `packed_linear` to torch's layer, where no gradient is needed."""
    if torch.compiler.is_compiling() or not is_cpu_float32(weight):
        return False
    return weight.numel() >= LEAST_PACKED_WEIGHTS and has_one_dnn()


def packed_linear(weight: Tensor, bias: Tensor, dtype: torch.dtype) -> PackedLinear:
    """Prepare a layer of [O, C] weights whose products are taken in `dtype`.

    The layer takes [..., C], whether GELU follows, and otherwise perhaps float32 [..., O] to add its output to.
    """
    weight, bias = weight.detach(), bias.detach()
    if dtype == torch.int8:
        integers, steps = _int8_rows(weight)
        return partial(_int8_linear, integers.T.contiguous(), steps, bias)
    return partial(
        _float_linear, torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), _USUAL_ROWS), bias.to(dtype)
    )


def _int8_linear(weight: Tensor, steps: Tensor, bias: Tensor, input: Tensor, gelu: bool, onto: Tensor | None) -> Tensor:
    """Each token has a scale of its own, so neither an outlier nor another image of the batch coarsens it."""
    integers, input_steps = _int8_rows(input.flatten(0, -2))
    sums, onto = torch._int_mm(integers, weight), None if onto is None else onto.flatten(0, -2).contiguous()
    backends.cpu.dequantise(sums, input_steps, steps, bias, gelu, onto)
    return sums.view(torch.float32).unflatten(0, input.shape[:-1])


def _int8_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """Round [N, C] values to int8, and return those with each row's step [N], which is NaN unless it is finite."""
    integers, steps = values.new_empty(values.shape, dtype=torch.int8), values.new_empty(len(values))
    backends.cpu.quantise(values.contiguous(), integers, steps)
    return integers, steps


def _float_linear(weight: Tensor, bias: Tensor, input: Tensor, gelu: bool, onto: Tensor | None) -> Tensor:
    input = input.to(bias.dtype)
    if onto is not None and onto.dtype == input.dtype:
        return torch.ops.mkldnn._linear_pointwise.binary(input, onto, weight, bias, "add")
    output = torch.ops.mkldnn._linear_pointwise(input, weight, bias, "gelu" if gelu else "none", [], "none")
    return output if onto is None else onto + output


def has_one_dnn() -> bool:
    """Check whether torch has the operator, on a processor where it is known to be no slower."""
    return backends.cpu.instruction_sets()[0] == "avx512" and hasattr(torch.ops.mkldnn, "_linear_pointwise")


class _ThroughOneDnn(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_large = func is F.linear and len(args) == 3 and args[0].numel() * len(args[1]) >= LEAST_PRODUCTS
        if is_large and not needs_gradient(*args):
            return torch.ops.mkldnn._linear_pointwise(args[0], args[1].contiguous(), args[2], "none", [], "")
        return func(*args, **(kwargs or {}))
