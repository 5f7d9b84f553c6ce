from pathlib import Path
from typing import Annotated

from typer import Argument, Exit


def command(study: Annotated[Path, Argument(help="The study's folder.", show_default=False)]) -> None:
    """Checkpoint and stop, here or on Slurm.

    Example: isoflop stop studies/demo
    """
    from isoflop.dispatch.status import stop

    if not stop(study):
        print("Some workers have not ended yet. They will at their next step; `isoflop status` shows them.")
        raise Exit(1)
    print("The study is not running. Type its command again to go on.")
