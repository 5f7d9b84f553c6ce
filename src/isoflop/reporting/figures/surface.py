"""The law over sizes and tokens: its contours, what it misses, and what serving a model does to the best size."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from isoflop.counts import format_count
from isoflop.laws.allocation import cheapest_for_loss, lifetime_flops, smallest_size, tokens_for_loss
from isoflop.laws.form import Floats
from isoflop.laws.law import Law
from isoflop.reporting.contents import Contents
from isoflop.reporting.figures import style


def contours(contents: Contents) -> Figure | None:
    runs, law = contents.runs, contents.law
    if not runs or not law:
        return None
    figure, axes = style.panel(style.PARAMS, style.TOKENS)
    answer = contents.answer
    limits = style.padded([*runs.params, answer.params], 0.1), style.padded([*runs.tokens, answer.tokens], 0.1)
    style.log_x(axes, limits[0])
    style.log_y(axes, limits[1])
    params, tokens = np.meshgrid(*(np.geomspace(*ends, 70) for ends in limits))
    loss = law.form.loss(params, tokens)
    steps = MaxNLocator(13).tick_values(loss.min(), min(np.quantile(loss, 0.9), runs.loss.max()))
    colours: dict[str, Any] = {"cmap": style.RAMP.reversed(), "norm": Normalize(steps[0], steps[-1])}
    axes.grid(False)
    axes.contour(params, tokens, loss, steps, linewidths=1, zorder=1, **colours)
    bar = figure.colorbar(ScalarMappable(**colours), ax=axes, label=contents.loss_label, aspect=28, pad=0.02)
    bar.ax.spines["outline"].set_visible(False)

    _measured_range(axes, law)
    area = style.dot_area(len(runs))
    axes.scatter(
        runs.params, runs.tokens, area, runs.loss, edgecolors="white", linewidths=area / 50, zorder=3, **colours
    )
    axes.plot([], [], "o", ms=5, color=style.GREY, label="Run, coloured by its loss")
    axes.plot(answer.params, answer.tokens, "*", ms=14, mfc="white", mec=style.INK, zorder=5, label="The answer")
    style.legend(axes)
    return figure


def _measured_range(axes: Axes, law: Law) -> None:
    """Whiten the range of the runs, and draw the path of the best runs, dashed where it leaves that range."""
    span = law.span
    sizes = np.geomspace(*span.params, 100)
    most = np.clip(span.flops[1] / 6 / sizes, *span.tokens)
    axes.set_facecolor(style.BEYOND)
    axes.fill_between(sizes, span.tokens[0], most, color="white", zorder=0)
    axes.fill_between([], [], color=style.BEYOND, label="Extrapolated")
    corners = np.multiply(axes.get_xlim(), axes.get_ylim())
    params, tokens = law.form.optimum(6 * np.geomspace(corners[0], corners[1], 200))
    inside = (tokens >= span.tokens[0]) & (tokens <= np.interp(params, sizes, most, left=0, right=0))
    axes.plot(params, tokens, color=style.INK, lw=1.2, ls=style.DASHED)
    axes.plot(params[inside], tokens[inside], color=style.INK, lw=1.7, label="Best run for its compute")


def residuals(contents: Contents) -> Figure | None:
    runs, law = contents.runs, contents.law
    if not runs or not law:
        return None
    figure, axes = style.panel("Tokens per parameter, D/N", "Measured loss, against the law")
    ratio, miss = runs.tokens / runs.params, runs.loss / law.form.loss(*runs.arguments) - 1
    colours = style.colour_scale(axes, runs.params, style.PARAMS).to_rgba(runs.params)
    kinds = {
        "Dense, fresh data": (~runs.repeats & (runs.expansion <= 1), "o"),
        "Mixture of experts": (~runs.repeats & (runs.expansion > 1), "s"),
        "Repeated data": (runs.repeats, "^"),
    }
    for label, (chosen, marker) in kinds.items():
        axes.scatter(ratio[chosen], miss[chosen], style.dot_area(len(runs)), colours[chosen], marker=marker, lw=0)
        if chosen.any() and not chosen.all():
            axes.plot([], [], marker, color=style.GREY, label=label)
    axes.axhline(0, color=style.GREY, lw=1, zorder=0.8)
    reach = max(float(np.abs(miss).max()), 1e-3)
    axes.set_ylim(min(miss.min(), -reach / 3) - reach / 12, max(miss.max(), reach / 3) + reach / 12)
    style.percent_y(axes)
    style.log_x(axes, style.padded(ratio))
    style.legend(axes, 3)
    return figure


def one_variable(contents: Contents) -> Figure | None:
    """Draw the law of runs that lie on one line, and so give a law in N or in D but not in both."""
    runs, law = contents.runs, contents.fit.one_variable if contents.fit else None
    if not runs or not law:
        return None
    label, x = style.TOKENS, runs.tokens
    if law.variable == "params":
        gain = law.expert_gain
        label, x = (
            f"Active N × (total / active)^{gain:.2f}" if gain else style.PARAMS,
            runs.params * runs.expansion**gain,
        )
    figure, axes = style.panel(label, contents.loss_label)
    grid = np.geomspace(x.min(), x.max(), 60)
    axes.plot(grid, law.E + law.coefficient / grid**law.exponent, color=style.BLUE, lw=2.2, label="Law")
    axes.scatter(x, runs.loss, style.dot_area(len(runs)), style.INK, alpha=0.5, lw=0, zorder=3, label="Run")
    style.log_x(axes, style.padded(x))
    style.legend(axes)
    return figure


def lifetime(contents: Contents) -> Figure | None:
    """Every model here reaches the answer's loss: the smaller, by training for longer."""
    if not (law := contents.law):
        return None
    figure, axes = style.panel(style.PARAMS, "FLOPs to train and to serve")
    answer = contents.answer
    served = [0.0, *(float(f"{times * answer.tokens:.0e}") for times in (3, 30, 300))]
    best = [tuple(map(float, cheapest_for_loss(law.form, answer.loss, tokens))) for tokens in served]
    sizes = np.geomspace(max(best[-1][0] / 2, smallest_size(law.form, answer.loss) / 1.1), 4 * answer.params, 240)
    needed = tokens_for_loss(law.form, sizes, answer.loss)
    fewest, most = law.span.tokens_per_param
    measured = (fewest <= needed / sizes) & (needed / sizes <= most)
    least: list[Floats] = []
    for serve, (params, tokens), (colour, marker) in zip(served, best, style.KINDS, strict=False):
        cost = lifetime_flops(sizes, needed, serve)
        least.append(lifetime_flops(params, tokens, serve))
        axes.plot(sizes, cost, color=colour, lw=1.2, ls=style.DASHED)
        axes.plot(sizes[measured], cost[measured], color=colour, lw=2.2)
        label = f"{f'Serve {format_count(serve)} tokens' if serve else 'Train only'}: N = {format_count(params, 2)}"
        axes.plot(params, least[-1], marker, ms=7, mfc=colour, mec=style.INK, label=label)
    style.log_x(axes, (sizes[0], sizes[-1]))
    style.log_y(axes, (float(least[0]) / 1.6, float(least[-1]) * 8))
    style.legend(axes)
    return figure
