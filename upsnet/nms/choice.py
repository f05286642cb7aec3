"""Whether an operator on a GPU takes our kernel or torch's path.

On first use the kernel must agree on a small case with torch's path, run on the CPU. Both are then timed on a
large one, once for each kind of card, and the faster is used. `UPSNET_KERNELS` fixes the choice.
"""

import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Literal, NamedTuple, get_args

import torch
import torchvision
from torch import Tensor

from upsnet.errors import InputError
from upsnet.nms import backends
from upsnet.storage import cache_folder
from upsnet.storage.atomic import write_text
from upsnet.storage.integrity import file_checksum, parse_record, with_checksum

_REPEATS = 5


class Times(NamedTuple):
    """In seconds."""

    ours: float
    torch: float


def best_seconds(work: Callable[[], object], device: torch.device) -> float:
    """Return the shortest of some runs, after one that warms up. Other work on the card can only lengthen them."""
    times = []
    for _ in range(1 + _REPEATS):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times[1:])


def remembered(subject: tuple[str, ...], kernels: ModuleType, measure: Callable[[], Times | None]) -> Times | None:
    """Return the times of `subject` under this build and this torch, from the cache or else measured."""
    key = [*subject, torch.__version__, torchvision.__version__, _checksum(kernels)]
    path = cache_folder() / "kernels" / f"{hashlib.sha256(ascii(key).encode()).hexdigest()[:24]}.json"
    try:
        record = parse_record(path.read_bytes())
        return Times(float(record["ours"]), float(record["torch"]))
    except (OSError, ValueError, KeyError) as error:
        log.debug("%s will be measured: %s", path, error)
    if (times := measure()) is None:
        return None
    try:
        write_text(path, json.dumps(with_checksum({"format_version": 2, "of": key, **times._asdict()})))
    except OSError as error:
        log.info("%s cannot be written (%s), so each start times the kernels anew.", path.parent, error.strerror)
    return times


@cache
def _checksum(kernels: ModuleType) -> int:
    return file_checksum(Path(str(kernels.__file__)))


log = logging.getLogger(__name__)

