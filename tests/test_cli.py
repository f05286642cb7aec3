import errno
import subprocess
import sys
from pathlib import Path

import pytest

from upsnet import cli
from upsnet.errors import DivergedError, InputError

COMMANDS = sorted({"train", "eval", "predict", "check-data", "import", "replay", "doctor", *cli.COMMANDS})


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
    [
        *("trian", "train", "train --cfg x --fast", "predict --weights w --output o test.size=1", "check-data"),
        *("predict --weights w --out o a.jpg", "export --weights w --out m.onnx", "train --cf x"),  # abbreviations
    ],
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


def raising(error):
    def run(args):
        raise error

    return run


@pytest.mark.parametrize(
    ("error", "code", "words"),
    [
        (OSError(errno.ENOSPC, "No space left on device", "out/a"), 1, "The disk is full"),
        (OSError(errno.EDQUOT, "Disk quota exceeded"), 1, "The disk is full"),
        (MemoryError(), 1, "Out of memory. Lower it."),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), 1, "Out of memory. Lower it."),
        (RuntimeError("CUDA out of memory.\nMore lines"), 1, "Out of memory. Lower it."),
        (PermissionError(errno.EACCES, "Permission denied", "out/\x1b[2J"), 2, "out/\\x1b[2J: Permission denied"),
        (OSError(errno.EROFS, "Read-only file system", "out"), 2, "out: Read-only"),
        (OSError(errno.ENAMETOOLONG, "File name too long", "out"), 2, "shorter name"),
        (UnicodeEncodeError("utf-8", "a\udcff.jpg", 1, 2, "surrogates not allowed"), 2, "a\\xff.jpg"),
    ],
)
def test_what_is_no_bug_gives_one_message(monkeypatch, capsys, error, code, words):
    monkeypatch.setattr("upsnet.commands.doctor.run", raising(error))
    monkeypatch.setattr("upsnet.commands.doctor.MEMORY_ADVICE", "Lower it.", raising=False)
    assert cli.main(["doctor"]) == code
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


def test_a_bug_that_quotes_a_name_keeps_its_traceback_and_no_escape_gets_out(monkeypatch, capsys):
    monkeypatch.setattr("upsnet.commands.doctor.run", raising(ValueError("out of memory\x1b[2J.jpg")))
    assert cli.main(["doctor"]) == 1
    with pytest.raises(SystemExit):
        cli.main(["doctor", "\x1b[2J"])
    shown = capsys.readouterr().err
    assert "Traceback" in shown and shown.count("\\x1b[2J") == 2 and "\x1b" not in shown


def test_results_that_cannot_be_printed_give_one_message():
    script = "from upsnet import cli; import upsnet.commands.doctor as d; d.run = lambda args: print('x')\n"
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-c", script + "raise SystemExit(cli.main(['doctor']))"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1) and "The disk is full" in done.stderr


def test_every_command_refuses_a_mistyped_key_without_importing_torch(tmp_path):
    (tmp_path / "typo.yaml").write_text("train: {stps: 1}")
    lines = [
        "train --cfg small_r18",
        "eval --weights w",
        "predict --weights w --output o a",
        "check-data d",
        "replay r",
    ]
    lines = [f"{line} test.sise=1" for line in lines] + ["train --cfg typo.yaml", "eval --weights w --cfg typo.yaml"]
    script = f"import sys; from upsnet.cli import main; print({{main(line.split()) for line in {lines}}}, *sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path, check=True)
    codes, *imported = done.stdout.split()
    assert codes == "{2}" and done.stderr.count("Did you mean") == len(lines)
    assert not {"torch", "cv2"} & set(imported)
