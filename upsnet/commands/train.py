"""`upsnet train`."""

import sys
from argparse import ArgumentParser, Namespace
from typing import Any

from upsnet.commands.arguments import add_settings, check_settings

SUMMARY = "train a model, or resume its run"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--cfg", required=True, metavar="F", help="an experiment's file, or a name like small")
    parser.add_argument("--devices", type=int, default=1, metavar="N", help="start N ranks on this host, one per GPU")
    add_settings(parser)


def run(args: Namespace) -> int:
    from upsnet.distributed.launcher import Launcher

    alone = Launcher.detect().alone
    if args.devices < 1 or (args.devices > 1 and not alone):
        args.parser.error("--devices takes a number from 1, and starts the ranks itself: use it without a launcher")
    if alone:  # several ranks meet first, so that one speaks for all
        check_settings(args.settings, args.cfg)
    if args.devices > 1:
        from upsnet.distributed.launcher import run_ranks

        command = [sys.executable, "-P", "-m", "upsnet", "train", "--cfg", args.cfg, *args.settings]
        return run_ranks(command, args.devices)

    from upsnet.training.api import run_experiment

    run_experiment(args.cfg, args.settings, [_Terminal()], owns_process=True)
    return 0


class _Terminal:
    def on_end(self, result: Any) -> None:
        from upsnet.commands.evaluate import print_scores

        print_scores(result.metrics)
