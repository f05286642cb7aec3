"""The arithmetic that the network runs in: autocast, and TF32 on a GPU."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from upsnet.errors import InputError

log = logging.getLogger(__name__)

T = TypeVar("T")

_TRANSFORMER_DTYPE = ContextVar("transformer_dtype", default=torch.float32)


def in_precision(precision: str, device: torch.device) -> AbstractContextManager[object]:
    """Return the context for a forward pass: autocast, or under `mixed` the one that sets `transformer_dtype`."""
    if precision == "mixed":
        return _transformer_in(quickest_cpu_dtype()) if device.type == "cpu" else nullcontext()
    return torch.autocast(device.type, getattr(torch, precision)) if precision != "float32" else nullcontext()


def quickest_cpu_dtype() -> torch.dtype:
    """Return a narrow type that the processor has instructions for, or float32. An emulated one would be slower."""
    if torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return torch.int8 if torch.cpu._is_vnni_supported() else torch.float32


def transformer_dtype() -> torch.dtype:
    """Return the type of the transformer's matrix products on a CPU. Its norms and sums stay in float32."""
    return _TRANSFORMER_DTYPE.get()


@contextmanager
def _transformer_in(dtype: torch.dtype) -> Iterator[None]:
    token = _TRANSFORMER_DTYPE.set(dtype)
    try:
        yield
    finally:
        _TRANSFORMER_DTYPE.reset(token)


def best_precision(device: torch.device) -> str:
    """Return the best precision that a device has tensor cores for. Torch would count emulated bfloat16 too."""
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    return "bfloat16" if capability >= (8, 0) else "float16" if capability >= (7, 0) else "float32"


def check_precision(key: str, precision: str, device: torch.device) -> None:
    """Refuse bfloat16 on a GPU that only emulates it. `key` names the setting."""
    if precision == "bfloat16" and device.type == "cuda" and best_precision(device) != precision:
        card = torch.cuda.get_device_name(device)
        raise InputError(f"`{key}` is bfloat16, which the {card} lacks. Set `{key}=float16`.")


@contextmanager
def _tf32_set_to(allowed: bool) -> Iterator[None]:
    """Set both generations of torch's TF32 switches, as it refuses to read the older where the two disagree."""
    backends: Any = torch.backends
    newer = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]
    found = [switch.fp32_precision for switch in newer]
    matmul, cudnn = (
        _older(torch.get_float32_matmul_precision, "highest"),
        _older(lambda: backends.cudnn.allow_tf32, True),
    )
    backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = allowed
    for switch in newer[:3]:
        switch.fp32_precision = "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul)
        backends.cudnn.allow_tf32 = cudnn
        for switch, value in zip(newer, found, strict=True):
            switch.fp32_precision = value


def _older(read: Callable[[], T], default: T) -> T:
    try:
        return read()
    except RuntimeError as error:
        log.debug("The process uses torch's newer switches: %s", error)
        return default


class _Turns:
    """The switches belong to the process. So threads that want the same share them, and others wait their turn."""

    def __init__(self) -> None:
        self._turn, self._switches = threading.Condition(), ExitStack()
        self._users, self._allowed = 0, False

    @contextmanager
    def set_to(self, allowed: bool) -> Iterator[None]:
        with self._turn:
            self._turn.wait_for(lambda: not self._users or self._allowed == allowed)
            if not self._users:
                self._switches.enter_context(_tf32_set_to(allowed))
            self._users, self._allowed = self._users + 1, allowed
        try:
            yield
        finally:
            with self._turn:
                self._users -= 1
                if not self._users:
                    self._switches.close()
                    self._turn.notify_all()


_TF32 = _Turns()


def with_tf32(allowed: bool, device: torch.device) -> AbstractContextManager[object]:
    """Let a GPU's float32 products and convolutions round their inputs to ten bits during a block, or forbid it."""
    return _TF32.set_to(allowed) if device.type == "cuda" else nullcontext()
