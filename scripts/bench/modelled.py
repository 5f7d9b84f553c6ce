"""MODELLED costs on an H100, from the kernels that a step launches on the stand-in driver. Nothing here is measured.

STAND_IN/run python scripts/bench/modelled.py
"""

import dataclasses
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import traffic
from accelerate import Accelerator

import isoflop
from isoflop.planning.grid import grid
from isoflop.training.cuda_graph import WARMUP_CALLS
from isoflop.training.device import choose_path, release_memory
from isoflop.training.metrics import PhaseTimer
from isoflop.training.selfcheck import checked_stepper
from isoflop.training.step import StepPath, new_stepper

WIDTHS = (256, 320, 384, 448, 512)
MOST_CHECK_SHARE = 0.02
FP32_FLOPS_PER_SECOND = 50e12
"""The stand-in's model gives every product the rate of bf16."""
HOST_BYTES_PER_PARAM, HOST_BYTES_PER_SECOND = 96, 10e9
"""The check copies the training state six times, and gradients and weights six times, through pageable memory."""


def modelled(accelerator, run, path):
    release_memory(accelerator)
    stepper = new_stepper(accelerator, run, dataclasses.replace(path, cuda_graph=False))
    batch = stepper.stage(np.zeros((1, run.sequences, run.shape.seq_len + 1), np.int64))
    return traffic.measure(lambda: stepper.enqueue(batch, [1e-3]))


def check_seconds(accelerator, run, path):
    """The kernels' modelled time and the host's real time, as if none of it overlapped. Compiling is not part of it."""
    fast, plain = modelled(accelerator, run, path), StepPath(max(1, path.micro_batch // 2))
    in_fp32 = dataclasses.replace(run, hyper=dataclasses.replace(run.hyper, precision="fp32"))
    exact = sum(max(c.seconds, c.flops / FP32_FLOPS_PER_SECOND) for c in modelled(accelerator, in_fp32, plain).calls)
    kernels = exact + modelled(accelerator, run, plain).total("seconds") + (WARMUP_CALLS + 1) * fast.total("seconds")
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        checked_stepper(accelerator, run, path, PhaseTimer(), Path(folder, "suspect.json"))
    host = time.perf_counter() - began
    return kernels + host + run.shape.params_total * HOST_BYTES_PER_PARAM / HOST_BYTES_PER_SECOND


def main():
    accelerator, experiment = Accelerator(), ["experiment=h100_1h", "sweep.gpu=h100", "train.compile=true"]
    print(f"MODELLED\n{'shape':8}{'step':>10}{'MFU':>7}{'peak memory':>13}{'uncompiled':>12}{'Muon':>8}")
    for width in WIDTHS:
        config = isoflop.compose([*experiment, "sweep.budgets=[1e18]", f"sweep.sizes=[{{width:{width}}}]"])
        (run,) = grid(config, "data", 8192)
        path = choose_path(accelerator, [run], config.train)
        fast, eager = (modelled(accelerator, run, each) for each in (path, StepPath(path.micro_batch)))
        muon = modelled(
            accelerator, dataclasses.replace(run, hyper=dataclasses.replace(run.hyper, optimizer="muon")), path
        )
        seconds = fast.total("seconds")
        mfu = run.shape.flops_per_token * run.hyper.batch_size / seconds / 989e12
        print(
            f"{run.shape.label:8}{1e3 * seconds:7.2f} ms{mfu:7.1%}{fast.peak_bytes / 1e9:10.2f} GB"
            f"{eager.total('seconds') / seconds:11.1f}x{muon.total('seconds') / seconds:7.2f}x",
            flush=True,
        )
    plan = isoflop.plan(experiment)
    each = {
        shape: check_seconds(accelerator, run, choose_path(accelerator, [run], plan.config.train))
        for shape, run in {run.shape: run for run in plan.runs}.items()
    }
    share = (total := sum(each[run.shape] for run in plan.runs)) / plan.device_seconds
    print(f"The self-checks of h100_1h's {len(plan.runs)} runs: {total:.0f} s, {share:.1%} of its planned time.")
    sys.exit(share > MOST_CHECK_SHARE)


if __name__ == "__main__":
    main()
