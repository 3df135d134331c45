"""Input types of raw objects, invalid input, and panel-by-panel calls of ``compute_pairwise``."""

import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

from gpu_pe.arrays import is_on_device, to_host
from gpu_pe.backends import choose_backend, tiling
from gpu_pe.errors import InputError, TooLargeError
from gpu_pe.geometry import pairwise
from gpu_pe.geometry.pairwise import pairwise_distances
from gpu_pe.metrics import Objects, resolve_metric
from tests import metric_references as references

TABLE = references.make_abundances(5, 3)
FRAME = pd.DataFrame(TABLE, index=list("abcde"), columns=list("uvw"))


@pytest.mark.parametrize(
    "form",
    [
        TABLE.astype(np.uint8),
        TABLE.astype(">f8"),
        np.asfortranarray(TABLE),
        TABLE.tolist(),
        TABLE.astype(object),
        FRAME,
        FRAME.astype("Int64"),
        dict(zip("abcde", TABLE, strict=True)),
        pd.Series(list(TABLE)),
        sparse.csr_array(TABLE),
    ],
)
def test_table_input_types(form):
    result = pairwise_distances(form, metric="braycurtis")
    np.testing.assert_allclose(result, cdist(TABLE, TABLE, "braycurtis"))


@pytest.mark.parametrize(
    "form",
    [
        ("ab", "abcd"),
        [b"ab", b"abcd"],
        np.array(["ab", "abcd"]),
        pd.Series(["ab", "abcd"]),
        pd.DataFrame({"sequence": ["ab", "abcd"]}),
    ],
)
def test_string_input_types(form):
    pytest.importorskip("rapidfuzz")
    assert pairwise_distances(form, metric="levenshtein")[0, 1] == 2


def test_biopython_sequences_and_matrices():
    sequence = pytest.importorskip("Bio.Seq").Seq
    matrix = pytest.importorskip("Bio.Align.substitution_matrices").load("PAM30")
    metric = resolve_metric("global_alignment", {"matrix": matrix})
    restored = resolve_metric(metric.name, json.loads(json.dumps(metric.params)))
    result = pairwise_distances({1: sequence("AW"), 2: sequence("CW")}, metric=restored)
    np.testing.assert_allclose(result, references.alignment("global", ["AW", "CW"], matrix="PAM30"))


def test_features_are_matched_by_name(backend):
    result = pairwise_distances(FRAME[["w", "u", "v"]], FRAME, metric="cityblock", backend=backend)
    np.testing.assert_array_equal(result, cdist(TABLE, TABLE, "cityblock"))


def test_named_rows_and_channels_are_matched_by_name():
    shuffled = FRAME[["w", "u", "v"]]
    assert not pairwise_distances([FRAME, shuffled], metric="dtw").any()
    rows = [FRAME.loc["a"], shuffled.loc["a"]]
    assert not pairwise_distances(rows, shuffled[:1], metric="cityblock").any()


@pytest.mark.parametrize(
    ("metric", "x", "y", "message"),
    [
        ("euclid", TABLE, None, "unknown metric 'euclid'; choose from aitchison, braycurtis"),
        ("euclidean", [], None, "there are no objects"),
        ("euclidean", np.ones((2, 0)), None, "object 0 is empty"),
        ("euclidean", np.ones(3), None, "a list of one"),
        ("euclidean", TABLE * 1j, None, "real numbers"),
        ("euclidean", FRAME.mask(FRAME.eq(TABLE.max())), None, "NaN at '.', feature '.'"),
        ("euclidean", FRAME.assign(site="x"), None, "column 'site' holds"),
        ("euclidean", FRAME.set_axis(list("abcda")), None, "'a' is repeated"),
        ("euclidean", FRAME[["u", "v"]], FRAME, "missing.*'w'"),
        ("euclidean", FRAME, FRAME[["u", "v"]], "lack the features 'w'"),
        ("euclidean", TABLE, TABLE[:, :2], "3 features cannot be compared with ones of 2"),
        ("euclidean", [[1], [1, 2]], None, "equal length.*object 1 has 2"),
        ("euclidean", ["a", "b"], None, "compares numbers, not strings"),
        ("cityblock", np.array([[3e38], [-3e38]], "f4"), None, "overflows"),
        ("euclidean", TABLE * 1e-200, None, "rescale"),
        ("jensenshannon", [[1, 1], [1, -2]], None, "-2 at object 1, feature 1"),
        ("jensenshannon", [[1, 1], [0, 0]], None, "object 0 and object 1.*no distribution"),
        ("cosine", [[1, 1]], [[0, 0]], "no direction"),
        ("dtw", {"a": [1], "b": []}, None, "'b' is empty"),
        ("dtw", [[1], [1, np.inf]], None, "inf at object 1, position 1"),
        ("dtw", np.ones((3, 1, 9)), None, "swap the last two axes"),
        ("dtw", [np.ones((3, 2)), np.ones((3, 4))], None, "same channels"),
        ("levenshtein", "word", None, "must come as a list"),
        ("levenshtein", ["word", None], None, "object 1 is None"),
        ("levenshtein", TABLE, None, "compares strings, not numbers"),
        ("local_alignment", {"p": "AC", "q": "ACé"}, None, "'é' at 'q', position 2"),
    ],
)
def test_bad_objects(metric, x, y, message):
    if metric == "local_alignment":
        pytest.importorskip("Bio")
    with pytest.raises(InputError, match=message):
        pairwise_distances(x, y, metric=metric)


