from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def command(
    study: Annotated[Path, Argument(help="The study's folder.", show_default=False)],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the model.", show_default=False)],
    run: Annotated[str | None, Option(metavar="ID", help="From runs.csv. By default, the lowest loss.")] = None,
) -> None:
    """Save a run's weights and tokenizer for AutoModelForCausalLM.

    Example: isoflop export studies/demo --out models/demo
    """
    from isoflop.training.export import export

    chosen = export(study, out, run).run
    print(f"Wrote run {chosen.id} ({chosen.name}) to {out}.")
