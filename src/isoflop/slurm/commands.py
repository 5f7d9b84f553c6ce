"""Slurm's own commands. None of them is `sacct`, which many clusters lack."""

import math
import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from isoflop.errors import UserError

CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
JOB_VARIABLES = ("SLURM_", "SLURMD_", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "TMPDIR")

Cause = Literal["timeout", "preempted", "cancelled"]


@dataclass(frozen=True)
class Limits:
    minutes: dict[str, float] = field(default_factory=dict)
    """The longest time limit of each partition."""
    default_partition: str = ""
    array_size: int = 1001
    """The most tasks in an array, which is 0 where arrays are switched off."""

    def longest(self, partition: str | None) -> float:
        """The longest time limit in minutes. A job that lists several partitions must fit the shortest's."""
        names = (partition or os.environ.get("SBATCH_PARTITION") or self.default_partition).split(",")
        return min(self.minutes.get(name, math.inf) for name in names)


@dataclass(frozen=True)
class Entry:
    """A job, or one task of an array, that has not ended."""

    id: str
    name: str
    state: str
    reason: str

    @property
    def array(self) -> str:
        return self.id.partition("_")[0]

    @property
    def index(self) -> int:
        return int(self.id.partition("_")[2] or 0)


class Failed(UserError):
    """A command of Slurm's exited with an error."""

    def __init__(self, message: str, printed: str) -> None:
        super().__init__(message)
        self.printed = printed


def is_installed() -> bool:
    return shutil.which("sbatch") is not None


def _environment() -> dict[str, str]:
    """Drop the user's filters for listings, and this job's variables, which a job that it submits would inherit."""
    dropped = ("SQUEUE_", "SINFO_", "SCANCEL_", *(JOB_VARIABLES if "SLURM_JOB_ID" in os.environ else ()))
    return {key: value for key, value in os.environ.items() if key in CLUSTER_VARIABLES or not key.startswith(dropped)}


def call(*command: str) -> str:
    try:
        done = subprocess.run(
            command, env=_environment(), stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except FileNotFoundError:
        raise UserError(f"There is no {command[0]} here. Use launcher=slurm on the cluster's login node.") from None
    if done.returncode:
        raise Failed(" ".join(done.stderr.split()) or f"{command[0]} exited with code {done.returncode}", done.stdout)
    return done.stdout


def minutes_of(limit: str) -> float:
    """Parse a time limit of Slurm's: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. 0 or a word means no limit."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit)):
        return math.inf
    clock = [int(part) for part in match[2].split(":")]
    hours, minutes, seconds = [*(clock if match[1] or len(clock) == 3 else [0, *clock]), 0, 0][:3]
    return (int(match[1] or 0) * 24 + hours) * 60 + minutes + math.ceil(seconds / 60) or math.inf


def limits() -> Limits:
    rows = re.findall(r"(?m)^([^\s|]+)\|(\S+)$", call("sinfo", "--noheader", "--all", "--format=%P|%l"))
    caps = re.findall(r"(?:MaxArraySize *= |max_array_tasks=)(\d+)", call("scontrol", "show", "config"))
    return Limits(
        minutes={row[0].rstrip("*"): minutes_of(row[-1]) for row in rows},
        default_partition=next((row[0].rstrip("*") for row in rows if row[0].endswith("*")), ""),
        array_size=min(map(int, caps), default=Limits.array_size),
    )


def hands_out_gpus() -> bool:
    """Whether any node's GPUs are known to Slurm."""
    return bool(re.search(r"\bgpu:", call("sinfo", "--noheader", "--all", "--format=%G")))


def queue(names: Iterable[str]) -> list[Entry]:
    """List jobs by name: an id means another job on another cluster, and squeue refuses one that it has forgotten."""
    if not (listed := ",".join(names)):
        return []
    text = call("squeue", "--noheader", "--all", "--array", f"--name={listed}", "--format=%i|%j|%T|%r")
    return [Entry(*row) for row in re.findall(r"(?m)^(\d[^\s|]*)\|([^\s|]+)\|([A-Z_]+)\|(.*)$", text)]


def cancel(entries: Iterable[Entry]) -> None:
    if ids := [entry.id for entry in entries]:
        call("scancel", "--quiet", *ids)


def own_id() -> str:
    """This job's id. The SLURM_JOB_ID of an array's last task is the array's own, which would name every task."""
    array, index = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{index}" if array else os.environ.get("SLURM_JOB_ID", "")


def cause_of_signal(terminated: bool) -> Cause:
    """SIGUSR1 is a warning. SIGTERM also comes with `scancel`, and a job that was cancelled must not come back."""
    try:
        record = call("scontrol", "--oneliner", "show", "job", own_id())
    except UserError:
        record = ""
    if re.search(r" PreemptTime=(?!None)", record):
        return "preempted"
    return "timeout" if " Reason=TimeLimit" in record or not terminated else "cancelled"


def requeue() -> None:
    """Put this job back in the queue. Slurm then sends it SIGTERM."""
    try:
        call("scontrol", "requeue", own_id())
    except UserError as error:
        print(f"Could not requeue: {error}", flush=True)
