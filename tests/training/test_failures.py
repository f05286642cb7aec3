"""A failure anywhere ends the whole job soon, and is told once."""

import shutil

import pytest

from tests.training.jobs import signal_at

STOPS_WITHIN = 30  # seconds
# Longer than any step takes, even on a busy machine.
TIMEOUT = "train.timeout=6"


def assert_ended_soon(place, result):
    assert 0 not in result.codes, result.output
    assert place.seconds_from_fault_to(result) < STOPS_WITHIN
    assert "Trained for" not in result.output and not (place.run / "model.safetensors").exists()
    return result


@pytest.mark.parametrize(("ranks", "samples"), [(1, [0]), (3, [0, 1, 2]), (3, [1, 2])])
def test_an_error_in_the_first_pass_is_shown_whole_and_once(place, ranks, samples):
    faults = [{"do": "raise", "samples": samples}]
    result = place.train("train.batch_size=3", "train.final_eval=true", ranks=ranks, faults=faults).expect(1)
    assert_ended_soon(place, result).says("ZeroDivisionError: the injected error", "Traceback", "in faulty_losses")
    assert (place.run / "train.log").read_text().count("ZeroDivisionError: the injected error") == 1


def test_an_error_reaches_a_rank_that_is_busy(place):
    faults = [{"do": "sleep", "seconds": 1000, "samples": [2]}, {"do": "raise", "samples": [3]}]
    assert_ended_soon(place, place.train(ranks=2, faults=faults)).says("Rank 1: Traceback")


def test_out_of_memory_names_the_settings(place):
    for ranks in (1, 2):
        result = place.train(ranks=ranks, faults=[{"do": "out_of_memory", "samples": [1]}]).expect(1)
        assert "Traceback" not in result.says("Out of memory. Lower `train.images_per_pass`").output


@pytest.mark.parametrize("fault", [{"do": "bad_free"}, {"do": "signal", "name": "SIGKILL"}], ids=["malloc", "killed"])
def test_a_hard_crash_names_the_rank_and_its_images(place, fault):
    result = assert_ended_soon(place, place.train(ranks=2, faults=[fault | {"samples": [3]}]))
    result.says("crashed or was killed while training on", ".jpg#3 in step 2", "error: Rank 1 (process")


def test_a_lone_crash_is_in_the_log_file(place):
    assert_ended_soon(place, place.train(faults=[{"do": "bad_free", "samples": [3]}]))
    assert ".jpg#3 in step 2" in (place.run / "train.log").read_text()


@pytest.mark.parametrize("fault", [{"do": "hang"}, {"do": "signal", "name": "SIGSTOP"}], ids=["in C", "frozen"])
def test_a_hung_rank_is_ended_and_named(place, fault):
    result = assert_ended_soon(place, place.train(TIMEOUT, ranks=2, faults=[fault | {"samples": [3]}]))
    result.says("made no progress for 6 s (`train.timeout`) while training on", "error: Rank 1 (process")
    assert ("in faulty_losses" in result.output) == (fault["do"] == "hang")  # its stack


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"do": "raise"}, "ZeroDivisionError: the injected error"),
        ({"do": "bad_free"}, "crashed or was killed while reading"),
        (signal_at(0, "SIGSTOP"), "while waiting for its loader to read"),
    ],
    ids=["error", "crash", "hang"],
)
def test_a_failing_loader_worker_ends_the_job(place, fault, message):
    faults = [fault | {"at": "loader", "samples": [5]}]
    result = place.train(TIMEOUT, ranks=2, by_rank={1: ["data.workers=1"]}, faults=faults)
    assert_ended_soon(place, result).says(message)
    assert f"{place.data}/train/train_0" in result.output


def test_images_that_turn_unreadable_are_skipped_up_to_a_share(place, tmp_path):
    place.data = shutil.copytree(place.data, tmp_path / "data")
    faults = [{"do": "truncate_image", "at": "loader", "samples": [1, 4, 9]}]
    result = place.train("data.max_unreadable=0.15", ranks=2, faults=faults).expect(2)
    result.says("Skipping an unreadable image", times=2).says("3 of the 12 training images are unreadable")
    assert [event["step"] for event in place.events("unreadable_image")] == [1, 3]
    assert place.saved_steps() == [4]
