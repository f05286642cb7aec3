"""Reading files of tensors, and reading and writing our model file.

The model file is safetensors, with a JSON record in its metadata under the key `upsnet`:

- `spec`: the network's settings and the classes, which say what the tensors mean. It is read strictly.
- `config`: the whole training config. It is read leniently.
- `step` and `unfinished`: how far the run had come, where that is known.
- `learnt`: hashes of the training images, as `data/learnt.py` writes them.
- Checksums of the tensors and of the record itself.
"""

import json
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor

from upsnet.config import Config
from upsnet.config.loading import config_from_tree, updated
from upsnet.config.root import is_fixed_by_training, settings
from upsnet.errors import InputError
from upsnet.model import PanopticModel, build_model
from upsnet.storage.atomic import replacing
from upsnet.storage.integrity import ChecksumError, tensor_checksum, with_checksum
from upsnet.storage.migrations import current_version, read_record
from upsnet.structures.categories import Categories, Category
from upsnet.weights.convert.backbones import is_resnet
from upsnet.weights.convert.checkpoints import convert_published, is_published
from upsnet.weights.convert.mask_rcnn import is_mask_rcnn
from upsnet.weights.convert.names import State, check_tensors, listing, shapes_of

log = logging.getLogger(__name__)

METADATA_KEY = "upsnet"  # marks a model file of ours
_DAMAGED = "It is cut short or damaged; copy or download it again"


class DamagedModelError(InputError):
    """A model file does not hold what was written to it."""


@dataclass(frozen=True)
class StoredModel:
    state: State
    config: Config  # as in training, with the network's keys as the spec states them
    categories: Categories
    source: str = "the model"  # for messages
    step: int | None = None  # of training, where known
    unfinished: bool = False  # the run was stopped before the end of its schedule
    learnt: str = ""  # the record of its training images, where it has one

    @cached_property
    def checksum(self) -> str:
        """Return eight hex digits that identify the tensors, whichever file holds them."""
        return tensor_checksum(self.state)

    def build(self) -> PanopticModel:
        """Return the model on the CPU, ready for inference."""
        with torch.random.fork_rng(devices=[]):  # new layers draw random weights, which are replaced at once
            model = build_model(self.config.model, self.categories)
        problem = f"{self.source}: its tensors do not fit the `model` settings"
        check_tensors(self.state, shapes_of(model.state_dict()), problem, "Keep those that it was trained with")
        model.load_state_dict(self.state)
        if self.unfinished:
            when = "early" if self.step is None else f"after step {self.step}"
            log.warning("%s is unfinished: its run was stopped %s. Resume the run to finish it.", self.source, when)
        return model.eval()


def model_bytes(
    state: Mapping[str, Tensor],
    config: Config,
    categories: Categories,
    *,
    step: int | None = None,
    unfinished: bool = False,
    learnt: str = "",
) -> bytes:
    """Return the content of a model file. The same arguments give the same bytes."""
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in state.items()}
    network = {key: value for key, value in settings(config).items() if is_fixed_by_training(key)}
    record = {
        "format_version": current_version("model"),
        "spec": {"network": network, "categories": [asdict(category) for category in categories]},
        "config": config.model_dump(mode="json"),
        "step": step,
        "unfinished": unfinished,
        "learnt": learnt,
        "tensors_crc32": tensor_checksum(tensors),
    }
    return save(tensors, {METADATA_KEY: json.dumps(with_checksum(record))})


def save_model(path: Path, state: Mapping[str, Tensor], config: Config, categories: Categories, **stage: Any) -> None:
    """Write `model_bytes` to a file atomically. `stage` is its `step`, `unfinished` and `learnt`."""
    with replacing(path) as partial:
        partial.write_bytes(model_bytes(state, config, categories, **stage))


def read_model(path: str | Path) -> StoredModel:
    """Read a model file of ours, or a checkpoint of the published UPSNet."""
    return model_from(*read_tensors(Path(path).expanduser()), str(path))


def model_from(state: State, metadata: Mapping[str, str], source: str) -> StoredModel:
    """Return the model in the tensors and metadata from `read_tensors`, or say what else they are."""
    if METADATA_KEY in metadata:
        return _own_model(state, metadata[METADATA_KEY], source)
    if is_published(state):
        return StoredModel(*convert_published(state, source), source)
    if is_mask_rcnn(state):
        raise InputError(f"{source}: a Mask R-CNN, which has no semantic head. Train from it with `train.init_from`.")
    if is_resnet(state):
        raise InputError(f"{source}: a ResNet, which has no heads. Train from it with `model.backbone.weights`.")
    raise InputError(f"{source}: not a UPSNet model. Give a run's model.safetensors, or a published checkpoint.")


