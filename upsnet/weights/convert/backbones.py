"""Converting pretrained backbones to our tensor names.

ResNets have torchvision's names, which timm and the published `pretrained` files share. DINOv2 has those of Hugging
Face's models, or of its authors' own files.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from upsnet.errors import InputError
from upsnet.model.backbones.resnet import BLOCKS
from upsnet.model.backbones.vit import SIZES, TRAINED_GRID, ViT
from upsnet.weights.convert.names import Rules, Shapes, State, check_tensors, renamed, shapes_of, translate

# From our names to those of ResNet files. Inside a residual block, where every project follows torchvision.
BLOCK_RULES: Rules = [
    *((rf"(stages\.\d\.\d+)\.convs\.{index}\.norm", rf"\1.bn{index + 1}") for index in range(3)),
    *((rf"(stages\.\d\.\d+)\.convs\.{index}", rf"\1.conv{index + 1}") for index in range(3)),
    (r"shortcut\.norm", "downsample.1"),
    ("shortcut", "downsample.0"),
]
RESNET_RULES: Rules = [
    *BLOCK_RULES,
    (r"stem\.norm", "bn1"),
    ("stem", "conv1"),
    *((rf"stages\.{index}", f"layer{index + 1}") for index in range(4)),
]
# From the names of DINOv2 files to ours.
_DINOV2_RULES: Rules = [
    (r"^(dinov2(_with_registers)?\.)?(embeddings\.)?", ""),
    ("position_embeddings", "pos_embed"),
    (r"patch_embeddings\.projection|patch_embed\.proj", "patch_embed"),
    (r"^encoder\.layer", "blocks"),
    (r"^layernorm", "norm"),
    (r"attention\.output\.dense", "proj"),
    (r"attention\.attention\.|attn\.|mlp\.", ""),
    (r"(?:layer_scale|ls)(\d)\.(?:lambda1|gamma)", r"scale\1"),
]


def is_resnet(state: Mapping[str, Tensor]) -> bool:
    return any(name.startswith("layer1.0.") for name in state)


def depth_of(state: Mapping[str, Tensor], res4: str = "layer3.") -> int:
    """Return the ResNet depth nearest to the number of blocks under the prefix `res4`, so a lost tensor is harmless."""
    inside = [name.removeprefix(res4) for name in state if name.startswith(res4)]
    blocks = len({name.partition(".")[0] for name in inside})
    depths = (50, 101) if any(".conv3." in name for name in inside) else (18, 34)
    return min(depths, key=lambda depth: abs(BLOCKS[depth][2] - blocks))


def pixel_format_of(state: Mapping[str, Tensor]) -> str | None:
    """Return the pixel format that the first norm's statistics suggest, if any: 0-255 varies 3,000 times more."""
    variance = state["bn1.running_var"].float()
    if variance.min() == variance.max():
        return None
    input_variance = variance.sum() / state["conv1.weight"].float().square().sum()
    return "caffe" if input_variance > 100 else "rgb"


def convert_resnet(state: Mapping[str, Tensor], backbone: Shapes, source: str) -> State:
    """Return the tensors for our backbone, for RGB images, without a classifier or deformable offsets."""
    width, _, *kernel = backbone["stem.weight"]
    backbone = backbone | {"stem.weight": (width, 3, *kernel)}
    unbuilt = [f"layer{index + 1}." for index in range(4) if f"stages.{index}.0.convs.0.weight" not in backbone]
    return translate(
        {name: tensor for name, tensor in state.items() if not name.startswith(("fc.", *unbuilt))},
        {name: shape for name, shape in backbone.items() if ".offset." not in name},
        RESNET_RULES,
        f"{source}: its tensors do not fit the backbone",
        "Give a plain ResNet with torchvision's tensor names, as wide as `model.backbone.width`",
    )


def convert_dinov2(state: Mapping[str, Tensor], vit: ViT, source: str) -> State:
    """Return the tensors for `vit`, for RGB images. Blocks after the last that it reads are left out."""
    tensors = {renamed(name, _DINOV2_RULES): tensor.float() for name, tensor in state.items()}
    _check_dinov2_kind(tensors, vit, source)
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


def _check_dinov2_kind(tensors: State, vit: ViT, source: str) -> None:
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
