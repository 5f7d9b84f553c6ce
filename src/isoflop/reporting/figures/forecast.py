"""The forecast against compute: the best size, its tokens and its loss, and how the forecast fared when tested."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from isoflop.counts import format_count
from isoflop.fitting.result import APPROACHES
from isoflop.laws.allocation import ratio_rule
from isoflop.laws.form import Z95, Floats, floats
from isoflop.laws.uncertainty import LossTest
from isoflop.reporting.contents import Contents
from isoflop.reporting.figures import style

_LINES = {
    "envelope": (style.GREEN, (0, (1, 1.2))),
    "isoflop": (style.VERMILION, (0, (5, 1.5, 1, 1.5))),
    "parametric": (style.PURPLE, (0, (8, 2))),
}
_MOST_TESTED = 24
_CHECK: dict[str, Any] = {"marker": "D", "ms": 6.5, "ls": "", "mec": style.INK, "mfc": style.ORANGE, "zorder": 6}


def optimal_params(contents: Contents) -> Figure | None:
    return _allocation(contents, "params", "Best size, N*")


def optimal_tokens(contents: Contents) -> Figure | None:
    return _allocation(contents, "tokens", "Its training tokens, D*")


def _allocation(contents: Contents, name: str, label: str) -> Figure | None:
    fit = contents.fit
    parts = {key: part for key, part in fit.approaches.items() if key in _LINES} if fit else {}
    if not (parts or contents.law):
        return None

    def shown(flops: Any, params: Any) -> Floats:
        return floats(params) if name == "params" else floats(flops) / 6 / floats(params)

    figure, axes = style.panel(style.FLOPS, label)
    ends = _compute_axis(axes, contents)
    drawn = [*_forecast(axes, contents, name)] if contents.law else []
    for key, part in parts.items():
        colour, dashes = _LINES[key]
        line = shown(ends, part.coefficient * ends**part.a)
        exponent = f"a = {part.a:.2f}" if name == "params" else f"b = {part.b:.2f}"
        axes.plot(ends, line, color=colour, ls=dashes, lw=1.5, label=f"{APPROACHES[key]}, {exponent}")
        drawn += [*line]
    rule = shown(ends, [ratio_rule(flops, 20)[0] for flops in ends])
    axes.plot(ends, rule, color=style.GREY, lw=1, label="20 tokens per parameter")
    if found := [one for series in contents.curves[:1] for one in series.profiles if one.bracketed]:
        budgets, values = floats([one.budget for one in found]), floats([getattr(one, name) for one in found])
        reach = np.exp([Z95 * min(one.log_sd or 0, 10) for one in found])
        axes.vlines(budgets, values / reach, values * reach, color=style.INK, lw=1, zorder=4)
        axes.plot(budgets, values, "*", ms=9, color=style.INK, zorder=5, label="Measured minimum")
        drawn += [*values]
    elif fit and fit.envelope and (points := [point for point in fit.envelope.points if point.used]):
        flops, values = floats([(point.flops, getattr(point, name)) for point in points]).T
        axes.plot(flops, values, "o", ms=3.5, color=style.INK, zorder=5, label="Run on the envelope")
        drawn += [*values]
    style.log_y(axes, style.padded([*drawn, *rule], 0.07))
    style.legend(axes)
    return figure


def _compute_axis(axes: Axes, contents: Contents) -> Floats:
    """Shades the compute beyond the runs, and returns the axis's ends."""
    flops = floats(contents.law.span.flops if contents.law else contents.runs.flops if contents.runs else ())
    low, top = flops.min(), flops.max()
    ends = floats([low, contents.optima[-1].flops if contents.law else 30 * top])
    style.log_x(axes, (ends[0] / (ends[1] / ends[0]) ** 0.03, ends[1]))
    axes.axvspan(top, ends[1], color=style.BEYOND, lw=0, zorder=0)
    for text, side, offset in (("measured", "right", -5), ("extrapolated", "left", 5)):
        axes.annotate(
            text, (top, 1), (offset, 3), ("data", "axes fraction"), "offset points", ha=side, color=style.GREY, size=9
        )
    return ends


