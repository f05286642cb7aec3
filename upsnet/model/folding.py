"""Keeping what is computed from weights for as long as they stay the same."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")


class Derived(Generic[T]):
    """A value that is made again once a source has been written to, replaced or moved. Threads may share it.

    Torch counts no write that goes through `.data`, a fused optimiser or a collective. Whoever makes one calls
    `torch.autograd.graph.increment_version` afterwards.
    """

    def __init__(self) -> None:
        self._held: tuple[object, T, list[Tensor]] | None = None

    def of(self, sources: Sequence[Tensor], make: Callable[[], T], variant: object = None) -> T:
        """`make()`, which depends only on `sources` and `variant`. No gradient flows through a kept value."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or not all(map(_is_tracked, sources)):
            return make()
        key, held = (variant, [(source.data_ptr(), source._version) for source in sources]), self._held
        if held is None or held[0] != key:
            with torch.inference_mode(False), torch.no_grad():  # so that a training pass can use it too
                # Holding the sources' memory keeps their addresses from being given to others.
                held = self._held = key, make(), [source.detach() for source in sources]
        return held[1]

    def forget(self) -> None:
        if not torch.compiler.is_compiling():
            self._held = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy has other sources, and starts empty."""
        return Derived, ()


def _is_tracked(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and not tensor.is_inference()
