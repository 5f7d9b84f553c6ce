import gc
import json
import math
import time
from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState

from isoflop.config.compose import compose
from isoflop.planning.grid import grid
from isoflop.planning.runs import by_job
from isoflop.search.request import Request
from isoflop.sweep.begin import begin
from isoflop.sweep.loop import pending, tasks_for
from isoflop.training.job import do_task


def fresh_accelerator(cpu):
    AcceleratorState._reset_state(reset_partial_state=True)
    torch.set_num_threads(1)
    gc.collect()  # an earlier test's graph would keep its memory for good
    gc.freeze()  # as a worker does
    return Accelerator(cpu=cpu)


@pytest.fixture
def cpu():
    return fresh_accelerator(cpu=True)


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return fresh_accelerator(cpu=False)


@pytest.fixture(scope="session")
def one_run():
    """The first run that some overrides plan, on bytes."""
    return lambda *overrides: grid(compose(overrides), "data", 257)[0]


@pytest.fixture(scope="session")
def random_batches():
    def make(run, steps, device="cpu"):
        size = (steps, run.hyper.batch_size // run.shape.seq_len, run.shape.seq_len + 1)
        return torch.randint(run.shape.vocab_size, size, generator=torch.Generator().manual_seed(0)).to(device)

    return make


class StopAt:
    """Stands in for a worker's StopMonitor, and says stop at the given check."""

    def __init__(self, stop_at):
        self.checks, self.stop_at = 0, stop_at

    def ending(self, *_):
        self.checks += 1
        return "stopped" if self.checks >= self.stop_at else None

    def heartbeat(self):
        pass


@pytest.fixture
def bench(tmp_path, tiny):
    """A real study whose jobs are trained in this process, with no launcher."""

    def make(accelerator, *overrides, name="study"):
        config = compose(
            [*tiny, "sweep.sizes=[{width:12}]", "sweep.budgets=[5e8,1e9]", f"dir={tmp_path / name}", *overrides]
        )
        (course,) = begin([Request(config=config)], announce=lambda _: None)
        study = course.study

        def train(stop_at=math.inf):
            tasks = tasks_for(course, pending(course, print), None, whole_jobs=True)
            return [do_task(accelerator, task, StopAt(stop_at), time.time()) for task in tasks]

        def curves():
            keep = ("step", "loss", "grad_norm", "lr", "validation_loss")
            files = {run.id: study.run_dir(run) / "curve.json" for run in study.runs()}
            return {
                run: [[point[key] for key in keep] for point in json.loads(file.read_text())["curve"]]
                for run, file in files.items()
            }

        return SimpleNamespace(
            study=study,
            config=config,
            train=train,
            curves=curves,
            results=lambda: [study.result(run) for run in study.runs()],
            losses=lambda: {row["run"]: row["loss"] for row in study.rows()},
            checkpoints=lambda: sorted(study.job_dir(next(iter(by_job(study.runs())))).glob("checkpoints/*")),
        )

    return make
