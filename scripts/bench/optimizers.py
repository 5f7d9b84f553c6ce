"""The time of a whole training step under each optimizer, relative to AdamW's.

    python scripts/bench/optimizers.py                                  # the demo's sizes, on one core
    python scripts/bench/optimizers.py --widths 256 384 -- experiment=h100_1h train.compile=true
    python scripts/bench/optimizers.py --optimizers muon mine:build

The optimizers take turns, so that a change in the machine's load reaches all alike. Figures are medians over the turns.
"""

import argparse
import time

import numpy as np
import torch
from accelerate import Accelerator

from isoflop.config.compose import compose
from isoflop.planning.ladder import shape_of
from isoflop.planning.runs import make_run
from isoflop.training.device import choose_path, release_memory
from isoflop.training.step import new_stepper

TURNS, STEPS = 21, 20


def step_seconds(accelerator, configs, width):
    """The shape, and the seconds of a step as [turn, config]."""
    vocab_size, budget = (257, 1e11) if accelerator.device.type == "cpu" else (8192, 1e18)
    runs = [make_run("", each.recipe, shape_of(each.model, vocab_size, width), budget, 0) for each in configs]
    steppers = [new_stepper(accelerator, run, choose_path(accelerator, [run], configs[0].train)) for run in runs]
    size = (STEPS, runs[0].sequences, runs[0].shape.seq_len + 1)
    tokens = steppers[0].stage(np.random.default_rng(0).integers(vocab_size, size=size))

    def timed(stepper):
        began = time.perf_counter()
        stepper.enqueue(tokens, [1e-4] * STEPS).cpu()
        return (time.perf_counter() - began) / STEPS

    return runs[0].shape, np.array([list(map(timed, steppers)) for _ in range(1 + TURNS)][1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--widths", nargs="+", type=int, default=[12, 24, 44])
    parser.add_argument("--optimizers", nargs="+", default=["muon"])
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    names = ["adamw", *arguments.optimizers]
    configs = [compose([*arguments.overrides, f"recipe.optimizer={name}"]) for name in names]
    torch.set_num_threads(1)
    accelerator = Accelerator(cpu=configs[0].train.device == "cpu")
    print(f"{'shape':8}{'optimizer':20}{'step':>11}{'over AdamW':>12}")
    for width in arguments.widths:
        shape, seconds = step_seconds(accelerator, configs, width)
        for name, own in zip(names, seconds.T, strict=True):
            ratio = np.median(own / seconds[:, 0])
            print(f"{shape.label:8}{name:20}{1e3 * np.median(own):8.2f} ms{ratio:11.2f}x", flush=True)
        release_memory(accelerator)


if __name__ == "__main__":
    main()
