"""Argument checks of the operators. They read no tensor's values, so they never make a GPU wait."""

import operator
from typing import Any

import torch
from torch import Tensor

from upsnet.errors import InputError


def as_int(name: str, value: Any) -> int:
    """Convert any integer to Python's. That includes NumPy's, which torch's operators do not all take."""
    try:
        return value if isinstance(value, torch.SymInt) else operator.index(value)  # type: ignore[return-value]
    except TypeError as error:
        raise InputError(f"`{name}` must be an integer, not {value!r}.") from error


def check_shape(name: str, tensor: Tensor, *shape: int | str) -> None:
    """Refuse a tensor of another shape. A letter in `shape` stands for any length."""
    if not isinstance(tensor, Tensor):
        raise InputError(f"`{name}` must be a torch tensor, not {type(tensor).__name__}.")
    if tensor.ndim != len(shape) or any(
        not isinstance(wanted, str) and wanted != found for wanted, found in zip(shape, tensor.shape, strict=True)
    ):
        raise InputError(f"`{name}` must have shape [{', '.join(map(str, shape))}], not {list(tensor.shape)}.")


def check_device(device: torch.device, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.device != device:
            raise InputError(
                f"`{name}` is on {tensor.device}, and other inputs are on {device}. Move it to that device."
            )


def check_floating(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if not tensor.is_floating_point():
            raise InputError(f"`{name}` must be floating point, not {tensor.dtype}.")


def check_integer(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.is_floating_point():
            raise InputError(f"`{name}` must hold integers, not {tensor.dtype}.")


def check_at_least(least: int, **numbers: float) -> None:
    for name, number in numbers.items():
        if not number >= least:
            raise InputError(f"`{name}` must be at least {least}, not {number}.")


def check_threshold(iou_threshold: float) -> None:
    if not 0 <= iou_threshold <= 1:
        raise InputError(f"The IoU threshold must be between 0 and 1, not {iou_threshold}.")
