"""The state that a run carries from step to step. The sampler has none: the samples follow from the step."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from upsnet.config import Config
from upsnet.distributed.cluster import Cluster
from upsnet.model import build_model
from upsnet.structures.categories import Categories
from upsnet.training.gradients import Gradients
from upsnet.training.guard import Guard, Health
from upsnet.training.optimizer import Optimizer, backbone_lr_fraction, fraction_done, learning_rate, trainable
from upsnet.training.teacher import teacher_of
from upsnet.weights.initial import initialise


class DataIdentity(NamedTuple):
    """Hashes of a run's splits, which change with their labels but not with their paths."""

    train: str
    val: str | None


@dataclass
class Progress:
    """The counters that a checkpoint stores beside its tensors."""

    step: int = 0  # steps taken, skipped ones included
    updates: int = 0  # steps that changed the weights
    seconds: float = 0.0  # of training, by the leader's clock
    ended_early: bool = False  # by a callback or `train.patience`
    unlogged_sums: dict[str, float] = field(default_factory=dict)  # of the metrics since the last line of the log
    unlogged_steps: int = 0
    unreadable: list[str] = field(default_factory=list)
    health: Health = field(default_factory=Health)

    def add_metrics(self, metrics: Mapping[str, float]) -> None:
        self.unlogged_sums = {name: self.unlogged_sums.get(name, 0.0) + value for name, value in metrics.items()}
        self.unlogged_steps += 1

    def take_means(self) -> dict[str, float]:
        """Return the means of the metrics that were added since the last call."""
        means = {name: total / self.unlogged_steps for name, total in self.unlogged_sums.items()}
        self.unlogged_sums, self.unlogged_steps = {}, 0
        return means


class TrainingState:
    """The model, the optimizer and the progress, which are the same on every rank."""

    def __init__(self, config: Config, categories: Categories, data: DataIdentity, cluster: Cluster) -> None:
        self.config, self.categories, self.data = config, categories, data
        with self._seeded():
            self.model = build_model(config.model, categories).to(cluster.device).train()
        self.metric_names = ("loss", *self.model.metric_names)
        self.teacher = teacher_of(self.model, config)
        self.optimizer = Optimizer(trainable(self.model), self.model.parameter_groups(), config.train)
        self.gradients = Gradients(trainable(self.model), cluster, config.train.compress_gradients)
        self.progress = Progress()
        self.given_keys: list[str] = []  # the config keys that the command set; the others are defaults
        self.is_complete = False  # false until it has been filled, and while a broadcast overwrites it

    @property
    def guard(self) -> Guard:
        return Guard(self.config.train, self.progress.health)

    @property
    def fraction_done(self) -> float:
        return fraction_done(self.config.train, self.progress.step, self.progress.seconds)

    @property
    def is_finished(self) -> bool:
        return self.fraction_done == 1 or self.progress.ended_early

    @property
    def should_continue(self) -> bool:
        """Whether the run has neither finished nor diverged."""
        return not self.is_finished and not self.guard.diverged

    @property
    def is_taught(self) -> bool:
        """Whether a teacher takes part in the next step."""
        return self.teacher is not None and self.teacher.has_begun(self.progress.updates, self.fraction_done)

    @property
    def lr(self) -> float:
        progress = self.progress
        return learning_rate(self.config.train, progress.step, progress.seconds) * progress.health.lr_factor

    def update(self, gradient_norm: float) -> None:
        """Unscale and clip the step's gradient, and apply it. `gradient_norm` is without the loss scale."""
        limit = self.config.train.clip_norm
        factor = (limit / gradient_norm if limit and gradient_norm > limit else 1) / self.guard.loss_scale
        if factor != 1:
            self.gradients.flat.mul_(factor)
        self.optimizer.update(
            self.gradients.views, self.lr, backbone_lr_fraction(self.config.train, self.fraction_done)
        )
        self.progress.updates += 1

    def tensors(self) -> dict[str, Tensor]:
        """Return the model's, optimizer's and teacher's tensors, not copied, under their names in a checkpoint."""
        own = {f"model.{name}": tensor for name, tensor in self.model.state_dict().items()}
        return own | self.optimizer.tensors | (self.teacher.tensors if self.teacher else {})

    def start_afresh(self) -> None:
        """Go to step 0 with the initial weights. This may download them, so only the leader calls it."""
        with self._seeded():
            model = build_model(self.config.model, self.categories)
            initialise(model, self.config)
        zeros = dict.fromkeys(self.tensors(), torch.zeros(()))  # a teacher copies the model at its first update
        self.restore(zeros | {f"model.{name}": tensor for name, tensor in model.state_dict().items()}, Progress())

    def restore(self, saved: Mapping[str, Tensor], progress: Progress) -> None:
        for name, tensor in self.tensors().items():
            tensor.copy_(saved[name])
        self.progress, self.is_complete = progress, True

    def broadcast(self, cluster: Cluster) -> None:
        """Give every rank the leader's state."""
        self.is_complete = cluster.is_leader
        self.progress = cluster.broadcast(self.progress)
        cluster.broadcast_tensors(self.tensors().values())
        self.is_complete = True

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """Seed torch's generator with the run's seed during a block, and restore it afterwards."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.config.train.seed)
            yield


def all_finite(tensors: Mapping[str, Tensor]) -> bool:
    return bool(torch.stack([tensor.sum() for tensor in tensors.values()]).isfinite().all())
