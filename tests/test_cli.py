import subprocess
import sys
from pathlib import Path

import pytest

from upsnet import cli, console
from upsnet.errors import DivergedError, InputError

COMMANDS = ["train", "eval", "predict", "check-data", "import", "replay", "doctor"]


def test_help_names_every_command_and_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "upsnet", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in COMMANDS)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "upsnet.cli" in imported
    assert not imported & {"torch", "numpy", "pydantic", "rich", "cv2", "yaml"}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help(name, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main([name, "--help"])
    assert f"usage: upsnet {name}" in capsys.readouterr().out


def test_settings_may_come_anywhere():
    args = cli.parse(["train", "a.b=1", "--cfg", "small_r18", "c=[x, y]"])
    assert (args.cfg, args.settings) == ("small_r18", ["a.b=1", "c=[x, y]"])
    args = cli.parse(["predict", "a=1", "x.jpg", "--weight_path", "w", "b=2", "photos", "--output", "out", "c=3"])
    assert (args.weights, args.paths) == (Path("w"), [Path("x.jpg"), Path("photos")])
    assert args.settings == ["a=1", "b=2", "c=3"]
    args = cli.parse(["check-data", "data.stuff=sky", "--json", "root"])
    assert (args.paths, args.json, args.settings) == ([Path("root")], True, ["data.stuff=sky"])


def test_a_path_with_an_equals_sign_is_an_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("id=7.jpg").touch()
    args = cli.parse(["predict", "--weights", "w", "--output", "o", "id=7.jpg", "gone/day=1.jpg", "test.size=7"])
    assert (args.paths, args.settings) == ([Path("id=7.jpg"), Path("gone/day=1.jpg")], ["test.size=7"])


@pytest.mark.parametrize(
    "argv",
    ["trian", "train", "train --cfg x --fast", "predict --weights w --output o test.size=1", "check-data a b"],
)
def test_bad_usage_exits_with_2(argv, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        cli.main(argv.split())
    assert "usage: upsnet" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "code", "traced"),
    [
        (InputError("[bold]a.json[/x] is bad"), 2, False),
        (DivergedError("the loss blew up"), 3, False),
        (KeyboardInterrupt(), 130, False),
        (ValueError("a bug"), 1, True),
    ],
)
def test_failures_become_exit_codes(monkeypatch, capsys, error, code, traced):
    def fail(args):
        raise error

    monkeypatch.setattr("upsnet.commands.doctor.run", fail)
    assert cli.main(["doctor"]) == code
    out, err = capsys.readouterr()
    assert out == ""
    assert str(error) in err
    assert ("Traceback" in err) if traced else len(err.splitlines()) == 1


def test_off_a_terminal_progress_is_plain_lines(monkeypatch, capsys):
    console.configure_logging()
    for seconds, visible, lines in ((0, True, 3), (0, False, 0), (60, True, 0)):
        monkeypatch.setattr(console, "SECONDS_BETWEEN_LINES", seconds)
        with console.progress(8, "[red]Work", completed=5, visible=visible) as bar:
            for _ in range(3):
                bar.advance(note="loss 1.5")
        shown = capsys.readouterr().err.splitlines()
        assert len(shown) == lines
        assert not shown or shown[-1] == "[red]Work  8/8  ETA 0:00:00  loss 1.5"
