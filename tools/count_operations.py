"""Count the operations that torch dispatches. Each costs a GPU's host some microseconds, and most a launch.

    python tools/count_operations.py small data.root=FOLDER [key=value ...]

This counts those of a training step on the GPU's branch, by part. It needs no GPU, as its tensors hold no values.
"""

import argparse
import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import upsnet
from upsnet.config import Config, load_config
from upsnet.data.autoconfig.fitting import fit_to_data
from upsnet.data.dataset.loader import Loader
from upsnet.data.dataset.reuse import ReusedSamples
from upsnet.data.opening import open_training
from upsnet.data.split import Split
from upsnet.distributed.cluster import Cluster
from upsnet.nms.backends import gpu_branch
from upsnet.training.state import DataIdentity, TrainingState
from upsnet.training.step import RankStatus, Stepper

PACKAGE = Path(upsnet.__file__).parent
LOADER = "data"  # the part whose operations a GPU leaves to worker processes


class _Counting(TorchDispatchMode):
    def __init__(self, operations: Counter[str], key: Callable[[str], str]) -> None:
        super().__init__()
        self.operations, self.key = operations, key

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        key = self.key(name)
        if not func.is_view and name != "_unsafe_view":
            self.operations[key] += 1
        return func(*args, **(kwargs or {}))


@contextmanager
def operations(key: Callable[[str], str] = str) -> Iterator[Counter[str]]:
    """Yield the operations inside the block, by name or by a `key` of that.

    Views are free. An operator of ours or of torchvision is one.
    """
    counted = Counter[str]()
    with _Counting(counted, key):
        yield counted


class Parts:
    """Names the part of a step that is running. A backward operation belongs to the part that ran its forward one."""

    def __init__(self) -> None:
        self._of_node: dict[int, str] = {}

    def __call__(self, operation: str) -> str:
        frames, frame = list[tuple[Path, str]](), inspect.currentframe()
        while frame := frame.f_back if frame else None:
            if (file := frame.f_code.co_filename).startswith(str(PACKAGE)):
                frames.insert(0, (Path(file).relative_to(PACKAGE), frame.f_code.co_qualname))
        if (node := torch._C._current_autograd_node()) and frames[-1][1] == "Gradients.add":
            return self._of_node.get(node._sequence_nr(), "Gradients")
        if any(file.parts[0] == LOADER for file, _ in frames):
            return LOADER
        of_model = [name for file, name in frames if file.parts[0] == "model" and file.stem != "network"]
        of_training = [name for file, name in frames if file.parts[0] == "training"]
        part = (of_model[0] if of_model else of_training[-1]).partition(".")[0]
        part = "Optimizer" if "Optimizer.update" in of_training else part
        self._of_node.setdefault(torch.autograd._get_sequence_nr() - 1, part)
        return part


def step_operations(config: Config, split: Split, steps: int) -> dict[str, float]:
    """Return the mean operations of a step by part, over `steps` after the first, which folds the norms."""

    def made_up(tensor: torch.Tensor) -> Any:
        return (torch.ones_like(tensor, device="cpu") if tensor.is_meta else tensor).numpy().tolist()

    def attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """Take a GPU's fused kernel. Torch would spell the formula out for tensors that hold no values."""
        return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, None, True)[0]

    config, cluster = fit_to_data(config, split, True), Cluster(mock.Mock(), torch.device("meta"))
    state = TrainingState(config, split.categories, DataIdentity("", None), cluster)
    stepper = Stepper(state, Loader(ReusedSamples(split, config), 0, pin_memory=False), cluster)
    total, status = Counter[str](), RankStatus(*[0] * len(RankStatus._fields))
    with (
        gpu_branch(mock.Mock()),
        mock.patch.object(torch.Tensor, "tolist", made_up),
        mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", attention),
    ):
        for step in range(1 + steps):
            with operations(Parts()) as counted:
                state.update(stepper.allreduce(stepper.accumulate(step), status).gradient_norm)
            total.update(counted if step else {})
    return {part: count / steps for part, count in total.most_common() if part != LOADER}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment")
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--steps", type=int, default=4, help="to average over")
    args = parser.parse_intermixed_args()
    config = load_config(args.experiment, args.settings)
    parts = step_operations(config, open_training(config.data)[0], args.steps)
    for part, count in (parts | {"All": sum(parts.values())}).items():
        print(f"{count:6.0f}  {part}")


if __name__ == "__main__":
    main()
