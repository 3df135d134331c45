"""Saving, exporting and drawing an embedding."""

import io
import os
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.spatial.distance import pdist, squareform
from skbio import OrdinationResults

import gpu_pe
from bench.matrices import make_distances, make_sample_ids


@pytest.fixture(scope="module", params=[301, 10_000])
def matrix(request):
    n = request.param
    return gpu_pe.DistanceMatrix(
        make_distances("braycurtis", n, "float32"), tuple(make_sample_ids(n))
    )


@pytest.fixture(scope="module")
def e(matrix):
    return gpu_pe.embed(matrix, backend="cpu")


def format_title(description, e):
    return f"{description}, n = {len(e.ids):,}"


def save_with_numpy(e, path):
    """What ``project`` needs."""
    arrays = {"vectors": e.projector.vectors, "diagonal": e.projector.diagonal, "ids": e.ids}
    np.savez(path, x=e.coordinates, eigenvalues=e.eigenvalues, residuals=e.residuals, **arrays)


def test_save(compare_peers, e, tmp_path):
    peers = {"`numpy.savez`": lambda: save_with_numpy(e, tmp_path / "peer.npz")}
    compare_peers(format_title("`save`", e), lambda: e.save(tmp_path / "model.npz"), peers)


def test_save_beside_the_same_job(compare_peers, e, tmp_path):
    """Plain ``savez`` is neither atomic nor on the disk when it returns."""

    def run_peer():
        with (tmp_path / "part").open("wb") as file:
            save_with_numpy(e, file)
            file.flush()
            os.fsync(file.fileno())
        (tmp_path / "part").replace(tmp_path / "peer.npz")

    peers = {"`numpy.savez`, `fsync` and a rename": run_peer}
    compare_peers(format_title("`save`", e), lambda: e.save(tmp_path / "model.npz"), peers)


def test_load(compare_peers, e, tmp_path):
    e.save(tmp_path / "model.npz")
    save_with_numpy(e, tmp_path / "peer.npz")

    def run_peer():
        with np.load(tmp_path / "peer.npz") as archive:
            return (arrays := dict(archive)), arrays["ids"].tolist()

    loaded = compare_peers(
        format_title("`load`", e),
        lambda: gpu_pe.load(tmp_path / "model.npz"),
        {"`numpy.load`": run_peer},
    )
    np.testing.assert_array_equal(loaded.coordinates, e.coordinates)


def build_frame(e):
    return pd.DataFrame(e.coordinates, list(e.ids), list(e.axis_names))


def build_ordination(e):
    values, proportions = (
        pd.Series(v, list(e.axis_names)) for v in (e.eigenvalues, e.explained_trace)
    )
    return OrdinationResults(
        "PCoA", "PCoA", values, build_frame(e), proportion_explained=proportions
    )


large = pytest.mark.parametrize("matrix", [10_000], indirect=True)


@large
def test_to_pandas(compare_peers, e):
    compare_peers(
        format_title("`to_pandas`", e), e.to_pandas, {"`DataFrame`": lambda: build_frame(e)}
    )


@large
def test_to_skbio(compare_peers, e):
    compare_peers(
        format_title("`to_skbio`", e),
        e.to_skbio,
        {"`OrdinationResults`": lambda: build_ordination(e)},
    )


@large
def test_write_ordination(compare_peers, e, tmp_path):
    results, path = build_ordination(e), tmp_path / "ordination.txt"
    peers = {"scikit-bio": lambda: results.write(str(path))}
    compare_peers(
        format_title("`write_ordination`", e), lambda: gpu_pe.write_ordination(e, path), peers
    )


def make_png_renderer(draw):
    def render_png():
        figure = Figure()
        draw(figure.subplots())
        figure.savefig(io.BytesIO(), format="png")

    return render_png


def compare_plots(compare_peers, name, e, draw_gpu_pe, draw_baseline):
    def draw_with_labels(ax):
        draw_baseline(ax)
        ax.set(xlabel="the horizontal axis", ylabel="the vertical axis")

    compare_peers(
        format_title(f"`{name}` to a PNG", e),
        make_png_renderer(draw_gpu_pe),
        {"Matplotlib": make_png_renderer(draw_with_labels)},
    )


@large
def test_plot_spectrum(compare_peers, e):
    def draw_baseline(ax):
        ax.bar(np.arange(len(e.eigenvalues)) + 1, e.eigenvalues)

    compare_plots(
        compare_peers, "plot_spectrum", e, lambda ax: gpu_pe.plot_spectrum(e, ax=ax), draw_baseline
    )


def test_plot_embedding(compare_peers, e):
    sites = np.array(list("abcd"))[np.arange(len(e.ids)) % 4]

    def draw_baseline(ax):
        for site in "abcd":
            ax.scatter(*e.coordinates[sites == site, :2].T, s=8, label=site)
        ax.legend(loc="upper right")

    compare_plots(
        compare_peers,
        "plot_embedding",
        e,
        lambda ax: gpu_pe.plot_embedding(e, color=sites, ax=ax),
        draw_baseline,
    )


@large
def test_plot_shepard(compare_peers, e, matrix):
    """Both draw the pairs among 400 objects."""

    def draw_baseline(ax):
        x = e.coordinates[:400]
        squares = pdist(x[:, e.signs > 0], "sqeuclidean") - pdist(x[:, e.signs < 0], "sqeuclidean")
        ax.plot(squareform(matrix.values[:400, :400]), np.sqrt(abs(squares)), ".", markersize=2)

    compare_plots(
        compare_peers,
        "plot_shepard",
        e,
        lambda ax: gpu_pe.plot_shepard(e, matrix, ax=ax),
        draw_baseline,
    )


def test_render_report(compare_peers, e, matrix):
    compare_peers(format_title("`render_report`", e), lambda: gpu_pe.render_report(e, matrix), {})


def test_render_report_beside_plotly(compare_peers):
    """Both write 100,000 points with their IDs and three columns; the peer has only two axes."""
    import plotly.express

    random, n = np.random.default_rng(0), 100_000
    e = gpu_pe.embed(random.normal(size=(n, 12)), metric="cityblock", landmarks=50, backend="cpu")
    e = replace(e, ids=tuple(make_sample_ids(n)))
    columns = {"site": random.choice(list("abcdef"), n), "depth": random.random(n).round(3)}
    metadata = pd.DataFrame(columns | {"day": random.integers(3, size=n)}, list(e.ids))

    def run_peer():
        frame = build_frame(e).join(metadata)
        options = {"color": "site", "hover_name": frame.index, "hover_data": list(metadata)}
        return plotly.express.scatter(frame, *e.axis_names[:2], **options).to_html()

    compare_peers(
        format_title("`render_report` without a diagnosis", e),
        lambda: gpu_pe.render_report(e, metadata=metadata, color_name="site"),
        {"Plotly Express": run_peer},
    )
