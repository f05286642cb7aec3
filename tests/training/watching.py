"""Callbacks and readers for tests that train in their own process."""

from pathlib import Path

from upsnet.storage.integrity import read_json_lines

RUN = Path("run")


class At:
    """Calls `action` after one step, and returns what it does."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, step, metrics):
        return step == self.step and self.action()


def stop_at(step, folder=RUN):
    """The request is seen with the step after the one that makes it."""
    return At(step - 1, (folder / "STOP").touch)


class Recorder:
    def __init__(self):
        self.steps, self.validations, self.results = {}, {}, []

    def on_step(self, step, metrics):
        self.steps[step] = metrics

    def on_validation(self, step, metrics):
        self.validations[step] = metrics

    def on_end(self, result):
        self.results.append(result)


def events(kind, folder=RUN):
    return [event for event in read_json_lines(folder / "events.jsonl") if event["kind"] == kind]


def contents(folder):
    """Every file's bytes, but for the locks."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if path.stat().st_size or not path.name.endswith("lock")}


def zero_a_stretch(path):
    """Damage a file as a bad disk does."""
    content = bytearray(path.read_bytes())
    stretch = slice(len(content) // 2, len(content) // 2 + max(1, len(content) // 8))
    content[stretch] = bytes(len(content[stretch]))
    path.write_bytes(content)
