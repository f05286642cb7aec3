"""SGD, AdamW and Muon, and the learning rate's schedule over steps or minutes.

All optimizer state exists from the start as named tensors, so saving, restoring and broadcasting it are plain copies.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from upsnet.config import TrainConfig
from upsnet.model import ParameterGroup
from upsnet.model.precision import with_tf32
from upsnet.operators.layout import in_memory_order

LONGEST_WARMUP = 0.1  # as a fraction of `train.minutes`
POLY_POWER = 0.9


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


class _UpdateGroup(NamedTuple):
    """The settings shared by the parameters that are updated in one call."""

    rule: str
    lr_factor: float
    weight_decay: float
    pretrained: bool


class Optimizer:
    def __init__(
        self, parameters: Mapping[str, Tensor], groups: Mapping[str, ParameterGroup], config: TrainConfig
    ) -> None:
        self._parameters, self._config = parameters, config
        self._groups: dict[_UpdateGroup, list[str]] = defaultdict(list)
        self.tensors: dict[str, Tensor] = {}
        for name, parameter in parameters.items():
            group = groups[name]
            rule = "adamw" if config.optimizer == "muon" and not group.hidden_matrix else config.optimizer
            factor = group.lr_scale * (config.backbone_lr_factor if group.pretrained else 1)
            factor *= config.bias_lr_factor if group.bias else 1
            factor *= config.backbone_layer_decay**group.layers_above
            weight_decay = config.weight_decay if group.decays else 0
            self._groups[_UpdateGroup(rule, factor, weight_decay, group.pretrained)].append(name)
            self.tensors[f"momentum.{name}"] = torch.zeros_like(parameter)
            if rule == "adamw":
                self.tensors[f"variance.{name}"] = torch.zeros_like(parameter)
                self.tensors[f"updates.{name}"] = parameter.new_zeros(())

    @torch.no_grad()
    def update(self, gradients: Mapping[str, Tensor], lr: float, backbone_lr_fraction: float = 1) -> None:
        """Take one step at the rate `lr`, of which pretrained weights get `backbone_lr_fraction`.

        `gradients` have the memory layout of their parameters.
        """
        for (rule, factor, weight_decay, pretrained), names in self._groups.items():
            factor *= backbone_lr_fraction if pretrained else 1
            step = {"sgd": self._sgd, "adamw": self._adamw, "muon": self._muon}[rule]
            weights = [in_memory_order(self._parameters[name]) for name in names]
            flat_gradients = [in_memory_order(gradients[name]) for name in names]
            step(names, weights, flat_gradients, lr=lr * factor, weight_decay=weight_decay)
        torch.autograd.graph.increment_version(self._parameters.values())  # fused updates are not counted as writes

    def _sgd(self, names: list[str], weights: list[Tensor], gradients: list[Tensor], **rates: Any) -> None:
        momenta: list[Tensor | None] = [*self._state("momentum", names)]
        options: dict[str, Any] = {"momentum": self._config.momentum, "dampening": 0, "nesterov": False}
        sgd(weights, gradients, momenta, fused=True, maximize=False, **options, **rates)

    def _adamw(self, names: list[str], weights: list[Tensor], gradients: list[Tensor], **rates: Any) -> None:
        momenta, variances, updates = (self._state(kind, names) for kind in ("momentum", "variance", "updates"))
        options: dict[str, Any] = {"beta1": self._config.momentum, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}
        adamw(weights, gradients, momenta, variances, [], updates, fused=True, maximize=False, **options, **rates)

    def _muon(self, names: list[str], weights: list[Tensor], gradients: list[Tensor], **rates: Any) -> None:
        """Take a Muon step in float32, on kernels as matrices. Torch's takes no kernels, and is slow on a CPU."""
        beta = self._config.momentum
        momenta = self._state("momentum", names)
        for name, weight, gradient, momentum in zip(names, weights, gradients, momenta, strict=True):
            ahead = gradient.lerp(momentum.lerp_(gradient, 1 - beta), beta).view(len(self._parameters[name]), -1)
            size = 0.2 * max(ahead.shape) ** 0.5  # that of AdamW's updates, so that one rate serves both
            weight.mul_(1 - rates["lr"] * rates["weight_decay"])
            weight.add_(orthogonalised(ahead).flatten(), alpha=-rates["lr"] * size)

    def _state(self, kind: str, names: list[str]) -> list[Tensor]:
        return [in_memory_order(self.tensors[f"{kind}.{name}"]) for name in names]


def orthogonalised(matrix: Tensor) -> Tensor:
    """Move a matrix's singular values to about 1, by Newton-Schulz steps on its smaller Gram matrix."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    with with_tf32(False, matrix.device):  # the steps would blow up its rounding errors
        gram = matrix @ matrix.T
        product = identity = torch.eye(len(gram), device=gram.device)
        for _ in range(5):
            step = torch.addmm(3.4445 * identity - 4.775 * gram, gram, gram, alpha=2.0315)
            product, gram = step @ product, step @ gram @ step
        return product @ matrix


def fraction_done(config: TrainConfig, step: int, seconds: float) -> float:
    return min(1.0, step / config.steps if config.minutes is None else seconds / (60 * config.minutes))


def decay_problem(config: TrainConfig) -> str | None:
    """Return a message if the schedule has decay steps, but the run ends before the first."""
    if config.schedule != "step" or min(config.decay_steps, default=0) < config.steps:
        return None
    return (
        f"The rate will never decay: `train.schedule` is step, and none of `train.decay_steps`="
        f"{list(config.decay_steps)} comes before `train.steps`={config.steps}. Set earlier ones or "
        "`train.schedule=poly`, or `train.decay_steps=[]` for a constant rate."
    )


def learning_rate(config: TrainConfig, step: int, seconds: float) -> float:
    """Return the rate of the step that follows `step` steps and `seconds` of training."""
    done = fraction_done(config, step, seconds)
    warm = step / config.warmup_steps if config.warmup_steps else 1
    if config.minutes is not None:
        warm = max(warm, done / LONGEST_WARMUP)
    decay = {
        "step": 0.1 ** sum(done >= decay_step / config.steps for decay_step in config.decay_steps),
        "poly": (1 - done) ** POLY_POWER,
        "cosine": (1 + math.cos(math.pi * done)) / 2,
    }[config.schedule]
    return config.lr * min(1, 0.1 + 0.9 * warm) * decay


def backbone_lr_fraction(config: TrainConfig, done: float) -> float:
    """Return the fraction of their rate that pretrained weights get once the fraction `done` of the run is over."""
    return min(1, max(0, done / config.backbone_delay - 1)) if config.backbone_delay else 1
