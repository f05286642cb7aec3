"""Random sequences of what users and their machines do to a run's folder, which also holds files of theirs."""

import random
import re
import shutil
from contextlib import suppress

import pytest
from safetensors.torch import load_file

from tests.training.jobs import signal_at
from tests.training.watching import zero_a_stretch
from upsnet.data.scenes import write_scenes
from upsnet.errors import InputError
from upsnet.storage.integrity import parse_record, tensor_checksum
from upsnet.training.checkpoint import _read as read_checkpoint
from upsnet.weights.model_file import read_model

ACTIONS = ["train", "stop", "kill", "copy", "move", "evaluate", "predict", "damage"]
SEEDS = [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 6))]
LENGTH = 10  # each sequence has every action
FOREIGN = [
    *(
        "notes.txt",
        ".tmp1234",
        "mine.safetensors",
        "model.v1.safetensors",
        "checkpoints/.tmpab",
        "checkpoints/step-1.pt",
    ),
    *("eval/notes.json", "eval/panoptic/mine.png", "overlays/val_00.jpg", "panoptic/mine.png", "bad_steps/weights-a"),
]
SETTINGS = ["train.final_eval=true", "train.checkpoint_every=2", "train.keep_checkpoints=2", "train.validate_every=3"]


@pytest.fixture(scope="module")
def other_data(tmp_path_factory):
    write_scenes(root := tmp_path_factory.mktemp("other"), train=2, val=2, size=64, seed=1)
    return root


class User:
    def __init__(self, place, other_data, rng):
        self.place, self.other_data, self.rng = place, other_data, rng
        self.folders, self.steps, self.names = [place.run], 4, (f"run{number}" for number in range(99))
        for name in FOREIGN:
            (place.run / name).parent.mkdir(parents=True, exist_ok=True)
            (place.run / name).write_text(name)

    @property
    def folder(self):
        return self.folders[-1]

    def command(self, *arguments, faults=(), codes=(0, 2)):
        result = self.place.train(arguments=[*map(str, arguments)], faults=faults)
        assert result.codes[0] in codes and "Traceback" not in result.output, result.output
        return result

    def train(self, faults=(), **options):
        self.steps += self.rng.choice([0, 2])
        arguments = self.place.arguments(*SETTINGS, f"output={self.folder}", f"train.steps={self.steps}")
        result = self.command(*arguments, faults=faults, **options)
        if result.codes == [2]:  # the one refusal that can be due
            assert "no checkpoint to go on from" in result.output

    def _samples(self):
        return list(range(self.rng.randrange(2 * self.steps), 2 * self.steps + 4))

    def stop(self):
        self.train([{"do": "write", "path": str(self.folder / "STOP"), "samples": self._samples()}])

    def kill(self):
        moment = self.rng.choice(["pass", "checkpoint", "model", "best"])
        self.train([signal_at(0, "SIGKILL", at=moment, once=False, samples=self._samples())], codes=(0, 2, -9))

    def copy(self):
        hidden = shutil.ignore_patterns(".upsnet*") if self.rng.random() < 0.5 else None
        self.folders.append(shutil.copytree(self.folder, self.place.folder / next(self.names), ignore=hidden))

    def move(self):
        self.folders[-1] = self.folder.rename(self.place.folder / next(self.names))

    def _weights(self):
        return self.folder / self.rng.choice(["model.safetensors", "model.safetensors", "best.safetensors"])

    def evaluate(self):
        other = self.rng.choice([[], [], [f"data.root={self.other_data}"], ["test.size=48"]])
        self.command("eval", "--weights", self._weights(), *other)

    def predict(self):
        self.command("predict", "--weights", self._weights(), "--output", self.folder, self.place.data / "val")

    def damage(self):
        patterns = ["*.safetensors", "checkpoints/*.safetensors", "*.jsonl", "eval*/*.json", ".upsnet-files"]
        found = [path for pattern in patterns for path in sorted(self.folder.glob(pattern))]
        if ours := [path for path in found if str(path.relative_to(self.folder)) not in FOREIGN]:
            zero_a_stretch(self.rng.choice(ours))


def sound_weights(folder):
    """The step of each set of weights that a folder holds in a sound file, by their checksum."""
    found = {}
    for path in folder.glob("*.safetensors"):
        with suppress(InputError):
            model = read_model(path)
            found[model.checksum] = model.step
    for path in folder.glob("checkpoints/step-*.safetensors"):
        with suppress(ValueError):
            step, tensors = read_checkpoint(path).progress.step, load_file(path)
            found[tensor_checksum({name[6:]: tensors[name] for name in tensors if name.startswith("model.")})] = step
    return found


def assert_reports_match_their_models(folder):
    for report in folder.glob("**/report.html"):
        if shown := re.search(r'name="upsnet-weights" content="(\w+)"', report.read_text()):
            if report.parent == folder:
                with suppress(InputError):  # the model was damaged since, and is refused
                    assert shown[1] == read_model(folder / "model.safetensors").checksum
                assert (folder / "model.safetensors").exists()
            else:
                with suppress(ValueError):
                    assert shown[1] == parse_record((report.parent / "metrics.json").read_text())["weights"]["checksum"]


@pytest.mark.parametrize("seed", SEEDS)
def test_no_sequence_costs_a_file_or_the_newest_weights(place, other_data, seed):
    rng = random.Random(seed)
    user = User(place, other_data, rng)
    actions = [rng.choice(ACTIONS[:3]), *rng.sample([*ACTIONS, *rng.choices(ACTIONS, k=LENGTH - 8)], LENGTH), "train"]
    newest = 0
    for action in actions:
        print(action)
        getattr(user, action)()
        before, newest = newest, max(sound_weights(user.folder).values(), default=0)
        assert newest >= before or action == "damage"
        for folder in user.folders:
            assert [name for name in FOREIGN if (folder / name).read_text() != name] == []
            assert_reports_match_their_models(folder)
    if (user.folder / "checkpoints" / f"step-{user.steps:08d}.safetensors").exists():
        assert read_model(user.folder / "model.safetensors").step == user.steps
        assert 'name="upsnet-weights"' in (user.folder / "report.html").read_text()
    else:  # damage has taken every checkpoint
        assert not any(user.folder.glob("checkpoints/step-????????.safetensors"))
