"""Reading, the model and scoring overlap, and the outcomes still come in order."""

import threading
from types import SimpleNamespace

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


def test_the_model_never_runs_far_ahead():
    started = []
    outcomes = map_images(lambda index, _: started.append(index) or Later(lambda: index), SPLIT, range(50), Alone())
    assert max(len(started) - index for index in outcomes) <= IMAGES_PER_ROUND + MOST_WORKERS


def test_a_workers_error_reaches_the_caller_and_no_thread_stays():
    threads = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        list(map_images(lambda index, _: Later(lambda: 1 / (index - 5)), SPLIT, range(COUNT), Alone()))
    assert set(threading.enumerate()) <= threads
