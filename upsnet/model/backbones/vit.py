"""DINOv2's vision transformer (Oquab et al., 2023), for images of any size. Its layers have the authors' names.

Shapes: B images of H x W pixels, N tokens of C channels.
"""

from typing import Annotated, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from upsnet.config.model import BackboneConfig
from upsnet.config.section import Count, OneOrMany, Section
from upsnet.model.backbones.base import Backbone, ParameterGroup, frozen_layers, parse_options
from upsnet.model.layers import Derived, FusedLinear
from upsnet.model.precision import transformer_dtype
from upsnet.operators.layout import autocast_dtype, needs_gradient

PATCH = 14  # pixels
TRAINED_GRID = 37  # rows and columns of the position embedding
HEAD_WIDTH = 64
MAP_STRIDE = 16
SIZES = {"small": (384, 12), "base": (768, 12), "large": (1024, 24)}  # channels and blocks


class VitOptions(Section):
    """`model.backbone.options`, which docs/backbones.md explains."""

    size: Literal["small", "base", "large"] = "small"
    registers: bool = False
    blocks: Annotated[tuple[Count, ...], Field(min_length=1), OneOrMany] | None = None
    width: Annotated[Count, Field(multiple_of=HEAD_WIDTH, le=1024)] | None = None

    @model_validator(mode="after")
    def _check_blocks(self) -> Self:
        depth = SIZES[self.size][1]
        if self.blocks and (list(self.blocks) != sorted(set(self.blocks)) or self.blocks[-1] > depth):
            raise ValueError(f"`blocks` should be rising numbers from 1 to {depth}")
        return self


