"""How results show themselves: at a prompt, in a notebook, as a DataFrame and as JSON."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING, Any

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
        import html

        table = self.to_frame().to_html(max_rows=_SHOWN_ROWS, float_format="{:.4g}".format, na_rep="", index=False)
        warnings = "".join(f"<li>{html.escape(str(warning))}</li>" for warning in self._warnings())
        return f"<p><b>{html.escape(self._headline())}</b></p>{table}<ul>{warnings}</ul>"


def to_json(value: Any) -> str:
    return json.dumps(to_json_data(value), indent=1)


def to_json_data(value: Any) -> Any:
    """Turn records into dicts and tuples into lists, throughout. A number that is not finite becomes None."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if hasattr(value, "tolist"):  # one of NumPy's types
        return to_json_data(value.tolist())
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: to_json_data(item) for key, item in value.items()}
    return list(map(to_json_data, value))


def data_frame(rows: Iterable[Any]) -> "pd.DataFrame":
    """Make a table of dicts or named tuples. A row's `intervals` become the columns NAME_low and NAME_high."""
    import pandas as pd

    flat = []
    for row in rows:
        values = dict(row if isinstance(row, Mapping) else row._asdict())
        intervals, cells = values.pop("intervals", {}), {}
        for name, value in values.items():
            cells[name] = value
            cells |= zip((f"{name}_low", f"{name}_high"), intervals.get(name, ()), strict=False)
        flat.append(cells)
    return pd.DataFrame(flat)
