import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import same_color
from matplotlib.figure import Figure

from gpu_pe import DistanceMatrix, InputError, embed
from gpu_pe.analysis.diagnosis import diagnose
from gpu_pe.report.colors import NEGATIVE, as_numbers
from gpu_pe.report.plots import plot_embedding, plot_shepard, plot_spectrum
from tests.spaces import (
    LINE,
    STAR,
    assert_close,
    compute_intervals,
    compute_minkowski,
    make_cityblock,
    make_points,
)

NAMED_STAR = DistanceMatrix(np.array(STAR), ("hub", "a", "b", "c"))


@pytest.fixture
def ax():
    """Axes that must still be drawable when the test ends."""
    figure = Figure(layout="constrained")
    yield figure.subplots()
    figure.savefig(io.BytesIO(), format="png", dpi=40)


def get_points(ax):
    return np.concatenate([points.get_offsets().data for points in ax.collections])


def get_legend_labels(ax, coordinates):
    """The legend entry that a reader would match with the point at each position."""
    legend = ax.get_legend()
    entries = list(zip(legend.legend_handles, legend.get_texts(), strict=True))
    colors = np.concatenate([points.get_facecolors()[:, :3] for points in ax.collections])
    result = abs(get_points(ax) - coordinates[:, None]).sum(2).argmin(1)
    return [
        next(text.get_text() for handle, text in entries if same_color(handle.get_color(), color))
        for color in colors[result]
    ]


def test_the_spectrum_keeps_its_signs(ax, backend):
    assert plot_spectrum(embed(STAR, backend=backend), ax=ax) is ax
    assert [bar.get_height() for bar in ax.patches] == pytest.approx([2, 2, -1 / 4])
    assert [same_color(bar.get_facecolor(), NEGATIVE) for bar in ax.patches] == [False, False, True]


def test_a_long_spectrum_is_drawn_whole(ax):
    result = diagnose(make_cityblock(100))
    positive, negative = (steps.get_data().values for steps in plot_spectrum(result, ax=ax).patches)
    assert_close(positive + negative, result.eigenvalues, 0)
    assert positive.min() == negative.max() == 0


def test_only_a_negative_axis_is_marked(ax):
    e = embed(STAR)
    plot_embedding(e, axes=(1, 3), ax=ax)
    assert_close(get_points(ax), e.coordinates[:, [0, 2]], 0)
    assert ax.get_xlabel().startswith("Axis 1 (53.3% of the trace)")
    assert ax.get_ylabel().startswith("Axis 3, negative (-6.7% of the trace)")
    assert same_color(ax.spines["left"].get_edgecolor(), NEGATIVE)
    assert not same_color(ax.spines["bottom"].get_edgecolor(), NEGATIVE)


@pytest.mark.parametrize("kind", [dict, pd.Series])
def test_colours_are_joined_by_id(ax, kind):
    e, color = embed(NAMED_STAR), kind({"c": "z", "spare": "w", "b": None, "a": "x", "hub": "y"})
    plot_embedding(e, color=color, ax=ax)
    assert get_legend_labels(ax, e.coordinates[:, :2]) == ["y", "x", "(no value)", "z"]


def test_labels_are_not_parsed_as_mathtext(ax):
    labels = ["$5 & $6", r"$\oops$", "_hidden", "001"]
    e = embed(DistanceMatrix(make_cityblock(4), tuple(labels)))
    plot_embedding(e, color=pd.Series(labels, labels, name="$x^$"), names=True, ax=ax)
    assert get_legend_labels(ax, e.coordinates[:, :2]) == [t.get_text() for t in ax.texts] == labels
    assert ax.get_legend().get_title().get_text() == "$x^$"


def test_continuous_values_use_a_color_scale(ax):
    e = embed(make_cityblock(40))
    cells = ["NA", *map(str, e.coordinates[1:, 0])]
    plot_embedding(e, color=cells, color_name="$^$", ax=ax)
    missing, measured = ax.collections
    assert_close(missing.get_offsets().data, e.coordinates[:1, :2], 0)
    assert_close(measured.get_array().data, measured.get_offsets().data[:, 0], 0)


@pytest.mark.parametrize(
    ("template", "last"),
    [("{}", 11), ("{},5", 11.5), ("{},000", 11_000), ("00{}", None), ("1_{}", None), ("d{}", None)],
)
def test_detection_of_continuous_values(template, last):
    numbers = as_numbers([template.format(number) for number in range(1, 12)])
    assert (numbers if numbers is None else numbers[-1]) == last
    assert as_numbers(["1", "2", "3"]) is None


