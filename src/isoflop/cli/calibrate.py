from isoflop.cli.hydra_flags import Cfg, ConfigDir, Overrides, show_config
from isoflop.counts import format_count, format_duration
from isoflop.text import table


def command(overrides: Overrides = None, config_dir: ConfigDir = None, cfg: Cfg = None) -> None:
    """Time this device, and cache the rates that `plan` reads.

    Example: isoflop calibrate experiment=h100_1h
    """
    show_config(cfg, overrides, config_dir)
    from isoflop.sweep.calibrate import calibrate

    rates = calibrate(overrides or (), config_dir=config_dir)
    rows = (
        (
            format_count(sample.params),
            format_count(sample.tokens_per_second),
            f"{rates.mfu(sample):.1%}",
            format_duration(sample.setup_seconds + sample.compile_seconds),
        )
        for sample in sorted(rates.samples, key=lambda sample: sample.params)
    )
    print(*table(rows, ("N", "tokens/s", "6ND MFU", "set-up")), sep="\n")
    print(f"On one {rates.device}. `isoflop plan` with the same overrides now gives the time and cost.")
