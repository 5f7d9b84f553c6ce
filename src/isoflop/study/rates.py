"""The speeds that a study's finished runs show, which are better than any probe's."""

import dataclasses

from isoflop.config.schema import Config
from isoflop.planning.rates import cached_samples
from isoflop.planning.speed import CURVE_OVERHEAD, Rates, Sample, interpolated
from isoflop.planning.tokens import held_out_tokens
from isoflop.study.folder import Study


def measured_rates(config: Config, study: Study) -> list[Rates]:
    """The rates of each device that has finished a run of the study. The device of the latest comes last."""
    scored = (1 + CURVE_OVERHEAD) * held_out_tokens(config, study.manifest)
    finished = sorted(((run, result) for run, _, result in study.states() if result), key=lambda each: each[1].finished)
    devices: dict[str, Rates] = {}
    for run, result in finished:
        if result.loss and result.tokens_per_second and result.seconds["eval"]:
            execution, seconds = result.execution, result.seconds
            rates = devices.pop(execution.device, Rates(device=execution.device, peak_flops=execution.peak_flops))
            samples = {sample.params: sample for sample in rates.samples}
            earlier = samples[run.params].compile_seconds if run.params in samples else 0.0
            samples[run.params] = Sample(
                params=run.params,
                tokens_per_second=result.tokens_per_second / execution.devices,
                scored_per_second=scored / seconds["eval"] / execution.devices,
                setup_seconds=(seconds["setup"] + seconds["checkpoint"]) * execution.devices,
                compile_seconds=max(earlier, seconds["compile"] * execution.devices),
            )
            devices[execution.device] = dataclasses.replace(rates, samples=tuple(samples.values()))
    return list(devices.values())


def rates_so_far(config: Config, study: Study) -> Rates | None:
    """The study's measured rates, extended to larger sizes in proportion to the cached ones."""
    if not (measured := measured_rates(config, study)):
        return None
    own = measured[-1]
    if not (timed := cached_samples(config, study.manifest.vocab_size, own.device)):
        return own
    top = max(own.samples, key=lambda sample: sample.params)
    factor = top.tokens_per_second / interpolated(timed, top.params).tokens_per_second
    larger = (
        dataclasses.replace(sample, tokens_per_second=factor * sample.tokens_per_second)
        for sample in timed
        if sample.params > top.params
    )
    return dataclasses.replace(own, samples=(*own.samples, *larger))
