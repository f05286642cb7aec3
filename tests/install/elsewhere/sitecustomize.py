"""With this folder on the PYTHONPATH, every Python process lacks upsnet's kernels and what Windows lacks."""

import errno
import faulthandler
import fcntl
import os
import select
import signal
import stat
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

for module, names in {
    os: "fork forkpty sched_getaffinity sched_setaffinity setsid killpg getpgid nice",
    signal: "SIGUSR1 SIGUSR2 SIGHUP SIGKILL SIGALRM SIGPIPE alarm setitimer",
    faulthandler: "register unregister",
}.items():
    for name in names.split():
        delattr(module, name)
sys.modules.update(dict.fromkeys(["resource", "upsnet.nms._cpu", "upsnet.nms._cuda"]))


def select_on_sockets(readers, *others, select=select.select):
    if not all(stat.S_ISSOCK(os.fstat(each if isinstance(each, int) else each.fileno()).st_mode) for each in readers):
        raise OSError(errno.ENOTSOCK, "only a socket can be selected")
    return select(readers, *others)


def fsync_for_writers(descriptor, fsync=os.fsync):
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:  # as a folder always is
        raise OSError(errno.EBADF, "only what is open for writing can be synced")
    fsync(descriptor)


def is_in_use(path):
    """Whether this process has the file open or mapped."""
    path, used = os.path.realpath(path), Path("/proc/self/maps").read_text("latin-1").split()
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            used.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    return path in used and os.path.isfile(path)


def refuse(event, arguments):
    if event == "os.symlink":
        raise PermissionError(errno.EPERM, "links need a privilege")
    if event == "open" and str(arguments[0]).startswith("/dev/shm"):
        raise FileNotFoundError(errno.ENOENT, "there is no /dev/shm")
    changed = {"os.rename": arguments[:2], "os.remove": arguments[:1]}.get(event, ())
    # A lock's file is the library's concern, which takes another way on Windows.
    if busy := [path for path in changed if "lock" not in os.path.basename(os.fsdecode(path)) and is_in_use(path)]:
        raise PermissionError(errno.EACCES, "the file is open", busy[0])


select.select, os.fsync = select_on_sockets, fsync_for_writers
subprocess.Popen.kill = lambda process: process.send_signal(9)  # which Windows has too
sys.addaudithook(refuse)
