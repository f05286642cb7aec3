"""Count the operations that would make a GPU wait for the host. Needs only torch, so the peer's environment runs it."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# Their result, or its shape, depends on values.
VALUE_DEPENDENT = {
    *("_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero", "masked_select", "bincount", "nms"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class _Dispatched(TorchDispatchMode):
    def __init__(self, waits: Counter[str]) -> None:
        super().__init__()
        self.waits = waits

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if func.namespace == "upsnet":  # our operators give results of a fixed shape
            return func(*args, **kwargs)
        if name in VALUE_DEPENDENT or (name == "repeat_interleave" and kwargs.get("output_size") is None):
            self.waits[name] += 1
        elif name in INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1]):
            self.waits["mask indexing"] += 1
        return func(*args, **kwargs)


@contextmanager
def host_waits() -> Iterator[Counter[str]]:
    """Yield the waits inside the block, by name."""
    waits = Counter[str]()

    def counted(name: str) -> Callable[..., Any]:
        method = getattr(Tensor, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            waits[name] += 1
            return method(*args, **kwargs)

        return call

    with ExitStack() as stack:
        for name in ("tolist", "numpy", "cpu"):  # these never reach the dispatcher
            stack.enter_context(mock.patch.object(Tensor, name, counted(name)))
        stack.enter_context(_Dispatched(waits))
        yield waits
