"""What keeping a study costs, and how well its time is foreseen.

    python scripts/bench/bookkeeping.py status          # `isoflop status` on 2,000 runs
    python scripts/bench/bookkeeping.py checkpoints     # the demo with checkpoints and without, in turns
    python scripts/bench/bookkeeping.py estimate        # `plan` after `calibrate`, against the study's own time
    python scripts/bench/bookkeeping.py cap             # by how much `sweep.max_hours` is overrun

Further arguments are overrides, such as experiment=gpu_quick.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from isoflop.config.compose import compose
from isoflop.search.request import Request
from isoflop.study.device_time import device_time_used
from isoflop.study.folder import Study
from isoflop.study.records import PHASES, Execution, Result
from isoflop.sweep.begin import begin
from isoflop.sweep.loop import pending


def python(*arguments):
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout, time.perf_counter() - began


def isoflop(*arguments):
    return python("-m", "isoflop", *arguments)


def status(overrides, scratch):
    config = compose([*overrides, f"sweep.seeds={list(range(100))}", f"dir={scratch / 'study'}"])
    (search,) = begin([Request(config=config)], announce=lambda _: None)
    execution = Execution(device="none", peak_flops=1)
    runs = pending(search, print)
    for run in runs[:-100]:
        losses, seconds = {"made up": 9 / run.params**0.3 + 9 / run.tokens**0.3}, dict.fromkeys(PHASES, 1.0)
        result = Result(
            status="done", losses=losses, own_steps=run.steps, seconds=seconds, execution=execution, finished=""
        )
        search.study.finish(run, result, [])
    ours = min(isoflop("status", config.dir)[1] for _ in range(5))
    bare = "import glob, json, sys; [json.load(open(file)) for file in glob.glob(sys.argv[1] + '/runs/*/result.json')]"
    floor = min(python("-c", bare, config.dir)[1] for _ in range(5))
    print(f"status on {len(runs):,} runs: {ours:.2f} s. A script that only parses their results: {floor:.2f} s.")


def checkpoints(overrides, scratch):
    times = {"5": [], "null": []}
    isoflop("prepare", *overrides)
    for turn, minutes in enumerate(["5", "null", "null", "5"]):
        folder = scratch / f"study-{turn}"
        times[minutes].append(isoflop("run", *overrides, f"train.checkpoint_minutes={minutes}", f"dir={folder}")[1])
        rows = Study.open(folder).rows()
        share = sum(row["seconds_checkpoint"] for row in rows) / sum(row["seconds"] for row in rows)
        print(f"checkpoint_minutes={minutes}: {times[minutes][-1]:.1f} s, {share:.2%} of it saving", flush=True)
    print(f"With checkpoints: {statistics.mean(times['5']) / statistics.mean(times['null']) - 1:+.1%}")


def estimate(overrides, scratch):
    overrides = [*overrides, f"cache_dir={scratch / 'cache'}", f"dir={scratch / 'study'}"]
    isoflop("prepare", *overrides)
    print(f"calibrate took {isoflop('calibrate', *overrides)[1]:.0f} s")
    plan = json.loads(isoflop("plan", *overrides, "--json")[0])
    wall = isoflop("run", *overrides)[1]
    for name, planned, took in (
        ("device", 3600 * plan["gpu_hours"], device_time_used([scratch / "study"])[0]),
        ("wall", plan["seconds"], wall),
    ):
        print(f"{name} time: planned {planned:.1f} s, took {took:.1f} s ({planned / took - 1:+.0%})")


def cap(overrides, scratch):
    for seconds in (20, 30, 40):
        isoflop("run", *overrides, f"dir={scratch / 'study'}", f"sweep.max_hours={seconds / 3600}")
        print(
            f"capped at {seconds} device-seconds in all: used {device_time_used([scratch / 'study'])[0]:.2f}",
            flush=True,
        )


def main():
    benchmarks = {benchmark.__name__: benchmark for benchmark in (status, checkpoints, estimate, cap)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        benchmarks[arguments.benchmark](["wandb.mode=disabled", *arguments.overrides], Path(scratch))


if __name__ == "__main__":
    main()
