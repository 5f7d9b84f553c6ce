"""What the verbs that define a study have in common."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from isoflop.errors import UserError

if TYPE_CHECKING:
    from isoflop.sweep.conclude import SweepResult

Overrides = Annotated[
    list[str] | None, Argument(help="Hydra overrides, such as experiment=gpu_quick.", show_default=False)
]
ConfigDir = Annotated[
    Path | None, Option("--config-dir", "-cd", metavar="DIR", help="Your own experiment/, data/, ... configs.")
]
Cfg = Annotated[str | None, Option("--cfg", "-c", metavar="job", help="Print the composed config and do nothing else.")]
Multirun = Annotated[bool, Option("--multirun", "-m", help="One study for each listed value, as in data=a,b.")]
Detach = Annotated[bool, Option("--detach", help="Go on in the background, with a log in the study.")]


def show_config(
    cfg: str | None, overrides: Sequence[str] | None, config_dir: Path | None, multirun: bool = False
) -> None:
    """Print the composed config and exit, if --cfg was given."""
    if cfg is None:
        return
    if cfg != "job":
        raise UserError(f"--cfg takes `job`, not {cfg!r}.")
    import yaml

    from isoflop.config.fields import to_plain
    from isoflop.search.request import configs_of

    configs = configs_of(overrides or (), config_dir, multirun)
    print(yaml.safe_dump_all(map(to_plain, configs), sort_keys=False, allow_unicode=True), end="")
    raise Exit


def exit_as(results: Sequence["SweepResult"]) -> None:
    raise Exit(max((result.exit_code for result in results), default=0))
