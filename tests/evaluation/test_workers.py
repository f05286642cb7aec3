"""Reading, the model and scoring overlap, and the outcomes still come in order."""

import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from upsnet.evaluation.ranks import IMAGES_PER_ROUND, MOST_WORKERS, Alone, Later, map_images

SPLIT = SimpleNamespace(read=lambda index: f"image {index}")
COUNT = 3 * IMAGES_PER_ROUND + 1


def test_each_image_is_scored_while_the_model_has_gone_on_to_the_next():
    reached = [threading.Event() for _ in range(COUNT)]

    def run_model(index, image):
        assert threading.current_thread() is caller
        reached[index].set()
        return Later(lambda: reached[min(index + 1, COUNT - 1)].wait(60) and image)

    caller = threading.current_thread()
    assert list(map_images(run_model, SPLIT, range(COUNT), Alone())) == [f"image {index}" for index in range(COUNT)]


def test_only_a_few_images_are_alive_at_a_time():
    alive = weakref.WeakValueDictionary()
    split = SimpleNamespace(read=lambda index: alive.setdefault(index, np.zeros(1)))
    outcomes = map_images(lambda _, image: Later(image.copy), split, range(60), Alone())
    most = max(sum(index in alive for index in range(60)) for _ in outcomes)
    assert 1 <= most <= 2 * MOST_WORKERS + 3  # queued, just finished, and with the reader and the model


def test_a_workers_error_reaches_the_caller_and_no_thread_stays():
    threads = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        list(map_images(lambda index, _: Later(lambda: 1 / (index - 5)), SPLIT, range(COUNT), Alone()))
    assert set(threading.enumerate()) <= threads
