import itertools
import math

import matplotlib
import numpy as np
import pytest
from hypothesis import given, strategies as st
from matplotlib.text import Text

from isoflop.fitting.fit import fit_document
from isoflop.fitting.fit_file import read_fit
from isoflop.reporting.contents import of_fit, of_study
from isoflop.reporting.figures import minima, style, surface, training
from isoflop.reporting.figures.gallery import drawings
from isoflop.study.folder import Study


@pytest.fixture(scope="module")
def plain(reported):
    return of_study(Study.open(reported))


def faults(figure, monkeypatch):
    """Texts that are drawn outside the figure, or over one another."""
    boxes, draw = {}, Text.draw

    def recorded(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text().strip():
            boxes[text] = text.get_window_extent(renderer).padded(-1)

    style.lay_out(figure)
    with monkeypatch.context() as patch:
        patch.setattr(Text, "draw", recorded)
        figure.set_layout_engine(None)
        figure.draw_without_rendering()
    assert len(boxes) > 5
    clipped = [text.get_text() for text, box in boxes.items() if figure.bbox.count_contains(box.corners()) < 4]
    pairs = itertools.combinations(boxes, 2)
    return clipped + [(one.get_text(), other.get_text()) for one, other in pairs if boxes[one].overlaps(boxes[other])]


@pytest.mark.parametrize("source", ["eventful", "chinchilla_isoflop", "datablations_182"])
def test_no_text_is_clipped_or_overlaps(source, request, tmp_path, monkeypatch):
    if source == "eventful":
        contents = of_study(Study.open(request.getfixturevalue("eventful")))
    else:
        fit_document(request.getfixturevalue("tables") / f"{source}.csv", out=tmp_path)
        contents = of_fit(read_fit(tmp_path))
    with style.styled():
        found = {name: faults(figure, monkeypatch) for name, draw in drawings().items() if (figure := draw(contents))}
    assert len(found) >= 9
    assert not {name: texts for name, texts in found.items() if texts}


def test_a_legend_of_wide_names_fits(monkeypatch):
    with style.styled():
        figure, axes = style.panel("x", "y")
        for _ in range(4):
            axes.plot([1, 2], label=style.shortened("W" * 100))
        style.legend(axes, 3)
        assert not faults(figure, monkeypatch)


def test_the_stars_are_at_the_true_minima(kit, plain):
    with style.styled():
        (axes,) = minima.isoflop(plain).axes
    stars = np.array([line.get_xydata()[0] for line in axes.lines if line.get_marker() == "*"])
    best = np.sqrt(np.array([1e11, 3e11, 1e12, 3e12]) / 6 / 36)
    assert stars[:, 0] == pytest.approx(best, rel=0.1)
    assert stars[:, 1] == pytest.approx(kit.true_loss(best, 36 * best), abs=0.005)
    assert sum(len(dots.get_offsets()) for dots in axes.collections) == len(plain.states)
    assert [text.get_text().split()[0] for text in axes.texts] == ["1e11", "3e11", "1e12", "3e12"]


def test_each_lifetime_marker_is_at_the_bottom_of_its_line(plain):
    with style.styled():
        (axes,) = surface.lifetime(plain).axes
    for whole, marker in zip(axes.lines[::3], axes.lines[2::3], strict=True):
        assert marker.get_xydata()[0] == pytest.approx(whole.get_xydata()[whole.get_ydata().argmin()], rel=0.02)
    assert axes.lines[2].get_xydata()[0] == pytest.approx([plain.answer.params, plain.answer.flops], rel=1e-6)


def test_time_counts_every_device(plain):
    with style.styled():
        (axes,) = training.time_spent(plain).axes
    assert [bar.get_width() for bar in axes.patches] == pytest.approx([0.6, 0.2, 0.1, 0.08, 0.02, 0])
    assert f"{2 * 5 * len(plain.states) / 60:.1f} min" in axes.get_xlabel()


def test_ordered_colours_can_be_read_without_hue():
    linear = ((style.RAMP(np.linspace(0, 1, 13))[:, :3] + 0.055) / 1.055) ** 2.4
    lightness = 116 * (linear @ [0.2126, 0.7152, 0.0722]) ** (1 / 3) - 16
    assert np.diff(lightness).max() < -4


def test_the_user_s_matplotlib_settings_neither_apply_nor_change():
    with matplotlib.rc_context({"text.usetex": True}):
        with style.styled():
            assert not matplotlib.rcParams["text.usetex"]
        assert matplotlib.rcParams["text.usetex"]


@given(st.floats(-3, 30), st.floats(0.005, 25))
def test_any_axis_gets_a_few_ticks_inside_it(start, decades):
    low, high = style.padded([10**start, 10 ** (start + decades)], 0)
    ticks = style.round_values(low, high)
    assert 1 <= len(ticks) <= 8
    assert all(low <= tick <= high and math.isclose(tick, float(f"{tick:.2g}")) for tick in ticks)
