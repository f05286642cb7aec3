"""`train.compile`: the backbone and the FPN as compiled graphs that serve every image size."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from upsnet.errors import UpsnetError, is_out_of_memory
from upsnet.model import PanopticModel


class CompiledTrunk:
    """Only training passes use it, so validation and replays cause no compilation, and hooks see every module."""

    def __init__(self, model: PanopticModel, enabled: bool) -> None:
        modules = model.compilable_modules() if enabled else []
        self._forwards = {module: _for_any_size(module) for module in modules}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Around a forward and backward pass. Each compiles when it is first run."""
        if not self._forwards:
            yield
            return
        from torch._dynamo.exc import TorchDynamoException  # slow to import

        for module, forward in self._forwards.items():
            module.forward = forward
        try:
            yield
        except TorchDynamoException as error:
            if is_out_of_memory(error):
                raise
            reason = " ".join(str(error).split())[:300]
            raise UpsnetError(
                f"`train.compile`: torch could not compile the backbone and the FPN ({reason}). It needs a C++ "
                "compiler, and Triton for a GPU. Set `train.compile=false` to go on without it."
            ) from error
        finally:
            for module in self._forwards:
                del module.forward


def _for_any_size(module: nn.Module) -> Callable[[Any], Any]:
    # Without this option, the backward pass of a convolution is compiled anew for each size.
    compiled = torch.compile(module.forward, options={"force_layout_optimization": True})

    def forward(maps: Tensor | list[Tensor]) -> Any:
        # Otherwise the first size gets a graph of its own, and sides that happen to be equal are taken to stay so.
        for each in [maps] if isinstance(maps, Tensor) else maps:
            torch._dynamo.maybe_mark_dynamic(each, (2, 3))
        return compiled(maps)

    return forward
