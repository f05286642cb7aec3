"""A step's gradient in one flat buffer, which is accumulated over micro-batches and summed over the ranks.

The buffer is cut into fixed buckets that go out in a fixed order, while the last backward pass still runs. So every
rank issues the same collectives whatever its images held, and a sum is rounded the same way in every run.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from upsnet.distributed.cluster import Cluster

BUCKET_VALUES = 2 << 20  # 8 MB
ALIGNMENT = 4  # values: NCCL and the fused optimizers are fastest on 16-byte boundaries


def _aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class _Bucket:
    values: Tensor
    names: frozenset[str]


class Gradients:
    def __init__(self, parameters: dict[str, nn.Parameter], cluster: Cluster, compress: bool) -> None:
        self._cluster, self._compress = cluster, compress
        self.flat = torch.zeros(sum(_aligned(p.numel()) for p in parameters.values()), device=cluster.device)
        self.views: dict[str, Tensor] = {}  # laid out like their parameters, as fused optimizers need
        self._buckets: list[_Bucket] = []
        start = end = 0
        names: list[str] = []
        for name, parameter in reversed(parameters.items()):  # about the order of the backward pass
            self.views[name] = self.flat.as_strided(parameter.shape, parameter.stride(), end)
            parameter.register_post_accumulate_grad_hook(partial(self._collect, name))
            end, names = end + _aligned(parameter.numel()), [*names, name]
            if end - start >= BUCKET_VALUES or end == len(self.flat):
                self._buckets.append(_Bucket(self.flat[start:end], frozenset(names)))
                start, names = end, []
        self.clear()

    def clear(self) -> None:
        self._filled: set[str] = set()  # the other views still hold the step before
        self._final: set[str] = set()
        self._waiting: dict[str, Tensor] = {}  # to go into the buffer together, in one operation
        self._waiting_values = 0
        self._sent: list[Tensor] = []
        self._own_sums: list[Tensor] = []
        self._is_last = False

    def add(self, loss: Tensor, *, is_last: bool) -> None:
        """Add the gradient of a micro-batch's loss. For the last, each bucket is sent as soon as it is complete."""
        self._is_last = is_last
        loss.backward()
        self._store_waiting()

    def send_the_rest(self) -> None:
        """Send the buckets that the backward pass left, with zeros for the parameters that it did not reach."""
        if unreached := self.views.keys() - self._filled:
            torch._foreach_zero_([self.views[name] for name in unreached])
        self._final.update(self.views)
        self._send_what_is_final()

    def finish(self) -> Tensor:
        """Wait for the sum over ranks, and return its squared norm, which is finite only if every value is."""
        self._cluster.finish_sums()
        for bucket, sent in zip(self._buckets, self._sent, strict=True):
            if sent is not bucket.values:
                bucket.values.copy_(sent)
        return self.flat.dot(self.flat)

    def own_part_was_finite(self) -> bool:
        """Return whether this rank's gradient was finite before the sum over the ranks. Waits for the device."""
        return bool(torch.stack(self._own_sums or [self.flat.dot(self.flat)]).isfinite().all())

    def _collect(self, name: str, parameter: Tensor) -> None:
        assert parameter.grad is not None
        self._waiting[name], parameter.grad = parameter.grad, None
        self._waiting_values += parameter.numel()
        if self._waiting_values >= BUCKET_VALUES:  # or they would take as much memory as the buffer
            self._store_waiting()
        if self._is_last:
            self._final.add(name)
            self._send_what_is_final()

    def _store_waiting(self) -> None:
        """Add the waiting gradients to the buffer. A step's first are copied, which is cheaper than clearing it."""
        for store, adds in ((torch._foreach_add_, True), (torch._foreach_copy_, False)):
            if names := [name for name in self._waiting if (name in self._filled) == adds]:
                store([self.views[name] for name in names], [self._waiting[name] for name in names])
        self._filled.update(self._waiting)
        self._waiting, self._waiting_values = {}, 0

    def _send_what_is_final(self) -> None:
        for number, bucket in enumerate(self._buckets[len(self._sent) :], start=len(self._sent)):
            if not bucket.names <= self._final:
                return
            self._store_waiting()
            if self._cluster.size > 1:
                self._own_sums.append(bucket.values.dot(bucket.values))
            self._sent.append(bucket.values.half() if self._compress and self._cluster.size > 1 else bucket.values)
            self._cluster.start_sum(self._sent[-1], f"gradients.{number}")
