"""Fused SGD and AdamW, and the moving average of the weights.

All state exists from the start as named tensors, so that saving, restoring and broadcasting it are plain copies.
"""

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from upsnet.config import TrainConfig
from upsnet.model import UPSNet


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


class Solver:
    def __init__(self, parameters: Mapping[str, Tensor], config: TrainConfig) -> None:
        self._parameters, self._config = parameters, config
        self._groups: dict[tuple[float, float], list[str]] = defaultdict(list)  # by rate factor and weight decay
        self.tensors: dict[str, Tensor] = {}
        for name, parameter in parameters.items():
            factor = config.backbone_lr_factor if name.startswith("backbone.") else 1
            factor *= config.bias_lr_factor if name.endswith("bias") else 1
            self._groups[factor, config.weight_decay if parameter.ndim > 1 else 0].append(name)
            self.tensors[f"momentum.{name}"] = torch.zeros_like(parameter)
            if config.optimizer == "adamw":
                self.tensors[f"variance.{name}"] = torch.zeros_like(parameter)
                self.tensors[f"updates.{name}"] = parameter.new_zeros(())

    @torch.no_grad()
    def update(self, gradients: Mapping[str, Tensor], lr: float) -> None:
        step = self._sgd if self._config.optimizer == "sgd" else self._adamw
        for (factor, weight_decay), names in self._groups.items():
            weights, slopes = [self._parameters[name] for name in names], [gradients[name] for name in names]
            step(names, weights, slopes, lr=lr * factor, weight_decay=weight_decay, fused=True, maximize=False)

    def _sgd(self, names: list[str], weights: list[Tensor], slopes: list[Tensor], **common: Any) -> None:
        momenta: list[Tensor | None] = [*self._state("momentum", names)]
        sgd(weights, slopes, momenta, momentum=self._config.momentum, dampening=0, nesterov=False, **common)

    def _adamw(self, names: list[str], weights: list[Tensor], slopes: list[Tensor], **common: Any) -> None:
        momenta, variances, updates = (self._state(kind, names) for kind in ("momentum", "variance", "updates"))
        options: dict[str, Any] = {"beta1": self._config.momentum, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}
        adamw(weights, slopes, momenta, variances, [], updates, **options, **common)

    def _state(self, kind: str, names: list[str]) -> list[Tensor]:
        return [self.tensors[f"{kind}.{name}"] for name in names]


class Average:
    """A second model, whose weights trail those of the first."""

    def __init__(self, model: UPSNet, decay: float) -> None:
        self.model, self._decay = copy.deepcopy(model), decay
        self._sources: list[Tensor] = list(trainable(model).values())
        self._targets: list[Tensor] = list(trainable(self.model).values())

    @torch.no_grad()
    def update(self, earlier_updates: int) -> None:
        decay = min(self._decay, (1 + earlier_updates) / (10 + earlier_updates))
        torch._foreach_lerp_(self._targets, self._sources, 1 - decay)
