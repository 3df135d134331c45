"""Saving, loading and exporting an embedding."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import gpu_pe
from tests.spaces import STAR, assert_close, make_cityblock, make_points

FIXTURES = Path(__file__).parent / "models"
NAMED_STAR = gpu_pe.DistanceMatrix(np.array(STAR), ("001", "1e5", "NA", "Åre"))
X = make_points(40)
WORDS = [f"{i * 7919:b}" for i in range(40)]


def compute_cityblock(a, b):
    total = 0.0
    for i in range(len(a)):
        total += abs(a[i] - b[i])
    return total


@pytest.mark.parametrize(
    ("data", "options", "extra"),
    [
        (make_cityblock(40).astype(np.float32), {}, {}),
        (make_cityblock(40) ** 2, {"squared": True, "center": 3}, {}),
        (make_cityblock(40), {"correction": "cailliez"}, {}),
        (make_cityblock(40), {"correction": "flip", "landmarks": 16}, {}),
        (X @ X.T, {"similarities": True}, {"self_similarities": (X[:3] ** 2).sum(1)}),
        (X, {"metric": "dtw", "metric_params": {"window": 1}, "landmarks": 16}, {}),
        (WORDS, {"metric": "levenshtein"}, {}),
    ],
)
def test_a_reloaded_model_gives_the_same_projection(tmp_path, data, options, extra):
    e = gpu_pe.embed(data, 7, **options)
    e.save(tmp_path / "model")
    for copy in gpu_pe.load(tmp_path / "model"), pickle.loads(pickle.dumps(e)):
        for name in "coordinates", "eigenvalues", "residuals", "explained", "explained_trace":
            np.testing.assert_array_equal(getattr(copy, name), getattr(e, name), strict=True)
        assert (copy.signature, copy.correction) == (e.signature, e.correction)
        assert copy.positive_sum == e.positive_sum
        assert_close(copy.project(data[:3], **extra).coordinates, e.coordinates[:3], 1e-4)


def test_a_model_from_either_backend_holds_no_matrix(backend, tmp_path):
    gpu_pe.embed(make_cityblock(200), 2, backend=backend).save(tmp_path / "m.npz")
    assert (tmp_path / "m.npz").stat().st_size < 200 * 200 * 8 / 15
    assert gpu_pe.load(tmp_path / "m.npz").backend == backend


def test_a_metric_function_must_be_passed_to_load(tmp_path):
    e, path = gpu_pe.embed(X, 3, metric=compute_cityblock), tmp_path / "m.npz"
    e.save(path)
    with pytest.raises(ValueError, match=r"compute_cityblock.*load\(path, metric="):
        gpu_pe.load(path).project(X[:2])
    reloaded = gpu_pe.load(path, metric=compute_cityblock)
    assert_close(reloaded.project(X[:2]).coordinates, e.coordinates[:2], 1e-12)


def test_format_1_files_are_still_loadable():
    """Never regenerate these files: they represent models that users have saved."""
    star = gpu_pe.load(FIXTURES / "star-1.npz")
    assert star.ids == NAMED_STAR.ids
    assert_close(star.eigenvalues, [2, 2, -1 / 4], 1e-14)
    assert_close(star.project(STAR).coordinates, star.coordinates, 1e-14)
    line = gpu_pe.load(FIXTURES / "landmarks-1.npz")  # the numbers 0 to 19 under city-block
    assert_close(line.eigenvalues, [20 * (20**2 - 1) / 12], 1e-14)
    assert_close(line.project([[-0.5]]).coordinates, [[10]], 1e-14)


@pytest.mark.parametrize(
    "name", ["plain", "metric", "similarities", "correction", "cityblock-landmarks"]
)
def test_released_models_project_as_in_the_release(name):
    """Release 0.1.0 wrote the models, and the coordinates and residuals in projections.npz."""
    with np.load(FIXTURES / "projections.npz") as stored:
        queries, expected = stored[f"{name}_input"], stored[f"{name}_output"]
        diagonal = stored["self_similarities"] if name == "similarities" else None
    result = gpu_pe.load(FIXTURES / f"{name}-1.npz").project(queries, self_similarities=diagonal)
    assert_close(np.c_[result.coordinates, result.residual], expected, 1e-13)


def test_a_corrupt_file_is_rejected(tmp_path):
    original, path = (FIXTURES / "star-1.npz").read_bytes(), tmp_path / "m.npz"
    expected = gpu_pe.load(FIXTURES / "star-1.npz")
    for content in b"", b"id\taxis1\n", original[:-30], original[:500]:
        path.write_bytes(content)
        with pytest.raises(gpu_pe.InputError, match=r"m\.npz is damaged"):
            gpu_pe.load(path)
    for offset in range(
        0, len(original), 7
    ):  # a flipped byte is refused, or is one that does not matter
        path.write_bytes(
            original[:offset] + bytes([original[offset] ^ 0x55]) + original[offset + 1 :]
        )
        try:
            loaded = gpu_pe.load(path)
        except gpu_pe.InputError:
            continue
        np.testing.assert_array_equal(
            loaded.project(STAR).coordinates, expected.project(STAR).coordinates
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "format version 3.*upgrade"),
        ({"weights": np.ones(5)}, "damaged"),
        ({"header": np.array([{}], object)}, "damaged"),
    ],
)
def test_invalid_model_fields_are_rejected(tmp_path, change, message):
    np.savez(tmp_path / "m.npz", **(dict(np.load(FIXTURES / "star-1.npz")) | change))
    with pytest.raises(gpu_pe.InputError, match=message):
        gpu_pe.load(tmp_path / "m.npz")


def test_exports_keep_ids_and_signs(tmp_path):
    skbio = pytest.importorskip("skbio")
    e = gpu_pe.embed(NAMED_STAR)
    frame = e.to_pandas()
    assert (tuple(frame.index), frame.columns[2]) == (e.ids, "axis3_negative")
    gpu_pe.write_ordination(e, tmp_path / "ordination.txt")
    for result in e.to_skbio(), skbio.OrdinationResults.read(str(tmp_path / "ordination.txt")):
        assert tuple(result.samples.index) == e.ids
        np.testing.assert_array_equal(result.samples, e.coordinates)
        assert_close(result.eigvals.to_numpy(), [2, 2, -1 / 4], 1e-14)
        assert result.proportion_explained.iloc[2] < 0
    assert_close(e.to_skbio().proportion_explained.to_numpy(), [1 / 2, 1 / 2, -1 / 16], 1e-14)


@pytest.mark.parametrize(
    ("options", "expected", "denominator"),
    [
        ({"select": "positive"}, [1 / 2, 1 / 2], "all positive eigenvalues"),
        ({"correction": "clip"}, [1 / 2, 1 / 2], "all positive eigenvalues"),
        ({"correction": "flip"}, [8 / 17, 8 / 17], "all eigenvalues' magnitudes"),
    ],
)
def test_proportions_of_the_star(backend, options, expected, denominator):
    e = gpu_pe.embed(STAR, 2, backend=backend, **options)
    assert_close(e.proportions.values, [8 / 15, 8 / 15], 1e-14)
    assert e.proportions.denominator == "the trace"
    assert_close(e.export_proportions.values, expected, 1e-14)
    assert e.export_proportions.denominator == f"the sum of {denominator}"


@pytest.mark.parametrize(("correction", "expected"), [("clip", 0.868), ("flip", 0.754)])
def test_exported_proportions_of_eurodist(data, correction, expected):
    path = data / json.loads((data / "reference" / "eurodist.json").read_text())["matrix"]
    e = gpu_pe.embed(gpu_pe.read_distances(path), 2, correction=correction)
    assert e.export_proportions.values.sum() == pytest.approx(expected, abs=5e-4)


def test_exported_proportions_of_a_partial_spectrum_sum_to_at_most_one():
    few, many = (gpu_pe.embed(make_cityblock(600), k, select="positive") for k in (1, 30))
    assert few.export_proportions.denominator == "the trace"
    assert_close(few.export_proportions.values, few.explained_trace, 1e-14)
    assert many.explained_trace.sum() > 1
    assert many.export_proportions.values.sum() == pytest.approx(1)
    assert "kept" in many.export_proportions.denominator


def test_squared_distances_include_both_residuals():
    e = gpu_pe.embed(NAMED_STAR, select="positive")
    # The omitted axis has the eigenvalue -1/4: the residuals are -3/16 (hub) and -1/48 (leaf).
    expected = [[0, 4 / 3 - 3 / 16 - 1 / 48], [4 / 3 - 3 / 16 - 1 / 48, 4 - 1 / 24]]
    for rows in [0, 1], ["001", "1e5"], slice(2), [True, True, False, False]:
        assert_close(e.compute_squared_distances(rows, [0, -1]), expected, 1e-14)
    assert_close(gpu_pe.embed(STAR).compute_squared_distances(), np.square(STAR), 1e-14)
    for rows, message in ([4], "rows has the index 4"), (["x"], "'x'"), ([0.5], "indices or IDs"):
        with pytest.raises(gpu_pe.InputError, match=message):
            e.compute_squared_distances(rows)
