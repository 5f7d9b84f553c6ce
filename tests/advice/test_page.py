"""Runs what docs/advice.md and docs/api.md tell a reader to type, and checks the figures that they quote."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    found = re.findall(f"```{language}\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)
    assert found
    return found


@pytest.fixture(autouse=True)
def _beside_a_demo(study, tmp_path, monkeypatch):
    shutil.copytree(study, tmp_path / "studies" / "demo")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("line", "".join(blocks("advice.md", "sh")).splitlines())
def test_a_command(cli, line):
    command, _, quoted = line.partition("# prints ")
    result = cli(*shlex.split(command)[1:])
    assert result.code == 0, result.err
    for figure in quoted.split(", "):
        assert figure in result.out


def test_the_python(capsys):
    for block in blocks("api.md", "python"):
        exec(block, {})
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(1e24 / (989e12 * 0.4 * 3600) * 2.5)
