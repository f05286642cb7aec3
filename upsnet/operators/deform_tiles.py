"""The deformable convolution on a GPU: our kernels sample a tile of output pixels into columns, and torch multiplies.

The columns have the input's type, so tensor cores take them. Gradients are summed over the tiles in float32.
Shapes: B images, C and O input and output channels, H x W input and h x w output pixels, T taps.
"""

from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from upsnet.operators.layout import empty_channels_last, to_kernel

TILE_BYTES = 96 << 20  # of columns


def forward(
    kernels: ModuleType,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
) -> Tensor:
    """Convolve into [B, O, h, w] of the input's type. The offsets are float32."""
    output = empty_channels_last(input, (len(input), len(weight), *offset.shape[2:]), input.dtype)
    sampling, filters = (to_kernel(input), to_kernel(offset), (weight.shape[2:], stride, padding)), _rows(weight, input)
    shift = None if bias is None else bias.to(input.dtype)
    for first, columns, rows in _tiles(output, filters):
        kernels.deform_sample(*sampling, first, columns)
        if shift is None:
            torch.mm(columns, filters.T, out=rows)
        else:
            torch.addmm(shift, columns, filters.T, out=rows)
    return output


def backward(
    kernels: ModuleType,
    grad: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: list[int],
    padding: list[int],
) -> list[Tensor]:
    """Return the float32 gradients of the input, the offsets and the weight."""
    grads = [empty_channels_last(tensor, tensor.shape) for tensor in (input, offset, weight)]
    sampling, filters = (to_kernel(input), to_kernel(offset), (weight.shape[2:], stride, padding)), _rows(weight, input)
    grad_input, grad_offset, grad_filters = map(to_kernel, grads)
    grad_input.zero_()
    grad_filters = grad_filters.zero_().view_as(filters)
    for first, columns, rows in _tiles(grad, filters):
        torch.mm(rows, filters, out=columns)
        kernels.deform_scatter(*sampling, first, columns, grad_input, grad_offset)
        if columns.dtype == torch.float32 or columns.is_cpu:  # the emulation; only a GPU widens inside the product
            grad_filters.addmm_(rows.T.float(), columns.float())
        else:
            grad_filters.add_(torch.mm(rows.T, columns, out_dtype=torch.float32))
    return grads


def _rows(weight: Tensor, like: Tensor) -> Tensor:
    """Flatten the filters to [O, T C]."""
    return to_kernel(weight.to(like.dtype)).flatten(1)


def _tiles(output: Tensor, filters: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yield each tile's first pixel, room for its columns [P, T C], and its rows [P, O] of the output."""
    rows = to_kernel(output).flatten(0, 2)
    if not len(rows):
        return
    most = max(1, TILE_BYTES // (filters.shape[1] * filters.element_size()))
    size = -(-len(rows) // -(-len(rows) // most))
    size = min(most, size + -size % 8)  # keeps each tile's rows on the 16 bytes that tensor cores want
    columns = filters.new_empty(min(size, len(rows)), filters.shape[1])
    for first in range(0, len(rows), size):
        tile = rows[first : first + size]
        yield first, columns[: len(tile)], tile
