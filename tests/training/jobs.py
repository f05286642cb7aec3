"""Starting real training jobs and looking at what they leave."""

import contextlib
import json
import os
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from upsnet.storage.integrity import parse_record

ROOT = Path(__file__).parents[2]
TINY, DRIVER = ROOT / "tests/tiny.yaml", ROOT / "tests/training/driver.py"
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
PATIENCE = 300  # seconds; only a test that fails waits so long


def wait_until(condition, what, evidence=str):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}\n{evidence()}"
        time.sleep(0.02)
    return result


def _number_in(path):
    text = path.read_text() if path.exists() else ""
    return [int(text)] if text.endswith("\n") else None


@dataclass
class Result:
    codes: list[int]
    output: str
    ended: float

    def expect(self, code=0):
        assert set(self.codes) == {code}, f"exit codes {self.codes}\n{self.output}"
        return self

    def says(self, *texts, times=1):
        for text in texts:
            assert self.output.count(text) == times, f"{text!r} is not there {times} time(s):\n{self.output}"
        return self


class Job:
    """Processes whose environment carries this job's tag, so that none can be overlooked or mistaken."""

    def __init__(self, folder):
        self.folder, self.tag = folder, uuid.uuid4().hex
        self.names, self.launcher, self.rendezvous = [], None, None

    @property
    def pids(self):
        return [wait_until(lambda n=n: _number_in(self.folder / f"{n}.pid"), "a start")[0] for n in self.names]

    @property
    def output(self):
        return "".join(path.read_text(errors="replace") for path in sorted(self.folder.glob(f"{self.tag}*.out")))

    def processes(self):
        forked, found = set(self.pids), []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                ours = process.pid in forked or process.environ().get("JOB_TAG") == self.tag
                if ours and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def wait(self):
        if self.launcher:
            codes = [self.launcher.wait(PATIENCE)]
        else:
            files = [self.folder / f"{name}.code" for name in self.names]
            wait_until(lambda: all(map(_number_in, files)), "an exit", lambda: self.output)
            codes = [_number_in(file)[0] for file in files]
        ended = time.time()
        wait_until(lambda: not self.processes(), "the job's workers and watchdogs to end")
        self._release()
        return Result(codes, self.output, ended)

    def kill(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._release()

    def _release(self):
        self.names = []
        if self.rendezvous:
            self.rendezvous.stop()
            self.rendezvous = None


class Workplace:
    """A working directory for the jobs of one scenario. They train into its folder `run`."""

    def __init__(self, folder, data, server, engine="horovod"):
        self.engine = engine
        self.folder, self.run, self.data, self._server, self.jobs = folder, folder / "run", data, server, []

    def arguments(self, *settings):
        return [
            "train",
            "--cfg",
            str(TINY),
            f"data.root={self.data}",
            "output=run",
            "train.final_eval=false",
            *settings,
        ]

    def start(self, *settings, ranks=1, faults=(), by_rank=None, arguments=None, environment=None):
        """Ranks meet over Gloo, through either engine. No launcher ends them, so they must see to that themselves."""
        job = self._new_job()
        for rank, variables in enumerate(ENGINES[self.engine](job, ranks) if ranks > 1 else [{}]):
            job.names.append(f"{job.tag}-{rank}")
            request = {
                "arguments": arguments or self.arguments(*settings, *(by_rank or {}).get(rank, ())),
                "environment": {"FAULTS": json.dumps(faults), "JOB_TAG": job.tag, **variables, **(environment or {})},
                "folder": str(self.folder),
                "name": job.names[-1],
            }
            print(json.dumps(request), file=self._server.stdin, flush=True)
        return job

    def train(self, *settings, **options):
        return self.start(*settings, **options).wait()

    def launch(self, launcher, *settings, faults=(), script=None, environment=None):
        """Start through a real launcher: `driver.py`, or else the given script, as users do."""
        job, arguments = self._new_job(), self.arguments(*settings)
        python = [] if "torchrun" in launcher else [sys.executable]
        command = [*launcher, *python, *([script, *arguments[1:]] if script else [DRIVER, *arguments])]
        return self.run_command(command, faults=faults, environment=environment, job=job)

    def run_command(self, command, faults=(), environment=None, job=None):
        job = job or self._new_job()
        variables = os.environ | ENVIRONMENT | {"FAULTS": json.dumps(faults), "JOB_TAG": job.tag} | (environment or {})
        variables = {name: value for name, value in variables.items() if value is not None}
        with (self.folder / f"{job.tag}.out").open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            job.launcher = subprocess.Popen(command, cwd=self.folder, env=variables, start_new_session=True, **streams)
        return job

    def _new_job(self):
        self.jobs.append(Job(self.folder))
        return self.jobs[-1]

    def lines(self, name="metrics.jsonl"):
        text = (self.run / name).read_text() if (self.run / name).exists() else ""
        return [parse_record(line) for line in text.splitlines(keepends=True) if line.endswith("\n")]

    def steps(self):
        return [line["step"] for line in self.lines()]

    def events(self, kind):
        return [event for event in self.lines("events.jsonl") if event["kind"] == kind]

    def checkpoints(self):
        return sorted((self.run / "checkpoints").glob("step-*.safetensors"))

    def saved_steps(self):
        return [int(path.stem.removeprefix("step-")) for path in self.checkpoints()]

    def state(self):
        """Weights and optimizer state, from the newest checkpoint."""
        return {name: tensor.clone() for name, tensor in load_file(self.checkpoints()[-1]).items()}

    def files(self):
        return {
            path: path.read_bytes() for path in self.run.rglob("*") if path.is_file() and not path.name.endswith("lock")
        }

    def seconds_from_fault_to(self, result):
        return result.ended - max(float(path.read_text()) for path in self.folder.glob("struck-*"))

    def samples_by_process(self):
        found = {}
        for line in (self.folder / "samples.log").read_text().splitlines():
            pid, number = map(int, line.split())
            found.setdefault(pid, []).append(number)
        return found


def _horovod_variables(job, ranks):
    pytest.importorskip("horovod", reason="Horovod is not installed; run `make horovod`")
    from horovod.runner.common.util.hosts import get_host_assignments, parse_hosts
    from horovod.runner.gloo_run import create_run_env_vars, create_slot_env_vars
    from horovod.runner.http.http_server import RendezvousServer

    slots = get_host_assignments(parse_hosts(f"localhost:{ranks}"), ranks)
    job.rendezvous = RendezvousServer()
    port = job.rendezvous.start()
    job.rendezvous.init(slots)
    return [create_run_env_vars("127.0.0.1", ["lo"], str(port)) | create_slot_env_vars(slot) for slot in slots]


def _torch_variables(job, ranks):
    shared = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": "lo"}
    shared["UPSNET_RENDEZVOUS"] = str(job.folder / f"{job.tag}.store")
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


ENGINES = {"horovod": _horovod_variables, "torch": _torch_variables}


def assert_identical(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []


def assert_finite(tensors):
    assert tensors
    assert [name for name, tensor in tensors.items() if not tensor.isfinite().all()] == []


def signal_at(sample, name, **more):
    return {"do": "signal", "name": name, "samples": [sample], "once": True, **more}
