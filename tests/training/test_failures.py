"""A failure anywhere ends the whole job soon, and is told once."""

import shutil
import signal

import pytest

from tests.training.jobs import signal_at

STOPS_WITHIN = 120  # seconds: far less than the faults would last, and far more than a busy machine needs
# A hundred times what a step takes.
TIMEOUT = "train.timeout=6"


def assert_ended_soon(place, result):
    assert 0 not in result.codes, result.output
    assert place.seconds_from_fault_to(result) < STOPS_WITHIN
    assert "Trained for" not in result.output and not (place.run / "model.safetensors").exists()
    return result


@pytest.mark.parametrize(
    ("engine", "ranks", "samples"), [(None, 1, [0]), ("torch", 3, [0, 1, 2]), ("horovod", 3, [1, 2])]
)
def test_an_error_in_the_first_pass_is_shown_whole_and_once(engine_place, ranks, samples):
    faults = [{"do": "raise", "samples": samples}]
    result = engine_place.train("train.batch_size=3", "train.final_eval=true", ranks=ranks, faults=faults).expect(1)
    assert_ended_soon(engine_place, result).says(
        "ZeroDivisionError: the injected error", "Traceback", "in faulty_losses"
    )
    assert (engine_place.run / "train.log").read_text().count("ZeroDivisionError: the injected error") == 1


def test_an_error_reaches_a_rank_that_is_busy(ranks_place):
    faults = [{"do": "sleep", "seconds": 1000, "samples": [2]}, {"do": "raise", "samples": [3]}]
    assert_ended_soon(ranks_place, ranks_place.train(ranks=2, faults=faults)).says("Rank 1: Traceback")


def test_out_of_memory_names_the_settings(torch_place):
    for ranks in (1, 2):
        result = torch_place.train(ranks=ranks, faults=[{"do": "out_of_memory", "samples": [1]}]).expect(1)
        assert "Traceback" not in result.says("Out of memory. Lower `train.images_per_pass`").output


@pytest.mark.parametrize(
    ("engine", "fault"),
    [("torch", {"do": "bad_free"}), ("horovod", {"do": "signal", "name": "SIGKILL"})],
    ids=["malloc", "killed"],
)
def test_a_hard_crash_names_the_rank_and_its_images(engine_place, fault):
    result = assert_ended_soon(engine_place, engine_place.train(ranks=2, faults=[fault | {"samples": [3]}]))
    result.says("crashed or was killed while training on", ".jpg#3 in step 2", "error: Rank 1 (process")


BUSY_SURVIVOR = """
import itertools, os, time, torch
from pathlib import Path
from upsnet.distributed.failure import RankLost
from upsnet.distributed.horovod_engine import HorovodEngine
from upsnet.distributed.launcher import Launcher

engine = HorovodEngine(Launcher.detect(), owns_process=True)
engine.connect()
while engine.rank == 1 and not Path("under way").exists():
    time.sleep(0.01)
try:
    for number in itertools.count() if engine.rank == 0 else ():
        engine.COLLECTIVE(torch.ones(1), str(number))
        Path("under way" if number > 500 else "starting").touch()
except RankLost:
    print("noticed", flush=True)
os._exit(0)
"""


@pytest.mark.parametrize("collective", ["start_sum", "start_broadcast", "start_gather"])
def test_a_rank_that_starts_collectives_while_another_dies_does_not_deadlock(place, collective):
    (place.folder / "script.py").write_text(BUSY_SURVIVOR.replace("COLLECTIVE", collective))
    place.train(ranks=2, arguments=["--script", "script.py"]).expect(0).says("noticed")


def test_a_lone_crash_is_in_the_log_file(place):
    assert_ended_soon(place, place.train(faults=[{"do": "bad_free", "samples": [3]}]))
    assert ".jpg#3 in step 2" in (place.run / "train.log").read_text()


@pytest.mark.parametrize(
    ("engine", "fault"),
    [("horovod", {"do": "hang"}), ("torch", {"do": "signal", "name": "SIGSTOP"})],
    ids=["in C", "frozen"],
)
def test_a_hung_rank_is_ended_and_named(engine_place, fault):
    result = assert_ended_soon(engine_place, engine_place.train(TIMEOUT, ranks=2, faults=[fault | {"samples": [3]}]))
    result.says("made no progress for 6 s (`train.timeout`) while training on", "error: Rank 1 (process")
    assert ("in faulty_losses" in result.output) == (fault["do"] == "hang")  # its stack


