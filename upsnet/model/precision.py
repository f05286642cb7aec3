"""The arithmetic that the network runs in: autocast, and TF32 on a GPU."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from upsnet.errors import InputError


def in_precision(precision: str, device: torch.device) -> AbstractContextManager[object]:
    """The context of a forward pass."""
    return torch.autocast(device.type, getattr(torch, precision)) if precision != "float32" else nullcontext()


def check_precision(key: str, precision: str, device: torch.device) -> None:
    if precision == "bfloat16" and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        card = torch.cuda.get_device_name(device)
        raise InputError(f"`{key}` is bfloat16, which the {card} lacks. Set `{key}=float16`.")


class _Tf32Switches:
    """Torch's switches belong to the process. So threads that want the same share them, and others wait their turn."""

    def __init__(self) -> None:
        self._turn = threading.Condition()
        self._users, self._allowed = 0, False
        self._found: list[str] = []

    @contextmanager
    def set_to(self, allowed: bool) -> Iterator[None]:
        switches: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn]  # type: ignore[attr-defined]
        with self._turn:
            self._turn.wait_for(lambda: not self._users or self._allowed == allowed)
            if not self._users:
                self._found, self._allowed = [switch.fp32_precision for switch in switches], allowed
                for switch in switches:
                    switch.fp32_precision = "tf32" if allowed else "ieee"
            self._users += 1
        try:
            yield
        finally:
            with self._turn:
                self._users -= 1
                if not self._users:
                    for switch, value in zip(switches, self._found, strict=True):
                        switch.fp32_precision = value
                    self._turn.notify_all()


_TF32 = _Tf32Switches()


def with_tf32(allowed: bool, device: torch.device) -> AbstractContextManager[object]:
    """Let a GPU's float32 products and convolutions round their inputs to ten bits during a block, or forbid it."""
    return _TF32.set_to(allowed) if device.type == "cuda" else nullcontext()
