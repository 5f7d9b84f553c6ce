"""Times a run's steps on this device, the way a job would take them."""

import time

import numpy as np
import torch
from accelerate import Accelerator

from isoflop.data.batches import HeldOut
from isoflop.planning.speed import Rates, Sample
from isoflop.study.tasks import Task
from isoflop.training.cuda_graph import WARMUP_CALLS
from isoflop.training.device import describe
from isoflop.training.distributed import broadcast
from isoflop.training.evaluate import Evaluator
from isoflop.training.metrics import PhaseTimer
from isoflop.training.model import empty_model
from isoflop.training.selfcheck import checked_stepper
from isoflop.training.step import StepPath

TIMED_SECONDS = 0.6
MAX_TIMED_STEPS = 500
SCORED_TOKENS = 16_384


def probe(accelerator: Accelerator, task: Task, path: StepPath, since: float) -> Rates:
    """Measure the speed of the task's first run. Rates are per device, even where several train together."""
    run, devices = task.runs[0], accelerator.num_processes
    # A worker pays once for its device's context and for importing the model's class, so they count as its launch.
    device = describe(accelerator.device, run.hyper.precision)
    torch.zeros(1, device=accelerator.device).item()
    empty_model(run.shape)
    launch_seconds = time.time() - since
    timer = PhaseTimer()
    stepper = checked_stepper(accelerator, run, path, timer, task.suspect_file)
    timer.lap("setup")
    setup_seconds, compile_seconds = timer.seconds["setup"], timer.seconds["compile"]

    def tokens(*size: int) -> np.ndarray:
        return np.random.default_rng(0).integers(run.shape.vocab_size, size=(*size, run.shape.seq_len + 1))

    def seconds_for(steps: int) -> float:
        batches = stepper.stage(tokens(steps, stepper.sequences))
        timer.lap("setup")
        stepper.enqueue(batches, [run.hyper.lr / 10] * steps).cpu()
        return timer.lap("train")

    seconds_for(WARMUP_CALLS)
    steps = broadcast(max(2, min(MAX_TIMED_STEPS, round(2 * TIMED_SECONDS / seconds_for(2)))))
    step_seconds = seconds_for(steps) / steps
    windows = tokens(max(stepper.sequences, SCORED_TOKENS // run.shape.seq_len))
    evaluator = Evaluator(stepper, {"random": HeldOut(windows, windows[:, 1:], windows.size)})
    evaluator.final_losses()  # kernels are chosen at the first sight of a shape
    timer.lap("setup")
    evaluator.final_losses()
    sample = Sample(
        params=run.params,
        tokens_per_second=run.hyper.batch_size / step_seconds / devices,
        scored_per_second=windows[:, 1:].size / timer.lap("eval") / devices,
        setup_seconds=setup_seconds * devices,
        compile_seconds=compile_seconds * devices,
    )
    return Rates(
        device=device.name,
        peak_flops=device.peak_flops,
        memory_bytes=device.memory_bytes,
        launch_seconds=launch_seconds,
        samples=(sample,),
    )
