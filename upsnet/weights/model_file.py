"""The model file: safetensors, with the config and the categories in its metadata."""

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter
from safetensors.torch import save
from torch import Tensor

from upsnet.compat.checkpoints import convert_published, is_published
from upsnet.compat.mask_rcnn import is_mask_rcnn
from upsnet.compat.names import State, check_tensors, shapes_of
from upsnet.compat.resnet import is_resnet
from upsnet.config import Config
from upsnet.config.loading import config_from_tree
from upsnet.errors import InputError
from upsnet.model import UPSNet
from upsnet.storage.atomic import replacing
from upsnet.structures import Categories, Category
from upsnet.weights.tensor_file import read_tensors

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_METADATA_KEY = "upsnet"


@dataclass(frozen=True)
class StoredModel:
    state: State
    config: Config
    categories: Categories
    source: str = "the model"  # for messages

    def build(self) -> UPSNet:
        """The model on the CPU, ready for inference."""
        model = UPSNet(self.config.model, self.categories)
        problem = f"{self.source}: its tensors do not fit the `model` settings"
        check_tensors(self.state, shapes_of(model.state_dict()), problem, "Keep those that it was trained with")
        model.load_state_dict(self.state)
        return model.eval()


def save_model(path: Path, state: Mapping[str, Tensor], config: Config, categories: Categories) -> None:
    description = {
        "format_version": FORMAT_VERSION,
        "config": config.model_dump(mode="json"),
        "categories": [asdict(category) for category in categories],
    }
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in state.items()}
    with replacing(path) as partial:
        partial.write_bytes(save(tensors, {_METADATA_KEY: json.dumps(description)}))


def read_model(path: str | Path) -> StoredModel:
    """Read a model file of ours, or a checkpoint of the published UPSNet."""
    return model_from(*read_tensors(Path(path).expanduser()), str(path))


def model_from(state: State, metadata: Mapping[str, str], source: str) -> StoredModel:
    """The model in what `read_tensors` returned."""
    if _METADATA_KEY in metadata:
        return StoredModel(state, *_read_description(metadata[_METADATA_KEY], source), source)
    if is_published(state):
        return StoredModel(*convert_published(state, source), source)
    if is_mask_rcnn(state):
        raise InputError(f"{source}: a Mask R-CNN, which has no semantic head. Train from it with `train.init_from`.")
    if is_resnet(state):
        raise InputError(f"{source}: a ResNet, which has no heads. Train from it with `model.backbone.weights`.")
    raise InputError(f"{source}: not a UPSNet model. Give a run's model.safetensors, or a published checkpoint.")


def import_checkpoint(file: str | Path, output: str | Path) -> None:
    """Convert a published checkpoint into a model file."""
    stored, path = read_model(file), Path(output).expanduser()
    if path.exists() and path.samefile(Path(file).expanduser()):
        raise InputError(f"{output}: this is the checkpoint itself. Give `--output` another name.")
    try:
        save_model(path, stored.state, stored.config, stored.categories)
    except OSError as error:
        raise InputError(f"{output}: cannot be written ({error.strerror}). Give `--output` another file.") from error
    log.info("Wrote %s: %s", output, _summary(stored))


def _summary(stored: StoredModel) -> str:
    model, categories = stored.config.model, stored.categories
    parts = [
        f"ResNet-{model.backbone.depth}",
        f"deformable from res{model.backbone.deformable_from}" if model.backbone.deformable_from else "",
        "global context" if model.fpn.global_context else "",
        f"{len(model.semantic_head.channels)} semantic layers",
        f"{categories.num_stuff} stuff and {categories.num_things} thing classes",
    ]
    return ", ".join(filter(None, parts))


def _read_description(text: str, source: str) -> tuple[Config, Categories]:
    try:
        description = json.loads(text)
        if (version := description["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{source}: `format_version` is {version}, and this upsnet reads {FORMAT_VERSION}. Upgrade it."
            )
        members = TypeAdapter(tuple[Category, ...]).validate_python(description["categories"])
        return config_from_tree(dict(description["config"]), source), Categories(members)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{source}: its metadata is damaged ({error!r:.120}). Copy the file again.") from error
