"""What to make of an sbatch that refuses a job. Sites publish their rules in no form that a program can read."""

import dataclasses
import math
import re
from typing import Literal

from isoflop.config.fields import record
from isoflop.config.launcher import LauncherConfig
from isoflop.errors import UserError
from isoflop.slurm import commands

GpuRequest = Literal["gres", "gpus-per-node", "none"]


@record
class SiteRules:
    """What a cluster has been found to accept. Each round hands this on to the next."""

    most_tasks: int | None = None
    """The most tasks in one submission. Slurm counts each task of an array against a limit on submitted jobs."""
    gpu_request: GpuRequest = "gres"


class Refused(UserError):
    def __init__(self, part: str, trains: bool, said: str) -> None:
        keys = (
            "partition, account, qos, gpu_type, gpu_request, cpus, memory_gb, max_minutes and options"
            if trains
            else "cpu_partition (this job needs no GPU), account, cpus, memory_gb and cpu_options"
        )
        self.is_queue_full = _is_queue_full(said)
        self.is_about_gpus = trains and not self.is_queue_full and bool(re.search(r"(?i)gres|gpu", said))
        remedy = f"Check the launcher's {keys}."
        if self.is_queue_full:
            remedy = (
                "A study needs room for three jobs in the queue. Wait for your other jobs to end, "
                "or choose a launcher.qos or launcher.cpu_partition that allows more."
            )
        elif self.is_about_gpus:
            remedy += " Where a job gets whole nodes and must not ask for GPUs, set launcher.gpu_request=none."
        super().__init__(f"Slurm refused the {part} job: {said}\n{remedy}")


def _is_queue_full(said: str) -> bool:
    """Slurm has one sentence for every limit of a QOS, and mostly names the limit before it. Sites add their own."""
    if named := re.findall(r"\b(?:QOS|Assoc|Max)(?:Max|Min|Grp|Submit)\w+", said):
        return any("Submit" in name for name in named)
    return bool(re.search(r"(?i)submi\w* ?(job|limit)|job limit|(too many|max\w*) (\w+ ){0,4}jobs", said))


def initial_rules(launcher: LauncherConfig) -> SiteRules:
    return SiteRules() if launcher.gpu_request == "auto" else SiteRules(gpu_request=launcher.gpu_request)


def fewer_tasks(rules: SiteRules, tasks: int, fewest: int) -> SiteRules | None:
    """Halve the number of `tasks` that the queue had no room for, or return None if there can be no fewer."""
    return dataclasses.replace(rules, most_tasks=min(tasks - 1, math.ceil(tasks / 2))) if tasks > fewest else None


def other_gpu_request(rules: SiteRules, launcher: LauncherConfig) -> SiteRules | None:
    """Try the next way to ask for GPUs. Asking for none is unsafe where Slurm hands them out to other people."""
    if launcher.gpu_request != "auto" or rules.gpu_request == "none":
        return None
    if rules.gpu_request == "gres":
        return dataclasses.replace(rules, gpu_request="gpus-per-node")
    return None if commands.hands_out_gpus() else dataclasses.replace(rules, gpu_request="none")
