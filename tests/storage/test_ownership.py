import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from random import Random
from unittest.mock import Mock

import pytest

from tests.storage.full_disk import size_limit
from upsnet.errors import InputError
from upsnet.storage.ownership import LEDGER, OutputFolder, open_output, written_files


def write(root, name):
    with open_output(root) as folder:
        folder.claim(name).touch()


def test_a_ledger_cut_short_still_reads(tmp_path):
    write(tmp_path, 'a "b".png')
    with (tmp_path / LEDGER).open("a") as ledger:
        ledger.write('\n"../outside.png"\n"cut \\"')
    write(tmp_path, "c.png")
    assert written_files(tmp_path) == {'a "b".png', "c.png"}


def test_a_second_writer_waits_and_then_knows_the_first_ones_files(tmp_path):
    with ThreadPoolExecutor() as pool:
        with open_output(tmp_path) as folder:
            second = pool.submit(write, tmp_path, "a.png")
            with pytest.raises(TimeoutError):
                second.result(0.2)
            folder.claim("a.png").touch()
        second.result(30)


def put(root, name, text="ours"):
    with open_output(root) as folder:
        folder.write_text(name, text)


def contents(root):
    files = [path for path in root.rglob("*") if path.is_file() and not path.name.startswith(".upsnet-")]
    return {path.relative_to(root).as_posix(): path.read_text() for path in files}


@pytest.mark.parametrize("name", ["a.txt", "in/a.txt", "l" * 251 + ".txt", "a." + "l" * 253, "\x1b\n\udcff\u732b.txt"])
def test_our_files_are_replaced_and_edited_ones_are_kept(tmp_path, name):
    put(tmp_path, name, "first")
    put(tmp_path, name, "second")
    assert contents(tmp_path) == {name: "second"}
    for edit in ("edit 1", "edit 2"):
        (tmp_path / name).write_text(edit)
        put(tmp_path, name, "third")
    assert sorted(contents(tmp_path).values()) == ["edit 1", "edit 2", "third"]
    OutputFolder(tmp_path).clear()
    assert sorted(contents(tmp_path).values()) == ["edit 1", "edit 2"]


@pytest.mark.parametrize("kind", ["file", "folder", "link", "broken link", "parent"])
def test_what_the_user_put_in_the_way_is_refused(tmp_path, kind):
    root, mine = tmp_path / "out", tmp_path / "mine"
    mine.write_text("mine")
    put(root, "in/a" if "link" in kind else "other")
    (root / "in/a").unlink(missing_ok=True)
    place = root / ("in" if kind == "parent" else "in/a")
    place.parent.mkdir(exist_ok=True)
    if "link" in kind:
        place.symlink_to(mine if kind == "link" else tmp_path / "gone")
    else:
        place.mkdir() if kind == "folder" else place.write_text("mine")
    with pytest.raises(InputError, match="did not write"):
        put(root, "in/a")
    OutputFolder(root).clear()
    assert os.path.lexists(place) and mine.read_text() == "mine"


@pytest.mark.parametrize("name", ["../a", "in/../../a", ""])
def test_no_name_leaves_the_folder(tmp_path, name):
    with pytest.raises(InputError, match="inside"):
        put(tmp_path / "out", name)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("ending", ["removed", "never written"])
def test_a_name_that_we_gave_up_is_the_users(tmp_path, ending):
    with open_output(tmp_path) as folder:
        if ending == "removed":
            folder.write_text("a", "")
            folder.remove("a")
        else:
            folder.claim("a")
    (tmp_path / "a").touch()
    assert OutputFolder(tmp_path).is_foreign("a")


def test_a_copy_is_ours_and_writing_to_it_spares_the_original(tmp_path):
    put(tmp_path / "a", "x", "first")
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns("x"))
    os.link(tmp_path / "a/x", tmp_path / "b/x")
    put(tmp_path / "b", "x", "second")
    assert contents(tmp_path) == {"a/x": "first", "b/x": "second"}


