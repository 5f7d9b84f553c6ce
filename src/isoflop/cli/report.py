from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument

from isoflop.cli.fit import print_reading
from isoflop.errors import UserError


def command(
    folder: Annotated[Path, Argument(help="A study, or a folder that `fit --out` wrote.", show_default=False)],
) -> None:
    """Write report.html, one page that needs no network, and its figures as PNG and PDF.

    Example: isoflop report studies/demo
    """
    from isoflop.fitting.fit_file import read_fit
    from isoflop.reporting.report import report

    page = report(folder)
    with suppress(UserError):  # a study may have no fit yet
        print_reading(read_fit(page.parent).reading)
    print(f"Wrote {page}, and its figures in {page.parent / 'figures'}")
