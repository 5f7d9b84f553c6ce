"""Which losses of two studies can be set side by side: those on the same text, in a unit that both share."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from isoflop.errors import UserError
from isoflop.fitting.sources import RunTable
from isoflop.laws.form import Floats
from isoflop.laws.law import BITS_PER_BYTE, NATS
from isoflop.tables.names import losses

UNITS = {"loss": NATS, "bits_per_byte": BITS_PER_BYTE}


@dataclass(frozen=True)
class Measure:
    name: str
    unit: str
    values: tuple[Floats, Floats]
    """The loss of each row of A's table, and of B's."""


def shared_measures(a: RunTable, b: RunTable, held_out: str | None) -> tuple[Measure, list[Measure], list[str]]:
    """The measure that the verdict rests on, the one for each held-out set if there are several, and warnings."""
    main, sets, warnings = _of_studies(a, b) if a.study and b.study else _of_tables(a, b)
    if held_out:
        named = {measure.name: measure for measure in sets}
        if held_out not in named:
            raise UserError(
                f"A and B do not share a held-out set {held_out!r}. They share: {', '.join(named) or 'none'}."
            )
        main = named[held_out]
    return main, sets if len(sets) > 1 else [], warnings


def _lacks_bits(table: RunTable) -> bool:
    """Tell whether a table is a study's that gives losses but no bits per byte."""
    is_ours = table.study or {"run", "job", "role"} <= set(table.frame)
    return bool(is_ours and np.isnan(table.column("bits_per_byte")).all() and (table.column("loss") > 0).any())


def _check_bits(*tables: RunTable) -> None:
    for table in filter(_lacks_bits, tables):
        raise UserError(
            f"The tokenizer of {table.name} loses text (such as case, spacing or unknown characters), so it has no "
            "bits per byte and cannot be compared with another tokenizer. Use one that gives its text back."
        )


def _of_studies(a: RunTable, b: RunTable) -> tuple[Measure, list[Measure], list[str]]:
    assert a.study and b.study
    sets_a, sets_b = (study.data.held_out for study in (a.study, b.study))
    names_in_b = {text: name for name, text in reversed(list(sets_b.items()))}
    shared = {name: names_in_b[text] for name, text in sets_a.items() if text in names_in_b}
    if not shared:
        raise UserError(
            f"{a.name} and {b.name} were scored on different held-out text, so their losses cannot be compared. "
            "Train them with the same held-out sets, as `isoflop run --multirun data=a,b` does."
        )
    same_tokenizer = a.study.data.tokenizer_id == b.study.data.tokenizer_id
    kind = "loss" if same_tokenizer else "bits_per_byte"
    if not same_tokenizer:
        _check_bits(a, b)
    sets = [
        Measure(
            name,
            UNITS[kind],
            (
                a.column(f"{kind}_{name}" if len(sets_a) > 1 else kind),
                b.column(f"{kind}_{other}" if len(sets_b) > 1 else kind),
            ),
        )
        for name, other in shared.items()
    ]
    warnings = [] if same_tokenizer else ["The tokenizers differ, so losses are compared in bits per byte."]
    if apart := [name for name in sets_a if name not in shared] + [
        n for n in sets_b if sets_b[n] not in sets_a.values()
    ]:
        warnings.append(f"Left out, since only one study was scored on that text: {', '.join(dict.fromkeys(apart))}.")
    if len(sets) == 1 or next(iter(sets_a.values())) == next(iter(sets_b.values())):
        return sets[0], sets, warnings
    # Each study's loss is on its first set. Where those differ, taking either would favour its owner.
    mean_a, mean_b = (np.mean([measure.values[side] for measure in sets], axis=0) for side in (0, 1))
    return Measure(f"the mean of {', '.join(shared)}", UNITS[kind], (mean_a, mean_b)), sets, warnings


def _of_tables(a: RunTable, b: RunTable) -> tuple[Measure, list[Measure], list[str]]:
    kind, warnings = "loss", ["A table does not name its held-out text or tokenizer. Both must be the same in A and B."]
    if _lacks_bits(a) != _lacks_bits(b):
        _check_bits(a, b)
    # Loss over bits per byte is ln 2 × bytes per token, which one tokenizer on one text fixes.
    one, other = (pd.Series(table.column("loss") / table.column("bits_per_byte")).median() for table in (a, b))
    if abs(one / other - 1) > 2e-3:
        kind = "bits_per_byte"
        warnings = ["Bytes per token differ, so losses are compared in bits per byte. The text must be the same."]
    names = [table.columns.get("loss", "loss") for table in (a, b)]
    in_bits = [name == table.columns.get("bits_per_byte") for name, table in zip(names, (a, b), strict=True)]
    if kind == "loss" and names[0] != names[1]:
        warnings.append(f"A's loss is {names[0]!r} and B's is {names[1]!r}. They must measure the same thing.")
    both = [column for column in a.frame.columns if column in b.frame and column.startswith(f"{kind}_")]
    sets = [
        Measure(column.removeprefix(f"{kind}_"), UNITS[kind], (a.column(column), b.column(column)))
        for column in (losses(both) if kind == "loss" else both)
    ]
    unit = UNITS["bits_per_byte" if all(in_bits) else kind]
    return Measure(names[0] if kind == "loss" else kind, unit, (a.column(kind), b.column(kind))), sets, warnings