def test_a_ledger_of_version_1_is_read_and_a_future_one_is_refused(tmp_path):
    (tmp_path / LEDGER).write_text('{"format_version": 1}\n"a"\n"b"')
    for name in "abc":
        (tmp_path / name).write_text("old")
    put(tmp_path, "a")
    OutputFolder(tmp_path).clear()
    assert contents(tmp_path) == {"c": "old"}
    (tmp_path / LEDGER).write_text('{"format_version": 3}')
    with pytest.raises(InputError, match="Upgrade"):
        put(tmp_path, "a")


def test_a_run_without_a_ledger_is_ours_and_clearing_spares_weights(tmp_path):
    (tmp_path / "events.jsonl").write_text('{"step": 0, "kind": "started", "message": "Training from step 0"}\n')
    for name in ("report.html", "model.safetensors", "notes.txt"):
        (tmp_path / name).write_text("old")
    put(tmp_path, "report.html")
    put(tmp_path, "checkpoints/1.safetensors")
    before = contents(tmp_path)
    folder = OutputFolder(tmp_path)
    folder.clear()
    assert contents(tmp_path) == before
    assert folder.is_free("model.safetensors") and folder.is_foreign("notes.txt")


def test_no_damage_to_the_ledger_costs_an_edited_or_foreign_file(tmp_path):
    random = Random(0)
    for trial in range(40):
        root = tmp_path / str(trial)
        for name in "abab":
            put(root, name)
        (root / "a").write_text("edited")
        (root / "mine").write_text("mine")
        ledger = bytearray((root / LEDGER).read_bytes())
        start, length = random.randrange(len(ledger)), random.randrange(1, 40)
        ledger[start : start + length] = random.choice([bytes(length), random.randbytes(length), b""])
        (root / LEDGER).write_bytes(ledger)
        with open_output(root) as folder:
            folder.clear()
        assert contents(root).items() >= {"a": "edited", "mine": "mine"}.items()


def test_a_kill_midway_leaves_the_old_file_and_the_next_command_tidies_up(tmp_path):
    root, snapshot = tmp_path / "out", tmp_path / "killed"
    put(root, "in/a", "first")
    (root / ".mine.1.partial").write_text("mine")
    with open_output(root) as folder, folder.writing("in/a") as partial:
        partial.write_text("sec")
        shutil.copytree(root, snapshot)
    assert len(contents(snapshot)) == 3
    with open_output(snapshot) as folder:
        assert folder.is_free("in/a")
    assert contents(snapshot) == {"in/a": "first", ".mine.1.partial": "mine"}


def test_a_full_disk_leaves_the_old_file_and_names_it(tmp_path):
    put(tmp_path, "a", "first")
    with size_limit(2000), pytest.raises(OSError) as caught:
        put(tmp_path, "a", "x" * 3000)
    assert caught.value.filename == str(tmp_path / "a")
    assert contents(tmp_path) == {"a": "first"} and OutputFolder(tmp_path).is_free("a")


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_file_stays_ours_if_its_successor_never_reaches_the_disk(tmp_path, monkeypatch, error):
    put(tmp_path, "a", "first")
    monkeypatch.setattr(os, "fsync", Mock(side_effect=error))
    with pytest.raises(type(error)):
        put(tmp_path, "a", "second")
    assert contents(tmp_path) == {"a": "first"} and OutputFolder(tmp_path).is_free("a")


def test_a_long_ledger_is_shortened_and_still_knows_edits(tmp_path, monkeypatch):
    monkeypatch.setattr("upsnet.storage.ownership.LONG_LEDGER_BYTES", 100)
    for name in "ab" * 10:
        put(tmp_path, name)
    (tmp_path / "a").write_text("edited")
    with open_output(tmp_path) as folder:
        assert folder.has_changed("a") and folder.is_free("b")
    assert len((tmp_path / LEDGER).read_text().splitlines()) == 3
