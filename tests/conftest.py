import contextlib
import io
import os
import socket
import sys
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from isoflop.cli import main
from isoflop.config.compose import compose
from isoflop.data.pipeline import make_manifests
from isoflop.data.store import tokenizer_path
from isoflop.search.request import Request
from isoflop.search.strategies import strategy_for
from isoflop.study.folder import Study
from isoflop.study.records import Execution, Result

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def cache_dir(tmp_path_factory):
    """No test touches the user's own cache."""
    os.environ["ISOFLOP_CACHE"] = str(path := tmp_path_factory.mktemp("cache"))
    return path


@pytest.fixture(scope="session")
def tiny():
    """Overrides for a real study of six runs, which trains in a few seconds."""
    return [
        "sweep.budgets=[1e9,2e9]",
        "sweep.sizes=[{width:8},{width:12},{width:16}]",
        "data.held_out_bytes=8000",
        "launcher.workers=1",
        "wandb.mode=disabled",
    ]


@pytest.fixture(scope="session")
def tables():
    """The folder of public tables of training runs."""
    if "ISOFLOP_TABLES" not in os.environ:
        pytest.skip("set ISOFLOP_TABLES to the folder of public tables")
    return Path(os.environ["ISOFLOP_TABLES"])


@pytest.fixture(scope="session")
def cli():
    """Runs the command in this process, and returns its `code`, `out` and `err`."""

    def call(*arguments):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return SimpleNamespace(code=ended.value.code or 0, out=out.getvalue(), err=err.getvalue())

    return call


@pytest.fixture(scope="session")
def isolated():
    if [name for _, name in socket.if_nameindex()] != ["lo"] or "ISOFLOP_PRIVATE_SLURM" not in os.environ:
        pytest.skip("a fault here could open a port to the network: run the tests under scripts/with-slurm")


@pytest.fixture(scope="session")
def small(tiny):
    """Three jobs of three runs, long enough to be interrupted, and with no throttle."""
    return [*tiny, "sweep.budgets=[1e9,2e9,6e9]", "launcher.workers=null"]


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    """Overrides for the model and the optimizer that the docs show, which are written in the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    pages = (Path(__file__).parents[1] / "docs" / page for page in ("models.md", "planning.md"))
    blocks = (page.read_text(encoding="utf-8").split("```python")[1].split("```")[0] for page in pages)
    name = f"own_{uuid.uuid4().hex[:8]}"
    Path(f"{name}.py").write_text("".join(blocks))
    return [f"model.factory={name}:Lstm", f"recipe.optimizer={name}:nadam"]


@pytest.fixture(scope="session")
def losses():
    return lambda folder: {row["run"]: row["loss"] for row in Study.open(folder).rows()}


@pytest.fixture(scope="session")
def local(tmp_path_factory, cli, small, losses):
    """The losses of the small study, trained by one rank on this machine."""
    folder = tmp_path_factory.mktemp("local") / "study"
    assert cli("run", *small, "launcher.workers=1", f"dir={folder}").code == 0
    return losses(folder)


@pytest.fixture(scope="session")
def logs():
    return lambda folder, pattern="*.log": "".join(map(Path.read_text, sorted(folder.glob(f"logs/{pattern}"))))


@pytest.fixture(scope="session")
def until(logs):
    """Waits for something to be true of a study, and returns it."""

    def wait(folder, condition, pause=0.02):
        deadline = time.monotonic() + 240
        while not (found := condition()):
            assert time.monotonic() < deadline, logs(folder)
            time.sleep(pause)
        return found

    return wait


@pytest.fixture(scope="session")
def in_mid_run():
    """The claim of a worker that has finished a run of its job and has not finished the last, if there is one."""

    def find(folder):
        study = Study.open(folder)
        for job, claim in study.live_claims().items():
            if {study.is_finished(run) for run in study.runs() if run.job == job} == {True, False}:
                return claim
        return None

    return find


@pytest.fixture(scope="session")
def demo_manifest(cache_dir):
    return make_manifests([compose([]).data], cache_dir)[0]


@pytest.fixture
def open_search(tmp_path, cache_dir, demo_manifest):
    """Opens a sweep on the demo's data, with no plan and no tokens."""

    def begin(*overrides, name="study"):
        request = Request(config=compose([f"dir={tmp_path / name}", *overrides]))
        study = Study.create(request.config, demo_manifest, tokenizer_path(demo_manifest, cache_dir))
        study.save_request(request.config, request.id)
        return strategy_for(request)(request, study)

    return begin


@pytest.fixture(scope="session")
def finish_run():
    """Records a made-up loss for a run. A loss of None is a divergence."""

    def finish(study, run, loss):
        result = Result(
            status="done" if loss else "diverged",
            losses={"validation": loss or 0.5},
            own_steps=run.steps,
            seconds={"train": 1.0},
            execution=Execution(device="none", peak_flops=1e12, peak_measured=False),
            finished="",
        )
        study.finish(run, result, ())

    return finish
