"""`upsnet eval`."""

from argparse import ArgumentParser, Namespace

from upsnet.commands.arguments import add_model, add_settings

SUMMARY = "score a model on a validation split"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--cfg", metavar="F", help="the experiment; unless given, the one stored in the weights")
    add_model(parser)
    add_settings(parser)


def run(args: Namespace) -> None:
    from upsnet.evaluation.command import evaluate_weights
    from upsnet.training.cluster import join

    with join() as cluster:
        evaluate_weights(args.weights, args.cfg, args.settings, cluster, args.device or cluster.device)