def _forecast(axes: Axes, contents: Contents, name: str) -> Floats:
    """Draws the forecast with its band, and returns the values that the axes should hold."""
    optima = contents.optima
    flops, distance, values = floats([(one.flops, one.distance, getattr(one, name)) for one in optima]).T
    low, high = floats([one.intervals[name] for one in optima]).T
    axes.fill_between(flops, low, high, color=style.BLUE, alpha=0.16, lw=0)
    axes.plot(flops[distance < 1.001], values[distance < 1.001], color=style.BLUE, lw=2.2, label="Forecast, 95% band")
    axes.plot(flops[distance > 0.999], values[distance > 0.999], color=style.BLUE, lw=2.2, ls=style.DASHED)
    return np.concatenate([np.maximum(low, values / 30), np.minimum(high, values * 30)])


def frontier(contents: Contents) -> Figure | None:
    runs, law = contents.runs, contents.law
    if not law:
        return None
    figure, axes = style.panel(style.FLOPS, contents.loss_label)
    ends = _compute_axis(axes, contents)
    band = _forecast(axes, contents, "loss")
    if runs:
        axes.scatter(runs.flops, runs.loss, style.dot_area(len(runs)) / 2, style.INK, alpha=0.45, lw=0, label="Run")
    axes.axhline(law.form.E, color=style.BLUE, lw=1.2, ls=":", label=f"Its floor, E = {law.form.E:.2f}")
    if contents.fit and contents.fit.parametric:
        form, (colour, dashes) = contents.fit.parametric_law.form, _LINES["parametric"]
        flops, label = np.geomspace(ends[0], ends[1], 40), f"{APPROACHES['parametric']}, E = {form.E:.2f}"
        axes.plot(flops, form.loss(*form.optimum(flops)), color=colour, ls=dashes, lw=1.5, label=label)
    if checked := [(check.run.flops, check.loss) for check in contents.checks if check.loss]:
        axes.plot(*np.transpose(checked), label="Checked forecast", **_CHECK)
    top = max(band.max(), min(runs.loss.max() if runs else 0, 1.25 * band.max()), *(loss for _, loss in checked))
    margin = 0.05 * (top - law.form.E)
    axes.set_ylim(min(law.form.E, band.min()) - margin, top + margin)
    style.legend(axes)
    return figure


def backtest(contents: Contents) -> Figure | None:
    """Draw a group of runs for each back-test, from the smallest model to the largest, and then the check runs."""
    tests = contents.law.backtest if contents.law else ()
    groups = [(format_count(test.distance, 2) + "×", _some(test.points)) for test in tests]
    if checked := [(one.loss, one.low, one.high, one.predicted) for one in contents.checks if one.loss]:
        groups.append(("checks", checked))
    if not groups:
        return None
    figure, axes = style.panel(
        "Extrapolation: compute over that of the largest run fitted", "Measured loss, against its forecast"
    )
    x = np.concatenate([at + np.linspace(-0.45, 0.45, len(points) + 2)[1:-1] for at, (_, points) in enumerate(groups)])
    values = floats([one for _, some in groups for one in some]).T
    loss, low, high = values[:3] / values[3] - 1
    slots = len(groups) * max(len(points) for _, points in groups)
    inside, size = (low <= loss) & (loss <= high), math.sqrt(style.dot_area(6 * len(x)))
    axes.axhline(0, color=style.GREY, lw=1)
    axes.vlines(x, low, high, color=style.BLUE, alpha=0.3, lw=min(5, 170 / slots), label="95% interval")
    axes.plot(x[inside], loss[inside], "o", ms=size, color=style.INK, label="Run inside it")
    axes.plot(x[~inside], loss[~inside], "X", ms=size + 2, mew=0, color=style.VERMILION, label="Run outside it")
    axes.set_xticks(range(len(groups)), [name for name, _ in groups])
    axes.set_xlim(-0.55, len(groups) - 0.45)
    axes.grid(False, axis="x")
    style.percent_y(axes)
    style.legend(axes, 3)
    return figure


def _some(points: Sequence[LossTest]) -> list[tuple[float, float, float, float]]:
    shown = sorted(points, key=lambda point: (point.params, point.tokens))[:: math.ceil(len(points) / _MOST_TESTED)]
    return [(point.loss, point.low, point.high, point.predicted) for point in shown]
