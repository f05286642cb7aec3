"""What an engine must do: connect the ranks and move tensors between them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Channel = Literal["main", "heartbeat"]  # one for each thread that talks


class Transfer(NamedTuple):
    """A collective that is under way."""

    is_done: Callable[[], bool]  # never blocks; true after a failure too
    result: Callable[[], Tensor]  # raises `RankLost` after a failure


class Engine(ABC):
    """Moves contiguous tensors. Every rank starts the same collectives in the same order on each channel.

    The constructor takes the `Launcher`, and `owns_process`, which is false in a user's script that goes on afterwards.
    """

    name: str
    rank: int
    size: int
    local_rank: int
    local_size: int
    hosts_changed = False  # on rank 0 of an elastic job: the launcher has other hosts to offer

    @abstractmethod
    def connect(self) -> None:
        """Meet the other ranks and set the four numbers above. An elastic job calls it again after `disconnect`."""

    @abstractmethod
    def use_gpu(self, device: torch.device) -> None:
        """Get ready for tensors on this GPU, or raise `InputError`. All ranks call it, or none."""

    @abstractmethod
    def start_sum(self, tensor: Tensor, name: str) -> Transfer:
        """Sum over the ranks, in place. Transfers that overlap have different names."""

    @abstractmethod
    def start_broadcast(self, tensor: Tensor, name: str) -> Transfer:
        """Overwrite the tensor with rank 0's."""

    @abstractmethod
    def start_gather(self, tensor: Tensor, channel: Channel) -> Transfer:
        """Join the ranks' CPU tensors [N] into one [size x N]."""

    @abstractmethod
    def disconnect(self) -> None:
        """Close the connections, as all ranks are doing. It may block if one is gone."""

    def abandon(self) -> None:
        """Disconnect after a failure, with collectives that will never complete, in a process that lives on."""
        self.disconnect()

    def abort(self, exit_code: int, together: bool) -> None:
        """Prepare for a failed job's process to exit. `together` says that all ranks know. This may block."""
        if together:
            self.disconnect()
