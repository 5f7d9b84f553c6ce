"""A whole study's wall time, start-up included: the baselines, then isoflop's levers one at a time.

    python scripts/bench/study.py                          # the demo
    python scripts/bench/study.py experiment=gpu_quick

All train the same runs from tokens that are already prepared, with an empty compile cache, on as many devices as
isoflop uses. isoflop's times also include its fit and its report. The baselines take their longest runs first. A size
that is added because of earlier losses waits for those, in the baselines as in isoflop.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from baselines import Trial, launch

import isoflop
from isoflop.study.folder import Study

BASELINES = {"trainer": "Trainer", "plain": "plain loop", "fused": "+ fused forward pass"}


def timed(call):
    began = time.perf_counter()
    return call(), time.perf_counter() - began


def run_isoflop(overrides, folder):
    command = [sys.executable, "-m", "isoflop", "run", *overrides, f"dir={folder}"]
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": f"{folder}-compiled"}
    done, seconds = timed(lambda: subprocess.run(command, env=environment, capture_output=True, text=True))
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return Study.open(folder), seconds


def run_baseline(way, compiled, study, config, workers):
    rounds = [sorted(each.runs, key=lambda run: -run.tokens) for each in study.rounds()]
    runs = [run for each in rounds for run in each]
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(workers) as pool:

        def train(run):
            micro_batch = study.result(run).execution.micro_batch
            where = {"study": str(study.path), "cache_dir": config.cache_dir}
            return launch(Trial(way, run, config.train.device, micro_batch, compiled, **where), Path(cache))

        results, seconds = timed(lambda: [result for each in rounds for result in pool.map(train, each)])
    gaps = [abs(result["loss"] / study.result(run).loss - 1) for run, result in zip(runs, results, strict=True)]
    return seconds, {"mean_loss_gap": sum(gaps) / len(gaps), "largest_loss_gap": max(gaps)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--ways", nargs="+", choices=[*BASELINES, "unshared"], default=[*BASELINES, "unshared"])
    parser.add_argument(
        "--compiled", nargs="+", choices=["no", "yes"], help="for the baselines; by default both on a GPU, no on a CPU"
    )
    parser.add_argument("--json", type=Path, help="also write the figures here, after each")
    arguments = parser.parse_args()
    overrides = ["sweep.adaptive=false", "sweep.default_max_hours=null", "wandb.mode=disabled", *arguments.overrides]
    (plan,) = isoflop.prepare(overrides)
    config, rows = plan.config, []
    if config.train.device == "cuda":
        overrides.append("launcher.workers=1")

    def report(name, seconds, more):
        rows.append({"way": name, "seconds": seconds, "over_isoflop": seconds / ours, **more})
        gap = f"   losses differ by {more['mean_loss_gap']:.2%}, at most {more['largest_loss_gap']:.2%}" if more else ""
        print(f"{name:44}{seconds:7.1f} s{seconds / ours:6.2f}x{gap}", flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(rows, indent=1))

    with tempfile.TemporaryDirectory() as scratch:
        study, ours = run_isoflop(overrides, Path(scratch, "shared"))
        report(f"isoflop: {' + '.join(str(len(each.runs)) for each in study.rounds())} runs", ours, {})
        for way in arguments.ways:
            if way == "unshared":
                # A cosine schedule takes the same number of steps, and can share none of them.
                _, seconds = run_isoflop([*overrides, "recipe.schedule=cosine"], Path(scratch, "unshared"))
                report("isoflop without shared trunks", seconds, {})
                continue
            for compiled in arguments.compiled or (["no", "yes"] if config.train.device == "cuda" else ["no"]):
                measured = run_baseline(way, compiled == "yes", study, config, plan.workers)
                report(BASELINES[way] + ", compiled" * (compiled == "yes"), *measured)


if __name__ == "__main__":
    main()
