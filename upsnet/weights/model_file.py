"""The model file: safetensors, with the config and the categories in its metadata."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from upsnet.config import Config
from upsnet.config.loading import config_from_tree
from upsnet.errors import InputError
from upsnet.files import replacing
from upsnet.model import UPSNet
from upsnet.structures import Categories, Category

FORMAT_VERSION = 1


@dataclass(frozen=True)
class StoredModel:
    state: dict[str, Tensor]
    config: Config
    categories: Categories

    def build(self) -> UPSNet:
        model = UPSNet(self.config.model, self.categories)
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
        partial.write_bytes(save(tensors, {"upsnet": json.dumps(description)}))


def read_model(path: str | Path) -> StoredModel:
    try:
        with safe_open(path, "pt") as file:
            description = json.loads((file.metadata() or {})["upsnet"])
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError, KeyError) as error:
        raise InputError(f"{path}: not a model file ({error}). Give a run's model.safetensors.") from error
    categories = [
        Category(**row | {"color": row["color"] and tuple(row["color"])}) for row in description["categories"]
    ]
    return StoredModel(state, config_from_tree(description["config"], str(path)), Categories(tuple(categories)))
