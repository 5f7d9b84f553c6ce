from isoflop.cli.hydra_flags import Cfg, ConfigDir, Detach, Multirun, Overrides, exit_as, show_config


def command(
    overrides: Overrides = None,
    detach: Detach = False,
    multirun: Multirun = False,
    config_dir: ConfigDir = None,
    cfg: Cfg = None,
) -> None:
    """Prepare, train, fit and report. Run it again to resume or extend.

    Example: isoflop run experiment=h100_1h data=local data.files=corpus/
    """
    show_config(cfg, overrides, config_dir, multirun)
    from isoflop.dispatch.run import run

    exit_as(run(overrides or (), config_dir=config_dir, multirun=multirun, detach=detach))
