"""Finding weights that are given as a file or by name: a Hugging Face model's, or that of torchvision's Mask R-CNN."""

import logging
import re
import sys
from contextlib import redirect_stdout
from http.client import HTTPException
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from upsnet.errors import InputError

log = logging.getLogger(__name__)

MASK_RCNN = "maskrcnn_resnet50_fpn"
_FILE = "model.safetensors"
_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".pkl")


def locate(weights: str) -> Path:
    """The file that `model.backbone.weights` names. The network is used only if it is not in the hub's cache."""
    path = Path(weights).expanduser()
    if path.is_dir():
        return path / _FILE
    if path.exists():
        return path
    if path.suffix in _FILE_SUFFIXES or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", weights):
        raise InputError(
            f"{weights}: no such file. Set `model.backbone.weights` to a file, or to a name like timm/resnet50.a1_in1k."
        )
    try:
        if isinstance(cached := try_to_load_from_cache(weights, _FILE), str):
            return Path(cached)
        log.info("Downloading %s", weights)
        return Path(hf_hub_download(weights, _FILE))
    except Exception as error:  # each version of the client raises its own HTTP library's errors
        raise InputError(
            f"{weights}: not in the cache, and cannot be downloaded from the Hugging Face hub ({_reason(error)}). "
            f"Check the name and the connection, or fetch its {_FILE} elsewhere "
            "and set `model.backbone.weights` to that file."
        ) from error


def locate_model(init_from: Path) -> Path:
    """The file that `train.init_from` names. The network is used only if it is not in torch's cache."""
    path = init_from.expanduser()
    if init_from.as_posix() not in (MASK_RCNN, f"torchvision/{MASK_RCNN}") or path.is_file():
        return path
    from torchvision.models.detection import MaskRCNN_ResNet50_FPN_Weights  # slow to import, and rarely needed

    weights = MaskRCNN_ResNet50_FPN_Weights.COCO_V1
    cached = Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])
    if not cached.exists():
        try:
            with redirect_stdout(sys.stderr):  # torch prints the address
                weights.get_state_dict(progress=sys.stderr.isatty(), check_hash=True, weights_only=True)
        except (OSError, RuntimeError, HTTPException) as error:
            raise InputError(
                f"{init_from}: not in the cache, and cannot be downloaded ({_reason(error)}). Check the connection, "
                f"or fetch {weights.url} elsewhere and set `train.init_from` to that file."
            ) from error
    return cached


def _reason(error: BaseException) -> str:
    cause = error.__cause__ or error
    return next(iter(str(cause).strip().splitlines()), type(cause).__name__).rstrip(".")
