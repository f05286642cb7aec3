"""Processes that answer requests over sockets, for the loader.

They are forks of one fresh interpreter. A fork of the rank would be unsafe once MPI or CUDA runs, and multiprocessing
would run the user's script again in each. That interpreter kills its forks when the rank closes it or is gone.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch

from upsnet.allocator import keep_freed_memory
from upsnet.errors import UpsnetError
from upsnet.plugins import child_environment, load_plugins

LOST = (EOFError, ConnectionError, pickle.UnpicklingError)  # what asking a dead worker raises
# A scheduler signals the whole job, and the rank needs data until it has stopped.
_PROGRAM = f"""
import signal
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, signal.SIG_IGN)
from {__name__} import _fork_workers
_fork_workers()
"""


class Worker:
    """The rank's end of one worker."""

    def __init__(self, link: socket.socket) -> None:
        self._link, self._replies = link, link.makefile("rb")
        self.pid = 0

    def ask(self, request: object) -> Any:
        self._link.sendall(pickle.dumps(request))
        return self.receive()

    def receive(self) -> Any:
        return pickle.load(self._replies)

    def hang_up(self) -> None:
        """End any wait for a reply."""
        with suppress(OSError):  # it is gone already
            self._link.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._replies.close()
        self._link.close()


class Workers:
    """`count` processes that each apply `answer` to their requests. They are all ready when this returns."""

    def __init__(self, answer: Callable[[Any], Any], count: int) -> None:
        pairs = [socket.socketpair() for _ in range(count)]
        self.members = [Worker(ours) for ours, _ in pairs]
        environment = child_environment() | {"OMP_NUM_THREADS": "1"}
        with ExitStack() as their_ends:
            theirs = [their_ends.enter_context(end).fileno() for _, end in pairs]
            command = [sys.executable, "-P", "-c", _PROGRAM, *map(str, theirs)]
            self._parent = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=theirs, env=environment)
        assert self._parent.stdin
        self._lifeline = self._parent.stdin
        try:
            pickle.dump(answer, self._lifeline)
            self._lifeline.flush()
            for worker in self.members:
                worker.pid = worker.receive()
        except BaseException as error:
            self._parent.kill()
            self.close()
            if isinstance(error, LOST):
                raise UpsnetError("The loader workers did not start, as shown above. Try `data.workers=0`.") from error
            raise

    def close(self) -> None:
        with suppress(BrokenPipeError):
            self._lifeline.close()
        self._parent.wait()
        for worker in self.members:
            worker.close()


class _TensorPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickle tensors as arrays, which are written from their own memory and read into their new one."""
        return (torch.from_numpy, (value.numpy(),)) if isinstance(value, torch.Tensor) else NotImplemented


def _fork_workers() -> None:
    load_plugins()
    keep_freed_memory()
    answer, links, forks = pickle.load(sys.stdin.buffer), list(map(int, sys.argv[1:])), []
    while links:
        link = links.pop()
        if (pid := os.fork()) == 0:
            for other in links:
                os.close(other)
            _serve(answer, socket.socket(fileno=link))
            os._exit(0)
        os.close(link)
        forks.append(pid)
    sys.stdin.buffer.read()
    for pid in forks:
        os.kill(pid, signal.SIGKILL)  # none has been waited for, so its id is still its own
        os.waitpid(pid, 0)
    os._exit(0)


def _serve(answer: Callable[[Any], Any], rank: socket.socket) -> None:
    with suppress(EOFError, ConnectionError), rank.makefile("rwb") as stream:  # the rank has ended
        reply: Any = os.getpid()
        while True:
            _TensorPickler(stream, protocol=5).dump(reply)
            stream.flush()
            reply = answer(pickle.load(stream))