class Block(nn.Module):
    """Self-attention and then a two-layer perceptron, each a residual branch with a learnt scale a channel."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width, 1e-6), nn.LayerNorm(width, 1e-6)
        self.qkv, self.proj = FusedLinear(width, 3 * width), FusedLinear(width, width)
        self.fc1, self.fc2 = FusedLinear(width, 4 * width), FusedLinear(4 * width, width)
        self.scale1, self.scale2 = nn.Parameter(torch.ones(width)), nn.Parameter(torch.ones(width))

    def forward(self, tokens: Tensor) -> Tensor:
        """Transform [B, N, C] tokens."""
        tokens = self.proj(self._attend(self.qkv(self.norm1(tokens))), scale=self.scale1, onto=tokens)
        return self.fc2(self.fc1(self.norm2(tokens), gelu=True), scale=self.scale2, onto=tokens)

    def _attend(self, qkv: Tensor) -> Tensor:
        """Turn queries, keys and values [B, N, 3C] into [B, N, C]."""
        if not torch.jit.is_tracing():
            query, key, value = qkv.unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
            return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        # ONNX has no fused attention in our opset. One head at a time needs no transposing, and stays in the cache.
        heads = self.proj.in_features // HEAD_WIDTH
        parts = qkv.split([HEAD_WIDTH] * 3 * heads, 2)
        triples = (parts[head::heads] for head in range(heads))
        return torch.cat([(query @ key.mT * HEAD_WIDTH**-0.5).softmax(2) @ value for query, key, value in triples], 2)


class ViT(Backbone):
    """Gives the chosen blocks' tokens side by side at stride 16, and the last block's, averaged, at stride 32."""

    strides = (MAP_STRIDE, 2 * MAP_STRIDE)
    stem_weight = "patch_embed.weight"

    def __init__(self, config: BackboneConfig, image_channels: int) -> None:
        super().__init__(config, image_channels)
        self.options = options = parse_options(VitOptions, config)
        self.token_stride = config.token_stride
        width, depth = SIZES[options.size]
        width = options.width or width
        self.read_blocks = options.blocks or (depth // 2, 3 * depth // 4, depth)
        self.channels = (len(self.read_blocks) * width, width)
        self.default_weights = f"facebook/dinov2-{'with-registers-' * options.registers}{options.size}"

        self.cls_token = nn.Parameter(0.02 * torch.randn(1, width))  # with its position embedding added
        self.register_tokens = nn.Parameter(0.02 * torch.randn(4, width)) if options.registers else None
        self.pos_embed = nn.Parameter(0.02 * torch.randn(TRAINED_GRID, TRAINED_GRID, width))
        self._resized: Derived[Tensor] = Derived()
        self.patch_embed = nn.Conv2d(image_channels, width, PATCH, PATCH)
        self.blocks = nn.ModuleList(Block(width) for _ in range(self.read_blocks[-1]))
        self.norm = nn.LayerNorm(width, 1e-6)
        frozen = frozen_layers(config, len(self.blocks))
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(self._layer_of(name) >= frozen)

    def forward(self, images: Tensor) -> list[Tensor]:
        height, width = images.shape[2:]
        rows, columns = ((side + self.token_stride - 1) // self.token_stride for side in (height, width))
        patches = self.patch_embed(_resized(images, (PATCH * rows, PATCH * columns)))
        patches = (patches.permute(0, 2, 3, 1) + self._positions(rows, columns)).flatten(1, 2)
        extra = self.cls_token if self.register_tokens is None else torch.cat([self.cls_token, self.register_tokens])
        tokens, read = torch.cat([extra.expand(images.shape[0], -1, -1), patches], 1), []
        for number, block in enumerate(self.blocks, start=1):
            tokens = block(tokens)
            if number in self.read_blocks:
                read.append(self.norm(tokens[:, extra.shape[0] :]))
        features = torch.cat(read, 2).unflatten(1, (rows, columns)).permute(0, 3, 1, 2)
        if self.token_stride != MAP_STRIDE:
            features = F.interpolate(features, (height // MAP_STRIDE, width // MAP_STRIDE), mode="bilinear")
        return [features, F.avg_pool2d(features[:, -self.channels[1] :], 2)]

    def parameter_group(self, name: str, parameter: Tensor) -> ParameterGroup:
        group = super().parameter_group(name, parameter)
        decays = group.decays and name.endswith(".weight")  # the tokens and the position embedding do not
        return group._replace(decays=decays, layers_above=len(self.blocks) - self._layer_of(name))

    def _layer_of(self, name: str) -> int:
        """0 for a parameter of the embeddings, and else its block's number. The final norm goes with the last block."""
        if name.startswith("blocks."):
            return int(name.split(".")[1]) + 1
        return len(self.blocks) if name.startswith("norm.") else 0

    def _positions(self, rows: int, columns: int) -> Tensor:
        """Resize the position embedding bicubically to [rows, columns, C].

        The resizing is two matrix products, whose gradient is the same in every run on a GPU too.
        """
        learnt, antialias = self.pos_embed, self.options.registers  # as each kind of model was trained

        def resized() -> Tensor:
            down, across = (bicubic_weights(TRAINED_GRID, side, antialias, learnt.device) for side in (rows, columns))
            return across @ (down @ learnt.flatten(1)).unflatten(1, (TRAINED_GRID, -1))

        if needs_gradient(learnt):
            return resized()
        return self._resized.of([learnt], resized, (rows, columns, autocast_dtype(learnt)))


def _resized(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize [B, C, H, W] bilinearly.

    On one thread, torch rounds three channels otherwise than on several. Narrow products would blow that up until
    whole objects come and go, so for those each channel is an image of its own.
    """
    if transformer_dtype() == torch.float32:
        return F.interpolate(images, size, mode="bilinear")
    planes = images.contiguous().flatten(0, 1)[:, None]
    return F.interpolate(planes, size, mode="bilinear").view(*images.shape[:2], *size)


def bicubic_weights(old: int, size: int, antialias: bool, device: torch.device) -> Tensor:
    """Build the [size, old] matrix of bicubic `F.interpolate` along an axis, from operators that all runtimes have."""
    a, margin = (-0.5, 0) if antialias else (-0.75, 2)  # taps in the margin repeat the border
    taps = torch.arange(-margin, old + margin, device=device)
    spacing = torch.full((1,), float(old), device=device) / size
    centres = (torch.arange(size, device=device) + 0.5) * spacing - 0.5
    x = (taps - centres[:, None]).abs() / (spacing.clamp(min=1) if antialias else 1)
    weights = torch.where(x < 1, ((a + 2) * x - a - 3) * x * x + 1, a * (x - 1) * (x - 2).clamp(max=0) ** 2)
    sources = taps.clamp(0, old - 1)[:, None] == torch.arange(old, device=device)
    return weights / weights.sum(1, keepdim=True) @ sources.float()
