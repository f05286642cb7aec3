"""The kernels read and write dense [B, H, W, C]; the operators' callers see [B, C, H, W]."""

from collections.abc import Sequence

import torch
from torch import Tensor

from upsnet.nms import backends


def to_kernel(tensor: Tensor) -> Tensor:
    """Turn [B, C, H, W] into dense [B, H, W, C], which costs nothing for a channels-last tensor."""
    return tensor.permute(0, 2, 3, 1).contiguous()


def empty_channels_last(like: Tensor, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a [B, C, H, W] tensor whose `to_kernel` is a view."""
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=torch.channels_last)


def working_dtype(tensor: Tensor) -> torch.dtype:
    """Widen half precision for the torch paths, as the kernels do, since it cannot tell neighbouring pixels apart."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def kernel_dtype(tensor: Tensor) -> torch.dtype:
    """Return the type in which our kernels read a tensor. The CPU's take only float32."""
    return torch.float32 if backends.takes_cpu_kernel(tensor.device, tensor.dtype) else tensor.dtype


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """Return the type in which a plain convolution would now read a tensor."""
    kind = tensor.device.type
    is_cast = kind in ("cpu", "cuda") and tensor.dtype != torch.float64 and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else tensor.dtype


def is_cpu_float32(tensor: Tensor) -> bool:
    """Check whether a layer would now compute on this tensor in float32, with our CPU kernels, outside a trace."""
    if torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"):
        return False
    return tensor.dtype == torch.float32 and backends.takes_cpu_kernel(tensor.device, tensor.dtype)


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


def in_memory_order(tensor: Tensor) -> Tensor:
    """Return a flat view. Horovod takes only contiguous tensors, and fused optimisers on a CPU copy the others."""
    return tensor.detach().as_strided([tensor.numel()], [1])
