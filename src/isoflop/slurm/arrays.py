"""What each job asks of Slurm, and the arrays that jobs with the same needs make."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from isoflop.config.launcher import LauncherConfig
from isoflop.launch.devices import devices_for, nodes_for
from isoflop.planning.footprint import CHECKPOINT_BYTES_PER_PARAM
from isoflop.slurm.commands import Limits, minutes_of
from isoflop.slurm.refusals import GpuRequest
from isoflop.study.tasks import Task

TIME_MARGIN = 1.5
START_MINUTES = 5
SHORTEST_MINUTES = 15
UNKNOWN_MINUTES = 240
"""These four settings only trade time in the queue against requeues: a job that runs out of time goes on later."""
RANK_GB = {"cuda": 16, "cpu": 4}
HOST_COPIES = 4
"""The host holds this many copies of the training state: the branch point, a checkpoint, and two to serialise that."""
TOKENS_PER_CORE_MINUTE = 1e7

_GPUS = r"--gpus(-per-\w+)?(=|$)|--gres=(none$|(.*,)?(gres[:/])?gpu\b)|--tres-per-task=.*gpu"
RIVALS = {
    "mem": r"--mem(-per-[cg]pu)?=",
    "cpus-per-task": r"--cpus-per-(gpu|task)=|--tres-per-task=(.*,)?cpu[=:]",
    "gres": _GPUS,
    "gpus-per-node": _GPUS,
    "exclusive": r"--(exclusive|oversubscribe)",
}
"""The user's options that take the place of one of ours. sbatch refuses most of these pairs."""


@dataclass(frozen=True)
class TimedTask:
    task: Task
    device_seconds: float | None
    after: tuple[str, ...] = ()
    """The Slurm jobs that are already queued with the same trunk."""


@dataclass(frozen=True)
class Array:
    tasks: tuple[TimedTask, ...]
    devices: int
    """The number of devices on each node."""
    nodes: int
    minutes: int


def _values(name: str, options: Sequence[str]) -> list[str]:
    return [option.partition("=")[2] for option in options if option.startswith(f"--{name}=")]


def _limit(minutes: float | None, launcher: LauncherConfig, longest: float, options: Sequence[str]) -> int:
    """Choose a time limit, unless the user's `options` do. Limits go in doublings, so that there are few arrays."""
    if (own := _values("time", options)) and math.isfinite(limit := minutes_of(own[-1])):
        return int(limit)
    if minutes is None:
        wanted: float = launcher.max_minutes or UNKNOWN_MINUTES
    else:
        needed = TIME_MARGIN * minutes + START_MINUTES + launcher.warning_seconds / 60
        wanted = SHORTEST_MINUTES * 2 ** max(0, math.ceil(math.log2(needed / SHORTEST_MINUTES)))
    return int(min(wanted, launcher.max_minutes or math.inf, longest))


def arrays(tasks: Sequence[TimedTask], launcher: LauncherConfig, limits: Limits) -> list[Array]:
    """Group tasks by their devices and time limit. Throttled arrays take turns, so time does not divide those."""
    classes: dict[object, list[Array]] = {}
    longest = limits.longest(launcher.partition)
    for timed in tasks:
        seconds = timed.device_seconds
        devices, nodes = devices_for(timed.task, launcher), nodes_for(timed.task, launcher)
        estimate = None if seconds is None else seconds / 60 / devices / nodes
        minutes = _limit(estimate, launcher, longest, launcher.options)
        key = (timed.task.train.device, devices, nodes, None if launcher.workers else (minutes, bool(timed.after)))
        classes.setdefault(key, []).append(Array((timed,), devices, nodes, minutes))
    size = max(1, limits.array_size)
    pieces = (members[start : start + size] for members in classes.values() for start in range(0, len(members), size))
    return [
        replace(piece[0], tasks=tuple(one.tasks[0] for one in piece), minutes=max(one.minutes for one in piece))
        for piece in pieces
    ]


def _options(
    launcher: LauncherConfig, minutes: int, memory_gb: float, chosen: dict[str, object], extra: Sequence[str]
) -> Iterator[str]:
    """Yield the sbatch options. The user's `extra` ones come last, and win."""
    values = {
        "account": launcher.account,
        **chosen,
        "mem": f"{math.ceil(memory_gb)}G" if memory_gb else None,
        "time": minutes,
        # Slurm may send the signal up to a minute early, so a short job is warned later.
        "signal": f"B:USR1@{min(launcher.warning_seconds, 60 * minutes // 4)}",
    }
    taken = {name for name, rival in RIVALS.items() if any(re.match(rival, option) for option in extra)}
    ours = {name: value for name, value in values.items() if value is not None and name not in taken}
    if "gres" in ours:  # only the last --gres counts, and one for scratch space must not cost the job its GPUs
        ours["gres"] = ",".join([str(ours["gres"]), *_values("gres", extra)[-1:]])
        extra = [option for option in extra if not option.startswith("--gres=")]
    yield from (f"--{name}" if value is True else f"--{name}={value}" for name, value in ours.items())
    yield from extra


def _gpu_options(array: Array, launcher: LauncherConfig, request: GpuRequest) -> dict[str, object]:
    gpus = ":".join(filter(None, (launcher.gpu_type, str(array.devices))))
    if request == "none":
        return {"exclusive": True}  # or two jobs on a node would both take its first GPU
    return {request: f"gpu:{gpus}" if request == "gres" else gpus}


def train_options(array: Array, launcher: LauncherConfig, request: GpuRequest) -> list[str]:
    device = array.tasks[0].task.train.device
    params = max(timed.task.runs[0].shape.params_total for timed in array.tasks)
    rank_gb = RANK_GB[device] + round(HOST_COPIES * CHECKPOINT_BYTES_PER_PARAM * params / 2**30)
    chosen: dict[str, object] = {
        "partition": launcher.partition,
        "qos": launcher.qos,
        "nodes": array.nodes,
        **(_gpu_options(array, launcher, request) if device == "cuda" else {}),
        "cpus-per-task": array.devices * (launcher.cpus if device == "cuda" else 1),
    }
    memory_gb = array.devices * (rank_gb if launcher.memory_gb is None else launcher.memory_gb)
    return list(_options(launcher, array.minutes, memory_gb, chosen, launcher.options))


def cpu_options(tokens: float, launcher: LauncherConfig, limits: Limits) -> list[str]:
    """The sbatch options of a job that may have to tokenize this many `tokens`."""
    partition = launcher.cpu_partition or launcher.partition
    minutes = SHORTEST_MINUTES + tokens / TOKENS_PER_CORE_MINUTE / launcher.cpus
    chosen: dict[str, object] = {
        "partition": partition,
        "qos": None if launcher.cpu_partition else launcher.qos,
        "nodes": 1,
        "cpus-per-task": launcher.cpus,
    }
    memory_gb = RANK_GB["cuda"] if launcher.memory_gb is None else launcher.memory_gb
    limit = _limit(minutes, launcher, limits.longest(partition), launcher.cpu_options)
    return list(_options(launcher, limit, memory_gb, chosen, launcher.cpu_options))
