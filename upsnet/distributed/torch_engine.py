"""The engine for `torchrun` and `--devices`: torch.distributed, over Gloo, with NCCL for GPUs."""

import os
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from upsnet.distributed.engine import Channel, Engine, Transfer
from upsnet.distributed.failure import RankLost
from upsnet.distributed.launcher import Launcher
from upsnet.distributed.watchdog import SLOW_WORK_SECONDS
from upsnet.errors import InputError

NO_TIMEOUT = timedelta(days=7)  # the watchdog keeps the time, and can say who is late


class TorchEngine(Engine):
    """Collectives are matched by their order within a group, so each channel has a group of its own."""

    name = "torch.distributed"

    def __init__(self, launcher: Launcher, owns_process: bool) -> None:
        self._launcher = launcher
        self.rank, self.size = launcher.rank, launcher.size
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", self.local_rank + 1))
        self._owns_world = not dist.is_initialized()  # a user's script may have joined already
        self._groups: dict[str, Any] = {}

    def connect(self) -> None:
        try:
            if self._owns_world:
                store, hook = _unused_prefix(_open_store(self.rank, self.size), self.rank, self.size), sys.excepthook
                dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.size, timeout=NO_TIMEOUT)
                sys.excepthook = hook
            self._groups = {name: dist.new_group(backend="gloo", timeout=NO_TIMEOUT) for name in ("main", "heartbeat")}
        except RuntimeError as error:
            raise self._launcher.refusal(
                f"The ranks could not connect ({str(error).strip().splitlines()[0]}). Check the address that they meet "
                "at, and set GLOO_SOCKET_IFNAME to the network interface that joins the hosts."
            ) from error

    def use_gpu(self, device: torch.device) -> None:
        if not dist.is_nccl_available():
            raise InputError(f"Torch {torch.__version__} was built without NCCL. Install a build from pytorch.org.")
        self._groups["gpu"] = dist.new_group(backend="nccl", timeout=NO_TIMEOUT)

    def start_sum(self, tensor: Tensor, name: str) -> Transfer:
        with _connected():
            return _transfer(dist.all_reduce(tensor, group=self._group_for(tensor), async_op=True), tensor)

    def start_broadcast(self, tensor: Tensor, name: str) -> Transfer:
        with _connected():
            return _transfer(dist.broadcast(tensor, 0, group=self._group_for(tensor), async_op=True), tensor)

    def start_gather(self, tensor: Tensor, channel: Channel) -> Transfer:
        rows = tensor.new_empty(self.size, len(tensor))
        with _connected():
            return _transfer(dist.all_gather(list(rows), tensor, self._groups[channel], async_op=True), rows.view(-1))

    def disconnect(self) -> None:
        while self._groups:
            dist.destroy_process_group(self._groups.popitem()[1])
        if self._owns_world and dist.is_initialized():
            dist.destroy_process_group()

    def abandon(self) -> None:
        if "gpu" in self._groups:
            self._groups["gpu"].abort()  # or destroying it would wait for its kernels
        self.disconnect()

    def abort(self, exit_code: int, together: bool) -> None:
        """Nothing is needed: the others' collectives fail when this process exits."""

    def _group_for(self, tensor: Tensor) -> Any:
        return self._groups["gpu" if tensor.is_cuda else "main"]


def _transfer(work: Any, tensor: Tensor) -> Transfer:
    def result() -> Tensor:
        with _connected():
            work.wait()  # under NCCL, this also orders the current stream after the collective
        return tensor

    return Transfer(work.is_completed, result)


@contextmanager
def _connected() -> Iterator[None]:
    """Raise the errors of a collective as `RankLost`."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # Gloo raises nothing more specific
        raise RankLost from error


def _open_store(rank: int, size: int) -> dist.Store:
    """Open the key-value store at which the ranks meet."""
    patience = timedelta(seconds=SLOW_WORK_SECONDS)
    if file := os.environ.get("UPSNET_RENDEZVOUS"):
        store: dist.Store = dist.FileStore(file)
    else:
        store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=patience))
    store.set_timeout(patience)
    return store


def _unused_prefix(store: dist.Store, rank: int, size: int) -> dist.Store:
    """Return a view of the store under a prefix that has no keys yet, and is the same on all ranks.

    Torchrun keeps its store over restarts, so the addresses of dead ranks are still in it, and its hosts may count the
    restarts differently. So each rank asks under a new random name, and rank 0 answers with one of its own.
    """
    name = uuid.uuid4().hex
    if rank > 0:
        store.set(f"upsnet/asking/{rank}", name)
        name = store.get(f"upsnet/answer/{name}").decode()
        store.set(f"upsnet/{name}/heard/{rank}", "")
    while rank == 0 and (waiting := [r for r in range(1, size) if not store.check([f"upsnet/{name}/heard/{r}"])]):
        for other in waiting:
            store.set(f"upsnet/answer/{store.get(f'upsnet/asking/{other}').decode()}", name)
        time.sleep(0.05)
    return dist.PrefixStore(f"upsnet/{name}", store)
