"""The `upsnet` command, with the faults in $FAULTS patched in. Loader workers get them as a plugin.

With `--serve` it forks one such process for each request on its input, which spares the seconds that imports take.
"""

import json
import os
import runpy
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[2])

from tests.training import faults  # noqa: E402
from upsnet.cli import main  # noqa: E402


def serve():
    """Returns only in a forked process, with its arguments."""
    import contextlib
    import gc
    import signal

    import torch._dynamo
    import torch._inductor.config  # noqa: F401
    from tensorboard.summary.writer import record_writer  # noqa: F401

    import upsnet.api
    import upsnet.inference.files
    import upsnet.training.run  # noqa: F401
    from upsnet.report import page

    with contextlib.suppress(ImportError):
        import horovod.torch  # noqa: F401
    with contextlib.suppress(ImportError):
        import timm  # noqa: F401

    for name in page._environment().list_templates(["html", "css"]):
        page._environment().get_template(name)
    gc.freeze()  # so that the forks' collectors leave the shared pages alone
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return _become(**json.loads(line))
    sys.exit()


def _become(arguments, environment, folder, name):
    os.chdir(folder)
    os.environ.update(environment)
    output = os.open(f"{name}.out", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    if pid := os.fork():  # this process stays to write down the exit code
        Path(f"{name}.pid").write_text(f"{pid}\n")
        Path(f"{name}.code").write_text(f"{os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])}\n")
        os._exit(0)
    os.setsid()
    return arguments


if __name__ == "__main__":
    arguments = serve() if sys.argv[1:] == ["--serve"] else sys.argv[1:]
    faults.install()
    os.environ["UPSNET_PLUGINS"] = "tests.training.worker_faults," + os.environ.get("UPSNET_PLUGINS", "")
    if arguments[0] == "--script":  # a user's script, in place of the command
        runpy.run_path(arguments[1], run_name="__main__")
    else:
        sys.exit(main(arguments))
