"""Failures that the command line reports as one message and an exit code, with no traceback."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
NOT_DEPLOYED = ("torch", "torchvision", "safetensors", "huggingface_hub", "tensorboard")  # deploy/ leaves these out
_NO_ACCESS = "Change its permissions, or choose another place."
_PATH_REMEDIES = {
    errno.EACCES: _NO_ACCESS,
    errno.EPERM: _NO_ACCESS,
    errno.EROFS: "Choose a folder that can be written to.",
    errno.ENAMETOOLONG: "Choose a shorter name.",
    errno.EILSEQ: "This file system does not take the name. Choose another.",
    errno.ELOOP: "Mend the link, or choose another path.",
    errno.EISDIR: "Name a file, or move the folder.",
    errno.ENOTDIR: "A file stands where a folder is needed. Move it, or choose another path.",
    errno.EEXIST: "Move it, or choose another path.",
}
# Torch, OpenCV and safetensors are recognised by their words, as this module is imported before them.
_NO_MEMORY_WORDS = ("can't allocate memory", "out of memory", "Insufficient memory", "std::bad_alloc", "(os error 12)")
_DISK_FULL_WORDS = tuple(f"(os error {number})" for number in DISK_FULL)


class UpsnetError(Exception):
    """A failure whose message says all that the user needs."""

    exit_code = 1


class InputError(UpsnetError, ValueError):
    """Bad config, data or weights. The message names the file, the field and the remedy."""

    exit_code = 2


class DivergedError(UpsnetError):
    """Training cannot recover. The message gives the likely cause."""

    exit_code = 3


class TerminatedError(UpsnetError):
    """SIGTERM ended a command, at a point where its files are sound."""

    exit_code = 143  # as a shell reports that signal


@contextmanager
def remedies(memory_advice: str) -> Iterator[None]:
    """Raise an error of the block as `with_remedy` explains it."""
    try:
        yield
    except Exception as error:
        if (explained := with_remedy(error, memory_advice)) is error:
            raise
        raise explained from error


def with_remedy(error: BaseException, memory_advice: str) -> BaseException:
    """Turn an error that is no bug, such as a full disk or a bad path, into an `UpsnetError` with advice."""
    if isinstance(error, UpsnetError):
        return error
    if is_out_of_memory(error):
        detail = str(error).strip().partition("\n")[0]
        parts = ["Out of memory.", *getattr(error, "__notes__", []), memory_advice, detail and f"({detail})"]
        return UpsnetError(" ".join(filter(None, parts)))
    if (isinstance(error, OSError) and error.errno in DISK_FULL) or _says(error, _DISK_FULL_WORDS):
        return UpsnetError(f"The disk is full ({error}). Free some space, or choose another output; then run again.")
    if isinstance(error, OSError) and error.errno in _PATH_REMEDIES and error.filename is not None:
        return InputError(f"{error.filename}: {error.strerror}. {_PATH_REMEDIES[error.errno]}")
    if isinstance(error, ModuleNotFoundError) and error.name in NOT_DEPLOYED:
        return InputError(
            f"This needs `{error.name}`, which is not installed. A deployment only predicts and serves, with the .onnx "
            "file of `upsnet export`. For the rest, take another environment, and run `pip install .` in upsnet's "
            "source or install the wheel of `make wheel`."
        )
    if isinstance(error, UnicodeEncodeError) and error.reason == "surrogates not allowed":
        around = error.object[max(error.start - 60, 0) : error.end + 30]
        return InputError(f"`{around}` has bytes that are not UTF-8, which cannot be used here. Rename it.")
    return error


def is_out_of_memory(error: BaseException) -> bool:
    """Check whether Python, the system, torch or OpenCV failed to allocate memory."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or _says(error, _NO_MEMORY_WORDS)


def _says(error: BaseException, phrases: tuple[str, ...]) -> bool:
    # Python's other errors often quote a user's text, which may hold any words.
    is_native = isinstance(error, RuntimeError) or type(error).__name__ in ("error", "SafetensorError")
    return is_native and any(phrase in str(error) for phrase in phrases)
