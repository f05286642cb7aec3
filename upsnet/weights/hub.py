"""Finding weights that are given as a file or as a Hugging Face model name."""

import logging
import re
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache

from upsnet.errors import InputError

log = logging.getLogger(__name__)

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
            f"{weights}: {_reason(error)}. Check the name and the connection, or fetch its {_FILE} elsewhere "
            "and set `model.backbone.weights` to that file."
        ) from error


def _reason(error: BaseException) -> str:
    cause = error.__cause__ or error
    detail = next(iter(str(cause).strip().splitlines()), type(cause).__name__).rstrip(".")
    return f"not in the cache, and cannot be downloaded from the Hugging Face hub ({detail})"
