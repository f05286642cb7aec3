"""`upsnet train`."""

from argparse import ArgumentParser, Namespace

from upsnet.commands.arguments import add_settings

SUMMARY = "train a model, or resume its run"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--cfg", required=True, metavar="F", help="an experiment's file, or a name like small_r18")
    add_settings(parser)


def run(args: Namespace) -> None:
    from upsnet.training.run import train

    train(args.cfg, args.settings)
