"""Jobs under the real launchers: horovodrun, mpirun, torchrun and our own, on one host and on two."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.training.jobs import PATIENCE, ROOT, TINY, signal_at, wait_until
from upsnet.distributed.launcher import run_ranks
from upsnet.errors import InputError

# SGD, because AdamW turns the rounding of a gradient near zero into a full step.
RECIPE = ["train.optimizer=sgd", "train.lr=0.003", "train.steps=6"]
SCRIPT = ROOT / "upsnet/train_hvd.py"
GLOO = ["horovodrun", "--gloo", "-np", "2", "--network-interface", "lo"]
MPI = ["horovodrun", "--mpi", "-np", "2", "--network-interface", "lo"]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", "2"]
TORCHRUN = ["env", "GLOO_SOCKET_IFNAME=lo", "torchrun", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
TORCHRUN += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
NAMESPACES = ["unshare", "--map-root-user", "--net", "--uts", "sh", ROOT / "tests/training/two_hosts.sh"]
TWO_HOSTS = [
    *NAMESPACES,
    "horovodrun",
    "--gloo",
    "-np",
    "2",
    "-H",
    "192.0.2.1:1,192.0.2.2:1",
    "--network-interface",
    "wire",
]
# The same command on each host, but for its number.
ON_BOTH = 'ssh 192.0.2.2 "$0 --node-rank 1 $*" & "$0" --node-rank 0 "$@"; code=$?; wait $!; exit $((code | $?))'
TWO_TORCH_HOSTS = [*NAMESPACES, "sh", "-c", ON_BOTH, "torchrun", "--nnodes", "2", "--master-addr", "192.0.2.1"]


def needs(launcher):
    if "torchrun" not in launcher:
        hvd = pytest.importorskip("horovod.torch", reason="Horovod is not installed; run `make horovod`")
        if launcher in (MPI, MPIRUN) and not (shutil.which("mpirun") and hvd.mpi_built()):
            pytest.skip("Horovod was built without MPI")
    if "unshare" in launcher:
        trial = "unshare --map-root-user --net ip link add one type veth peer name other"
        if refusal := subprocess.run(trial, shell=True, capture_output=True, text=True).stderr:
            pytest.skip(f"no network namespaces here: {refusal}")
    return launcher


@pytest.fixture(scope="module")
def alone(new_workplace):
    place = new_workplace()
    place.train(*RECIPE, "train.checkpoint_every=5").expect()
    return place


def assert_same_training(place, alone):
    assert place.lines() == [pytest.approx(line, rel=1e-4) for line in alone.lines()]
    torch.testing.assert_close(place.state(), alone.state(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("launcher", [GLOO, MPI], ids=["gloo", "mpi"])
def test_horovodrun_trains_the_same_model(place, alone, launcher):
    settings = [*RECIPE, "train.final_eval=true", f"data.workers={int(launcher is MPI)}"]
    result = place.launch(needs(launcher), *settings, script=SCRIPT).wait().expect()
    result.says("identical on all 2 ranks", "The results are in")
    assert_same_training(place, alone)


@pytest.mark.parametrize("launcher", [GLOO, MPIRUN], ids=["gloo", "mpirun"])
def test_an_error_is_shown_once_under_a_launcher(place, launcher):
    faults = [{"do": "sleep", "seconds": 1000, "samples": [2]}, {"do": "raise", "samples": [3]}]
    result = place.launch(needs(launcher), faults=faults).wait().says("ZeroDivisionError: the injected error")
    assert result.codes != [0] and place.seconds_from_fault_to(result) < 120
    assert "Primary job  terminated normally" not in result.output  # what mpirun says of an exit with no MPI_Abort


def test_sigterm_to_the_launcher_saves_a_checkpoint(place):
    job = place.launch(needs(GLOO), "train.steps=100000", "train.checkpoint_every=100000")
    wait_until(place.steps, "the first step")
    job.launcher.terminate()
    job.wait()
    assert place.saved_steps() == place.steps()[-1:]


def test_torchrun_shows_an_error_once_and_restarts_to_the_same_model(place, alone):
    faults = [
        {"do": "sleep", "seconds": 1000, "samples": [6], "once": True},
        {"do": "raise", "samples": [7], "once": True},
    ]
    settings = [*RECIPE, "train.checkpoint_every=2", "train.final_eval=true"]
    result = place.launch([*TORCHRUN, "--max-restarts", "1"], *settings, faults=faults).wait().expect()
    result.says("ZeroDivisionError: the injected error", "Resuming after step 2")
    result.says("identical on all 2 ranks", "The results are in")
    assert_same_training(place, alone)


def test_a_script_trains_twice_under_mpirun(place, alone):
    runs = [place.arguments("train.steps=1", "output=first"), place.arguments(*RECIPE)]
    calls = [f"upsnet.train({str(TINY)!r}, {arguments[3:]})" for arguments in runs]
    (place.folder / "twice.py").write_text("\n".join(["import upsnet", *calls]))
    place.run_command([*needs(MPIRUN), sys.executable, "twice.py"]).wait().expect().says("on all 2 ranks", times=2)
    assert_same_training(place, alone)


def test_devices_starts_ranks_and_passes_on_a_signal(place):
    job = place.start(arguments=[*place.arguments("train.steps=100000"), "--devices", "2"])
    wait_until(place.steps, "the first step", lambda: job.output)
    os.kill(job.pids[0], signal.SIGINT)
    result = job.wait().expect(130).says("on 2 rank(s)", "through torch.distributed", "which is saved")
    assert "Traceback" not in result.output and place.saved_steps() == place.steps()[-1:]


@pytest.mark.parametrize(("ending", "code"), [("exit 0", 0), ("exit 2", 2), ("kill -9 $$", 137)])
def test_devices_passes_on_the_exit_code_of_any_rank_and_adds_nothing(ending, code, capfd):
    assert run_ranks(["sh", "-c", f'[ "$RANK" = 0 ] || {ending}'], 2) == code
    assert capfd.readouterr() == ("", "")


def test_the_manuals_launch_lines_fit_hosts_of_eight():
    launch = pytest.importorskip("horovod.runner.launch", reason="Horovod is not installed; run `make horovod`")
    from torch.distributed.run import parse_args

    text = "".join((ROOT / page).read_text() for page in ("README.md", *ROOT.glob("docs/*.md"))).replace("\\\n", "")
    lines = [shlex.split(line) for line in re.findall(r"^(?:horovodrun|mpirun|torchrun|srun) .*", text, re.MULTILINE)]
    assert {words[0] for words in lines} == {"horovodrun", "mpirun", "torchrun", "srun"}
    for words in lines:
        if words[0] == "horovodrun":
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(sys, "argv", words)
                args = launch.parse_args()
            slots = sum(int(host.split(":")[1]) for host in (args.hosts or "localhost:8").split(","))
            assert args.host_discovery_script or args.num_proc <= slots
        elif words[0] == "torchrun":
            assert parse_args(words[1:]).training_script == "upsnet/train_hvd.py"
        else:
            assert {"mpirun": "--bind-to none", "srun": "--cpus-per-task"}[words[0]] in " ".join(words)


@pytest.mark.parametrize("launcher", [TWO_HOSTS, TWO_TORCH_HOSTS], ids=["horovodrun", "torchrun"])
def test_two_hosts_train_the_same_model_until_a_cut_cable_ends_the_job(place, alone, launcher):
    cut = {"do": "run", "command": ["ip", "link", "set", "wire", "down"], "samples": [11]}
    settings = [*RECIPE, "train.checkpoint_every=5", "train.timeout=4"]
    result = place.launch(needs(launcher), *settings, faults=[cut | {"limits": {"SILENCE_SECONDS": 2}}]).wait()
    assert result.codes != [0] and "Check their hosts and network" in result.output
    assert place.seconds_from_fault_to(result) < 120
    assert place.lines() == [pytest.approx(line, rel=1e-4) for line in alone.lines()[:5]]
    torch.testing.assert_close(place.state(), load_file(alone.checkpoints()[0]), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"WORLD_SIZE": "2", "RANK": "0"}, "do not say where the processes meet"),
        ({"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}, "2 processes were started, but MPI connected 1"),
    ],
    ids=["no address", "srun without MPI"],
)
def test_processes_that_cannot_meet_are_refused(place, environment, message):
    if "SLURM_PROCID" in environment:
        needs(MPIRUN)
    place.train(environment=environment).expect(2).says(message)
    assert not place.run.exists()


def test_several_processes_without_horovod_are_refused(train, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "horovod", None)
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    with pytest.raises(InputError, match="Horovod is not installed"):
        train()
    assert not (tmp_path / "run").exists()


def elastic(place, *hosts, slots=1):
    needs(GLOO)
    (place.folder / "hosts").write_text("".join(f"{host}:{slots}\n" for host in hosts))
    script = place.folder / "discover"
    script.write_text(f"#!/bin/sh\ncat {place.folder / 'hosts'}\n")
    script.chmod(0o755)
    options = ["-np", str(len(hosts) * slots), "--min-np", "1", "--max-np", "3", "--cycle-time-ms", "2"]
    return ["horovodrun", *options, "--host-discovery-script", script, "--network-interface", "lo"]


def test_an_elastic_run_outlives_its_leader_and_another_rank_without_waiting_for_gloos_timeout(place, alone):
    launcher = elastic(place, "localhost", "127.0.0.1", "127.1")  # three names of this host
    never = {"HOROVOD_GLOO_TIMEOUT_SECONDS": str(2 * PATIENCE)}
    faults = [signal_at(4, "SIGKILL"), signal_at(9, "SIGKILL")]  # rank 0 of three, and then rank 1 of two
    place.launch(launcher, *RECIPE, faults=faults, environment=never).wait().expect()
    assert [event["step"] for event in place.events("resized")] == [2, 4]
    assert place.saved_steps() == [2, 4, 6]
    assert_same_training(place, alone)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_survivor_saves_when_the_only_host_is_dropped(place, victim):
    launcher, never = elastic(place, "localhost", slots=2), {"HOROVOD_GLOO_TIMEOUT_SECONDS": str(2 * PATIENCE)}
    result = place.launch(launcher, *RECIPE, faults=[signal_at(6 + victim, "SIGKILL")], environment=never).wait()
    assert result.codes != [0] and place.saved_steps() == [3]


def test_a_rank_joins_an_elastic_run(place, alone):
    faults = [
        {"do": "write", "path": "hosts", "text": "localhost:1\n127.0.0.1:1\n", "samples": [2]},
        {"do": "wait_for_hosts", "samples": [3]},
    ]
    result = place.launch(elastic(place, "localhost"), *RECIPE, faults=faults).wait().expect()
    result.says("identical on all 2 ranks")
    first, joined = place.samples_by_process().values()
    assert joined and sorted(first + joined) == list(range(12))
    assert_same_training(place, alone)
