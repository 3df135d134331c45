"""PERMANOVA, PERMDISP and k-means. Put ``libskbb.so`` on the library path to time it too."""

import functools
import warnings

import numpy as np
import pytest
import skbio

from bench import plain
from bench.matrices import describe_matrix, make_distances
from bench.table import format_duration
from bench.timing import measure_peak_bytes, measure_seconds, scale_size
from gpu_pe.analysis.kmeans import kmeans
from gpu_pe.analysis.permanova import permanova
from gpu_pe.analysis.permdisp import permdisp
from gpu_pe.arrays import to_host
from gpu_pe.memory import format_bytes

CASES = [
    (3000, 4, "float64"),
    (3000, 4, "float32"),
    (3001, 50, "float64"),
    (100, 4, "float64"),
    (777, 3, "float64"),
]


def make_study(n, count, dtype, backend="cpu"):
    matrix = make_distances("braycurtis", n, dtype, backend)
    return matrix, np.random.default_rng(0).permutation(len(matrix)) % count


def run_skbio(function, matrix, labels, **options):
    """scikit-bio, with its validation, as ours is included."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(skbio.DistanceMatrix(matrix), labels, seed=0, **options)


@pytest.mark.parametrize("peer", ["numba", "binaries"])
@pytest.mark.parametrize(("n", "count", "dtype"), CASES)
def test_permanova(compare_peers, peer, n, count, dtype):
    from skbio.binaries import available

    if peer == "binaries" and not available():
        pytest.skip("scikit-bio-binaries is not on the library path")
    matrix, labels = make_study(n, count, dtype)
    engine = "numba" if peer == "numba" else "cython"  # which hands over to the binaries
    run_peer = functools.partial(
        run_skbio, skbio.stats.distance.permanova, matrix, labels, engine=engine
    )
    result = compare_peers(
        f"`permanova`, {count} groups, {describe_matrix(matrix)}",
        lambda: permanova(matrix, labels, backend="cpu"),
        {"scikit-bio, Numba" if peer == "numba" else "scikit-bio-binaries": run_peer},
        target=2 if peer == "numba" else 1,
    )
    expected = run_skbio(
        skbio.stats.distance.permanova, matrix.astype(float), labels, permutations=0
    )
    assert result.statistic == pytest.approx(expected["test statistic"], rel=1e-6)


@pytest.mark.parametrize(("n", "count", "dtype"), [CASES[0], *CASES[-2:]])
def test_permdisp(compare_peers, add_note, n, count, dtype):
    """The peer keeps ten positive axes, so its F differs. With fsvd those are approximate."""
    matrix, labels = make_study(n, count, dtype)
    function = skbio.stats.distance.permdisp
    run_peer = functools.partial(
        run_skbio, function, matrix, labels, test="centroid", engine="numba"
    )
    job = f"`permdisp`, {count} groups, {describe_matrix(matrix)}"
    result = compare_peers(
        job, lambda: permdisp(matrix, labels, backend="cpu"), {"scikit-bio": run_peer}, target=2
    )
    if (n, count, dtype) == CASES[0]:
        run_fsvd = functools.partial(run_peer, method="fsvd")
        ratios = [peer()["test statistic"] / result.statistic for peer in (run_peer, run_fsvd)]
        add_note(
            f"At n = {n:,} scikit-bio's PERMDISP, which keeps ten axes, gives {ratios[0]:.1f} "
            "times the exact F. With `fsvd` it takes "
            f"{format_duration(measure_seconds(run_fsvd))} and gives "
            f"{ratios[1]:.1f} times."
        )
    members = np.flatnonzero(labels == 0)
    block = matrix[np.ix_(members, members)].astype(float) ** 2
    assert result.squared_distances[members] == pytest.approx(block.mean(1) - block.mean() / 2)


@pytest.mark.parametrize("test", [permanova, permdisp])
def test_memory(add_note, test):
    job = functools.partial(test, *make_study(3000, 4, "float64"), backend="cpu")
    few, many = (measure_peak_bytes(functools.partial(job, count)) for count in (999, 9999))
    add_note(
        f"`{test.__name__}` takes {format_bytes(few)} for 999 permutations and "
        f"{format_bytes(many)} for 9,999."
    )
    assert many < 1.2 * few


@pytest.mark.parametrize(("n", "dtype"), [(301, "float64"), (3001, "float32")])
def test_kmeans(compare_peers, backend, n, dtype):
    """No library clusters from signed distances. The peer is NumPy's, on the host."""
    matrix, peer_inertias = make_distances("braycurtis", scale_size(n, 40), dtype, backend), []
    host = to_host(matrix)
    result = compare_peers(
        f"`kmeans`, 8 clusters, 10 runs, {describe_matrix(matrix)}",
        lambda: kmeans(matrix, 8, backend=backend),
        {
            "Lloyd's steps in NumPy": lambda: peer_inertias.append(
                plain.run_kmeans(host * host, 8)[0]
            )
        },
    )
    assert result.inertia < 1.05 * peer_inertias[0]
