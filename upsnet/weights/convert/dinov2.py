"""DINOv2 state dicts, with the tensor names of Hugging Face's models or of the authors' own files."""

from collections.abc import Mapping

import torch
from torch import Tensor

from upsnet.errors import InputError
from upsnet.model.backbones.vit import SIZES, TRAINED_GRID, ViT
from upsnet.weights.convert.names import Rules, State, check_tensors, renamed, shapes_of

# From their names to ours.
_RULES: Rules = [
    (r"^(dinov2(_with_registers)?\.)?(embeddings\.)?", ""),
    ("position_embeddings", "pos_embed"),
    (r"patch_embeddings\.projection|patch_embed\.proj", "patch_embed"),
    (r"^encoder\.layer", "blocks"),
    (r"^layernorm", "norm"),
    (r"attention\.output\.dense", "proj"),
    (r"attention\.attention\.|attn\.|mlp\.", ""),
    (r"(?:layer_scale|ls)(\d)\.(?:lambda1|gamma)", r"scale\1"),
]


def convert_dinov2(state: Mapping[str, Tensor], vit: ViT, source: str) -> State:
    """The tensors for `vit`, for RGB images. Blocks after the last that it reads are left out."""
    tensors = {renamed(name, _RULES): tensor.float() for name, tensor in state.items()}
    _check_kind(tensors, vit, source)
    for name in [name for name in tensors if ".query." in name]:
        parts = [name.replace("query", part) for part in ("query", "key", "value")]
        tensors[name.replace("query", "qkv")] = torch.cat([tensors[part] for part in parts if part in tensors])
    first, grid = tensors["pos_embed"][0].split([1, TRAINED_GRID**2])
    tensors["cls_token"] = tensors["cls_token"].flatten(0, -2) + first
    tensors["pos_embed"] = grid.unflatten(0, (TRAINED_GRID, TRAINED_GRID))
    if "register_tokens" in tensors:
        tensors["register_tokens"] = tensors["register_tokens"].flatten(0, -2)

    wanted = shapes_of(vit.state_dict())
    width, _, *kernel = wanted["patch_embed.weight"]
    tensors = {name: tensors[name] for name in wanted if name in tensors}
    problem = f"{source}: its tensors do not fit the backbone"
    check_tensors(tensors, wanted | {"patch_embed.weight": (width, 3, *kernel)}, problem, "Give a whole DINOv2")
    return tensors


def _check_kind(tensors: State, vit: ViT, source: str) -> None:
    shape = tensors["pos_embed"].shape if {"pos_embed", "cls_token", "blocks.0.scale1"} <= tensors.keys() else ()
    if len(shape) != 3 or shape[:2] != (1, 1 + TRAINED_GRID**2):
        raise InputError(
            f"{source}: not a DINOv2. Set `model.backbone.weights=auto`, which takes {vit.default_weights}."
        )
    registers = "register_tokens" in tensors
    if (shape[2], registers) != (vit.channels[1], vit.options.registers):
        size = next((name for name, (width, _) in SIZES.items() if width == shape[2]), None)
        options = f"`model.backbone.options={{size: {size}, registers: {str(registers).lower()}}}`, or " if size else ""
        raise InputError(
            f"{source}: a DINOv2 of {shape[2]} channels {'with' if registers else 'without'} registers, which the "
            f"backbone is not. Set {options}`model.backbone.weights=auto`."
        )
