"""The `upsnet` command: arguments in, one library call, errors out.

Each command imports what it needs when it runs, because torch takes seconds to import and `--help` should not.
"""

import argparse
import logging
import os
import re
import sys
import traceback
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

from upsnet import __version__
from upsnet.errors import UpsnetError

INTERRUPTED = 130  # as a shell reports Ctrl-C
SETTINGS_HELP = "settings, such as data.root=my_export or test.size=512; they may come anywhere"
EXAMPLES = """\
examples:
  upsnet train --cfg small_r18 data.root=my_export 'data.stuff=[facade,street]'
  upsnet predict --weights runs/small_r18/model.safetensors --output out photos/

exit codes: 0 done, 2 bad input or config, 3 diverged, others for other failures"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    args = parse(sys.argv[1:] if argv is None else argv)
    from upsnet.console import configure_logging

    configure_logging()
    try:
        return args.run(args) or 0
    except UpsnetError as error:
        logging.getLogger(__name__).error("%s", error)
        return error.exit_code
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED
    except Exception:
        traceback.print_exc()
        return 1


def _train(args: Namespace) -> None:
    from upsnet.training.run import train

    train(args.cfg, args.settings)


def _eval(args: Namespace) -> None:
    from upsnet.evaluation.command import evaluate_weights
    from upsnet.training.cluster import join

    with join() as cluster:
        evaluate_weights(args.weights, args.cfg, args.settings, cluster, args.device or cluster.device)


def _predict(args: Namespace) -> None:
    from upsnet.inference.command import predict

    predict(args.weights, args.inputs, args.output, args.settings, args.device)


def _check_data(args: Namespace) -> int:
    from upsnet.data.check import check_data

    return check_data(args.root, args.settings, args.json, args.output)


def _import(args: Namespace) -> None:
    from upsnet.weights.model_file import import_checkpoint

    import_checkpoint(args.file, args.output)


def _replay(args: Namespace) -> None:
    from upsnet.training.replay import replay

    replay(args.record, args.settings)


def _doctor(args: Namespace) -> int:
    from upsnet.doctor import doctor

    return doctor()


def parse(argv: Sequence[str]) -> Namespace:
    """The arguments of one command, with `.run` to call and its `key=value` words in `.settings`."""
    top, commands = _parsers()
    if not argv or argv[0] not in commands:
        top.parse_args(argv or ["--help"])  # prints the help, the version or an error, and exits
        top.error("the command must come first")
    parser = commands[argv[0]]
    args = parser.parse_intermixed_args(argv[1:])
    if argv[0] == "predict":
        args.settings = [word for word in args.words if _is_setting(word)]
        args.inputs = [Path(word) for word in args.words if not _is_setting(word)]
        if not args.inputs:
            parser.error("give at least one image, folder or video")
    elif argv[0] == "check-data":
        args.settings = [word for word in args.words if _is_setting(word)]
        roots = [Path(word) for word in args.words if not _is_setting(word)]
        if len(roots) != 1:
            parser.error("give exactly one folder as ROOT")
        args.root = roots[0]
    return args


def _is_setting(word: str) -> bool:
    return re.match(r"[A-Za-z_][\w.]*=", word) is not None and not os.path.exists(word)


def _parsers() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    top = ArgumentParser(
        prog="upsnet",
        description="UPSNet panoptic segmentation: train on your own data, on one GPU or many.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=f"upsnet {__version__}")
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: Callable[[Namespace], int | None], summary: str) -> ArgumentParser:
        parser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        parser.set_defaults(run=run)
        return parser

    train = command("train", _train, "train a model, or resume its run")
    train.add_argument("--cfg", required=True, metavar="F", help="an experiment's file, or a name like small_r18")
    train.add_argument("settings", nargs="*", default=[], metavar="key=value", help=SETTINGS_HELP)

    evaluate = command("eval", _eval, "score a model on a validation split")
    evaluate.add_argument("--cfg", metavar="F", help="the experiment; unless given, the one stored in the weights")
    _add_model(evaluate)
    evaluate.add_argument("settings", nargs="*", default=[], metavar="key=value", help=SETTINGS_HELP)

    predict = command("predict", _predict, "segment images, folders or videos")
    _add_model(predict)
    predict.add_argument("--output", required=True, type=Path, metavar="DIR", help="the folder for the results")
    predict.add_argument("words", nargs="+", metavar="INPUT", help=f"images, folders or videos; and {SETTINGS_HELP}")

    check = command("check-data", _check_data, "check every image and label of a data set")
    check.add_argument("--json", action="store_true", help="print the report as JSON")
    check.add_argument("--output", type=Path, metavar="PATH", help="where to put the sheet of labelled samples")
    check.add_argument("words", nargs="+", metavar="ROOT", help=f"the data set's folder; and {SETTINGS_HELP}")

    convert = command("import", _import, "convert a published UPSNet checkpoint")
    convert.add_argument("file", type=Path, metavar="FILE.pth", help="the checkpoint")
    convert.add_argument("--output", required=True, type=Path, metavar="W", help="the model file to write")

    replay = command("replay", _replay, "rerun a bad step, and name the first module with a non-finite value")
    replay.add_argument("record", type=Path, metavar="RECORD", help="the record that the bad step left")
    replay.add_argument("settings", nargs="*", default=[], metavar="key=value", help=SETTINGS_HELP)

    command("doctor", _doctor, "check kernels, devices and Horovod")
    return top, dict(commands.choices)


def _add_model(parser: ArgumentParser) -> None:
    weights_help = "a model.safetensors, or a published .pth checkpoint"
    parser.add_argument("--weights", "--weight_path", required=True, type=Path, metavar="W", help=weights_help)
    parser.add_argument("--device", help="such as cpu or cuda:1; unless given, a GPU where there is one")
