"""The one convolution that the whole network is built from, its norms, and the transformer's linear layer."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from upsnet.model.precision import transformer_dtype
from upsnet.operators import cpu_layers, deform_conv2d
from upsnet.operators.layout import autocast_dtype, needs_gradient

Norm = Literal["none", "frozen", "group"]
Init = Callable[[Tensor], Tensor]
T = TypeVar("T")
Layer = TypeVar("Layer", nn.Linear, nn.Conv2d, nn.ConvTranspose2d)

kaiming_normal: Init = partial(nn.init.kaiming_normal_, nonlinearity="relu")
kaiming_uniform: Init = partial(nn.init.kaiming_uniform_, a=1)


def normal(std: float) -> Init:
    return partial(nn.init.normal_, std=std)


def initialised(layer: Layer, init: Init) -> Layer:
    init(layer.weight)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


class Derived(Generic[T]):
    """A value that is made again once a source has been written to, replaced or moved. Threads may share it.

    Torch counts no write that goes through `.data`, a fused optimiser or a collective. Whoever makes one calls
    `torch.autograd.graph.increment_version` afterwards.
    """

    def __init__(self) -> None:
        self._held: tuple[object, T, list[Tensor]] | None = None

    def of(self, sources: Sequence[Tensor], make: Callable[[], T], variant: object = None) -> T:
        """Return `make()`, which depends only on `sources` and `variant`. No gradient flows through a kept value."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or not all(map(_is_tracked, sources)):
            return make()
        key, held = (variant, [(source.data_ptr(), source._version) for source in sources]), self._held
        if held is None or held[0] != key:
            with torch.inference_mode(False), torch.no_grad():  # so that a training pass can use it too
                # Holding the sources' memory keeps their addresses from being given to others.
                held = self._held = key, make(), [source.detach() for source in sources]
        return held[1]

    def forget(self) -> None:
        if not torch.compiler.is_compiling():
            self._held = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy has other sources, and starts empty."""
        return Derived, ()


def _is_tracked(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and not tensor.is_inference()


class FrozenNorm(nn.Module):
    """Batch norm with fixed statistics: an affine map that `Conv` folds into its weights."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        for name, value in {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}.items():
            self.register_buffer(name, torch.full((channels,), value))
        self._affine: Derived[tuple[Tensor, Tensor]] = Derived()

    def tensors(self) -> list[Tensor]:
        return [self.weight, self.bias, self.running_mean, self.running_var]

    def affine(self) -> tuple[Tensor, Tensor]:
        """Return the scale and the shift of each channel."""
        return self._affine.of(self.tensors(), self._compute_affine)

    def _compute_affine(self) -> tuple[Tensor, Tensor]:
        scale = self.weight * (self.running_var + 1e-5).rsqrt()
        return scale, self.bias - self.running_mean * scale


