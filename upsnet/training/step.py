"""One step: each rank's micro-batches, and the allreduce that gives all ranks the same gradient and metrics."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from upsnet.config import TrainConfig
from upsnet.data.dataset.loader import Loader, plan_micro_batches
from upsnet.data.dataset.reuse import Reuse
from upsnet.distributed.cluster import Cluster
from upsnet.errors import UpsnetError, is_out_of_memory
from upsnet.model import PanopticModel
from upsnet.model.precision import in_precision, with_tf32
from upsnet.structures.batch import Batch, Target
from upsnet.training.state import TrainingState

T = TypeVar("T")


@dataclass(frozen=True)
class MicroBatch:
    """What a rank keeps of one micro-batch."""

    images: list[str]
    numbers: range  # of its samples
    metrics: Tensor  # float32 [M] on the device: sums over the images, in the order of `TrainingState.metric_names`
    problems: list[str]  # about unreadable images, which others replaced
    data_seconds: float  # spent waiting for the loader


class RankStatus(NamedTuple):
    """What a rank tells the others with each step. They all get the sums over the ranks."""

    seconds: float  # since the last step, by the leader's clock
    data_seconds: float
    unreadable_images: float
    # The rest count the ranks that have met a request.
    callback_ends_run: float
    hosts_changed: float
    stop_file: float
    sigusr1: float
    sigterm: float
    sigint: float


@dataclass(frozen=True)
class StepResult:
    """The numbers of a step, which are the same on all ranks."""

    metrics: dict[str, float]  # means over the batch, and `lr`
    gradient_norm: float  # without the loss scale
    status: RankStatus


class Stepper:
    """Computes the gradient of a step into `state.gradients`, and leaves the weights as they are."""

    def __init__(self, state: TrainingState, loader: Loader, cluster: Cluster) -> None:
        self._state, self._loader, self._cluster = state, loader, cluster
        self._frozen_features: ReuseCache[list[Tensor] | None] = ReuseCache(state.config.train)
        self._taught_targets: ReuseCache[list[Target]] = ReuseCache(state.config.train)
        self._compiled = CompiledModules(state.model, state.config.train.compile)
        self._is_first = True  # the first step imports, compiles and tunes, which must not count as a hang

    def accumulate(self, step: int) -> list[MicroBatch]:
        """Run this rank's micro-batches of the batch that follows `step` steps, and start the gradient's allreduce."""
        state, loader, cluster, config = self._state, self._loader, self._cluster, self._state.config.train
        count = len(plan_micro_batches(config, step, cluster.rank, cluster.size))
        ahead = range(step, step + 1 + math.ceil(loader.depth / max(1, count)))
        plan = [numbers for each in ahead for numbers in plan_micro_batches(config, each, cluster.rank, cluster.size)]
        micro_batches = []
        state.gradients.clear()
        for index, numbers in enumerate(plan[:count]):
            activity = f"waiting for its loader to read {loader.names(numbers)} for step {step + 1}"
            cluster.watchdog.note(activity, slow=self._is_first)
            started = time.monotonic()
            batch, problems = loader.get(numbers, upcoming=plan[index + 1 :])
            data_seconds = time.monotonic() - started

            cluster.watchdog.note(f"training on {', '.join(batch.names)} in step {step + 1}", slow=self._is_first)
            metrics = self._forward_backward(batch.to(cluster.device), numbers, is_last=index == count - 1)
            micro_batches.append(MicroBatch(batch.names, numbers, metrics, problems, data_seconds))
        self._is_first = False
        return micro_batches

    def allreduce(self, micro_batches: list[MicroBatch], status: RankStatus) -> StepResult:
        """Sum the gradient, the metrics and the status over the ranks, with one wait for the device."""
        state, cluster = self._state, self._cluster
        names, batch_size = state.metric_names, state.config.train.batch_size
        numbers = torch.tensor([*status, *[0.0] * len(names)], pin_memory=cluster.device.type == "cuda")
        numbers = numbers.to(cluster.device, non_blocking=True)
        for each in micro_batches:
            numbers[len(status) :] += each.metrics
        # Engines may match collectives by their order, so this one follows the last bucket on every rank.
        state.gradients.send_the_rest()
        cluster.start_sum(numbers, "metrics")
        squared_norm, *sums = torch.cat([state.gradients.finish()[None], numbers]).tolist()
        means = {name: total / batch_size for name, total in zip(names, sums[len(status) :], strict=True)}
        gradient_norm = math.sqrt(squared_norm) / state.guard.loss_scale
        return StepResult({"lr": state.lr, **means}, gradient_norm, RankStatus(*sums[: len(status)]))

    def _forward_backward(self, batch: Batch, numbers: range, *, is_last: bool) -> Tensor:
        """Add one micro-batch's gradient, and return its metrics [M]."""
        state, config, device = self._state, self._state.config.train, self._cluster.device
        with with_tf32(config.tf32, device), self._compiled.in_use():
            with in_precision(config.precision, device):
                frozen = self._frozen_features.of(batch, numbers, state.model.frozen_features)
                losses = state.model.losses(self._taught(batch, numbers, frozen), frozen)
            loss = torch.stack(list(losses.terms.values())).sum()
            state.gradients.add(loss * (state.guard.loss_scale / config.batch_size), is_last=is_last)
        named = {"loss": loss, **losses.terms, **losses.stats}
        return torch.stack([named[name].detach() for name in state.metric_names])

    def _taught(self, batch: Batch, numbers: range, frozen: list[Tensor] | None) -> Batch:
        """Let the teacher complete the labels. A fixed one sees a reused sample only once."""
        if not ((teacher := self._state.teacher) and self._state.is_taught):
            return batch
        if teacher.is_fixed and (
            kept := self._taught_targets.of(batch, numbers, lambda new: teacher.complete(new, frozen).targets)
        ):
            targets = [replace(old, seed=new.seed) for old, new in zip(kept, batch.targets, strict=True)]
            return replace(batch, targets=targets)
        return teacher.complete(batch, frozen)


