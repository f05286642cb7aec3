"""`upsnet replay`: rerun a bad step in one process, and name where its first non-finite value arose."""

import dataclasses
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from upsnet.config import Config, override
from upsnet.config.loading import config_from_tree
from upsnet.console import console
from upsnet.data.loader import load
from upsnet.data.samples import TrainingSamples
from upsnet.data.splits import open_training
from upsnet.errors import InputError, UpsnetError
from upsnet.model import UPSNet
from upsnet.structures import Batch
from upsnet.training import host
from upsnet.training.bad_steps import FORMAT_VERSION, Fault, oldest_first
from upsnet.training.step import forward
from upsnet.weights.model_file import read_model

log = logging.getLogger(__name__)


def replay(record_path: str | Path, overrides: Sequence[str] = ()) -> None:
    """`overrides` are for data that has moved, like `data.root=elsewhere`."""
    path = Path(record_path)
    record, faults = _read_record(path)
    config = override(config_from_tree(record["config"], str(path)), overrides)
    samples = TrainingSamples(open_training(config.data)[0], config.data, config.train.seed)
    weights, device = read_model(_find_weights(path.parent / record["weights"])), host.take_device(0, 1)
    for fault in faults:
        console.print(f"Step {record['step']}, rank {fault.rank}: {fault.what}.", soft_wrap=True)
        for numbers in fault.passes:
            batch = load(samples, numbers).batch
            if not set(batch.names) <= set(fault.images):
                log.warning("The data has changed: the step had %s.", ", ".join(fault.images))
            model = weights.build().train().to(device)
            if origin := first_non_finite(model, batch.to(device), config, record["loss_scale"]):
                console.print(
                    f"With {', '.join(batch.names)}, the first non-finite value is in {origin}.", soft_wrap=True
                )
                return
    raise UpsnetError(
        "Every value was finite this time. If the weights, the data and the kind of device are those of the run, "
        "the fault was a passing one: check that rank's hardware."
    )


def first_non_finite(model: UPSNet, batch: Batch, config: Config, loss_scale: float) -> str | None:
    """Where one pass first goes wrong. It leaves hooks on the model."""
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
    losses = forward(model, batch, config.train.precision)
    for name, loss in losses.terms.items():
        check(f"the loss `{name}`, though every module's output is finite", loss)
    if not found and losses.stats["non_finite_proposals"]:
        found.append("the proposals of the module `rpn`")
    (sum(losses.terms.values(), torch.zeros(())) * (loss_scale / config.train.batch_size)).backward()
    return found[0] if found else None


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif dataclasses.is_dataclass(value):
        yield from _tensors(vars(value))
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(part)


def _read_record(path: Path) -> tuple[dict[str, Any], list[Fault]]:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] <= FORMAT_VERSION:
            record = {key: stored[key] for key in ("step", "weights", "loss_scale", "config")}
            return record, [Fault(**fault) for fault in stored["faults"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path}: not the record of a bad step ({error}). Give a run's bad_steps/step-*.json."
        ) from error
    raise InputError(
        f"{path}: its `format_version` is newer than {FORMAT_VERSION}, which this upsnet reads. Upgrade it."
    )


def _find_weights(exact: Path) -> Path:
    if exact.exists():
        return exact
    if not (kept := oldest_first(exact.parent, "weights-*.safetensors")):
        raise InputError(f"{exact}: the weights of this step are missing. Keep the record in its `bad_steps` folder.")
    log.warning("The weights of this step have been pruned, so those of a later bad step stand in: %s", kept[0])
    return kept[0]
