from concurrent.futures import ThreadPoolExecutor

import pytest

from upsnet.storage.ownership import LEDGER, open_output, written_files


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
