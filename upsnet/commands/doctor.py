"""`upsnet doctor`."""

from argparse import ArgumentParser, Namespace

SUMMARY = "check kernels, devices and Horovod"


def add_arguments(parser: ArgumentParser) -> None:
    """It takes none."""


def run(args: Namespace) -> int:
    from upsnet.doctor import doctor

    return doctor()