def import_checkpoint(file: str | Path, output: str | Path) -> None:
    """Convert a published checkpoint into a model file. A file that is there already is never changed."""
    stored, path = read_model(file), Path(output).expanduser()
    if path.exists() and path.samefile(Path(file).expanduser()):
        raise InputError(f"{output}: this is the checkpoint itself. Give `--output` another name.")
    content = model_bytes(
        stored.state,
        stored.config,
        stored.categories,
        step=stored.step,
        unfinished=stored.unfinished,
        learnt=stored.learnt,
    )
    try:
        if not os.path.lexists(path):
            with replacing(path) as partial:
                partial.write_bytes(content)
        elif not path.is_file() or path.stat().st_size != len(content) or path.read_bytes() != content:
            raise InputError(f"{output}: exists, and is not this model. Move it, or give `--output` another name.")
    except OSError as error:
        raise InputError(f"{output}: cannot be written ({error.strerror}). Give `--output` another file.") from error
    log.info("Wrote %s: %s", output, _summary(stored))


def _summary(stored: StoredModel) -> str:
    model, categories = stored.config.model, stored.categories
    parts = [
        f"ResNet-{model.backbone.depth}" if model.backbone.name == "resnet" else model.backbone.name,
        f"deformable from res{model.backbone.deformable_from}" if model.backbone.deformable_from else "",
        "global context" if model.fpn.global_context else "",
        f"{len(model.semantic_head.channels)} semantic layers",
        f"{categories.num_stuff} stuff and {categories.num_things} thing classes",
    ]
    return ", ".join(filter(None, parts))


def _own_model(state: State, text: str, source: str) -> StoredModel:
    try:
        record = read_record("model", text, source)
        categories = Categories(TypeAdapter(tuple[Category, ...]).validate_python(record["spec"]["categories"]))
        config = _with_network(
            config_from_tree(dict(record["config"]), source), dict(record["spec"]["network"]), source
        )
        stage = record.get("step"), record.get("unfinished", False), record["learnt"]
        stored = StoredModel(state, config, categories, source, *stage)
        if record["tensors_crc32"] is not None and record["tensors_crc32"] != stored.checksum:
            raise ChecksumError
    except InputError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        reason = error if isinstance(error, ChecksumError) else f"its metadata gives {error!r:.120}"
        raise DamagedModelError(
            f"{source}: the file is damaged ({reason}). Copy it again, or repeat the command that trained it, "
            "which writes it anew from the run's checkpoint."
        ) from error
    return stored


def _with_network(config: Config, network: dict[str, Any], source: str) -> Config:
    """Return `config` with the keys of a file's `network`. Refuse any key or value that this release does not know."""
    if unknown := sorted(network.keys() - {key for key in settings(config) if key.startswith("model.")}):
        raise InputError(f"{source}: its network has `{unknown[0]}`, which this upsnet lacks. Upgrade it.")
    return updated(config, network | {"auto": config.auto}, source)


def read_tensors(path: Path) -> tuple[State, dict[str, str]]:
    """Return the tensors and the metadata of a safetensors or PyTorch file, without running any code in it.

    The content decides the format, whatever the suffix.
    """
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Give the path of a weights file.") from error
    if start[8:] == b"{":
        state, metadata = _read_safetensors(path)
    elif start.startswith((b"PK\x03\x04", b"\x80")):  # a zip archive, or the bare pickle of PyTorch before 1.6
        state, metadata = _read_pytorch(path), {}
    else:
        raise InputError(f"{path}: neither a safetensors nor a PyTorch file. Give a .safetensors or .pth file.")
    if METADATA_KEY not in metadata:  # `module.` is left by DataParallel, and a frozen norm counts no batches
        state = {
            name.removeprefix("module."): state[name] for name in state if not name.endswith("num_batches_tracked")
        }
    if broken := [name for name, tensor in state.items() if not _is_finite(tensor)]:
        raise InputError(
            f"{path}: holds NaN or infinity. Give weights from before training diverged.\nIn: {listing(broken)}."
        )
    return state, metadata


def _is_finite(tensor: Tensor) -> bool:
    return not tensor.numel() or all(bound.isfinite() for bound in tensor.aminmax())


def _read_safetensors(path: Path) -> tuple[State, dict[str, str]]:
    try:
        if re.search("[\ud800-\udfff]", str(path)):  # bytes that are not UTF-8, which `safe_open` refuses in a name
            content = path.read_bytes()
            state, header = load(content), content[8 : 8 + int.from_bytes(content[:8], "little")]
            return state, json.loads(header).get("__metadata__") or {}
        with safe_open(path, "pt") as file:
            # Copies, as Windows cannot replace a file while it is mapped.
            return {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{path}: cannot be read as safetensors ({error}). {_DAMAGED}.") from error


def _read_pytorch(path: Path) -> State:
    try:
        # Given a path, torch would choose the format by its suffix.
        with path.open("rb") as file:
            content = torch.load(file, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # a damaged pickle can raise any kind
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise InputError(
                f"{path}: holds a Python object, {refused[1]}, and loading that could run code. "
                "Save the tensors alone, with `torch.save(model.state_dict(), path)`."
            ) from error
        raise InputError(f"{path}: cannot be read as a PyTorch file. {_DAMAGED}.") from error
    for wrapper in ("state_dict", "model"):
        if isinstance(content, Mapping) and wrapper in content:
            content = content[wrapper]
    if not isinstance(content, Mapping) or not all(
        isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in content.items()
    ):
        raise InputError(f"{path}: holds no state dict. Give the model's weights, not the optimiser's state.")
    return {name: tensor.detach() for name, tensor in content.items()}
