"""What a user is told about an exception."""

import errno
import traceback
from dataclasses import dataclass

import torch

from upsnet.errors import UpsnetError


@dataclass(frozen=True)
class Failure:
    message: str
    exit_code: int


def with_remedy(error: BaseException) -> BaseException:
    """Running out of memory or disk is no bug, so it gets advice in place of a traceback."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    ):
        return UpsnetError(
            "Out of memory. Lower `train.images_per_pass` (the batch stays the same), `data.sizes` or `test.size`, "
            f"or set `train.precision=bfloat16`; then run again to resume. {error}"
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return UpsnetError(f"The disk is full ({error}). Free some space for `output`; then run again to resume.")
    return error


def describe(error: BaseException) -> Failure:
    error = with_remedy(error)
    if isinstance(error, UpsnetError):
        return Failure(str(error), error.exit_code)
    if isinstance(error, KeyboardInterrupt):
        return Failure("Interrupted.", 130)
    return Failure("".join(traceback.format_exception(error)).rstrip(), 1)
