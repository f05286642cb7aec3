"""`upsnet eval`."""

from argparse import ArgumentParser, Namespace
from typing import Any

from upsnet.allocator import keep_freed_memory
from upsnet.commands.arguments import add_model, add_settings, check_settings
from upsnet.errors import InputError
from upsnet.evaluation import MEMORY_ADVICE

SUMMARY = "score a model on a validation split"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--cfg", metavar="F", help="the experiment; unless given, the one stored in the weights")
    add_model(parser)
    add_settings(parser)


def run(args: Namespace) -> None:
    check_settings(args.settings, args.cfg)
    from upsnet.distributed.job import join
    from upsnet.evaluation.evaluate import Evaluation
    from upsnet.report.page import update_reports
    from upsnet.weights.onnx_file import is_exported

    keep_freed_memory()
    device = args.device or ("cpu" if is_exported(args.weights) else None)
    with join(device, memory_advice=MEMORY_ADVICE) as cluster:
        metrics, folder = Evaluation(args.weights, args.settings, args.cfg, cluster.device).run(cluster)
        if cluster.rank == 0:
            update_reports(folder)
            print_scores(metrics)
    if cluster.rank == 0 and (count := metrics["unreadable"]):
        raise InputError(f"The scores leave out {count} image(s) that could not be read. Mend or remove them.")


def print_scores(metrics: dict[str, Any]) -> None:
    """Print the table of each class's scores, if any class was scored."""
    from rich import box
    from rich.table import Table

    from upsnet.console import console
    from upsnet.evaluation.metrics import COLUMNS, class_rows, group_rows, percent
    from upsnet.evaluation.verdicts import CAUSES

    if not metrics or not class_rows(metrics):
        return
    table = Table(box=box.HORIZONTALS)
    table.add_column("class", overflow="fold")
    for heading in COLUMNS.values():
        table.add_column(heading, justify="right", no_wrap=True)
    for name, row in class_rows(metrics).items():
        table.add_row(name, *(percent(row[key]) for key in COLUMNS))
    table.add_section()
    for name, row in group_rows(metrics).items():
        table.add_row(name, *(percent(row[key]) for key in COLUMNS), style="bold" if row["leads"] else None)
    console.print(table)
    if any(row["made_up"] for row in class_rows(metrics).values()):
        console.print("The background stands for unlabelled pixels, and is not in the means.", soft_wrap=True)
    name, lost = next((name, row["lost"]) for name, row in group_rows(metrics).items() if row["leads"])
    if lost:
        causes = ", ".join(f"{CAUSES[cause]} {points:.1f}" for cause, points in lost.items())
        console.print(f"Points of PQ lost{' on things' if name == 'things' else ''}: {causes}", soft_wrap=True)
