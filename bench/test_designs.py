"""PERMANOVA of a formula, and the Mantel test. Put an ``Rscript`` with vegan on PATH to time it."""

import functools
import shutil
import subprocess

import numpy as np
import pytest

from bench.matrices import describe_matrix, make_distances
from bench.table import format_duration
from bench.timing import measure_seconds, scale_size
from gpu_pe.analysis.mantel import run_mantel_test
from gpu_pe.analysis.permanova import permanova

FORMULA = "age + site + diet"  # 1 + 3 + 4 degrees of freedom
VEGAN_PERMUTATIONS = 19
VEGAN_SCRIPT = """
suppressMessages(library(vegan))
data <- read.csv("data.csv")
d <- as.dist(matrix(readBin("d.bin", "double", nrow(data)^2), nrow(data)))
time <- system.time(fit <- adonis2(d ~ {formula}, data, permutations = {count}, by = "terms"))
cat(time[["elapsed"]], fit$F[1:3])
"""


def make_data(n):
    """No term has an effect, so many permutations are close to the observed statistic."""
    random = np.random.default_rng(0)
    site, diet = (np.array(list("abcde"))[random.permutation(n) % count] for count in (4, 5))
    return {"age": random.normal(size=n), "site": site, "diet": diet}


def run_stacked_product(xp, matrix, data, permutations):
    """Each term's F under each row of ``permutations``, from one product with all their bases."""
    n, factors = len(matrix), (data["site"], data["diet"])
    columns = [np.ones(n), data["age"], *(x[:, None] == np.unique(x)[1:] for x in factors)]
    basis = xp.asarray(np.linalg.qr(np.column_stack(columns)).Q[:, 1:].T, matrix.dtype)
    squares, vectors = matrix * matrix, basis.take(permutations, axis=1).reshape(-1, n)
    forms = ((vectors @ squares) * vectors).sum(1).reshape(8, -1) / -2
    variances = (squares.sum() / (2 * n) - forms.sum(0)) / (n - 9)
    return xp.stack([forms[0], forms[1:4].mean(0), forms[4:].mean(0)]) / variances


def draw_permutations(n, count):
    """The identity, then ``count`` permutations."""
    shuffled = np.random.default_rng(0).permuted(np.tile(np.arange(n), (count, 1)), axis=1)
    return np.vstack([np.arange(n), shuffled])


def test_formula(compare_peers):
    matrix, data = make_distances("braycurtis", 3000, "float64", "cpu"), make_data(3000)
    permutations = draw_permutations(3000, 999)
    run_peer = functools.partial(run_stacked_product, np, matrix, data, permutations)
    job = functools.partial(permanova, matrix, formula=FORMULA, data=data, backend="cpu")
    name = f"`permanova`, 3 terms, {describe_matrix(matrix)}"
    compare_peers(name, job, {"one NumPy product": run_peer}, target=2)
    table, expected = job(permutations=permutations[1:].argsort(1)).table[:3], run_peer()
    assert table.statistic.tolist() == pytest.approx(expected[:, 0], rel=1e-9)
    assert table.p_value.tolist() == (expected >= expected[:, :1]).mean(1).tolist()


def test_formula_beside_vegan(add_note, tmp_path):
    import pandas as pd

    if not shutil.which("Rscript"):
        pytest.skip("Rscript is not on PATH")
    matrix, data = make_distances("braycurtis", 3000, "float64", "cpu"), make_data(3000)
    matrix.tofile(tmp_path / "d.bin")
    pd.DataFrame(data).to_csv(tmp_path / "data.csv")
    script = VEGAN_SCRIPT.format(formula=FORMULA, count=VEGAN_PERMUTATIONS)
    output = subprocess.check_output(["Rscript", "-"], input=script, cwd=tmp_path, text=True)
    seconds, *statistics = map(float, output.split())
    job = functools.partial(permanova, matrix, formula=FORMULA, data=data, backend="cpu")
    few, many = (
        measure_seconds(functools.partial(job, permutations=count))
        for count in (VEGAN_PERMUTATIONS, 999)
    )
    add_note(
        f"With {VEGAN_PERMUTATIONS} permutations vegan's `adonis2` takes "
        f"{format_duration(seconds)}, {seconds / few:.0f} times our {format_duration(few)}. "
        f"With 999 we take {format_duration(many)}."
    )
    assert job(permutations=0).table.statistic[:3].tolist() == pytest.approx(statistics, rel=1e-6)


def test_mantel(compare_peers):
    skbio = pytest.importorskip("skbio")
    x, y = (make_distances(kind, 3000, "float64", "cpu") for kind in ("braycurtis", "chebyshev"))

    def run_peer(engine, permutations=999):
        matrices = map(skbio.DistanceMatrix, (x, y))
        return skbio.stats.distance.mantel(*matrices, permutations=permutations, engine=engine)

    run_peer("numba", 1)  # compiles
    result = compare_peers(
        f"`run_mantel_test`, {describe_matrix(x)}",
        lambda: run_mantel_test(x, y, backend="cpu"),
        {
            f"scikit-bio, {name}": functools.partial(run_peer, name.lower())
            for name in ("Cython", "Numba")
        },
        target=2,
        slow_peers=True,
    )
    assert result.statistic == pytest.approx(run_peer("cython", 0)[0], abs=1e-10)


@pytest.mark.cuda
def test_formula_on_cuda(compare_peers):
    """The peer's permutations are ready beforehand, and its float32 sums can misrank them."""
    import cupy

    n, count = scale_size(16_384, 260), scale_size(999, 9)
    matrix, data = make_distances("braycurtis", n, "float32", "cuda"), make_data(n)
    permutations = cupy.asarray(draw_permutations(n, count))
    job = functools.partial(permanova, matrix, formula=FORMULA, data=data, permutations=count)
    compare_peers(
        f"`permanova`, 3 terms, {describe_matrix(matrix)}",
        job,
        {"one cuBLAS product": lambda: run_stacked_product(cupy, matrix, data, permutations)},
        target=2,
    )
    table = job(permutations=permutations[1:].get().argsort(1)).table[:3]
    expected = run_stacked_product(cupy, matrix.astype(float), data, permutations).get()
    assert table.statistic.tolist() == pytest.approx(expected[:, 0], rel=1e-5)
    assert table.p_value.tolist() == (expected >= expected[:, :1]).mean(1).tolist()


@pytest.mark.cuda
def test_mantel_on_cuda(compare_peers):
    n, count = scale_size(8192, 40), scale_size(999, 9)
    x, y = (make_distances(kind, n, "float32", "cuda") for kind in ("braycurtis", "chebyshev"))
    job = f"`run_mantel_test`, {describe_matrix(x)}"
    result = compare_peers(job, lambda: run_mantel_test(x, y, permutations=count), {})
    expected = run_mantel_test(x.get(), y.get(), permutations=count, backend="cpu")
    assert result.p_value == expected.p_value
