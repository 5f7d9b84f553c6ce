"""A plan, for people and as JSON."""

import math
from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from isoflop.counts import format_count, format_duration, format_flops
from isoflop.planning.footprint import CPU_MEMORY_BYTES, even_pieces, memory_bytes, micro_batch_limit
from isoflop.planning.runs import Run, by_job
from isoflop.planning.shapes import transformers_config
from isoflop.reporting.terminal import table
from isoflop.search.budgets import hours_to_fill
from isoflop.sweep.plan import Plan

SHOWN_RUNS = 100
USUAL_GPU_BYTES = 80e9


def _size(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"


def _dollars(plan: Plan) -> float | None:
    price = plan.config.sweep.price
    return price * plan.device_seconds / 3600 if price and plan.device_seconds is not None else None


def _distance(plan: Plan) -> float | None:
    sweep = plan.config.sweep
    return sweep.target and sweep.target / max(sweep.budgets)


def opening_lines(plan: Plan) -> Iterator[str]:
    """The cost first, then the warnings."""
    config, budgets = plan.config, sorted(set(plan.config.sweep.budgets))
    span = " to ".join(format_flops(budget) for budget in sorted({budgets[0], budgets[-1]}))
    done = f", {len(plan.runs) - len(plan.missing)} of them finished" if len(plan.missing) < len(plan.runs) else ""
    about = "about " if config.sweep.adaptive else ""
    yield (
        f"{config.name}: {about}{len(plan.runs)} runs in {len(by_job(plan.runs))} jobs over {len(budgets)} "
        f"budget{'s' * (len(budgets) > 1)} ({span} FLOPs){done}."
    )
    if plan.missing:
        yield f"To train: {about}{format_flops(plan.flops)} FLOPs, with shared steps counted once."
    yield from time_lines(plan)
    if (distance := _distance(plan)) and config.sweep.target:
        target = format_flops(config.sweep.target)
        yield f"The target, {target} FLOPs, is {format_count(distance, 2)} times the top budget."
    yield from (f"Warning: {warning}" for warning in plan.warnings)


def time_lines(plan: Plan) -> Iterator[str]:
    if plan.missing and plan.rates and plan.device_seconds is not None:
        assumed = "as given" if plan.rates.sustained else "assumed"
        basis = "measured" if plan.rates.samples else f"{assumed}, not measured: `isoflop calibrate` times it"
        spread = f", or {format_duration(plan.wall_seconds or 0)} on {plan.workers}" * (plan.workers > 1)
        price = f", ${dollars:,.2f}" if (dollars := _dollars(plan)) is not None else ""
        alone = f"{format_duration(plan.device_seconds)} on one {plan.rates.device}"
        yield f"Time: about {alone}{spread}{price} (rates {basis})."


def _largest(plan: Plan) -> tuple[Run, float, int | None]:
    """The run that needs most memory, the device's, and its accumulation steps there, or None if it cannot fit."""
    config, run = plan.config, max(plan.runs, key=lambda run: memory_bytes(run, run.sequences))
    on_gpu = (plan.rates and plan.rates.memory_bytes) or USUAL_GPU_BYTES
    device_bytes = on_gpu if config.train.device == "cuda" else CPU_MEMORY_BYTES
    if config.train.device == "cuda" and memory_bytes(run, 1) > device_bytes:
        return run, device_bytes, None
    most = min(run.sequences, config.train.micro_batch or micro_batch_limit(run, device_bytes))
    while config.train.device == "cuda" and memory_bytes(run, most) > device_bytes:
        most //= 2  # as a worker does when it runs out
    return run, device_bytes, math.ceil(run.sequences / even_pieces(run.sequences, most))


def _memory(plan: Plan) -> str:
    run, device_bytes, steps = _largest(plan)
    model = f"the largest model, {run.shape.label},"
    if steps is None:
        return f"{model} needs {_size(memory_bytes(run, 1))}, and does not fit in {device_bytes / 1e9:.0f} GB"
    accumulation = f"{steps} accumulation steps" if steps > 1 else "no accumulation"
    if plan.config.train.device == "cpu":
        return f"{model} takes {_size(memory_bytes(run, math.ceil(run.sequences / steps)))} with {accumulation}"
    return f"{model} fits in {device_bytes / 1e9:.0f} GB with {accumulation}"


def _row(run: Run) -> list[str]:
    return [
        format_flops(run.budget),
        run.shape.label,
        format_count(run.params),
        format_count(run.tokens),
        f"{run.tokens / run.params:.3g}",
        f"{run.steps:,}",
        f"{run.hyper.batch_size:,}",
        f"{run.hyper.lr:.2g}",
        f"{run.shape.params_head / run.params:.0%}",
    ]


def render(plan: Plan) -> RenderableType:
    config = plan.config
    distinct = list({(run.budget, run.shape): run for run in plan.runs}.values())
    rows = table(("budget", "shape", "N", "D", "D/N", "steps", "batch", "lr", "head"), map(_row, distinct[:SHOWN_RUNS]))
    lines = [f"... and {len(distinct) - SHOWN_RUNS} more: --json lists all."] * (len(distinct) > SHOWN_RUNS)
    if len(distinct) < len(plan.runs):
        lines.append(
            f"Each is trained {len(plan.runs) // len(distinct)} times, for the seeds and amounts of unique data."
        )
    lines.append("")
    for source in plan.data.sources:
        epochs = plan.epochs[source.name]
        read = (
            "its size is unknown"
            if epochs is None
            else f"about {format_count(source.tokens or 0)} tokens of distinct text, {epochs:.2g} epochs at most"
        )
        lines.append(f"Data: {source.name}, {source.weight:.0%} of the mix; {read}.")
    lines += [
        f"Model: {config.model.architecture}, context {config.model.seq_len}, vocabulary {plan.data.vocab_size:,} "
        f"({config.data.tokenizer}), {config.recipe.precision} on {config.train.device}, "
        f"{config.recipe.schedule} schedule.",
        f"Memory: {_memory(plan)}.",
        f"Disk: {_size(plan.disk_bytes)} in {config.dir}, "
        f"and {_size(plan.token_bytes)} of tokens in {config.cache_dir}.",
        *["Sizes are adaptive: the losses decide which of these, or of their neighbours, are trained."]
        * config.sweep.adaptive,
        "",
        *opening_lines(plan),
    ]
    if plan.missing and (hours := hours_to_fill(config)) and not (plan.rates and plan.rates.samples):
        lines.append(f"`isoflop run` times the device, and scales the budgets to fill {format_duration(3600 * hours)}.")
    if plan.rates is None and plan.missing:
        named = ", or name a GPU, as in sweep.gpu=h100" * (config.train.device == "cuda")
        lines.append(f"For the time and cost, run `isoflop calibrate` with the same overrides{named}.")
    return Group(rows, Text("\n".join(lines)))


def document(plan: Plan) -> dict[str, Any]:
    seconds, missing = plan.device_seconds, {run.id for run in plan.missing}
    return {
        "name": plan.config.name,
        "dir": plan.config.dir,
        "budgets": sorted(set(plan.config.sweep.budgets)),
        "adaptive": plan.config.sweep.adaptive,
        "runs": [
            {
                "run": run.id,
                "job": run.job,
                "budget": run.budget,
                "params": run.params,
                "tokens": run.tokens,
                "steps": run.steps,
                "batch_size": run.hyper.batch_size,
                "seq_len": run.shape.seq_len,
                "lr": run.hyper.lr,
                "warmup_steps": run.hyper.warmup_steps,
                "beta2": run.hyper.beta2,
                "seed": run.seed,
                "unique_tokens": run.unique_tokens,
                "finished": run.id not in missing,
                "model_config": transformers_config(run.shape),
            }
            for run in plan.runs
        ],
        "flops": plan.flops,
        "epochs": plan.epochs,
        "memory_bytes": plan.memory_bytes,
        "accumulation_steps": _largest(plan)[2],
        "disk_bytes": plan.disk_bytes,
        "token_bytes": plan.token_bytes,
        "device": plan.rates and plan.rates.device,
        "rates_measured": bool(plan.rates and plan.rates.samples),
        "gpu_hours": None if seconds is None else seconds / 3600,
        "seconds": plan.wall_seconds,
        "dollars": _dollars(plan),
        "target_distance": _distance(plan),
        "warnings": plan.warnings,
    }
