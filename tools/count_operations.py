"""Count the operations that torch dispatches. Each costs a GPU's host some microseconds, and most a launch."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode


class _Counting(TorchDispatchMode):
    def __init__(self, operations: Counter[str]) -> None:
        super().__init__()
        self.operations = operations

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if not func.is_view and name != "_unsafe_view":
            self.operations[name] += 1
        return func(*args, **(kwargs or {}))


@contextmanager
def operations() -> Iterator[Counter[str]]:
    """Yield the operations inside the block, by name. Views are free. An operator of ours or of torchvision is one."""
    counted = Counter[str]()
    with _Counting(counted):
        yield counted
