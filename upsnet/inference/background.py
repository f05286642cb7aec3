"""A thread that works on one task at a time, beside the thread that runs the model."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, Self, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")


class Background(Generic[T]):
    """No task queues behind another, so memory is bounded, and none starts after one has failed.

    It is a context manager, which lets the last task finish however the block ends.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "upsnet")
        self._task: Future[T] | None = None

    def start(self, task: Callable[[], T]) -> None:
        """Wait for the last task, and start this one."""
        self.wait()
        self._task = self._thread.submit(task)

    def wait(self) -> T | None:
        """The last task's result, which is given once, or else None. Raises what the task raised."""
        task, self._task = self._task, None
        return task.result() if task else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self.wait()
        except Exception as error:
            if kind is None:
                raise
            log.debug("The last task failed too: %s", error)  # the first error is the one to report
        finally:
            self._thread.shutdown()
