"""The cache of measured rates: what `calibrate` timed, and what finished runs showed."""

import dataclasses
import json
import socket
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from isoflop.config.fields import from_plain, record, to_plain
from isoflop.config.schema import Config
from isoflop.counts import format_flops, parse_count
from isoflop.errors import UserError
from isoflop.files import digest, write_atomic
from isoflop.laws.gpus import Gpu, gpu_matching, gpu_named
from isoflop.planning.speed import Rates, Sample

LEAST_RATE = 1e9
"""A smaller number is the name of a card, such as 4090."""


@record
class _Entry:
    rates: Rates
    hosts: tuple[str, ...] = ()
    """The machines that have this device. `plan` cannot ask torch which one it is on."""
    slowed: bool = False
    """Whether it was timed after a part of the fast path had failed, which may since have been mended."""


def _folder(config: Config, vocab_size: int) -> Path:
    """Rates hold for one model family, batch rule, optimizer and way of taking steps."""
    train, recipe = config.train, config.recipe
    steps = [train.device, train.compile, train.cuda_graph, train.micro_batch, config.launcher.gpus_per_job]
    family = [to_plain(config.model) | {"name": None}, vocab_size, to_plain(recipe.batch_size), recipe.precision]
    family += [recipe.optimizer] * (recipe.optimizer != "adamw")
    return Path(config.cache_dir, "rates", digest([steps, family]))


def _entries(folder: Path) -> list[_Entry]:
    """Read the cached entries, newest first."""
    entries = []
    for file in sorted(folder.glob("*.json"), key=lambda file: -file.stat().st_mtime):
        with suppress(ValueError):  # a damaged one is timed again
            entries.append(from_plain(_Entry, json.loads(file.read_bytes())))
    return entries


def _named(config: Config) -> Rates | None:
    """Assume rates for the GPU that `sweep.gpu` or `launcher.gpu_type` names: a login node has none to time."""
    if config.train.device != "cuda":
        return None
    if name := config.sweep.gpu:
        with suppress(UserError):
            if (rate := parse_count(name)) >= LEAST_RATE:
                return Rates(device=f"GPU of {format_flops(rate)} FLOP/s", peak_flops=rate, sustained=True)
        return _assumed(config, gpu_named(name, "sweep.gpu="))
    try:
        gpu = gpu_named(config.launcher.gpu_type or "")
    except UserError:
        return None
    return _assumed(config, gpu)


def _assumed(config: Config, gpu: Gpu) -> Rates:
    if config.recipe.precision == "bf16" and not gpu.bf16:
        raise UserError(f"The {gpu.name} has no native bf16. Use a newer GPU, or add recipe.precision=fp32.")
    peak_flops = gpu.peak_flops if config.recipe.precision == "bf16" else gpu.fp32_flops
    return Rates(
        device=gpu.name,
        peak_flops=peak_flops,
        memory_bytes=gpu.memory_bytes,
        bandwidth=gpu.bandwidth,
        may_compile=bool(config.train.compile),
    )


def _local(config: Config, vocab_size: int) -> _Entry | None:
    entries, here = _entries(_folder(config, vocab_size)), socket.gethostname()
    return next((entry for entry in entries if config.launcher.name == "slurm" or here in entry.hosts), None)


def known_rates(config: Config, vocab_size: int) -> Rates | None:
    """The rates of the GPU that the config names, measured if possible, or else those timed on this machine."""
    if named := _named(config):
        measured = (entry.rates for entry in _entries(_folder(config, vocab_size)) if not entry.slowed)
        return next((r for r in measured if (gpu := gpu_matching(r.device)) and gpu.name == named.device), named)
    return entry.rates if (entry := _local(config, vocab_size)) else None


def is_timed(config: Config, vocab_size: int, card: str | None) -> bool:
    """Whether this machine's latest rates are those of its `card`, or its CPU, with nothing left out of the step."""
    entry = _local(config, vocab_size)
    return entry is not None and not entry.slowed and card in (None, entry.rates.device)


def cache_rates(config: Config, vocab_size: int, measured: Iterable[Rates], here: bool, slowed: bool = False) -> None:
    """Merge `measured` into the cache. A size that is timed again takes its new rates."""
    folder = _folder(config, vocab_size)
    for rates in measured:
        alike = (entry for entry in _entries(folder) if (entry.rates.device, entry.slowed) == (rates.device, slowed))
        old = next(alike, _Entry(rates=rates))
        merged = dataclasses.replace(
            rates,
            memory_bytes=rates.memory_bytes or old.rates.memory_bytes,
            launch_seconds=rates.launch_seconds or old.rates.launch_seconds,
            samples=tuple({sample.params: sample for sample in (*old.rates.samples, *rates.samples)}.values()),
        )
        hosts = tuple(sorted({*old.hosts, *([socket.gethostname()] if here else [])}))
        entry = _Entry(rates=merged, hosts=hosts, slowed=slowed)
        write_atomic(folder / f"{digest(rates.device)}.json", json.dumps(to_plain(entry)))


def cached_samples(config: Config, vocab_size: int, device: str) -> tuple[Sample, ...]:
    entries = _entries(_folder(config, vocab_size))
    return next((entry.rates.samples for entry in entries if entry.rates.device == device), ())
