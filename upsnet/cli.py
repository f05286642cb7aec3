"""The `upsnet` command: it picks one of `upsnet/commands/`, and turns failures into a message and an exit code."""

import argparse
import atexit
import gc
import importlib
import logging
import os
import sys
import traceback
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

from upsnet import __version__
from upsnet.commands.arguments import paths_and_settings
from upsnet.errors import UpsnetError, with_remedy

INTERRUPTED = 130  # as a shell reports Ctrl-C
ADVICE = "Close other programs, or use a machine with more."  # for a command that states no `MEMORY_ADVICE`
COMMANDS = {  # and their modules
    "train": "train",
    "eval": "evaluate",
    "compare": "compare",
    "predict": "predict",
    "serve": "serve",
    "export": "export",
    "check-data": "check_data",
    "suggest": "suggest",
    "import": "import_checkpoint",
    "replay": "replay",
    "doctor": "doctor",
}
EXAMPLES = """\
examples:
  upsnet train --cfg small data.root=my_export 'data.stuff=[facade,street]'
  upsnet predict --weights runs/small/model.safetensors --output out photos/

exit codes: 0 done, 2 bad input or config, 3 diverged, others for other failures"""


class _Parser(ArgumentParser):
    """Takes flags only as they are spelt, so that a new flag never breaks a script that abbreviated another."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        from upsnet.console import printable

        super().error(printable(message))


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    args = parse(sys.argv[1:] if argv is None else argv)
    from upsnet.console import configure_logging, show

    configure_logging()
    atexit.register(gc.freeze)  # or Python spends over a second on collecting torch's objects as it exits
    try:
        code = args.run(args) or 0
        _flush_results()
    except KeyboardInterrupt:
        show("Interrupted.")
        return INTERRUPTED
    except Exception as error:
        with suppress(OSError):  # the first error is the one to report
            _flush_results()
        explained = with_remedy(error, args.memory_advice)
        if isinstance(explained, UpsnetError):
            logging.getLogger(__name__).error("%s", explained)
            return explained.exit_code
        show(traceback.format_exc().rstrip())
        return 1
    return code


def _flush_results() -> None:
    """Flush standard output, and raise if that fails, unless its reader has merely seen enough."""
    try:
        sys.stdout.flush()
    except OSError as error:
        with open(os.devnull, "wb") as nowhere:  # or Python would fail on the same bytes once more as it exits
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise


def parse(argv: Sequence[str]) -> Namespace:
    """Return the arguments of one command, with `.run` to call and its `key=value` words in `.settings`."""
    top, commands = _parsers()
    if not argv or argv[0] not in commands:
        top.parse_args(argv or ["--help"])  # prints the help, the version or an error, and exits
        top.error("the command must come first")
    args = commands[argv[0]].parse_intermixed_args(argv[1:])
    args.argv = list(argv)  # for a command that starts itself again as several ranks
    if "words" in args:
        args.paths, args.settings = paths_and_settings(args.words)
    return args


def _parsers() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    top = _Parser(
        prog="upsnet",
        description="UPSNet panoptic segmentation: train on your own data, on one GPU or many.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=f"upsnet {__version__}")
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        command = importlib.import_module(f"upsnet.commands.{module}")
        summary = command.SUMMARY
        parser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        parser.set_defaults(run=command.run, parser=parser, memory_advice=getattr(command, "MEMORY_ADVICE", ADVICE))
        command.add_arguments(parser)
    return top, dict[str, ArgumentParser](commands.choices)
