"""One step's passes, up to the point where all ranks hold the same gradient and the same numbers about it."""

import math
import time
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from upsnet.data.dataset.loader import Loader, plan_passes
from upsnet.distributed.ranks import Cluster
from upsnet.model.precision import in_precision, with_tf32
from upsnet.training.state import TrainingState


@dataclass(frozen=True)
class Pass:
    """One of this rank's forward and backward passes."""

    images: list[str]
    numbers: range  # of its samples
    metrics: Tensor  # float32 [M] on the device: sums over the images, in the order of `TrainingState.metric_names`
    problems: list[str]  # about unreadable images, which others replaced
    data_seconds: float  # spent waiting for the loader


class Status(NamedTuple):
    """What a rank tells the others with each step. They get the sums over all ranks."""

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
class Outcome:
    """What all ranks know of a step."""

    metrics: dict[str, float]  # means over the batch, and `lr`
    gradient_norm: float
    status: Status


def run_passes(state: TrainingState, step: int, loader: Loader, cluster: Cluster, *, warming_up: bool) -> list[Pass]:
    """Accumulate the gradient of this rank's part of the batch that follows `step` steps, and start its allreduce.

    A process's first step is `warming_up`: it imports, compiles and tunes, which must not count as a hang.
    """
    config, passes = state.config.train, []
    count = len(plan_passes(config, step, cluster.rank, cluster.size))
    ahead = range(step, step + 1 + math.ceil(loader.depth / max(1, count)))
    plan = [numbers for each in ahead for numbers in plan_passes(config, each, cluster.rank, cluster.size)]
    state.gradients.clear()
    for index, numbers in enumerate(plan[:count]):
        activity = f"waiting for its loader to read {loader.names(numbers)} for step {step + 1}"
        cluster.watchdog.note(activity, slow=warming_up)
        started = time.monotonic()
        batch, problems = loader.get(numbers, upcoming=plan[index + 1 :])
        data_seconds = time.monotonic() - started

        cluster.watchdog.note(f"training on {', '.join(batch.names)} in step {step + 1}", slow=warming_up)
        batch = batch.to(cluster.device)
        with with_tf32(config.tf32, cluster.device), state.trunk.in_use():
            with in_precision(config.precision, cluster.device):
                losses = state.model.losses(batch, state.frozen_maps.of(batch, numbers))
            loss = torch.stack(list(losses.terms.values())).sum()
            state.gradients.add(loss * (state.guard.loss_scale / config.batch_size), last_pass=index == count - 1)
        named = {"loss": loss, **losses.terms, **losses.stats}
        metrics = torch.stack([named[name].detach() for name in state.metric_names])
        passes.append(Pass(batch.names, numbers, metrics, problems, data_seconds))
    return passes


def exchange(state: TrainingState, passes: list[Pass], status: Status, cluster: Cluster) -> Outcome:
    """Sum the gradient, the metrics and the status over the ranks, with one wait for the device."""
    names, batch_size = state.metric_names, state.config.train.batch_size
    numbers = torch.tensor([*status, *[0.0] * len(names)], pin_memory=cluster.device.type == "cuda")
    numbers = numbers.to(cluster.device, non_blocking=True)
    for each in passes:
        numbers[len(status) :] += each.metrics
    # Engines may match collectives by their order, so this one follows the last bucket on every rank.
    state.gradients.send_the_rest()
    cluster.start_sum(numbers, "metrics")
    squared_norm, *sums = torch.cat([state.gradients.finish()[None], numbers]).tolist()
    means = {name: total / batch_size for name, total in zip(names, sums[len(status) :], strict=True)}
    gradient_norm = math.sqrt(squared_norm) / state.guard.loss_scale
    return Outcome({"lr": state.lr, **means}, gradient_norm, Status(*sums[: len(status)]))
