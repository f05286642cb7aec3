"""One step's passes, up to the point where all ranks hold the same gradient and the same numbers about it."""

import math
import time
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from upsnet.data.loader import Loader, plan_passes
from upsnet.model import UPSNet
from upsnet.structures import Batch, Losses
from upsnet.training.cluster import Cluster
from upsnet.training.state import TrainingState

METRIC_SLOTS = 32  # fixed, because an idle rank has made no pass and cannot know how many metrics there are


@dataclass(frozen=True)
class Pass:
    """One of this rank's passes, kept on the device in case the step turns out bad."""

    images: list[str]
    numbers: range
    metrics: dict[str, Tensor]  # sums over the images: `loss`, `non_finite_proposals`, then the rest


@dataclass
class Outcome:
    passes: list[Pass] = field(default_factory=list)  # of this rank
    problems: list[str] = field(default_factory=list)  # of this rank
    data_seconds: float = 0.0  # that this rank waited for its loader
    metrics: list[float] = field(default_factory=list)  # means over the global batch, in the order of `Pass.metrics`
    news: dict[str, float] = field(default_factory=dict)  # sums over the ranks
    gradient_norm: float = math.nan

    @property
    def loss(self) -> float:
        return self.metrics[0]

    @property
    def non_finite_proposals(self) -> float:
        return self.metrics[1]


def forward(model: UPSNet, batch: Batch, precision: str) -> Losses:
    device = batch.images.pixels.device.type
    with torch.autocast(device, getattr(torch, precision)) if precision != "float32" else nullcontext():
        return model.losses(batch)


def run_passes(state: TrainingState, step: int, loader: Loader, cluster: Cluster) -> Outcome:
    """Accumulate this rank's share of the batch that follows `step` steps. The gradient's allreduce starts here."""
    config, outcome = state.config.train, Outcome()
    count = len(plan_passes(config, step, cluster.rank, cluster.size))
    ahead = range(step, step + 1 + math.ceil(loader.depth / max(1, count)))
    plan = [numbers for each in ahead for numbers in plan_passes(config, each, cluster.rank, cluster.size)]
    state.gradients.clear()
    for index, numbers in enumerate(plan[:count]):
        cluster.watchdog.note(f"waiting for its loader to read {loader.names(numbers)} for step {step + 1}")
        started = time.monotonic()
        batch, problems = loader.get(numbers, upcoming=plan[index + 1 :])
        outcome.data_seconds += time.monotonic() - started
        outcome.problems += problems

        cluster.watchdog.note(f"training on {', '.join(batch.names)} in step {step + 1}")
        losses = forward(state.model, batch.to(cluster.device), config.precision)
        loss = torch.stack(list(losses.terms.values())).sum()
        state.gradients.add(loss * (state.guard.loss_scale / config.batch_size), last_pass=index == count - 1)
        metrics = {"loss": loss, "non_finite_proposals": losses.stats["non_finite_proposals"]}
        metrics |= losses.terms | losses.stats
        outcome.passes.append(Pass(batch.names, numbers, {name: value.detach() for name, value in metrics.items()}))
    return outcome


def exchange(state: TrainingState, outcome: Outcome, news: dict[str, float], cluster: Cluster) -> None:
    """Sum the gradient, the metrics and each item of `news` over the ranks, with one wait for the device."""
    shared = torch.tensor([*news.values(), *[0.0] * METRIC_SLOTS], pin_memory=cluster.device.type == "cuda")
    shared = shared.to(cluster.device, non_blocking=True)
    for each in outcome.passes:
        shared[len(news) : len(news) + len(each.metrics)] += torch.stack(list(each.metrics.values()))
    cluster.start_sum(shared, "metrics")
    squared_norm, *sums = torch.cat([state.gradients.finish()[None], shared]).tolist()
    outcome.gradient_norm = math.sqrt(squared_norm) / state.guard.loss_scale
    outcome.news = dict(zip(news, sums, strict=False))
    outcome.metrics = [total / state.config.train.batch_size for total in sums[len(news) :]]
