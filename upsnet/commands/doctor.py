"""`upsnet doctor`."""

from argparse import ArgumentParser, Namespace

SUMMARY = "check the kernels, the devices and the engines"


def add_arguments(parser: ArgumentParser) -> None:
    """It takes none."""


def run(args: Namespace) -> int:
    """Print the findings. The exit code is 1 if anything that is installed or plugged in does not work."""
    from upsnet.doctor import examine

    faulty = False
    for finding in examine():
        print(f"{finding.subject:<19}{'FAULT: ' * finding.faulty}{finding.text}", flush=True)
        faulty |= finding.faulty
    return int(faulty)
