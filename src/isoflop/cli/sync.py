import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option


def command(
    study: Annotated[Path, Argument(help="The study's folder.", show_default=False)],
    watch: Annotated[bool, Option("--watch", help="Keep W&B live until the study stops running.")] = False,
    entity: Annotated[str | None, Option(help="A W&B team or user, in place of the study's wandb.entity.")] = None,
    project: Annotated[str | None, Option(help="A W&B project, in place of the study's wandb.project.")] = None,
) -> None:
    """Bring W&B up to date from the study's folder: online if you are logged in, else offline. Safe to repeat.

    Example: isoflop sync studies/demo --watch
    """
    from isoflop.dispatch.status import is_active
    from isoflop.tracking.sync import sync

    def say(text: str) -> None:
        print(text, file=sys.stderr, flush=True)

    report = sync(study, watch=watch, is_active=is_active, entity=entity, project=project, say=say)
    if report.problem:
        say(str(report))
        raise Exit(1)
    print(report)
