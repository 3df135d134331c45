"""Ellipses, hulls, shapes, projected objects, arrows and box plots."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chi2

from gpu_pe import InputError, embed, fit_dbrda, permdisp
from gpu_pe.report.plots import plot_dispersions, plot_embedding
from tests.spaces import LINE, assert_close, make_cityblock, make_points
from tests.test_plots import ax  # noqa: F401

# ruff: noqa: F811


def get_arrows(ax, points):
    """Each arrow's name and vector, in units of the distance to the farthest point."""
    radius = np.linalg.norm(points - points.mean(0), axis=1).max()
    return {text.get_text(): np.array(text.xy) / radius for text in ax.texts if text.get_text()}


def read_vegan_table(path):
    table = pd.read_csv(path, index_col=0)
    return table.set_axis(table.index.astype(str))


@pytest.mark.parametrize("name", ["dune", "varespec"])
def test_arrows_equal_vegans(ax, data, name):
    expected = json.loads((data / f"vegan/{name}_envfit.json").read_text())["results"]
    distances, environment, species = (
        read_vegan_table(data / f"vegan/{name}_{part}.csv") for part in ("bray", "env", "species")
    )
    e = embed(distances, 2, select="positive")
    signs = np.sign((e.coordinates * expected["points"]["values"]).sum(0))
    vectors, correlations = expected["vectors"], expected["species_correlations"]
    covariates = environment[vectors["arrows"]["rows"]]
    plot_embedding(
        e, covariates=covariates[::-1], features=species[::-1], max_features=99, names=False, ax=ax
    )
    arrows = get_arrows(ax, e.coordinates)
    assert len(arrows) == covariates.shape[1] + species.shape[1]
    for column, direction in zip(covariates, vectors["arrows"]["values"], strict=True):
        assert_close(arrows[column], signs * direction * vectors["r2"][column] ** 0.5, 1e-8)
    for column, values in zip(correlations["rows"], correlations["values"], strict=True):
        assert_close(arrows[column], signs * values, 1e-8)


def test_only_the_longest_feature_arrows_are_drawn(ax):
    e = embed(make_cityblock(40))
    x, y, z = e.coordinates[:, :3].T
    features = {"constant": np.full(40, 0.1), "weak": z + x / 9, "$y^$": -y, "x": 5 + x}
    plot_embedding(e, features=features, max_features=2, ax=ax)
    arrows = get_arrows(ax, e.coordinates[:, :2])
    assert arrows.keys() == {"x", "$y^$"}
    assert_close(np.array([arrows["x"], arrows["$y^$"]]), np.array([[1, 0], [0, -1]]), 1e-8)


def test_a_dbrda_has_its_biplot_arrows(ax):
    table = pd.DataFrame(make_points(40, 2), columns=["a", "b"]) ** 3
    result = fit_dbrda(make_cityblock(40), "a + b", table, permutations=0)
    arrows = get_arrows(plot_embedding(result, ax=ax), result.coordinates)
    assert_close(np.array([arrows["a"], arrows["b"]]), result.biplot.to_numpy(), 1e-9)


def test_an_ellipse_is_the_95_percent_contour(ax):
    e, groups = embed(make_cityblock(42)), np.array(["a", "b"] * 20 + ["pair"] * 2)
    plot_embedding(e, color=groups, ellipses=True, ax=ax)
    for name, ellipse in zip("ab", ax.patches, strict=True):
        points = e.coordinates[groups == name, :2]
        outline = ellipse.get_patch_transform().transform([[1, 0], [0, 1], [-0.6, 0.8]])
        offsets = outline - points.mean(0)
        squares = (offsets @ np.linalg.inv(np.cov(points.T)) * offsets).sum(1)
        assert squares == pytest.approx(chi2.ppf(0.95, 2))


def test_hulls_omit_interior_points_and_allow_degenerate_groups(ax):
    x = np.array([[0, 0], [4, 0], [4, 2], [0, 2], [1, 1], [5, 5], [6, 6], [7, 7], [9, 0]], float)
    e = embed(x, metric="euclidean")
    plot_embedding(e, color=list("aaaaabbbc"), hulls=True, ax=ax)
    assert len(ax.patches) == 3
    assert set(map(tuple, ax.patches[0].get_xy())) == set(map(tuple, e.coordinates[:4]))


@pytest.mark.parametrize("color", [None, list("xy") * 6, np.arange(12) / 7])
def test_shapes_and_projected_objects(ax, color):
    d, shapes = make_cityblock(15), np.array(list("ppq") * 4)
    e = embed(d[:12, :12])
    projected = e.project(d[12:, :12])
    plot_embedding(e, axes=(2, 3), color=color, shape=shapes, projected=projected, ax=ax)
    *by_shape, new = (collection.get_offsets().data for collection in ax.collections)
    for name, points in zip("qp", sorted(by_shape, key=len), strict=True):
        assert set(map(tuple, points)) == set(map(tuple, e.coordinates[shapes == name, 1:3]))
    assert_close(new, projected.coordinates[:, 1:3], 0)
    assert [t.get_text() for t in ax.get_legend().get_texts()][-3:] == ["p", "q", "New objects"]


def test_box_plots_show_each_groups_distances(ax):
    x, groups = np.array([-1, 0, 1, 7, 10, 13]), ["$a^$"] * 3 + ["b"] * 3
    result = permdisp(abs(x[:, None] - x), groups, 0)
    plot_dispersions(result, groups, ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["$a^$", "b"]
    quartiles = [box.get_path().get_extents().intervalx for box in ax.patches]
    assert_close(np.array(quartiles), np.array([[0.5, 1], [1.5, 3]]), 1e-6)
    with pytest.raises(InputError, match="labels that permdisp tested"):
        plot_dispersions(result, list("xxxyyy"), ax=ax)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ellipses": True}, "need groups in color"),
        ({"shape": range(12)}, "12 different values"),
        ({"shape": [1] * 12, "color": list("abcdefghijkl")}, "at most 10 groups"),
        ({"covariates": {"pH": [0.1] * 12}}, "constant column 'pH'"),
        ({"covariates": {"pH": [*range(11), "NA"]}}, "'pH' has 'NA' for the object 11"),
        ({"features": np.ones((3, 2))}, "a row for each of 12 objects"),
        ({"projected": embed(LINE).project(LINE)}, "this embedding's project"),
    ],
)
def test_bad_options_are_rejected(ax, options, message):
    with pytest.raises(InputError, match=message):
        plot_embedding(embed(make_cityblock(12)), ax=ax, **options)
