"""What a set of runs can identify. Each `why_` function returns a reason to refuse, or None."""

import numpy as np

from isoflop.fitting.runs import Runs, combined, levels
from isoflop.laws.form import Floats, Form

LEAST_EXPONENT, GREATEST_EXPONENT = 0.005, 3.0


def unexplained(values: Floats, *others: Floats) -> float:
    """The standard deviation of log(values) that no power law in the others accounts for."""
    design = np.column_stack([np.ones(len(values)), *map(np.log, others)])
    return float(np.std(np.log(values) - design @ np.linalg.lstsq(design, np.log(values))[0]))


def shows_expert_gain(runs: Runs) -> bool:
    return bool(np.ptp(runs.expansion) > 0) and unexplained(runs.expansion, runs.params) > 0.15


def on_one_line(runs: Runs) -> bool:
    return unexplained(runs.tokens, runs.params) < 0.05


def why_unfit(runs: Runs, constants: int) -> str | None:
    """Say why these runs cannot fix so many constants of a law in N and D, if they cannot."""
    for name, values, lost in (("Tokens", runs.tokens, "B and beta"), ("Parameters", runs.params, "A and alpha")):
        if (spread := values.max() / values.min()) < 1.5:
            return f"{name} vary by only {spread - 1:.1%}, so {lost} cannot be fitted. Add runs with other amounts."
        if levels(values).max() < 2:
            return f"{name} take only two values, so {lost} cannot be fitted. Add runs at a third."
    if on_one_line(runs):
        return (
            "Tokens follow from parameters in these runs (one budget, or one number of tokens per parameter), so the "
            "effects of the two cannot be told apart. Add runs at another budget or ratio."
        )
    return why_too_few(runs, constants)


def why_too_few(runs: Runs, constants: int) -> str | None:
    points = combined(*map(levels, runs.arguments)).max() + 1
    return f"{points} distinct runs are too few for {constants} constants. Add runs." if points <= constants else None


def why_degenerate(form: Form, runs: Runs, names: tuple[str, ...] = ("params", "tokens")) -> str | None:
    """Say which variable was not measured, if one does less than the noise or its exponent ran to a bound."""
    # A Huber fit passes through about as many runs as it has constants, so those say nothing of the noise.
    noise = np.median(np.sort(np.abs(form.loss(*runs.arguments) - runs.loss))[min(5, len(runs) - 1) :])
    of_size, of_data = form.loss(runs.params, np.median(runs.tokens)), form.loss(np.median(runs.params), runs.tokens)
    for name, effect in (("params", of_size), ("tokens", of_data)):
        bounded = not 1.01 * LEAST_EXPONENT < form.exponents[name] < 0.99 * GREATEST_EXPONENT
        if name in names and (bounded or np.ptp(effect) < max(4 * noise, 1e-4 * runs.loss.min())):
            return (
                f"The loss does not fall with {name} as a power law would, or by less than its noise. Check that the "
                f"columns are the right ones, or add runs over a wider range of {name}."
            )
    return None
