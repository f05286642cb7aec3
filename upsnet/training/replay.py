"""Rerunning a bad step in one process, to name where its first non-finite value arose."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from upsnet.config import Config, override
from upsnet.data.dataset.loader import load
from upsnet.data.dataset.reuse import ReusedSamples
from upsnet.data.made_masks import with_made_masks
from upsnet.data.opening import open_training
from upsnet.distributed.devices import choose_device
from upsnet.errors import InputError, UpsnetError
from upsnet.model import PanopticModel
from upsnet.model.precision import in_precision, with_tf32
from upsnet.structures.batch import Batch
from upsnet.training.bad_steps import BadStepRecords, read_bad_step
from upsnet.training.tuning import split_for_tuning
from upsnet.training.unlabelled import open_unlabelled
from upsnet.weights.model_file import read_model

log = logging.getLogger(__name__)


def replay(path: Path, overrides: Sequence[str] = ()) -> str:
    """Rerun a recorded step, and say where it first goes wrong. `overrides` are for data that has moved.

    A record holds no teacher, so the step has its images' own labels and none that a teacher added.
    """
    record = read_bad_step(path)
    config = override(record.config, overrides)
    whole, val = open_training(config.data)
    (train,) = with_made_masks([split_for_tuning(whole, val, config)[0]], config.data, choose_device())
    samples = ReusedSamples(train, config, open_unlabelled(config, whole, val))
    weights, device = read_model(_find_weights(path.parent / record.weights)), choose_device()
    for fault in record.faults:
        for numbers in fault.micro_batches:
            batch = load(samples, numbers).batch
            if not set(batch.names) <= set(fault.images):
                log.warning("The data has moved or changed: the step had %s.", ", ".join(fault.images))
            model = weights.build().train().to(device)
            with with_tf32(config.train.tf32, device):
                origin = first_non_finite(model, batch.to(device), config, record.loss_scale)
            if origin:
                return (
                    f"Step {record.step}, rank {fault.rank}: {fault.what}.\n"
                    f"With {', '.join(batch.names)}, the first non-finite value is in {origin}."
                )
    raise UpsnetError(
        "Every value was finite this time. If the weights, the data and the kind of device are those of the run, "
        "the fault was a passing one: check that rank's hardware."
    )


def first_non_finite(model: PanopticModel, batch: Batch, config: Config, loss_scale: float) -> str | None:
    """Run one micro-batch and name the place of its first non-finite value, if any. Hooks stay on the model."""
    found: list[str] = []

    def check(place: str, value: Any) -> None:
        if not found and not all(tensor.isfinite().all() for tensor in _tensors(value)):
            found.append(place)

    def check_output(name: str, module: nn.Module, _: Any, output: Any) -> None:
        check(f"the output of the module `{name}` ({type(module).__name__})", output)

    check("the labels", batch.targets)
    for name, tensor in model.state_dict().items():
        check(f"the weights `{name}`", tensor)
    for name, module in model.named_modules():
        module.register_forward_hook(partial(check_output, name))  # a module finishes before the one that called it
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.register_hook(partial(check, f"the backward pass, at or just before `{name}`"))
    with in_precision(config.train.precision, batch.images.pixels.device):
        losses = model.losses(batch)
    for name, loss in losses.terms.items():
        check(f"the loss `{name}`, though every module's output is finite", loss)
    if not found and losses.stats.get("non_finite_proposals"):
        found.append("the proposals")
    (sum(losses.terms.values(), torch.zeros(())) * (loss_scale / config.train.batch_size)).backward()
    return found[0] if found else None


def _tensors(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in a nest of dataclasses, mappings and sequences."""
    if isinstance(value, Tensor):
        yield value
    elif dataclasses.is_dataclass(value):
        yield from _tensors(vars(value))
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(part)


def _find_weights(exact: Path) -> Path:
    if exact.exists():
        return exact
    if not (kept := BadStepRecords(exact.parent).weights()):
        raise InputError(f"{exact}: the weights of this step are missing. Keep the record in its `bad_steps` folder.")
    log.warning("The weights of this step have been pruned, so those of a later bad step stand in: %s", kept[0])
    return kept[0]