@pytest.mark.parametrize(
    ("metric", "params", "message"),
    [
        ("dtw", {"window": 0.1}, "integer number of steps"),
        ("dtw", {"radius": 1}, "no parameter 'radius'; it takes window"),
        ("canberra", {"window": 1}, "it takes none"),
        ("local_alignment", {"gap_open": -11}, "gaps are costs"),
        ("local_alignment", {"matrix": "BLOSUM63"}, "BLOSUM62"),
        ("local_alignment", {"matrix": "SCHNEIDER"}, "single ASCII letters"),
        (
            "local_alignment",
            {"matrix": {"alphabet": "AB", "scores": [[1, 0], [2, 1]]}},
            "symmetric",
        ),
    ],
)
def test_bad_parameters(metric, params, message):
    if isinstance(params.get("matrix"), str):
        pytest.importorskip("Bio")
    with pytest.raises(InputError, match=message):
        resolve_metric(metric, params)


def test_one_object_against_a_large_table():
    x = references.make_abundances(11_000, 100)
    result = pairwise_distances(x[:1], x, metric="braycurtis", backend="cpu")
    np.testing.assert_allclose(result, cdist(x[:1], x, "braycurtis"))
    x[7000, 3] = np.nan
    with pytest.raises(InputError, match="NaN at object 7000, feature 3"):
        pairwise_distances(x[:1], x, metric="braycurtis", backend="cpu")


def test_two_empty_samples_are_named(backend):
    x = pd.DataFrame([[0, 0], [0, 0], [1, 2]], index=["s1", "s2", "s3"])
    with pytest.raises(InputError, match=r"'s1' and 's2' is undefined \(NaN\).*1 of the 3 pairs"):
        pairwise_distances(x, metric="braycurtis", backend=backend)


def test_panels_keep_their_source_indices(backend):
    metric, run = resolve_metric("braycurtis"), choose_backend(backend).compute_pairwise
    x = metric.prepare_objects([[1, 1], [1, 2], [0, 0], [2, 2], [0, 0]])
    panel = pickle.loads(pickle.dumps(x.take(slice(1, 4)).take([1])))
    assert to_host(run(metric, panel, x.take(slice(0, 4)))).tolist() == [[1, 1, 0, 1]]
    with pytest.raises(InputError, match="between object 2 and object 4"):
        run(metric, panel, x)