def test_too_many_groups_are_pooled(ax):
    plot_embedding(embed(make_cityblock(50)), color=[f"day {i % 25}" for i in range(50)], ax=ax)
    texts = [text.get_text() for text in ax.get_legend().get_texts()]
    assert texts == [*(f"day {i}" for i in range(20)), "(5 more)"]
    assert len(get_points(ax)) == 50


@pytest.mark.parametrize("d", [LINE, np.zeros((3, 3)), [[0]]])
def test_fewer_than_two_axes(ax, d):
    e = embed(d)
    assert not get_points(plot_embedding(e, names=True, ax=ax))[:, 1].any()
    plot_spectrum(e, ax=ax)
    plot_shepard(e, d, ax=ax)


def test_bad_requests_are_rejected(ax):
    e = embed(NAMED_STAR)
    with pytest.raises(InputError, match="from 1 to 3"):
        plot_embedding(e, axes=(0, 1), ax=ax)
    with pytest.raises(InputError, match="each of 4 objects"):
        plot_embedding(e, color=["a", "b"], ax=ax)
    with pytest.raises(InputError, match="missing from color: 'hub'"):
        plot_embedding(e, color=dict.fromkeys("abc", 1), ax=ax)
    with pytest.raises(InputError, match="4 objects, but the distances have 3"):
        plot_shepard(e, LINE, ax=ax)


@pytest.mark.parametrize("squared", [False, True])
def test_with_every_axis_all_pairs_lie_on_the_line(ax, backend, squared):
    d, options = make_cityblock(12), {"squared": squared, "backend": backend}
    plot_shepard(embed(d ** (1 + squared), None, **options), d ** (1 + squared), ax=ax, **options)
    assert_close(get_points(ax), np.tile(d[np.triu_indices(12, 1)], (2, 1)).T, 1e-9)


def test_negative_intervals_lie_below_zero(ax):
    d = make_cityblock(30) ** 3
    e = embed(d, 3)
    squares = compute_intervals(e)[np.triu_indices(30, 1)]
    heights = get_points(plot_shepard(e, d, ax=ax))[:, 1]
    assert squares.min() < 0
    assert_close(np.sort(heights * abs(heights)), np.sort(squares), 1e-12)
    assert "negative squared interval" in ax.get_legend().get_texts()[0].get_text()


def test_the_shepard_diagram_matches_objects_by_id(ax):
    ids = list("abcdef")
    frame = pd.DataFrame(make_cityblock(6), ids, ids)
    original, embedded = get_points(plot_shepard(embed(frame), frame.iloc[::-1, ::-1], ax=ax)).T
    assert_close(embedded, original, 1e-9)


def test_the_shepard_diagram_samples_many_objects(ax):
    x = make_points(450, 2)
    plot_shepard(embed(compute_minkowski(x, p=2), 2), x, metric="euclidean", ax=ax)
    assert_close(*get_points(ax).T, 1e-6)
    assert "400 of 450" in ax.get_xlabel()


def test_global_settings_are_not_modified():
    script = f"""
import sys, matplotlib, gpu_pe
from gpu_pe.report import page, plots
matplotlib.use("pdf")
matplotlib.rcParams["font.size"] = 7
before, e = dict(matplotlib.rcParams), gpu_pe.embed({STAR})
page.render_report(e, {STAR})
assert "matplotlib.pyplot" not in sys.modules and "numba" not in sys.modules
assert plots.plot_embedding(e).figure is sys.modules["matplotlib.pyplot"].gcf()
assert dict(matplotlib.rcParams) == before
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize("options", [{}, {"metric": "dtw"}])
def test_the_embeddings_own_metric_is_the_default(ax, options):
    series = make_points(12, 9).cumsum(1)
    e = embed(series, None, metric="dtw", metric_params={"window": 0})
    x, y = get_points(plot_shepard(e, series, ax=ax, **options)).T
    assert_close(x, compute_minkowski(series, p=2)[np.triu_indices(12, 1)], 1e-12)
    assert_close(y, x, 1e-9)


def test_the_shepard_diagram_uses_the_embeddings_squared_option(ax):
    squares = make_cityblock(9) ** 2
    x, y = get_points(plot_shepard(embed(squares, None, squared=True), squares, ax=ax)).T
    assert_close(y, x, 1e-9)
