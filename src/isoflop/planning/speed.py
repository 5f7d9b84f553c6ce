"""How long runs take: from rates measured on a device or, failing that, assumed from a GPU's peak."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from isoflop.config.fields import record, to_plain
from isoflop.display import Displayed
from isoflop.planning.runs import Run, by_job, own_steps
from isoflop.planning.shapes import Shape
from isoflop.text import plural

if TYPE_CHECKING:
    import pandas as pd

# These three are assumed of a GPU. They decide what is compiled, and estimate times where none was measured.
COMPILE_SECONDS = 15.0
LAUNCH_SECONDS = 10.0
EAGER_SLOWDOWN = 2.5

H100_FLOPS_PER_BYTE = 295
CURVE_OVERHEAD = 0.25
"""A run's validation curve adds this share to the cost of its final evaluation."""


@record
class Sample:
    """One size, timed on one device."""

    params: int
    tokens_per_second: float
    scored_per_second: float
    setup_seconds: float
    compile_seconds: float


@record
class Rates(Displayed):
    """How fast one device trains each size. `isoflop.calibrate` returns it."""

    device: str
    peak_flops: float
    memory_bytes: float | None = None
    bandwidth: float | None = None
    launch_seconds: float | None = None
    samples: tuple[Sample, ...] = ()
    """The sizes that were timed. Without any, speeds are assumed from `peak_flops`."""
    may_compile: bool = True
    sustained: bool = False
    """`peak_flops` is a rate that the user gave, which every size is taken to reach in 6ND."""

    __repr__ = Displayed.__repr__  # or `record` would write one that lists every field

    def mfu(self, sample: Sample) -> float:
        """The share of the device's peak that a size reaches, counted as 6ND."""
        return 6 * sample.params * sample.tokens_per_second / self.peak_flops

    def _headline(self) -> str:
        return f"{plural(len(self.samples), 'size')} timed on one {self.device}"

    def to_frame(self) -> "pd.DataFrame":
        """One row for each size that was timed."""
        import pandas as pd

        samples = sorted(self.samples, key=lambda sample: sample.params)
        return pd.DataFrame([to_plain(sample) | {"mfu_6nd": self.mfu(sample)} for sample in samples])


def _assumed_speed(shape: Shape, peak_flops: float, bandwidth: float | None = None) -> float:
    """Estimate the tokens a second of a compiled step.

    A narrow model is bound by memory traffic, which grows with width and not its square. On an H100 the line passes
    near published figures: 11% MFU at width 256, 24% at 512 and 41% at 768.
    """
    memory_bound = shape.width / 2000 * (H100_FLOPS_PER_BYTE * bandwidth if bandwidth else peak_flops)
    return min(0.45 * peak_flops, memory_bound) / shape.flops_per_token


def repays_compiling(runs: Sequence[Run], peak_flops: float) -> bool:
    """Whether the runs of one job are long enough that compiling saves time."""
    tokens = sum(own_steps(runs).values()) * runs[0].hyper.batch_size
    return tokens / _assumed_speed(runs[0].shape, peak_flops) * (EAGER_SLOWDOWN - 1) > COMPILE_SECONDS


def _assumed(job: Sequence[Run], rates: Rates) -> Sample:
    compiled = rates.may_compile and repays_compiling(job, rates.peak_flops)
    speed = _assumed_speed(job[0].shape, rates.peak_flops, rates.bandwidth)
    if rates.sustained:
        compiled, speed = True, rates.peak_flops / (6 * job[0].params)
    return Sample(
        params=job[0].params,
        tokens_per_second=speed if compiled else speed / EAGER_SLOWDOWN,
        scored_per_second=3 * speed / EAGER_SLOWDOWN,
        setup_seconds=1.0,
        compile_seconds=COMPILE_SECONDS * compiled,
    )


def interpolated(samples: Sequence[Sample], params: int) -> Sample:
    """Interpolate the timed sizes on log axes. Above them FLOP/s stays the same, and below them tokens/s."""
    samples = sorted(samples, key=lambda sample: sample.params)
    sizes = np.log([sample.params for sample in samples])
    larger = max(1.0, params / samples[-1].params)

    def at(name: str) -> float:
        values = np.log([max(getattr(sample, name), 1e-6) for sample in samples])
        return math.exp(np.interp(math.log(params), sizes, values))

    return Sample(
        params=params,
        tokens_per_second=at("tokens_per_second") / larger,
        scored_per_second=at("scored_per_second") / larger,
        setup_seconds=at("setup_seconds"),
        compile_seconds=at("compile_seconds"),
    )


def run_seconds(runs: Sequence[Run], rates: Rates, held_out_tokens: float) -> dict[str, float]:
    """Estimate each run's device-seconds, with shared steps and compilation counted once and no worker's launch."""
    steps, seconds = own_steps(runs), {}
    for job in by_job(runs).values():
        sample = interpolated(rates.samples, job[0].params) if rates.samples else _assumed(job, rates)
        for run in job:
            seconds[run.id] = (
                steps[run.id] * run.hyper.batch_size / sample.tokens_per_second
                + (1 + CURVE_OVERHEAD) * held_out_tokens / sample.scored_per_second
                + sample.setup_seconds
                + sample.compile_seconds * (run is job[0])
            )
    return seconds