@pytest.mark.parametrize(
    ("engine", "fault", "message"),
    [
        ("torch", {"do": "raise"}, "ZeroDivisionError: the injected error"),
        ("horovod", {"do": "bad_free"}, "crashed or was killed while reading"),
        ("torch", signal_at(0, "SIGSTOP"), "while waiting for its loader to read"),
    ],
    ids=["error", "crash", "hang"],
)
def test_a_failing_loader_worker_ends_the_job(engine_place, fault, message):
    faults = [fault | {"at": "loader", "samples": [5]}]
    settings = [TIMEOUT] * (fault["do"] == "signal")
    result = engine_place.train(*settings, ranks=2, by_rank={1: ["data.workers=1"]}, faults=faults)
    assert_ended_soon(engine_place, result).says(message)
    assert f"{engine_place.data}/train/train_0" in result.output


def test_images_that_turn_unreadable_are_skipped_up_to_a_share(torch_place, tmp_path):
    torch_place.data = shutil.copytree(torch_place.data, tmp_path / "data")
    faults = [{"do": "truncate_image", "at": "loader", "samples": [1, 4, 9]}]
    result = torch_place.train("data.max_unreadable=0.15", ranks=2, faults=faults).expect(2)
    result.says("Skipping an unreadable image", times=2).says("3 of the 12 training images are unreadable")
    assert [event["step"] for event in torch_place.events("unreadable_image")] == [1, 3]
    assert torch_place.saved_steps() == [4]


def test_slow_starts_and_saves_are_no_hang(place):
    """The leader's checkpoint takes longer than the others would wait for a host that has vanished."""
    faults = [
        {"do": "sleep", "seconds": 4, "at": "worker_start", "ranks": [1]},
        {"do": "sleep", "seconds": 4, "at": "loader", "samples": [1]},
        {"do": "sleep", "seconds": 4, "samples": [0]},
        {
            "do": "sleep",
            "seconds": 9,
            "at": "checkpoint",
            "samples": [0],
            "once": True,
            "limits": {"SILENCE_SECONDS": 1},
        },
    ]
    settings = ["train.timeout=3", "train.steps=3", "train.checkpoint_every=2"]
    place.train(*settings, ranks=2, by_rank={1: ["data.workers=1"]}, faults=faults).expect()
    assert len(list(place.folder.glob("struck-*"))) == len(faults)


@pytest.mark.parametrize(
    ("engine", "fault"),
    [("horovod", {"do": "engine_error"}), ("torch", {"do": "hang", "limits": {"FIRST_SUM_SECONDS": 3}})],
    ids=["error", "hang"],
)
def test_ranks_that_cannot_sum_say_so_before_any_work(engine_place, fault):
    faults = [fault | {"at": "first_sum", "ranks": [0, 1]}]
    result = assert_ended_soon(engine_place, engine_place.train("train.timeout=null", ranks=2, faults=faults))
    assert "cannot sum one value" in result.output and "Another rank has ended" not in result.output
    assert not engine_place.run.exists()


@pytest.mark.parametrize(
    ("engine", "blocks", "also", "codes"),
    [
        ("horovod", {"do": "sleep", "seconds": 1000}, [], {0}),
        ("horovod", {"do": "sleep", "seconds": 1000}, [{"do": "raise", "samples": [3]}], {1}),
        ("torch", {"do": "hang"}, [{"do": "raise", "samples": [3]}], {-signal.SIGKILL}),
    ],
    ids=["after success", "after an error", "holding the interpreter"],
)
def test_a_shutdown_that_blocks_does_not_keep_the_job(engine_place, blocks, also, codes):
    faults = [blocks | {"at": "shutdown", "ranks": [0, 1], "limits": {"EXIT_SECONDS": 2}}, *also]
    result = engine_place.train("train.steps=2", "train.timeout=null", ranks=2, faults=faults)
    assert set(result.codes) == codes and engine_place.seconds_from_fault_to(result) < STOPS_WITHIN
    result.says("ZeroDivisionError: the injected error" if also else "The work is done")


def test_a_dead_rank_is_noticed_during_a_sum_that_never_ends(ranks_place):
    """As one over NCCL does not."""
    faults = [{"do": "endless_sums", "samples": [2]}, signal_at(3, "SIGKILL")]
    result = assert_ended_soon(ranks_place, ranks_place.train("train.timeout=null", ranks=2, faults=faults))
    result.says("Another rank has ended")
