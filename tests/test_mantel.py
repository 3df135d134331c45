"""The Mantel test, against SciPy's correlations and vegan's values."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist, squareform
from scipy.stats import rankdata

from gpu_pe import DistanceMatrix, InputError, read_distances
from gpu_pe.analysis.mantel import run_mantel_test
from gpu_pe.backends import choose_backend
from tests.sources import force_jit
from tests.spaces import assert_close, make_cycle
from tests.test_designs import draw_permutations, load_vegan


def make_matrices(n=23):
    """The second has ties."""
    x, y, z = np.random.default_rng(0).normal(size=(3, n, 3))
    y = (y + 0.2 * z).round()
    return cdist(x, x), cdist(y, y, "cityblock"), cdist(z + x, z + x)


def compute_correlation(method, *matrices):
    """A partial correlation is that of the residuals from a regression on the third matrix."""
    vectors = [squareform(matrix).astype(float) for matrix in matrices]
    x, y, *control = map(rankdata, vectors) if method == "spearman" else vectors
    for z in control:
        x, y = (v - np.polyval(np.polyfit(z, v, 1), z) for v in (x, y))
    return np.corrcoef(x, y)[0, 1]


@pytest.mark.parametrize("method", ["pearson", "spearman"])
@pytest.mark.parametrize(
    ("matrix_count", "alternative", "dtype"),
    [(2, "greater", "float64"), (3, "two-sided", "float32"), (3, "less", "float64")],
)
def test_statistic_and_p_value(backend, method, matrix_count, alternative, dtype):
    x, y, *control = (matrix.astype(dtype) for matrix in make_matrices()[:matrix_count])
    permutations = draw_permutations(23)
    options = {"alternative": alternative, "permutations": permutations, "backend": backend}
    result = run_mantel_test(x, y, method, *control, **options)
    orders = np.arange(23), *permutations
    values = np.array([compute_correlation(method, x[p][:, p], y, *control) for p in orders])
    assert result.statistic == pytest.approx(values[0], abs=1e-13)
    values = {"greater": values, "less": -values, "two-sided": abs(values)}[alternative]
    assert result.p_value == (values >= values[0] - 1e-12).mean()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ties_count(dtype):
    x, permutations = make_cycle(7), draw_permutations(7, 500)
    y = x[[0, 2, 1, 3, 4, 6, 5]][:, [0, 2, 1, 3, 4, 6, 5]]
    count = sum(np.vdot(x[p][:, p], y) >= np.vdot(x, y) for p in permutations)
    result = run_mantel_test((0.1 * x).astype(dtype), 0.3 * y, permutations=permutations)
    assert result.p_value == (count + 1) / 501


@pytest.mark.parametrize("use_alternative", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_permuted_products(backend, monkeypatch, use_alternative, dtype):
    force_jit(monkeypatch, use_alternative)
    if backend == "cuda" and use_alternative:
        monkeypatch.setattr("gpu_pe.backends.cuda.permutations.MAX_STAGED_BYTES", 0)
    x, y = np.random.default_rng(0).normal(size=(2, 71, 71)).astype(dtype)
    indices = draw_permutations(71, 19).astype(np.int32)
    compute_backend = choose_backend(backend, x)
    sums = compute_backend.sum_permuted_products(*map(compute_backend.asarray, (x, y, indices)))
    assert_close(sums, [np.tril(x * y[p][:, p], -1).sum(dtype=float) for p in indices], 1e-13)


def test_matrices_are_joined_by_id():
    matrices, order = make_matrices(), draw_permutations(23)[0]
    ids, (x, y, z) = np.array([f"s{i}" for i in range(23)]), (m[:20, :20] for m in matrices)
    shuffled = [DistanceMatrix(m[order][:, order], ids[order].tolist()) for m in matrices[1:]]
    labelled = DistanceMatrix(x, ids[:20].tolist())
    result = run_mantel_test(labelled, shuffled[0], control=shuffled[1])
    expected = run_mantel_test(x, y, control=z)
    assert (result.statistic, result.p_value) == (expected.statistic, expected.p_value)
    with pytest.raises(InputError, match="3 of 23 IDs are missing from y"):
        run_mantel_test(shuffled[0], labelled)


def test_control_is_joined_to_y_if_x_has_no_ids():
    (x, y, z), ids = make_matrices(), [f"s{i}" for i in range(23)]
    control = DistanceMatrix(z[::-1, ::-1], ids[::-1])
    with pytest.warns(UserWarning, match="y went by position"):
        result = run_mantel_test(x, DistanceMatrix(y, ids), control=control)
    assert result.statistic == pytest.approx(compute_correlation("pearson", x, y, z))


def test_squared_input_and_strata():
    x, y, _ = make_matrices()
    result = run_mantel_test(x**2, y**2, squared=True, strata=np.arange(23).clip(1))
    assert result.statistic == pytest.approx(compute_correlation("pearson", x, y))
    assert result.permutation_scheme == "within strata"
    assert result.p_value > 0.45  # half of the permutations are the identity


def test_bad_input_is_named():
    x, y, _ = make_matrices()
    for arguments, message in [
        ((x, y[:9, :9]), "x has 23 objects and y has 9"),
        ((x, 0.1 * (1 - np.eye(23))), "all distances in y are equal"),
        ((0 * x, y, "spearman"), "all distances in x are equal"),
        ((x, y, "pearson", 3 * y), "y is perfectly correlated with control"),
        ((x, y, "kendall"), "method must be"),
        ((x[:2, :2], y[:2, :2]), "needs 3 objects"),
    ]:
        with pytest.raises(InputError, match=message):
            run_mantel_test(*arguments)


@pytest.mark.parametrize("name", ["dune", "varespec"])
def test_mantel_matches_vegan(data, name):
    x, _, permutations, results = load_vegan(data, name, "mantel")
    y, z = (read_distances(data / "vegan" / f"{name}_mantel_{key}.csv") for key in "yz")
    for case in results["tests"]:
        control = z if case["partial"] else None
        result = run_mantel_test(x, y, case["method"], control, permutations=permutations["free"])
        assert result.statistic == pytest.approx(case["statistic"], abs=1e-10)
        assert result.p_value == pytest.approx(case["p_fixed"], rel=1e-12)
