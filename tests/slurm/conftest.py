import os
import shutil
import subprocess

import pytest

import isoflop


@pytest.fixture(scope="session")
def cluster(isolated):
    """Runs a command on the private cluster of scripts/with-slurm, and never on any other."""
    if os.environ["ISOFLOP_PRIVATE_SLURM"] != os.environ.get("SLURM_CONF"):
        pytest.skip("there is no private Slurm cluster: run the tests under scripts/with-slurm")
    return lambda *command: subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.fixture
def no_slurm(tmp_path, monkeypatch):
    """A PATH with nothing of Slurm on it. Returns its one folder."""
    (folder := tmp_path / "bin").mkdir()
    (folder / "bash").symlink_to(shutil.which("bash"))
    monkeypatch.setenv("PATH", str(folder))
    return folder


@pytest.fixture
def folder(tmp_path):
    yield tmp_path / "a study, 100%j $HOME's"
    for file in tmp_path.rglob("study.json"):
        isoflop.stop(file.parent)


@pytest.fixture
def submit(cli, small, folder):
    def call(*overrides, code=0):
        done = cli("run", *small, "launcher=slurm", f'dir="{folder}"', *overrides)
        assert done.code == code, done.err
        return done

    return call


@pytest.fixture
def ended(until):
    return lambda path: until(path, lambda: not isoflop.status(path).active, pause=0.5)
