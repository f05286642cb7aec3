"""Processes that answer requests, for the loader.

They are forks of one fresh interpreter. A fork of the rank would be unsafe once MPI or CUDA runs, and multiprocessing
would run the user's script again in each. That interpreter kills its forks when the rank closes it or is gone.

Where there is no safe fork, each worker is a fresh interpreter, which takes longer to start and shares no memory.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, NoReturn

import torch

from upsnet.allocator import keep_freed_memory
from upsnet.errors import UpsnetError
from upsnet.plugins import child_environment, load_plugins

LOST = (EOFError, OSError, pickle.UnpicklingError)  # what asking a dead worker raises
# A scheduler signals the whole job, and the rank needs data until it has stopped.
_IGNORE_SIGNALS = """
import signal
for name in {"SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"} & vars(signal).keys():
    signal.signal(getattr(signal, name), signal.SIG_IGN)
"""
_FORK_WORKERS = f"from {__name__} import _fork_workers; _fork_workers()"
# Standard output carries the replies, so whatever is printed goes to standard error.
_BE_A_WORKER = f"import os; link = os.dup(1); os.dup2(2, 1); from {__name__} import _be_a_worker; _be_a_worker(link)"


@dataclass
class Worker:
    """The rank's end of one worker."""

    requests: IO[bytes]
    replies: IO[bytes]
    interrupt: Callable[[], None]
    pid: int = 0

    def ask(self, request: object) -> Any:
        _send(request, self.requests)
        return self.receive()

    def receive(self) -> Any:
        return pickle.load(self.replies)

    def hang_up(self) -> None:
        """End any wait for a reply."""
        with suppress(OSError):  # it is gone already
            self.interrupt()


class Workers:
    """`count` processes that each apply `answer` to their requests. They are all ready when this returns."""

    def __init__(self, answer: Callable[[Any], Any], count: int) -> None:
        self.members: list[Worker] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._cleanup = ExitStack()
        try:
            # On macOS, the system's libraries may crash in a fork.
            (self._fork if hasattr(os, "fork") and sys.platform != "darwin" else self._spawn)(count)
            for process in self._processes:
                assert process.stdin
                _send(answer, process.stdin)
            for worker in self.members:
                worker.pid = worker.receive()
        except BaseException as error:
            for process in self._processes:
                process.kill()
            self.close()
            if isinstance(error, LOST) and self.members:
                raise UpsnetError("The loader workers did not start, as shown above. Try `data.workers=0`.") from error
            raise

    def close(self) -> None:
        with suppress(OSError):  # a request to a dead worker may be left in a buffer
            self._cleanup.close()

    def _fork(self, count: int) -> None:
        own, pairs = self._cleanup.enter_context, [socket.socketpair() for _ in range(count)]
        links = [own(ours) for ours, _ in pairs]
        with ExitStack() as their_ends:
            theirs = [their_ends.enter_context(end).fileno() for _, end in pairs]
            self._start(_FORK_WORKERS, *map(str, theirs), pass_fds=theirs)
        for link in links:
            shut_down = partial(link.shutdown, socket.SHUT_RDWR)
            self.members.append(Worker(own(link.makefile("wb")), own(link.makefile("rb")), shut_down))

    def _spawn(self, count: int) -> None:
        for _ in range(count):
            process = self._start(_BE_A_WORKER, stdout=subprocess.PIPE)
            assert process.stdin and process.stdout
            self.members.append(Worker(process.stdin, process.stdout, process.kill))

    def _start(self, program: str, *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
        """Start an interpreter. Closing its input ends it."""
        command = [sys.executable, "-P", "-c", _IGNORE_SIGNALS + program, *arguments]
        environment = child_environment() | {"OMP_NUM_THREADS": "1"}
        process = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, **options)
        self._processes.append(self._cleanup.enter_context(process))
        return process


class _TensorPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickle tensors as arrays, which are written from their own memory and read into their new one."""
        return (torch.from_numpy, (value.numpy(),)) if isinstance(value, torch.Tensor) else NotImplemented


def _send(value: object, stream: IO[bytes]) -> None:
    _TensorPickler(stream, protocol=5).dump(value)
    stream.flush()


def _prepare() -> Callable[[Any], Any]:
    """Set up a fresh interpreter, and return the function that answers requests."""
    load_plugins()
    keep_freed_memory()
    return pickle.load(sys.stdin.buffer)


def _fork_workers() -> None:
    answer, links, forks = _prepare(), list(map(int, sys.argv[1:])), []
    while links:
        link = links.pop()
        if (pid := os.fork()) == 0:
            for other in links:
                os.close(other)
            rank = socket.socket(fileno=link)
            _serve(answer, rank.makefile("rb"), rank.makefile("wb"))
        os.close(link)
        forks.append(pid)
    sys.stdin.buffer.read()
    for pid in forks:
        os.kill(pid, signal.SIGKILL)  # none has been waited for, so its id is still its own
        os.waitpid(pid, 0)
    os._exit(0)


def _be_a_worker(link: int) -> None:
    _serve(_prepare(), sys.stdin.buffer, os.fdopen(link, "wb"))


def _serve(answer: Callable[[Any], Any], requests: IO[bytes], replies: IO[bytes]) -> NoReturn:
    with suppress(EOFError, OSError):  # the rank has ended
        _send(os.getpid(), replies)
        while True:
            _send(answer(pickle.load(requests)), replies)
    os._exit(0)
