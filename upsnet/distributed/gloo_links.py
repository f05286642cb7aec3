"""Making every survivor notice that a rank has died, under Horovod's Gloo.

A rank that meets the broken connection enters Horovod's shutdown, which is itself a collective, while the others still
wait for it in the last one. All would stand until Gloo's timeout. So once any of a rank's connections is broken, a
thread cuts the rest, which fails whatever it is waiting in.
"""

import os
import select
import socket
import stat
import threading
from contextlib import suppress

GRACE_SECONDS = 1  # in an orderly shutdown, too, some connections close before others


def open_descriptors() -> set[int]:
    """This process's sockets that C code opened. Python's own are not inheritable."""
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # closed since it was listed
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode) and os.get_inheritable(descriptor):
                found.add(descriptor)
    return found


class GlooLinks:
    """Watches the connected sockets among `descriptors` until it is closed."""

    def __init__(self, descriptors: set[int]) -> None:
        self._links = [link for link in map(_copy_if_connected, descriptors) if link]
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="gloo-links", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        for link in self._links:
            link.close()

    def _watch(self) -> None:
        broken = select.poll()
        for link in self._links:
            broken.register(link, getattr(select, "POLLRDHUP", select.POLLHUP))
        while not broken.poll(0):
            if self._closed.wait(0.25):
                return
        if not self._closed.wait(GRACE_SECONDS):
            for link in self._links:
                with suppress(OSError):  # it is the broken one
                    link.shutdown(socket.SHUT_RDWR)


def _copy_if_connected(descriptor: int) -> socket.socket | None:
    """A copy of our own, as Gloo may close its descriptor and the number be used again."""
    link = socket.socket(fileno=os.dup(descriptor))
    try:
        link.getpeername()
    except OSError:  # it is one that listens
        link.close()
        return None
    return link
