import resource
from contextlib import contextmanager


@contextmanager
def size_limit(size):
    """Let no file grow past `size` bytes. The write fails in the kernel, as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
