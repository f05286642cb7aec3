"""The weights that a run starts from."""

import re

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from upsnet.config import Config
from upsnet.errors import InputError
from upsnet.model import UPSNet


def check_start(config: Config) -> None:
    """Refuse a random backbone that could not learn."""
    backbone = config.model.backbone
    if (
        backbone.weights is None
        and config.train.init_from is None
        and (backbone.norm == "frozen" or backbone.frozen_stages)
    ):
        raise InputError(
            "`model.backbone.weights` is null, and a random backbone cannot learn with frozen batch norm or frozen stages. "
            "Name ImageNet weights, or set `model.backbone.norm=group model.backbone.frozen_stages=0`."
        )


def initialise(model: UPSNet, config: Config) -> None:
    if config.model.backbone.weights is not None:
        state = load_file(hf_hub_download(config.model.backbone.weights, "model.safetensors"))
        state = {_rename(k): v for k, v in state.items() if not k.startswith("fc.") and "num_batches" not in k}
        model.backbone.load_state_dict(model.backbone.state_dict() | state)


def _rename(name: str) -> str:
    name = re.sub(r"^conv1", "stem", re.sub(r"^bn1", "stem.norm", name))
    name = re.sub(r"^layer(\d)", lambda m: f"stages.{int(m[1]) - 1}", name)
    name = re.sub(r"conv(\d)", lambda m: f"convs.{int(m[1]) - 1}", name)
    name = re.sub(r"bn(\d)", lambda m: f"convs.{int(m[1]) - 1}.norm", name)
    return name.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")
