"""Failures that the command line reports as one message and an exit code, with no traceback."""

import errno


class UpsnetError(Exception):
    """A failure whose message says all that the user needs."""

    exit_code = 1


class InputError(UpsnetError, ValueError):
    """Bad config, data or weights. The message names the file, the field and the remedy."""

    exit_code = 2


class DivergedError(UpsnetError):
    """Training cannot recover. The message gives the likely cause."""

    exit_code = 3


def with_remedy(error: BaseException, memory_advice: str) -> BaseException:
    """An `UpsnetError` with advice if memory or disk space ran out, which is no bug; otherwise the error itself."""
    # Torch and OpenCV are recognised by their words, as this module is imported before either.
    exhausted = ("can't allocate memory", "out of memory", "Insufficient memory", "std::bad_alloc")
    if isinstance(error, UpsnetError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return UpsnetError(f"The disk is full ({error}). Free some space, or choose another output; then run again.")
    if isinstance(error, MemoryError) or any(words in str(error) for words in exhausted):
        return UpsnetError(f"Out of memory. {memory_advice} {error}".rstrip())
    return error
