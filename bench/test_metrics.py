"""Pairwise distances beside the fastest peers. A missing peer skips its comparison."""

from functools import partial

import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist, squareform

from bench.timing import make_script, measure_seconds, scale_size
from gpu_pe.geometry.pairwise import pairwise_distances
from gpu_pe.metrics import Tree
from gpu_pe.threads import get_thread_count, parallel_map
from tests.conftest import DATA
from tests.metric_references import (
    TABLE_METRICS,
    make_abundances,
    make_sparse_counts,
    make_tree,
    make_walks,
    make_words,
)


def format_lengths(min_length, max_length):
    return f"{min_length:,}" + f" to {max_length:,}" * (max_length > min_length)


def make_cpu_job(x, y=None, *, metric, **params):
    return lambda: pairwise_distances(x, y, metric=metric, metric_params=params, backend="cpu")


@pytest.mark.parametrize(("n", "features"), [(4000, 256), (301, 47), (2503, 13), (700, 5003)])
def test_braycurtis(compare_peers, n, features):
    x = make_abundances(n, features)
    result = compare_peers(
        f"Bray-Curtis, {n:,} x {features:,}",
        make_cpu_job(x, metric="braycurtis"),
        {"SciPy": lambda: squareform(pdist(x, "braycurtis"))},
        target=5,
    )
    np.testing.assert_allclose(result[:50], cdist(x[:50], x, "braycurtis"), rtol=1e-12)


def test_braycurtis_to_landmarks(compare_peers):
    x = make_abundances(100_000, 100)
    peers = {"SciPy": lambda: cdist(x, x[:64], "braycurtis")}
    job = "Bray-Curtis, 100,000 x 100 against 64"
    compare_peers(job, make_cpu_job(x, x[:64], metric="braycurtis"), peers, target=5)


def test_braycurtis_to_one_sample(compare_peers):
    x = make_abundances(100_000, 100)
    peers = {"SciPy": lambda: cdist(x[:1], x, "braycurtis")}
    compare_peers(
        "Bray-Curtis, one against 100,000 x 100", make_cpu_job(x[:1], x, metric="braycurtis"), peers
    )


@pytest.mark.parametrize("metric", ["braycurtis", "euclidean"])
@pytest.mark.parametrize("n", [500, 2000, 3000])
def test_one_shot_script(compare_peers, metric, n):
    """Around the size at which the compiled kernels amortize their load time."""
    table = f"import numpy; x = numpy.random.default_rng(0).random(({n}, 256))\n"
    peer = f"from scipy.spatial.distance import *; squareform(pdist(x, {metric!r}))"
    compare_peers(
        f"A script that calls `pairwise_distances`, `{metric}`, {n:,} x 256",
        make_script(table + f"import gpu_pe; gpu_pe.pairwise_distances(x, metric={metric!r})"),
        {"SciPy": make_script(table + peer)},
    )


@pytest.mark.parametrize(
    ("n", "features", "dtype"), [(2000, 768, "float32"), (1500, 2000, "float64")]
)
def test_cosine_of_wide_tables(compare_peers, n, features, dtype):
    """scikit-learn takes one matrix product, in which close rows lose their digits."""
    from sklearn.metrics.pairwise import cosine_distances

    x = make_abundances(n, features).astype(dtype)
    job = f"`cosine`, {n:,} x {features:,}, {dtype}"
    compare_peers(
        job, make_cpu_job(x, metric="cosine"), {"scikit-learn": lambda: cosine_distances(x)}
    )


@pytest.mark.parametrize("metric", [name for name in TABLE_METRICS if name != "braycurtis"])
def test_table(compare_peers, metric):
    from sklearn.metrics import pairwise_distances as sklearn_distances

    x = make_abundances(600 if metric == "jensenshannon" else 2000, 200)
    peers = {"SciPy": lambda: squareform(pdist(x, metric))}
    if metric in ("cityblock", "cosine"):  # its Euclidean distances cancel, so they are no peer
        peers["scikit-learn"] = lambda: sklearn_distances(x, metric=metric)
    result = compare_peers(
        f"`{metric}`, {len(x):,} x 200", make_cpu_job(x, metric=metric), peers, target=2
    )
    np.testing.assert_allclose(result[:20], cdist(x[:20], x, metric), atol=1e-12)


