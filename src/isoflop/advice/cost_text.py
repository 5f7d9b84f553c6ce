"""The text that `isoflop cost` prints, parts of which `advise` prints too."""

import math
from collections.abc import Iterator, Sequence

from isoflop.advice.cost import Cost
from isoflop.advice.digits import Digits
from isoflop.counts import format_duration
from isoflop.text import bullets, paragraphs, plural, table, wrap

Row = Sequence[str]


def _scaled(value: float, units: Sequence[str], digits: Digits) -> str:
    power = min(max(int(math.log10(value) // 3), 0), len(units) - 1)
    return f"{digits.count(value / 1000**power)} {units[power]}"


def cost_rows(cost: Cost, digits: Digits) -> Iterator[Row]:
    time = (
        format_duration(cost.seconds)
        if cost.days < (1000 if digits.reliable else 1)
        else f"{digits.count(cost.days)} days"
    )
    yield "time", f"{time if cost.seconds >= 1 else 'under 1 s'} on {plural(cost.gpus, 'GPU')}"
    yield "GPU-hours", digits.count(cost.gpu_hours)
    if cost.dollars is not None:
        yield "dollars", f"${cost.dollars:.2f}" if cost.dollars < 10 else f"${digits.count(cost.dollars)}"
    if cost.kilowatt_hours is not None:
        yield "energy", _scaled(1000 * cost.kilowatt_hours, ("Wh", "kWh", "MWh", "GWh", "TWh"), digits)
    if cost.training_bytes and cost.serving_bytes:
        units = ("bytes", "kB", "MB", "GB", "TB", "PB")
        training, serving = (_scaled(size, units, digits) for size in (cost.training_bytes, cost.serving_bytes))
        spread = f" (at least {cost.min_gpus:,} GPUs)" if cost.min_gpus and cost.min_gpus > 1 else ""
        yield "memory", f"{training} to train{spread}, {serving} to serve"


def cost_text(cost: Cost) -> str:
    digits = Digits()
    rows: list[Row] = [("compute", f"{digits.flops(cost.flops)} FLOPs")]
    if cost.params and cost.tokens:
        rows = [("parameters", digits.count(cost.params)), ("tokens", digits.count(cost.tokens)), *rows]
    warnings = (line for warning in cost.warnings for line in wrap(f"Warning: {warning}"))
    body = table([*rows, *cost_rows(cost, digits)], title="Cost")
    return paragraphs(warnings, body, bullets("Assuming", cost.assumptions))
