import json

import pytest
import torch

from upsnet.storage.atomic import remove_partial_files
from upsnet.storage.integrity import parse_record, read_json_lines, tensor_checksum, with_checksum
from upsnet.storage.migrations import current_version, read_record


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_a_tensor_checksum_covers_names_shapes_and_values_but_not_layout(dtype):
    values = torch.eye(4)[:2].to(dtype)
    variants = [{"a": values}, {"b": values}, {"a": values.view(4, 2)}, {"a": values.flip(0)}, {"a": values[:0]}]
    variants += [{"a": values[0, 0]}, {"a": values[0, 1]}, {"a": values[:1, 0]}]
    assert len({*map(tensor_checksum, variants), tensor_checksum(variants[0], "\udcff")}) == len(variants) + 1
    assert tensor_checksum({"a": values.T.contiguous().T}) == tensor_checksum({"a": values})


def test_no_changed_byte_of_a_record_gives_other_content():
    record = {"format_version": current_version("bad step"), "pq": 31.25, "name": "\u732b", "sizes": [1, 2]}
    text = json.dumps(with_checksum(record), separators=(",", ":")).encode()
    assert read_record("bad step", text, "a file") == parse_record(text) == record
    for position in range(len(text)):
        with pytest.raises(ValueError):
            read_record("bad step", text[:position] + bytes([text[position] ^ 1]) + text[position + 1 :], "a file")


@pytest.mark.parametrize(("ending", "steps"), [(b'{"step": 9', [1, 2]), (b'{"step": 9}', [1, 2, 9]), (b"", [1, 2])])
def test_damaged_lines_are_named_and_skipped(tmp_path, caplog, ending, steps):
    lines = [b'{"step": 1}', b"\0\0\xff", b"[" * 100_000, b"7", b'{"step": 3, "crc32": 1}', b"", b'{"step": 2}', ending]
    (tmp_path / "log").write_bytes(b"\n".join(lines))
    assert [record["step"] for record in read_json_lines(tmp_path / "log")] == steps
    assert [record.args[1] for record in caplog.records] == [2, 3, 4, 5]


def test_only_our_partial_files_are_removed(tmp_path):
    for name in (".ours.12.partial", ".theirs.12.partial", ".ours.partial"):
        (tmp_path / name).touch()
    remove_partial_files(tmp_path, "ours".__eq__)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".ours.partial", ".theirs.12.partial"]