@pytest.mark.parametrize(
    ("n", "min_length", "max_length", "channels", "window"),
    [
        (600, 128, 128, 1, None),
        (501, 24, 24, 1, None),
        (101, 50, 250, 1, None),
        (120, 100, 100, 3, None),
        (111, 300, 300, 1, 30),
    ],
)
def test_dtw(compare_peers, n, min_length, max_length, channels, window):
    """Both peers use every core, and compute one triangle."""
    aeon = pytest.importorskip("aeon.distances")
    dtai = pytest.importorskip("dtaidistance.dtw")
    x = make_walks(n, min_length, max_length, channels if channels > 1 else None)
    by_channel = [np.ascontiguousarray(series.T).reshape(channels, -1) for series in x]
    fraction, steps = (None, None) if window is None else (window / max_length, window + 1)
    peers = {
        "aeon": lambda: aeon.dtw_pairwise_distance(
            by_channel, window=fraction, n_jobs=get_thread_count()
        ),
        "dtaidistance": lambda: dtai.distance_matrix(
            x, window=steps, use_c=True, parallel=True, use_ndim=channels > 1
        ),
    }
    job = f"DTW, {n} series of {format_lengths(min_length, max_length)}"
    job += f", {channels} channels" * (channels > 1) + f", window {window}" * bool(window)
    aeon.dtw_pairwise_distance(
        by_channel[:3], window=fraction, n_jobs=get_thread_count()
    )  # compiles
    ours = make_cpu_job(x, metric="dtw", window=window)
    result = compare_peers(job, ours, peers, target=8, slow_peers=n * max_length > 50_000)
    expected = dtai.distance_matrix(x[:9], window=steps, use_c=True, use_ndim=channels > 1)
    np.testing.assert_allclose(result[:9, :9], expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("mode", "n", "min_length", "max_length"), [("global", 200, 120, 170), ("local", 71, 300, 1200)]
)
def test_alignment(compare_peers, mode, n, min_length, max_length):
    """parasail's 16-bit kernels, called from Python, with a profile for each row of a triangle."""
    parasail = pytest.importorskip("parasail")
    x, prefix = make_words(n, min_length, max_length), "sw" if mode == "local" else "nw"

    def scores(strategy, run=parallel_map):
        score = getattr(parasail, f"{prefix}_{strategy}_profile_16")

        def row(i):
            profile = parasail.profile_create_16(x[i], parasail.blosum62)
            return [score(profile, other, 11, 1).score for other in x[i:]]

        return list(run(row, range(n)))

    peers = {
        f"parasail {strategy}, {name}": partial(scores, strategy, run)
        for strategy in ("striped", "scan")
        for name, run in [("one thread", map), ("every core", parallel_map)]
    }
    job = f"{mode.title()} alignment, {n} proteins of {format_lengths(min_length, max_length)}"
    result = compare_peers(job, make_cpu_job(x, metric=f"{mode}_alignment"), peers)
    rows = scores("scan")
    self_scores = np.array([row[0] for row in rows])
    np.testing.assert_allclose(result[0] ** 2, self_scores[0] + self_scores - 2 * np.array(rows[0]))


@pytest.mark.parametrize(("n", "min_length", "max_length"), [(2000, 140, 160), (4000, 3, 12)])
def test_levenshtein(compare_peers, n, min_length, max_length):
    """RapidFuzz does the work, so this shows what packing and validation cost."""
    from rapidfuzz import distance, process

    x = make_words(n, min_length, max_length)
    peers = {
        "RapidFuzz": lambda: process.cdist(x, x, scorer=distance.Levenshtein.distance, workers=-1)
    }
    job = f"Levenshtein, {n:,} strings of {format_lengths(min_length, max_length)}"
    compare_peers(job, make_cpu_job(x, metric="levenshtein"), peers)