def test_columns_are_packed_once(backend, monkeypatch):
    calls, interleave = [], tiling.PairKernels._interleave_objects
    monkeypatch.setattr(
        tiling.PairKernels, "_interleave_objects", lambda *a: calls.append(1) or interleave(*a)
    )
    metric = resolve_metric("dtw")
    x = metric.prepare_objects(references.make_walks(6, 1, 4))
    for start in 0, 2, 4:
        choose_backend(backend).compute_pairwise(metric, x.take(slice(start, start + 2)), x)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("name", "params", "objects"),
    [
        ("cosine", None, FRAME),
        ("dtw", {"window": np.int64(1)}, references.make_walks(4, 2, 5, channels=2)),
        ("levenshtein", None, {"x": "é", "y": "", "z": "abc"}),
        (
            "global_alignment",
            {"matrix": {"alphabet": "AC", "scores": np.eye(2)}},
            ["AC", "CC", "A"],
        ),
    ],
)
def test_metric_and_objects_are_stored_without_pickle(tmp_path, name, params, objects):
    if name == "levenshtein":
        pytest.importorskip("rapidfuzz")
    metric = resolve_metric(name, params)
    x = metric.prepare_objects(objects).take([2, 0])
    np.savez(tmp_path / "x.npz", **x.to_arrays())
    loaded = Objects.from_arrays(np.load(tmp_path / "x.npz"))
    assert (loaded.ids, loaded.features) == (x.ids, x.features)
    expected = pairwise_distances(objects, metric=metric)[np.ix_([2, 0], [2, 0])]
    stored = json.loads(json.dumps(metric.params))
    for rebuilt in resolve_metric(metric.name, stored), pickle.loads(pickle.dumps(metric)):
        np.testing.assert_array_equal(pairwise_distances(loaded, metric=rebuilt), expected)
    with pytest.raises(InputError, match="damaged"):
        Objects.from_arrays(x.to_arrays() | {"offsets": x.offsets + 1})


@pytest.mark.parametrize("other", [None, 3])
def test_blocks_cover_the_matrix(backend, monkeypatch, other):
    monkeypatch.setattr(pairwise, "_BLOCK_BYTES", 8 * 9)
    metric, series = resolve_metric("dtw"), references.make_walks(7, 1, 3)
    x = metric.prepare_objects(series)
    y, result = other and x.take(slice(0, other)), np.full((7, other or 7), np.nan)
    for rows, columns, block in pairwise.iterate_distance_blocks(
        metric, x, y, choose_backend(backend)
    ):
        result[rows, columns] = block
    np.testing.assert_allclose(
        result, references.apply_pairwise(references.compute_dtw, series, series[:other])
    )


@pytest.mark.cuda
@pytest.mark.parametrize("metric", ["braycurtis", "cosine", "jaccard", "dtw"])
def test_device_arrays_stay_on_the_device(metric):
    import cupy

    result = pairwise_distances(cupy.asarray(TABLE), metric=metric)
    assert is_on_device(result)
    np.testing.assert_allclose(
        result.get(), pairwise_distances(TABLE, metric=metric, backend="cpu")
    )
    taken = resolve_metric(metric).prepare_objects(cupy.asarray(TABLE)).take([3, 1])
    assert pairwise_distances(taken, metric=metric, backend="cpu")[0, 1] == pytest.approx(
        result.get()[1, 3]
    )


def test_a_matrix_exceeding_available_memory_is_rejected(backend):
    with pytest.raises(TooLargeError, match=r"3,000,000 x 3,000,000 .* 72 TB"):
        pairwise_distances(np.ones((3_000_000, 1)), metric="cityblock", backend=backend)


def test_small_jobs_import_no_numba_and_large_ones_hit_its_cache(tmp_path):
    script = """
import sys, numpy as np
from gpu_pe.backends import BackendRequest
from gpu_pe.geometry.pairwise import pairwise_distances
for metric in "braycurtis", "cosine":
    pairwise_distances(np.eye(50), metric=metric, backend=BackendRequest("cpu", is_one_shot=True))
assert "numba" not in sys.modules
pairwise_distances(np.eye(200), metric="dtw", backend="cpu")
from gpu_pe.backends.cpu.kernels.pairwise import build_dtw_kernel
print(len(build_dtw_kernel(False, False).stats.cache_hits))
"""
    options = {"env": os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, "text": True}
    hits = [subprocess.check_output([sys.executable, "-c", script], **options) for _ in range(2)]
    assert hits == ["0\n", "1\n"]


def test_objects_are_selected_by_id():
    objects = resolve_metric("levenshtein").prepare_objects(
        pd.Series({"a": "AA", "b": "BB", "c": "CC"})
    )
    mask = pd.Series({"c": True, "z": True, "b": False, "a": False})
    assert (objects[mask].ids, objects[["c", "a"]].ids, objects["b"]) == (("c",), ("c", "a"), "BB")
    with pytest.raises(InputError, match="missing from the mask: 'a'"):
        objects[mask[:3]]
