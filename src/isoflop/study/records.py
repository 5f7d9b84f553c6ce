"""What a study stores. A field added here needs a default, so that every stored study still opens."""

from dataclasses import field
from typing import Any, Literal

from isoflop.config.fields import record
from isoflop.config.model import ModelConfig
from isoflop.config.recipe import RecipeConfig
from isoflop.data.manifest import Manifest
from isoflop.planning.runs import Run
from isoflop.study.fallbacks import Fallback

FORMAT = 2
"""Format 2 adds fields to the manifest and to results, which a reader of format 1 would take for damage."""

Status = Literal["queued", "running", "done", "diverged", "failed"]
Phase = Literal["setup", "compile", "train", "eval", "checkpoint"]
PHASES: tuple[Phase, ...] = ("setup", "compile", "train", "eval", "checkpoint")


@record
class Identity:
    """The contents of study.json, which is written once: what all of a study's runs have in common."""

    format: int
    name: str
    uid: str
    created: str
    manifest: Manifest
    model: ModelConfig
    recipe: RecipeConfig


@record
class Round:
    """Runs that were decided together, and why. Recorded before any of them starts."""

    plan: str
    """The id of the request that the round serves. Unfinished runs of a request that was since changed are dropped."""
    reasons: tuple[str, ...]
    runs: tuple[Run, ...]
    expected: tuple[Run, ...] = ()
    """The runs that later rounds are likely to train, for estimating the time left."""
    notes: dict[str, Any] = field(default_factory=dict)
    """Whatever the strategy needs to decide later rounds in the same way after a restart."""


@record
class Point:
    """A point of a training curve: means over the steps since the point before."""

    step: int
    tokens: int
    loss: float
    grad_norm: float
    lr: float
    tokens_per_second: float | None = None
    mfu: float | None = None
    validation_loss: float | None = None
    """The loss on a fixed part of the first held-out set or, at a run's last step, on all of it."""
    balance_loss: float | None = None
    expert_load: float | None = None
    """The busiest expert's share of tokens over an even share, in the least even layer."""


@record
class Execution:
    """Where and how a run's last steps were taken."""

    device: str
    devices: int = 1
    peak_flops: float
    """The peak FLOP/s of one device."""
    peak_measured: bool = True
    """True where the peak is a timed matrix product, not the maker's figure."""
    compiled: bool = False
    cuda_graph: bool = False
    fallbacks: tuple[Fallback, ...] = ()
    """The parts of the fast path that had failed on this device, and were left out of the step."""
    micro_batch: int = 1
    peak_memory_bytes: int = 0
    versions: dict[str, str] = field(default_factory=dict)


@record
class Result:
    status: Literal["done", "diverged"]
    reason: str | None = None
    """Why the run counts as diverged."""
    losses: dict[str, float] = field(default_factory=dict)
    """Nats per token on each held-out set."""
    bits_per_byte: dict[str, float] = field(default_factory=dict)
    tokens_per_second: float | None = None
    """The steady-state speed over all steps, without start-up, compilation, evaluation and checkpoints."""
    mfu: float | None = None
    own_steps: int
    """The steps taken for this run and not for a shorter one before it."""
    seconds: dict[Phase, float]
    """The wall time that went with `own_steps`."""
    execution: Execution
    finished: str

    @property
    def loss(self) -> float | None:
        return next(iter(self.losses.values()), None)


@record
class Progress:
    """A job in training, rewritten every few seconds."""

    run: str
    """The id of the run that the job is training towards."""
    step: int
    curve: tuple[Point, ...]


@record
class Failure:
    message: str
    log_tail: str = ""
