"""The isoFLOP curves: loss against size at each budget, with their minima."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Annotation

from isoflop.counts import format_count, format_flops
from isoflop.fitting.result import Profile, series_name
from isoflop.fitting.runs import Runs, levels, means
from isoflop.laws.form import Z95
from isoflop.reporting.contents import Contents, Curves
from isoflop.reporting.figures import style

_MOST_NAMED = 13
_MOST_ANNOTATED = 6
_STAR: dict[str, Any] = {"marker": "*", "markersize": 14, "linestyle": "", "markeredgewidth": 0.9, "zorder": 5}


def isoflop(contents: Contents, number: int = 0) -> Figure | None:
    """Draw the curves of one kind of run. The first kind is the one that Approach 2 reports."""
    if number >= len(contents.curves):
        return None
    series = contents.curves[number]
    figure, axes = style.panel(style.PARAMS, contents.loss_label)
    runs, profiles = series.runs, series.profiles
    budgets = np.array([profile.budget for profile in profiles])
    if len(budgets) > _MOST_NAMED:
        colours = style.colour_scale(axes, budgets, "Budget (FLOPs)").to_rgba(budgets)
    else:
        colours = style.RAMP(np.linspace(0, 1, len(budgets)) if len(budgets) > 1 else [0.6])
    curves = [runs[runs.budget == budget] for budget in budgets]
    for curve, profile, colour in zip(curves, profiles, colours, strict=True):
        _curve(axes, curve, profile, colour, style.dot_area(len(runs)))
    found = [profile for profile in profiles if profile.bracketed]
    axes.plot([one.params for one in found], [one.loss for one in found], color=style.GREY, lw=0.9, ls=":")

    least = min(runs.loss.min(), *(profile.loss for profile in profiles))
    # A few runs far up the sides would flatten every minimum.
    most = min(runs.loss.max(), least + 2.5 * (np.quantile(runs.loss, 0.8) - least) + 0.02 * least)
    height = max(most - least, 0.01 * least)
    axes.set_ylim(least - 0.07 * height, most + 0.09 * height)
    style.log_x(axes, style.padded(runs.params))
    _outliers(axes, contents, series)
    keys = _keys(profiles)
    style.legend(axes, 3 if len(keys) + len(axes.get_legend_handles_labels()[0]) <= 3 else 2, keys)
    if series.label:
        axes.set_title(f"Runs{series_name(series.label)}", loc="left", fontsize=10)
    if len(budgets) <= _MOST_NAMED:
        _name_budgets(figure, axes, series, curves, colours)
    return figure


def _curve(axes: Axes, runs: Runs, profile: Profile, colour: Any, area: float) -> None:
    best, loss = profile.params, profile.loss
    axes.scatter(runs.params, runs.loss, s=area, color=colour, edgecolors="white", linewidths=0.5, zorder=3)
    if len(runs):
        size = levels(runs.params)
        sizes, losses = means(size, runs.params), means(size, runs.loss)
        low, high = profile.window if profile.parabola else (math.inf, math.inf)
        for beyond in (sizes <= 1.02 * low, sizes >= high / 1.02):
            axes.plot(sizes[beyond], losses[beyond], color=colour, lw=0.8, alpha=0.45)
    if profile.parabola:
        sizes = np.geomspace(profile.window[0], profile.window[1], 60)
        axes.plot(sizes, np.polyval(profile.parabola, np.log(sizes / best)), color=colour, lw=1.8)
    if not profile.bracketed:
        axes.plot(best, loss, "o", markersize=11, markerfacecolor="none", markeredgecolor=style.INK, zorder=5)
        return
    if profile.log_sd:
        reach = math.exp(Z95 * min(profile.log_sd, 10))
        axes.plot([best / reach, best * reach], [loss, loss], color=style.INK, lw=1, marker="|", ms=5, zorder=4)
    axes.plot(best, loss, markerfacecolor=colour, markeredgecolor=style.INK, **_STAR)


def _outliers(axes: Axes, contents: Contents, series: Curves) -> None:
    """Runs above the axes, and those of these budgets that were left out, are marked at the top edge."""
    top = axes.get_ylim()[1]
    if (above := series.runs.params[series.runs.loss > top]).size:
        axes.plot(above, [top] * len(above), "^", ms=5, color=style.GREY, clip_on=False, label="Run above the axes")
    budgets = np.array([profile.budget for profile in series.profiles])
    gone = [
        (run.params, min(run.loss or top, top))
        for run in (contents.fit.excluded if contents.fit else ())
        if run.kind in ("diverged", "outlier", "starved") and run.params and run.tokens
        if np.abs(np.log(6 * run.params * run.tokens / budgets)).min() < 0.1
    ]
    gone += [(run.params, top) for run, result in contents.results if run.role == "sweep" and result.loss is None]
    if gone and not series.label:  # of several kinds, fit.json does not say which they were
        sizes, losses = np.transpose(gone)
        style.log_x(axes, style.padded([*series.runs.params, *sizes]))
        losses = np.maximum(losses, axes.get_ylim()[0])
        axes.plot(sizes, losses, "x", ms=5, color=style.GREY, clip_on=False, label="Left out of the fit")


def _keys(profiles: Sequence[Profile]) -> list[Line2D]:
    keys = [Line2D([], [], marker="o", ms=5, ls="", color=style.GREY, label="Run")]
    if any(profile.parabola for profile in profiles):
        keys.append(Line2D([], [], lw=1.8, color=style.GREY, label="Parabola in log N"))
    if any(profile.bracketed for profile in profiles):
        label = "Minimum" + ", 95% interval" * any(profile.log_sd for profile in profiles)
        keys.append(Line2D([], [], mfc=style.GREY, mec=style.INK, label=label, **_STAR))
    if not all(profile.bracketed for profile in profiles):
        keys.append(Line2D([], [], marker="o", ms=9, ls="", mfc="none", mec=style.INK, label="Best, not bracketed"))
    return keys


def _name_budgets(figure: Figure, axes: Axes, series: Curves, curves: Sequence[Runs], colours: Any) -> None:
    """Name each budget beside its curve where there is room, or else in a legend."""
    names = [format_flops(profile.budget, 2) for profile in series.profiles]
    limits = axes.get_xlim()
    if len(curves) <= _MOST_ANNOTATED and all(map(len, curves)):
        style.log_x(axes, (limits[0], limits[1] * (limits[1] / limits[0]) ** 0.26))
        labels = [_end_label(axes, *each) for each in zip(curves, series.profiles, colours, strict=True)]
        if _are_clear(figure, axes, labels, series.runs):
            return
        for label in labels:
            label.remove()
    style.log_x(axes, limits)
    keys = [Line2D([], [], color=colour, lw=3, label=name) for name, colour in zip(names, colours, strict=True)]
    axes.legend(handles=keys, title="FLOPs", loc="upper left", bbox_to_anchor=(1, 1), handlelength=1, borderaxespad=0.2)


def _end_label(axes: Axes, curve: Runs, profile: Profile, colour: Any) -> Annotation:
    last = curve[levels(curve.params) == levels(curve.params).max()]
    text = f"{format_flops(profile.budget, 2)} FLOPs"
    if profile.bracketed:
        text += f"\nN* = {format_count(profile.params, 2)}"
    return axes.annotate(
        text,
        xy=(float(last.params.max()), float(last.loss.mean())),
        xytext=(8, 0),
        textcoords="offset points",
        va="center",
        fontsize=9.5,
        color=tuple(0.68 * colour[:3]),  # the lightest green needs more contrast as text than as a line
        bbox={"facecolor": "white", "linewidth": 0, "pad": 1},
        in_layout=False,
        annotation_clip=False,
    )


def _are_clear(figure: Figure, axes: Axes, labels: Sequence[Annotation], runs: Runs) -> bool:
    style.lay_out(figure)
    boxes = [label.get_window_extent().padded(3) for label in labels]
    dots = axes.transData.transform(np.column_stack([runs.params, runs.loss]))
    return not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2)) and all(
        box.count_contains(dots) == 0 and figure.bbox.count_contains(box.corners()) == 4 for box in boxes
    )