def test_user_function(compare_peers):
    """The peer is a compiled double loop over one triangle."""
    import numba

    def root_distance(a, b):
        total = 0.0
        for i in range(len(a)):
            total += abs(a[i] - b[i]) ** 0.5
        return total

    one, x = numba.njit(root_distance), make_abundances(1501, 40)

    @numba.njit
    def loop(x):
        d = np.zeros((len(x), len(x)))
        for i in range(len(x)):
            for j in range(i):
                d[i, j] = d[j, i] = one(x[i], x[j])
        return d

    job = "The user's own function, 1,501 x 40"
    result = compare_peers(
        job, make_cpu_job(x, metric=root_distance), {"a Numba loop": lambda: loop(x)}
    )
    np.testing.assert_allclose(result, loop(x))


def test_sparse_braycurtis(compare_peers):
    x = make_sparse_counts(1000, 8000)
    dense = x.toarray()
    peers = {"SciPy": lambda: squareform(pdist(dense, "braycurtis"))}
    job = f"Sparse Bray-Curtis, 1,000 x 8,000, {x.nnz:,} nonzeros"
    ours = make_cpu_job(x, metric="braycurtis")
    result = compare_peers(job, ours, peers, target=50, slow_peers=True)
    np.testing.assert_allclose(result[:9], cdist(dense[:9], dense, "braycurtis"), rtol=1e-12)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("metric", ["braycurtis", "unweighted_unifrac", "weighted_unifrac"])
def test_human_microbiome_project(add_note, monkeypatch, metric, dtype):
    if not DATA.is_dir():
        pytest.skip("the reference data are not beside the checkout")
    table = pytest.importorskip("biom").load_table(DATA / "microbiome/hmp.biom")
    tree = Tree.from_newick((DATA / "microbiome/hmp.nwk").read_text())
    params = {"tree": tree, "taxa": table.ids("observation")} if "unifrac" in metric else {}
    job = make_cpu_job(table.matrix_data.T.astype(dtype), metric=metric, **params)
    thread_count, seconds = get_thread_count(), measure_seconds(job)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    add_note(
        f"`{metric}`, HMP, 6,242 x 14,785, {dtype}: {seconds:.2f} s on {thread_count} threads, "
        f"{measure_seconds(job):.2f} s on one."
    )


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_unifrac_of_a_large_study(add_note, backend):
    """The CPU computes the distances to 1,000 landmarks, and the GPU computes all of them."""
    n, features = scale_size(25_000, 40), scale_size(300_000, 400)
    x, tree = make_sparse_counts(n, features, common_features=30).astype("f4"), make_tree(features)
    y, params = (
        x[:1000] if backend == "cpu" else None,
        {"tree": tree, "taxa": list(tree.tip_indices)},
    )
    options = {"metric": "weighted_unifrac", "metric_params": params, "backend": backend}
    seconds = measure_seconds(lambda: pairwise_distances(x, y, **options))
    pairs = "all pairs" if y is None else f"against {y.shape[0]:,}"
    add_note(
        f"`weighted_unifrac`, {n:,} x {features:,}, {x.nnz:,} nonzeros, {pairs}: {seconds:.2f} s."
    )


@pytest.mark.cuda
@pytest.mark.parametrize("metric", ["global_alignment", "local_alignment", "levenshtein"])
def test_strings_on_gpu(add_note, metric):
    x = make_words(scale_size(4096, 5), scale_size(200, 10), scale_size(500, 20))
    time = measure_seconds(lambda: pairwise_distances(x, metric=metric, backend="cuda"))
    cells = (sum(map(len, x)) ** 2 - sum(len(word) ** 2 for word in x)) / 2
    add_note(f"`{metric}`, {cells / time:.3g} cells a second; target 1e12 on an H100.")
