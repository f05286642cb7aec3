"""Large linear layers through oneDNN, where no gradient is needed.

Torch gives them to MKL, which leaves half of an AMD processor's AVX-512 units idle. The layers stay plain `nn.Linear`
modules, so that hooks and quantisation see them.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from upsnet.nms import backends
from upsnet.operators.layout import is_cpu_float32, needs_gradient

LEAST_PRODUCTS = 1 << 24  # with fewer, preparing the call costs more than it saves


def quick_linear(like: Tensor) -> AbstractContextManager[object]:
    """A block around linear layers whose input is like this tensor."""
    if torch.compiler.is_compiling() or like.requires_grad or not is_cpu_float32(like):
        return nullcontext()
    return _ThroughOneDnn() if has_one_dnn() else nullcontext()


def has_one_dnn() -> bool:
    """Whether torch has the operator, on a processor where it is known to be no slower."""
    return backends.cpu.instruction_sets()[0] == "avx512" and hasattr(torch.ops.mkldnn, "_linear_pointwise")


class _ThroughOneDnn(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_large = func is F.linear and len(args) == 3 and args[0].numel() * len(args[1]) >= LEAST_PRODUCTS
        if is_large and not needs_gradient(*args):
            return torch.ops.mkldnn._linear_pointwise(args[0], args[1].contiguous(), args[2], "none", [], "")
        return func(*args, **(kwargs or {}))