class Conv(nn.Conv2d):
    """A convolution that keeps the size, up to its stride. It may be deformable, and may be followed by a norm."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        stride: int = 1,
        *,
        norm: Norm = "none",
        deformable: bool = False,
        init: Init = kaiming_normal,
    ) -> None:
        super().__init__(inputs, outputs, kernel, stride, padding=kernel // 2, bias=norm == "none")
        initialised(self, init)
        self.offset = Conv(inputs, 2 * kernel**2, kernel, stride, init=nn.init.zeros_) if deformable else None
        self.norm: FrozenNorm | nn.GroupNorm | None = None
        self._folded: Derived[tuple[Tensor, Tensor]] = Derived()
        if norm == "frozen":
            self.norm = FrozenNorm(outputs)
        elif norm == "group":
            self.norm = nn.GroupNorm(math.gcd(outputs, min(32, max(1, outputs // 4))), outputs)

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(self.norm, FrozenNorm):
            output = self._convolve(input, self.weight, self.bias)
            return output if self.norm is None else self.norm(output)
        norm = self.norm
        if not (self.weight.requires_grad and torch.is_grad_enabled()):
            dtype = self.weight.dtype if self.offset is not None else autocast_dtype(self.weight)
            folded = self._folded.of([self.weight, *norm.tensors()], lambda: self._fold(norm, dtype), dtype)
            return self._convolve(input, *folded)
        self._folded.forget()
        if _is_quicker_to_scale_output(input, self.weight):
            scale, shift = norm.affine()
            return self._convolve(input, self.weight, None).mul_(scale[:, None, None]).add_(shift[:, None, None])
        return self._convolve(input, *self._fold(norm, self.weight.dtype))

    @torch.no_grad()
    def fold_norm(self) -> None:
        """Make a frozen norm part of the weights for good. The layer's tensors then no longer fit a model file."""
        if isinstance(self.norm, FrozenNorm):
            self.weight, self.bias = map(nn.Parameter, self._fold(self.norm, self.weight.dtype))
            self.norm = None

    def _fold(self, norm: FrozenNorm, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias of one convolution that does the work of this one and its norm."""
        scale, shift = norm.affine()
        return (self.weight * scale[:, None, None, None]).to(dtype), shift.to(dtype)

    def _convolve(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        stride, padding = self.stride[0], self.kernel_size[0] // 2
        if self.kernel_size[0] == 1 and stride > 1 and input.device.type == "cpu" and not torch.jit.is_tracing():
            # With few channels, oneDNN's weight gradient of a strided 1x1 convolution writes out of bounds.
            input, stride = input[:, :, ::stride, ::stride].contiguous(memory_format=torch.channels_last), 1
        if self.offset is not None:
            return deform_conv2d(input, self.offset(input), weight, bias, stride, padding)
        if (self.kernel_size[0], stride) == (3, 1) and cpu_layers.prefers_conv3x3(input, weight):
            return cpu_layers.conv3x3(input, weight, bias)
        if (self.kernel_size[0], stride) == (1, 1) and cpu_layers.prefers_conv1x1(input, weight, bias):
            return cpu_layers.conv1x1(input, weight, bias)
        return F.conv2d(input, weight, bias, stride, padding)


class FusedLinear(nn.Linear):
    """A linear layer with the step that follows it in a transformer: GELU, or scaling and adding to the tokens.

    Without gradients a CPU does both in one pass, on weights that it has laid out for itself once.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self._packed: Derived[cpu_layers.PackedLinear] = Derived()

    def forward(
        self, input: Tensor, gelu: bool = False, scale: Tensor | None = None, onto: Tensor | None = None
    ) -> Tensor:
        """Return the layer's output, or its GELU, or else `onto + scale * output` for a `scale` [outputs]."""
        sources = [self.weight, self.bias, *([] if scale is None else [scale])]
        if cpu_layers.prefers_packed_linear(self.weight) and not needs_gradient(input, onto, *sources):
            dtype = transformer_dtype()
            packed = self._packed.of(sources, lambda: cpu_layers.packed_linear(*self._scaled(scale), dtype), dtype)
            return packed(input, gelu, onto)
        self._packed.forget()
        if scale is None or onto is None:
            return F.gelu(super().forward(input)) if gelu else super().forward(input)
        if torch.jit.is_tracing():  # the exporter works these weights out
            return onto + F.linear(input, *self._scaled(scale))
        return onto.addcmul(super().forward(input), scale)

    def _scaled(self, scale: Tensor | None) -> tuple[Tensor, Tensor]:
        return (self.weight, self.bias) if scale is None else (self.weight * scale[:, None], self.bias * scale)


def _is_quicker_to_scale_output(input: Tensor, weight: Tensor) -> bool:
    """Check whether the output is smaller than the kernel, as in late stages. A GPU would rather save the launch."""
    if torch.compiler.is_compiling() or input.device.type != "cpu" or input.dtype != torch.float32:
        return False
    return input.numel() * len(weight) < weight.numel() * input.shape[1]
