"""Everything that a run carries from one step to the next. The samples need no state: they follow from the step."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import zip_longest

import torch
from torch import Tensor

from upsnet.config import Config
from upsnet.model import UPSNet
from upsnet.structures import Categories
from upsnet.training.cluster import Cluster
from upsnet.training.gradients import Gradients
from upsnet.training.guard import Guard, Health
from upsnet.training.schedule import learning_rate, share_done
from upsnet.training.solver import Solver, trainable
from upsnet.weights.initial import initialise


@dataclass
class Progress:
    step: int = 0  # steps taken, skipped ones included
    updates: int = 0  # steps that changed the weights
    seconds: float = 0.0  # of training, by rank 0's clock
    unlogged_sums: list[float] = field(default_factory=list)  # of the metrics since the last line of the log
    unlogged_steps: int = 0
    unreadable: list[str] = field(default_factory=list)
    health: Health = field(default_factory=Health)

    def add_metrics(self, metrics: list[float]) -> None:
        self.unlogged_sums = [a + b for a, b in zip_longest(self.unlogged_sums, metrics, fillvalue=0.0)]
        self.unlogged_steps += 1

    def take_means(self) -> list[float]:
        means = [total / self.unlogged_steps for total in self.unlogged_sums]
        self.unlogged_sums, self.unlogged_steps = [], 0
        return means


class TrainingState:
    def __init__(self, config: Config, categories: Categories, cluster: Cluster) -> None:
        self.config, self.categories = config, categories
        self.model = self._new_model().to(cluster.device)
        self.solver = Solver(trainable(self.model), config.train)
        self.gradients = Gradients(trainable(self.model), cluster, config.train.compress_gradients)
        self.progress = Progress()
        self.is_whole = False  # not before it is filled, nor while that is under way

    @property
    def guard(self) -> Guard:
        return Guard(self.config.train, self.progress.health)

    @property
    def share_done(self) -> float:
        return share_done(self.config.train, self.progress.step, self.progress.seconds)

    @property
    def log_is_due(self) -> bool:
        return self.progress.step % self.config.train.log_every == 0 or self.share_done == 1

    @property
    def lr(self) -> float:
        progress = self.progress
        return learning_rate(self.config.train, progress.step, progress.seconds) * progress.health.lr_factor

    def update(self, gradient_norm: float) -> None:
        """Apply the step's gradient, whose norm without the loss scale is given."""
        limit = self.config.train.clip_norm
        factor = (limit / gradient_norm if limit and gradient_norm > limit else 1) / self.guard.loss_scale
        if factor != 1:
            self.gradients.flat.mul_(factor)
        self.solver.update(self.gradients.views, self.lr)
        self.progress.updates += 1

    def tensors(self) -> dict[str, Tensor]:
        """The live tensors, by name."""
        return {f"model.{name}": tensor for name, tensor in self.model.state_dict().items()} | self.solver.tensors

    def start_afresh(self) -> None:
        """Go to step 0. This may download weights, so only rank 0 calls it."""
        model = self._new_model()
        initialise(model, self.config)
        zeros = dict.fromkeys(self.solver.tensors, torch.zeros(()))
        self.restore({f"model.{name}": tensor for name, tensor in model.state_dict().items()} | zeros, Progress())

    def restore(self, saved: Mapping[str, Tensor], progress: Progress) -> None:
        for name, tensor in self.tensors().items():
            tensor.copy_(saved[name])
        self.progress, self.is_whole = progress, True

    def share(self, cluster: Cluster) -> None:
        """Give every rank the state of rank 0."""
        self.is_whole = cluster.rank == 0
        self.progress = cluster.from_first(self.progress)
        cluster.broadcast(self.tensors().values())
        self.is_whole = True

    def _new_model(self) -> UPSNet:
        torch.manual_seed(self.config.train.seed)
        return UPSNet(self.config.model, self.categories)


def checksum(tensors: Mapping[str, Tensor], text: str = "") -> str:
    crc = zlib.crc32(text.encode())
    for name in sorted(tensors):
        values = tensors[name].detach().cpu().contiguous().numpy()
        crc = zlib.crc32(values.reshape(-1).data, zlib.crc32(f"{name}{values.shape}".encode(), crc))
    return f"{crc:08x}"


def all_finite(tensors: Mapping[str, Tensor]) -> bool:
    return bool(torch.stack([tensor.sum() for tensor in tensors.values()]).isfinite().all())
