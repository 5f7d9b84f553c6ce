from typing import Annotated

from typer import Option

from isoflop.cli.hydra_flags import Cfg, ConfigDir, Detach, Multirun, Overrides, exit_as, show_config


def command(
    overrides: Overrides = None,
    plan: Annotated[bool, Option("--plan", help="Print the likely cost and do nothing else.")] = False,
    detach: Detach = False,
    multirun: Multirun = False,
    config_dir: ConfigDir = None,
    cfg: Cfg = None,
) -> None:
    """Find learning rate, batch and weight decay rules for this data, and write a recipe that `run` takes.

    Give it the overrides of the sweep that you mean to run. Run it again to resume.

    Example: isoflop tune experiment=h100_1h data=local data.files=corpus/
    """
    show_config(cfg, overrides, config_dir, multirun)
    from isoflop.dispatch.run import tune
    from isoflop.planning.plan_text import cost_lines
    from isoflop.search.tune import tune_requests
    from isoflop.sweep.plan import plan_all

    if not plan:
        exit_as(tune(overrides or (), config_dir=config_dir, multirun=multirun, detach=detach))
    for planned in plan_all(tune_requests(overrides or (), config_dir, multirun)):
        print("\n".join(cost_lines(planned)))
