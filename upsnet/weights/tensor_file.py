"""Reading tensors from a safetensors or PyTorch file, without running any code that it holds."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load
from torch import Tensor

from upsnet.errors import InputError
from upsnet.weights.convert.names import State, listing

METADATA_KEY = "upsnet"  # marks a model file of ours
_DAMAGED = "It is cut short or damaged; copy or download it again"


def read_tensors(path: Path) -> tuple[State, dict[str, str]]:
    """The tensors and the metadata. The content decides the format, whatever the suffix."""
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
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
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