SETTING = "UPSNET_KERNELS"
Name = Literal["deform_conv", "roi_align", "cross_entropy", "fusion"]
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_PATHS = ("auto", "ours", "torch")
# Of a result's largest value. That is four roundings of the type, or of TF32, which float32 products may use.
_TOLERANCES = {torch.float32: 4e-3, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Inputs:
    """Makes the tensors of a trial. Their values are coarse enough for every floating type to hold them exactly."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self._generator = device, dtype, torch.Generator().manual_seed(0)

    def integers(self, stop: int, *shape: int) -> Tensor:
        """Draw integers below `stop`, which are the same on every device."""
        return torch.randint(stop, shape, generator=self._generator, dtype=torch.int16).to(self.device).long()

    def floats(self, *shape: int) -> Tensor:
        """Draw sixteenths from -2 to 2, in the trial's type."""
        return self.integers(65, *shape).to(self.dtype).sub_(32).div_(16)

    def maps(self, images: int, channels: int, height: int, width: int) -> Tensor:
        """Draw `floats` as [B, C, H, W], with channels last."""
        return self.floats(images, height, width, channels).permute(0, 3, 1, 2)


class Trial(NamedTuple):
    """One piece of work, done in two ways. Each gives the results and then their gradients."""

    by_kernels: Callable[[ModuleType], Sequence[Tensor]]
    by_torch: Callable[[], Sequence[Tensor]]


class Decision(NamedTuple):
    ours: bool
    reason: str
    faulty: bool = False


@dataclass(frozen=True)
class Choice:
    """An operator that has both paths on a GPU."""

    name: Name
    trial: Callable[[Inputs, bool], Trial]  # a small one with odd shapes, or if true, one as large as in `r50_coco`
    adds_atomically: bool = False  # in an order that changes from run to run
    multiplies: bool = False  # both paths take matrix products, whose speed TF32 changes

    def __post_init__(self) -> None:
        CHOICES[self.name] = self

    def takes_kernel(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Check whether input of this kind goes to our kernels, on any device."""
        if backends.takes_cpu_kernel(device, dtype):
            return True
        if dtype not in DTYPES:
            return False
        if backends.is_forced() or device.type != "cuda":
            return backends.forced_kernels() is not None
        if self.adds_atomically and torch.are_deterministic_algorithms_enabled():
            return False
        return _wins(self.name, device, dtype)

    def decision(self, device: torch.device, dtype: torch.dtype) -> Decision:
        """Decide which path a card takes, and why. The first call does the work."""
        return _decision(self, device, dtype, fixed_path(self.name), self.precision(dtype))

    def precision(self, dtype: torch.dtype) -> str:
        is_tf32 = self.multiplies and dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return "tf32" if is_tf32 else str(dtype).removeprefix("torch.")

    def is_right(self, kernels: ModuleType, device: torch.device, dtype: torch.dtype) -> bool:
        results = self.trial(Inputs(device, dtype), False).by_kernels(kernels)
        references = self.trial(Inputs(torch.device("cpu"), dtype), False).by_torch()
        for found, wanted in zip(results, references, strict=True):
            tolerance = _TOLERANCES[dtype] * wanted.is_floating_point()
            if not (found.cpu().float() - wanted).abs().max() <= tolerance * wanted.abs().max():
                return False
        return True

    def seconds(self, kernels: ModuleType, device: torch.device, dtype: torch.dtype) -> Times | None:
        """Time both paths. Return None if memory is short, or if torch's does not run, as under determinism."""
        try:
            trial = self.trial(Inputs(device, dtype), True)
            ours = best_seconds(partial(trial.by_kernels, kernels), device)
        except torch.OutOfMemoryError as error:
            log.debug("`%s` could not be timed: %s", self.name, error)
            return None
        try:
            return Times(ours, best_seconds(trial.by_torch, device))
        except RuntimeError as error:
            log.debug("Torch's path of `%s` could not be timed: %s", self.name, error)
            return None


CHOICES: dict[Name, Choice] = {}  # of the operators that have been imported


def gradients(output: Tensor, grad: Tensor, leaves: Sequence[Tensor]) -> list[Tensor]:
    """Return the output of a trial's torch path, and then the leaves' gradients."""
    return [output.detach(), *torch.autograd.grad(output, leaves, grad.to(output.dtype))]


def fixed_path(name: Name) -> str:
    """Read an operator's path from the setting, as in `torch` or `ours,fusion=auto`. Later entries count."""
    path = "auto"
    for entry in filter(None, os.environ.get(SETTING, "").split(",")):
        operator, _, value = (part.strip() for part in entry.rpartition("="))
        if value not in _PATHS or operator not in ("", *get_args(Name)):
            raise InputError(
                f"{SETTING} holds {entry!r}. Write auto, ours or torch, or entries such as `roi_align=torch` with "
                f"commas between them, for the operators {', '.join(get_args(Name))}."
            )
        path = value if operator in ("", name) else path
    return path


@torch.compiler.assume_constant_result
def _wins(name: Name, device: torch.device, dtype: torch.dtype) -> bool:
    if not torch.cuda.device_count():  # a tensor that only pretends to be on a card
        return False
    decision = CHOICES[name].decision(device, dtype)
    if decision.faulty:
        backends.warn_once(f"{decision.reason} Until then `{name}` uses a slower torch path.")
    return decision.ours


@cache
def _decision(choice: Choice, device: torch.device, dtype: torch.dtype, path: str, precision: str) -> Decision:
    if path == "torch":
        return Decision(False, f"set by {SETTING}")
    backends.check_not_capturing()
    # A new thread has none of the caller's modes, such as autocast or no_grad.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_judge, choice, device, dtype, path, precision).result()


def _judge(choice: Choice, device: torch.device, dtype: torch.dtype, path: str, precision: str) -> Decision:
    if (kernels := backends.box_kernels(device)) is None:  # it has said why
        return Decision(False, "the CUDA kernels are not in use")
    card = torch.cuda.get_device_name(device)
    subject, remedy = f"upsnet's `{choice.name}` kernel", "Report it, with `upsnet doctor`'s output."
    try:
        with backends.on_card(device) as place:
            if not choice.is_right(kernels, place, dtype):
                return Decision(False, f"{subject} gives wrong results in {precision} on the {card}. {remedy}", True)
            if path == "ours":
                return Decision(True, f"set by {SETTING}")
            measure = partial(choice.seconds, kernels, place, dtype)
            times = remembered((card, choice.name, precision), kernels, measure)
    except torch.OutOfMemoryError:
        raise  # no fault of the kernel
    except RuntimeError as error:
        return Decision(False, f"{subject} does not run in {precision} on the {card} ({error}). {remedy}", True)
    if times is None:  # ours has passed its check, and needs less memory
        return Decision(True, "the two paths could not be timed")
    return Decision(times.ours <= times.torch, f"{1e3 * times.ours:.3g} ms, against {1e3 * times.torch:.3g} for torch")
