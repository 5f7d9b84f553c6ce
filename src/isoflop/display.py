"""How the results of the Python API show themselves at a prompt and in a notebook."""

import html
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING

from isoflop.text import printable

if TYPE_CHECKING:
    import pandas as pd

_SHOWN_ROWS = 30


class Displayed(ABC):
    """A result with a one-line repr, and a table in Jupyter. A dataclass needs `repr=False` to inherit the repr."""

    @abstractmethod
    def _headline(self) -> str:
        """The result in one sentence."""

    @abstractmethod
    def to_frame(self) -> "pd.DataFrame":
        """The result as a table."""

    def _warnings(self) -> Iterable[object]:
        return getattr(self, "warnings", ())

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {printable(self._headline())}>"

    def _repr_html_(self) -> str:
        table = self.to_frame().to_html(max_rows=_SHOWN_ROWS, float_format="{:.4g}".format, na_rep="", index=False)
        warnings = "".join(f"<li>{html.escape(str(warning))}</li>" for warning in self._warnings())
        return f"<p><b>{html.escape(self._headline())}</b></p>{table}<ul>{warnings}</ul>"