class ReuseCache(Generic[T]):
    """What a frozen network has computed, for the samples that `train.sample_reuse` brings back.

    It only saves time. What it lacks, as after a resume, is computed again and comes out the same.
    """

    def __init__(self, config: TrainConfig) -> None:
        self._reuse, self._is_useful = Reuse(config), config.sample_reuse > 1
        self._kept: dict[tuple[tuple[int, ...], tuple[str, ...]], T] = {}

    def of(self, batch: Batch, numbers: range, compute: Callable[[Batch], T]) -> T | None:
        """Return `compute` of the micro-batch with these sample numbers, or None if samples are not reused."""
        if not self._is_useful:
            return None
        oldest = self._reuse.oldest_source(numbers[0])
        self._kept = {key: value for key, value in self._kept.items() if key[0][0] >= oldest}
        key = tuple(map(self._reuse.source, numbers)), tuple(batch.names)  # an unreadable image changes the names
        if key not in self._kept:
            self._kept[key] = compute(batch)
        return self._kept[key]


class CompiledModules:
    """`train.compile`: the model's compilable modules, as graphs that serve every image size.

    Only training steps use the graphs, so validation and replays cause no compilation, and hooks see every module.
    """

    def __init__(self, model: PanopticModel, enabled: bool) -> None:
        modules = model.compilable_modules() if enabled else []
        self._forwards = {module: _for_any_size(module) for module in modules}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Use the graphs for a forward and backward pass. Each is compiled when it first runs."""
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
    """Compile a module's `forward` with the height and width of its input maps left open."""
    compiled = torch.compile(module.forward, options={"force_layout_optimization": True})

    def forward(maps: Tensor | list[Tensor]) -> Any:
        # Otherwise the first size gets a graph of its own, and sides that happen to be equal are taken to stay so.
        for each in [maps] if isinstance(maps, Tensor) else maps:
            torch._dynamo.maybe_mark_dynamic(each, (2, 3))
        return compiled(maps)

    return forward
