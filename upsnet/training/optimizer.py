"""SGD, AdamW and Muon, and the learning rate's schedule over steps or minutes.

All optimizer state exists from the start as named tensors, so saving, restoring and broadcasting it are plain copies.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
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
_GRAM_MULTIPLE = 64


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
        beta, lr, momenta = self._config.momentum, rates["lr"], self._state("momentum", names)
        torch._foreach_lerp_(momenta, gradients, 1 - beta)
        ahead = torch._foreach_lerp(gradients, momenta, beta)
        rows = [len(self._parameters[name]) for name in names]
        updates, matrices = ([*map(_wide_matrix, flat, rows)] for flat in (ahead, weights))
        with with_tf32(False, weights[0].device):  # the Newton-Schulz steps would blow up its rounding errors
            for matrix, factor, update in zip(matrices, orthogonalising_factors(updates), updates, strict=True):
                size = 0.2 * update.shape[1] ** 0.5  # that of AdamW's updates, so that one rate serves both
                matrix.addmm_(factor, update, beta=1 - lr * rates["weight_decay"], alpha=-lr * size)

    def _state(self, kind: str, names: list[str]) -> list[Tensor]:
        return [in_memory_order(self.tensors[f"{kind}.{name}"]) for name in names]


def _wide_matrix(values: Tensor, rows: int) -> Tensor:
    """View a flat tensor as a matrix of `rows`, transposed if it has fewer columns than that."""
    matrix = values.view(rows, -1)
    return matrix.T if rows > matrix.shape[1] else matrix


def orthogonalising_factors(matrices: Sequence[Tensor]) -> list[Tensor]:
    """For each [n, m] matrix with n <= m, find the [n, n] factor that moves its singular values to about 1.

    Newton-Schulz steps run on the Gram matrices. Those of like size go in one batch, padded with zeros, which change
    nothing.
    """
    by_side, factors = defaultdict(list), {}
    for number, matrix in enumerate(matrices):
        by_side[math.ceil(len(matrix) / _GRAM_MULTIPLE) * _GRAM_MULTIPLE].append((number, matrix, len(matrix)))
    for side, members in by_side.items():
        grams = matrices[0].new_zeros(len(members), side, side)
        for gram, (_, matrix, rows) in zip(grams, members, strict=True):
            torch.mm(matrix, matrix.T, out=gram[:rows, :rows])
        for factor, (number, _, rows) in zip(_newton_schulz(grams), members, strict=True):
            factors[number] = factor[:rows, :rows]
    return [factors[number] for number in range(len(matrices))]


def _newton_schulz(grams: Tensor) -> Tensor:
    """Return the product of five steps for [B, n, n] Gram matrices, with the division by their matrices' norms."""
    squared_norms = grams.diagonal(dim1=1, dim2=2).sum(1).clamp_(min=1e-24)[:, None, None]
    grams, constant = grams / squared_norms, 3.4445 * torch.eye(grams.shape[1], device=grams.device)

    def step_for(grams: Tensor) -> Tensor:
        return constant.add(grams, alpha=-4.775).baddbmm_(grams, grams, alpha=2.0315)

    product = step = step_for(grams)
    for _ in range(4):
        step = step_for(grams := step @ grams @ step)
        product = step @ product
    return product * squared_norms.rsqrt()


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
