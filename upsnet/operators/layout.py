"""The kernels read and write dense float32 [B, H, W, C]; the operators' callers see [B, C, H, W]."""

import torch
from torch import Tensor


def to_kernel(tensor: Tensor) -> Tensor:
    """Free for a channels-last float32 tensor."""
    return tensor.float().permute(0, 2, 3, 1).contiguous()


def empty_channels_last(like: Tensor, shape: tuple[int, ...] | list[int]) -> Tensor:
    """A float32 [B, C, H, W] tensor whose `to_kernel` is a view."""
    return torch.empty(shape, dtype=torch.float32, device=like.device, memory_format=torch.channels_last)


def working_dtype(tensor: Tensor) -> torch.dtype:
    """Half precision cannot tell neighbouring pixels apart, so the torch paths widen it, as the kernels do."""
    return torch.promote_types(tensor.dtype, torch.float32)


def in_memory_order(tensor: Tensor) -> Tensor:
    """A flat view. Horovod takes only contiguous tensors, and fused optimisers on the CPU would copy the others."""
    return tensor.detach().as_strided([tensor.numel()], [1])
