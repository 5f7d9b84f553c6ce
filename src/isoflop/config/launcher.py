"""The `launcher` section: local workers or Slurm jobs."""

import dataclasses
import re
import shlex
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, model_validator

from isoflop.config.fields import Count, Minutes, NonNegative, OneOrMany, WholeMinutes, WholeSeconds, record

LOCAL_KEYS = (
    *("name", "workers", "gpus_per_job", "large_params"),
    *("retries", "hang_minutes", "on_finish", "wrapper", "python"),
)
RESERVED_SBATCH_OPTIONS = {
    "--partition": "set launcher.partition",
    "--nodes": "set launcher.nodes",
    "--signal": "set launcher.warning_seconds",
    "--test-only": "set launcher.dry_run=true",
    "--wait": "follow the study with `isoflop status --watch`",
    "--clusters": "export SLURM_CLUSTERS",
    "--ntasks-per-gpu": "a job is one task on each node, which starts its own ranks. Set launcher.gpus_per_job",
    **dict.fromkeys(("--array", "--job-name", "--dependency", "--output", "--wrap"), "isoflop sets it"),
}


def _check_sbatch_option(option: str) -> str:
    """Requires an option's long form, which is always one argument, so sbatch cannot mistake part for a script."""
    name = option.partition("=")[0]
    if not re.fullmatch(r"--[a-z][\w-]*", name):
        raise ValueError("write each option in its long form, such as --constraint=a100 or --exclusive")
    if name in RESERVED_SBATCH_OPTIONS:
        raise ValueError(f"leave out {name}: {RESERVED_SBATCH_OPTIONS[name]}")
    return option


def _check_quoting(text: str) -> str:
    shlex.split(text)  # raises ValueError at an open quote
    return text


_Options = Annotated[tuple[Annotated[str, AfterValidator(_check_sbatch_option)], ...], OneOrMany]


@record
class LauncherConfig:
    """Where workers run. No key here changes a loss beyond rounding. The keys from `partition` on need Slurm."""

    name: Literal["local", "slurm"] = "local"
    """Whether workers run on this machine or are submitted to Slurm."""
    workers: Count | None = None
    """The most jobs that train at once. By default there is one for each GPU or CPU core, and no limit on Slurm."""
    gpus_per_job: Count = 1
    """The number of GPUs of one node (on a CPU, of ranks) that train a large job together."""
    large_params: NonNegative | None = None
    """The parameter count from which a job gets several GPUs: by default 100M on GPUs, and 0 on a CPU."""
    retries: NonNegativeInt = 2
    """How often a job is tried again after its worker crashed, hung or timed out without making progress."""
    hang_minutes: Minutes = 20
    """A worker that reports nothing for this long is replaced."""
    on_finish: str | None = None
    """A shell command that runs when the study ends, with `ISOFLOP_STUDY` and `ISOFLOP_EXIT_CODE` set.

    It does not run after a stop by hand.
    """
    wrapper: Annotated[str, AfterValidator(_check_quoting)] | None = None
    """A prefix for each worker's command, such as `apptainer exec --nv image.sif`."""
    python: str | None = None
    """The workers' Python interpreter, as the wrapper sees it. By default it is the one that runs the command."""

    # The rest is for Slurm alone.
    partition: str | None = None
    """The Slurm partition. By default the cluster chooses."""
    account: str | None = None
    """The Slurm account to charge. By default the cluster chooses."""
    qos: str | None = None
    """The Slurm quality of service. By default the cluster chooses."""
    gpu_type: str | None = None
    """The type of GPU to request, as in `--gres=gpu:TYPE:1`. By default any type will do."""
    gpu_request: Literal["auto", "gres", "gpus-per-node", "none"] = "auto"
    """How sbatch requests GPUs. `auto` takes the first way that the cluster accepts, and `none` takes whole nodes."""
    nodes: Count = 1
    """The number of nodes, each with `gpus_per_job` GPUs, that train a large job together."""
    cpus: Count = 4
    """The CPUs to request for each GPU, and for the jobs that tokenize and fit."""
    memory_gb: NonNegative | None = None
    """The host memory to request for each GPU, and for the jobs that tokenize and fit.

    By default it is 16 GB (4 GB for a CPU worker), plus 48 bytes a parameter in training. 0 leaves it to the cluster.
    """
    max_minutes: WholeMinutes | None = None
    """The longest time limit to request. Set it where a QOS allows less than the partition does."""
    warning_seconds: Annotated[WholeSeconds, Field(le=65535)] = 120
    """How long before its time limit a job checkpoints and requeues. At most a quarter of the limit is used."""
    options: _Options = ()
    """Further sbatch options for the training jobs, in their long form."""
    cpu_partition: str | None = None
    """The partition of the jobs that tokenize and fit, which then take no `qos`. By default it is `partition`."""
    cpu_options: _Options = ()
    """Further sbatch options for the jobs that tokenize and fit, in their long form."""
    setup: Annotated[tuple[str, ...], OneOrMany] = ()
    """Bash lines that every job runs first, such as `module load cuda`. A line that fails ends the job."""
    dry_run: bool = False
    """Print the scripts without writing or submitting anything, and without looking at the queue."""
    submit: bool = True
    """Whether to submit the jobs. With `false` the scripts are only written, for you to edit and run."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        """Refuses Slurm keys in a local launch, since forgetting launcher=slurm would train on the login node."""
        for field in dataclasses.fields(self) if self.name == "local" else ():
            if field.name not in LOCAL_KEYS and getattr(self, field.name) != field.default:
                raise ValueError(f"launcher.{field.name} is for Slurm. Add launcher=slurm, or leave it out")
        return self
