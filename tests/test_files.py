import csv
import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from isoflop.files import UNFINISHED, check_hard_links, staged_directory, write_csv, write_if_absent


def test_of_many_publishers_exactly_one_wins(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda number: write_if_absent(tmp_path / "record", str(number)), range(32)))
    assert sum(won) == 1
    assert (tmp_path / "record").read_text() == str(won.index(True))
    assert [file.name for file in tmp_path.iterdir()] == ["record"]


def test_text_that_looks_like_a_formula_stays_text(tmp_path):
    write_csv(tmp_path / "table.csv", ["=cmd()", "b"], [{"=cmd()": " @SUM(1)", "b": -1.5}, {"b": 'x,"y"'}])
    with (tmp_path / "table.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [["'=cmd()", "b"], ["' @SUM(1)", "-1.5"], ["", 'x,"y"']]


@pytest.mark.parametrize("code", [errno.EPERM, errno.ENOTSUP, errno.ENOSYS])
def test_a_disk_without_hard_links_is_refused_before_anything_is_tokenized(code, cli, tiny, tmp_path, monkeypatch):
    def link(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "link", link)
    done = cli("run", *tiny, f"dir={tmp_path / 'studies/one'}", f"cache_dir={tmp_path / 'cache'}")
    assert done.code == 2 and f"{tmp_path} is on a disk without hard links" in done.err
    assert not list(tmp_path.iterdir())


def test_checking_for_hard_links_leaves_nothing(tmp_path):
    check_hard_links(tmp_path / "a/b")
    assert not list(tmp_path.iterdir())


def test_a_folder_is_filled_whole_or_not_at_all(tmp_path):
    with pytest.raises(KeyboardInterrupt), staged_directory(tmp_path / "a/b") as staged:
        (staged / "half").touch()
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
    (tmp_path / UNFINISHED).mkdir()
    (tmp_path / UNFINISHED / "of a command that was killed").touch()
    with staged_directory(tmp_path) as staged:
        (staged / "whole").touch()
    assert [file.name for file in tmp_path.iterdir()] == ["whole"]
