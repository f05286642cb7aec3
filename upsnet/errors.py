"""Failures that the command line reports as one message and an exit code, with no traceback."""


class UpsnetError(Exception):
    """A failure whose message says all that the user needs."""

    exit_code = 1


class InputError(UpsnetError, ValueError):
    """Bad config, data or weights. The message names the file, the field and the remedy."""

    exit_code = 2


class DivergedError(UpsnetError):
    """Training cannot recover. The message gives the likely cause."""

    exit_code = 3
