"""ResNet state dicts with torchvision's tensor names, which timm and the published `pretrained` files share."""

from collections.abc import Mapping

from torch import Tensor

from upsnet.model.backbones.resnet import BLOCKS
from upsnet.weights.convert.names import Rules, Shapes, State, translate

# Inside a residual block, where every project follows torchvision.
BLOCK_RULES: Rules = [
    *((rf"(stages\.\d\.\d+)\.convs\.{index}\.norm", rf"\1.bn{index + 1}") for index in range(3)),
    *((rf"(stages\.\d\.\d+)\.convs\.{index}", rf"\1.conv{index + 1}") for index in range(3)),
    (r"shortcut\.norm", "downsample.1"),
    ("shortcut", "downsample.0"),
]
RULES: Rules = [
    *BLOCK_RULES,
    (r"stem\.norm", "bn1"),
    ("stem", "conv1"),
    *((rf"stages\.{index}", f"layer{index + 1}") for index in range(4)),
]


def is_resnet(state: Mapping[str, Tensor]) -> bool:
    return any(name.startswith("layer1.0.") for name in state)


def depth_of(state: Mapping[str, Tensor], res4: str = "layer3.") -> int:
    """The depth nearest to the blocks under the prefix `res4`, so that one stray or lost tensor changes nothing."""
    inside = [name.removeprefix(res4) for name in state if name.startswith(res4)]
    blocks = len({name.partition(".")[0] for name in inside})
    depths = (50, 101) if any(".conv3." in name for name in inside) else (18, 34)
    return min(depths, key=lambda depth: abs(BLOCKS[depth][2] - blocks))


def pixel_format_of(state: Mapping[str, Tensor]) -> str | None:
    """The input that the first norm's statistics suggest, if it kept any: pixels in 0-255 vary 3,000 times more."""
    variance = state["bn1.running_var"].float()
    if variance.min() == variance.max():
        return None
    input_variance = variance.sum() / state["conv1.weight"].float().square().sum()
    return "caffe" if input_variance > 100 else "rgb"


def convert_resnet(state: Mapping[str, Tensor], backbone: Shapes, source: str) -> State:
    """The tensors for our backbone, for RGB images. It has no classifier, and a ResNet has no deformable offsets."""
    width, _, *kernel = backbone["stem.weight"]
    backbone = backbone | {"stem.weight": (width, 3, *kernel)}
    unbuilt = [f"layer{index + 1}." for index in range(4) if f"stages.{index}.0.convs.0.weight" not in backbone]
    return translate(
        {name: tensor for name, tensor in state.items() if not name.startswith(("fc.", *unbuilt))},
        {name: shape for name, shape in backbone.items() if ".offset." not in name},
        RULES,
        f"{source}: its tensors do not fit the backbone",
        "Give a plain ResNet with torchvision's tensor names, as wide as `model.backbone.width`",
    )
